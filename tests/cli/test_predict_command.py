import csv
import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import dither
from dither._estimators import _estimator
from dither._study.scoring import _prediction_table
from dither._study.scoring._writing import lines, number_cells, text_cells

REGRESSION = ["mean", "std", "epistemic_std", "aleatoric_std", "lower", "upper"]
QUICK = {"effort": 0.05, "chains": 1, "random_state": 0}


@pytest.fixture
def saved(tmp_path):
    def save(frame):
        frame.to_csv(tmp_path / "new.csv", index=False)
        return tmp_path / "new.csv"

    return save


def test_regression_gives_the_estimators_figures_for_every_row(cli, regression, houses):
    table = cli("predict", regression.model, regression.table, "--interval", 0.5).table()
    assert list(table) == [*REGRESSION, "unfamiliar"]
    assert table.unfamiliar.dtype == bool
    expected = dither.load(regression.model).predict_distribution(houses())
    columns = [*(getattr(expected, name) for name in REGRESSION[:4]), *expected.interval(0.5)]
    np.testing.assert_allclose(table[REGRESSION], np.transpose(columns), rtol=1e-6)


def test_quantiles_and_the_chance_of_exceeding_a_value_are_added(cli, regression, houses):
    options = "--quantiles", "0.05,.5", "--quantiles", "0.5", "--above", "-20", "--above", "1.5"
    table = cli("predict", regression.model, regression.table, *options).table()
    added = ["q_0.05", "q_0.5", "p_above_-20", "p_above_1.5"]
    assert list(table) == [*REGRESSION, *added, "unfamiliar"]
    p = dither.load(regression.model).predict_distribution(houses())
    expected = [table.lower, p.quantile(0.5), 1 - p.cdf(-20), 1 - p.cdf(1.5)]
    np.testing.assert_allclose(table[added], np.transpose(expected), rtol=1e-6)


@pytest.mark.parametrize(
    ("option", "value"), [("--quantiles", "10,90"), ("--quantiles", "0.1,half"), ("--above", "nan")]
)
def test_a_question_that_makes_no_sense_is_refused(cli, regression, option, value):
    run = cli("predict", regression.model, regression.table, option, value)
    assert (run.code, run.out) == (1, "")
    assert run.err.startswith(f"Error: {option} ")


@pytest.mark.parametrize("option", ["--quantiles", "--above"])
def test_classes_have_no_quantiles(cli, classification, option):
    run = cli("predict", classification.model, classification.table, option, 0.5)
    assert run.code == 1
    assert f"{option} is for regression" in run.err


def test_classification_gives_a_probability_for_each_class(cli, classification, houses):
    table = cli("predict", classification.model, classification.table).table()
    assert list(table) == ["label", "p_flat", "p_house", "epistemic", "aleatoric", "unfamiliar"]
    np.testing.assert_allclose(table.p_flat + table.p_house, 1, atol=1e-6)
    assert ((table.label == "house") == (table.p_house > 0.5)).all()
    assert (table.label == houses().kind).mean() > 0.8


def test_batches_and_standard_input_change_nothing(cli, regression, monkeypatch):
    whole = cli("predict", regression.model, regression.table, "--keep", "id").table()
    monkeypatch.setattr(_estimator, "_MOST_BATCH_ROWS", 70)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(regression.table.read_bytes())))
    pd.testing.assert_frame_equal(cli("predict", regression.model, "-", "--keep", "id").table(), whole)


def test_kept_cells_stay_as_written_and_clashing_names_give_way(cli, regression, houses, saved):
    frame = houses(3).assign(**{"mean": ["1.50", "NA", ""], "input_mean": "x", "a,b": 'say "hi", twice'})
    run = cli("predict", regression.model, saved(frame), "--keep", "ID,mean,input_mean", "--keep", "a,b")
    table = run.table(dtype=str, keep_default_na=False)
    assert list(table)[:5] == ["id", "input_input_mean", "input_mean", "a,b", "mean"]
    assert (
        table.iloc[:, :4].to_numpy().tolist()
        == frame[["id", "mean", "input_mean", "a,b"]].to_numpy().tolist()
    )
    assert "'mean' is called 'input_input_mean'" in run.err


def test_an_unseen_category_is_reported_predicted_and_flagged(cli, regression, houses, saved):
    run = cli("predict", regression.model, saved(houses(2).assign(town=["east", " North"], area=80)))
    assert "'east' (1 row)" in run.err
    assert run.table().unfamiliar.tolist() == [True, False]
    assert run.table().notna().all(axis=None)


def test_only_text_that_would_start_a_formula_is_marked():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "-A1"]
    harmless = ["-2.5", "-1.234,5", "+3", "-1e-05", "-5%", "-", "a=b", "a;=b", "two\nlines", 'a"b', "東京"]
    written = lines([text_cells(formulas + harmless)]).decode()
    for delimiter in ",;":
        cells = [cell for (cell,) in csv.reader(io.StringIO(written, newline=""), delimiter=delimiter)]
        assert cells == [f"'{text}" for text in formulas] + harmless


def test_typed_cells_are_written_as_text():
    columns = [pd.array([-1, None], "Int64"), [b"=\xff", None], pd.to_datetime(["2024-01-31", None])]
    assert lines([text_cells(column) for column in columns]) == b"-1,'=\\xff,2024-01-31\n,,\n"


def test_labels_and_headers_cannot_start_a_formula(cli, houses, saved, tmp_path):
    frame = houses(40).assign(**{"=note": "@home"})
    labels = frame.kind.map({"flat": "=1+1", "house": "-1"})
    dither.BayesianClassifier(**QUICK).fit(frame[["area"]], labels).save(tmp_path / "model")
    table = cli("predict", tmp_path / "model", saved(frame), "--keep", "=note").table(dtype=str)
    assert list(table)[:4] == ["'=note", "label", "p_-1", "p_=1+1"]
    assert set(table.label) | set(table["'=note"]) == {"'=1+1", "-1", "'@home"}


@pytest.mark.parametrize(("centre", "spread"), [(0, 1e-30), (0, 1), (1e9, 1e-2), (-1e200, 1e195)])
def test_numbers_keep_enough_digits_at_any_scale(centre, spread):
    values = centre + spread * np.random.default_rng(0).standard_normal(100)
    cells = number_cells(values, resolving=spread).to_pylist()
    np.testing.assert_allclose([float(cell) for cell in cells], values, rtol=0, atol=1e-4 * spread)


def test_ordinary_numbers_are_short():
    assert number_cells([1 / 3, -0.0, 1234.56789]).to_pylist() == ["0.3333333", "0", "1234.568"]


def test_a_failure_halfway_leaves_the_old_output(cli, regression, tmp_path, monkeypatch):
    def full_disk(columns):
        raise OSError("No space left on device")

    out = tmp_path / "out.csv"
    assert cli("predict", regression.model, regression.table, "--out", out)[:2] == (0, "")
    before = out.read_text()
    monkeypatch.setattr(_prediction_table, "lines", full_disk)
    assert cli("predict", regression.model, regression.table, "--out", out).code == 1
    assert [path.read_text() for path in tmp_path.iterdir()] == [before]
    assert before.count("\n") == 301


def test_mistakes_are_named_and_print_no_rows(cli, regression, houses, saved, tmp_path):
    table, model, _ = regression
    module = torch.nn.Linear(1, 1)
    dither.MAP(module, num_data=1).posterior().save(tmp_path / "posterior")
    for arguments, message in [
        ([model, saved(houses().drop(columns="area"))], "lacks the column 'area'"),
        ([table, model], "The model comes first"),
        ([tmp_path / "posterior", table], "holds a posterior"),
        ([model, table, "--interval", 90], "such as 0.9"),
        ([model, table, "--keep", "aera"], "Did you mean 'area'?"),
        ([model, table, "--out", model], "is also the model"),
        ([model, table, "--out", table], "is also the table"),
        ([model, table, "--out", tmp_path / "out.xlsx"], "written as CSV"),
    ]:
        run = cli("predict", *arguments)
        assert (run.code, run.out) == (1, "")
        assert message in run.err


@pytest.mark.filterwarnings("ignore:The fit.* is no better")
def test_several_targets_get_their_own_columns(cli, houses, saved, tmp_path):
    frame, path = houses(40), tmp_path / "model"
    model = dither.BayesianRegressor(**QUICK).fit(frame[["town"]], frame[["price", "area"]])
    model.save(path)
    table = cli("predict", path, saved(frame)).table()
    assert list(table)[:-1] == [f"{target}_{name}" for target in ("price", "area") for name in REGRESSION]
    np.testing.assert_allclose(table[["price_mean", "area_mean"]], model.predict(frame), rtol=1e-6)
    assert "has 2 targets" in cli("evaluate", path, saved(frame)).err

    dither.BayesianClassifier(**QUICK).fit(frame[["area"]], frame[["kind", "town"]]).save(path)
    assert {"kind_label", "town_p_north"} < set(cli("predict", path, saved(frame)).table())


def test_a_model_fitted_on_an_array_takes_columns_by_position(cli, houses, saved, tmp_path):
    frame, path = houses(40), tmp_path / "model"
    model = dither.BayesianRegressor(**QUICK).fit(frame[["area"]].to_numpy(), frame.price.to_numpy())
    model.save(path)
    run = cli("predict", path, saved(frame[["id", "area"]]), "--keep", "id")
    np.testing.assert_allclose(run.table()["mean"], model.predict(frame[["area"]].to_numpy()), rtol=1e-6)
    assert "by position" in run.err
    assert cli("predict", path, saved(frame.rename(columns={"area": 0})), "--keep", "id").out == run.out
    assert "1 column without names, and the table has 5" in cli("predict", path, saved(frame)).err
    assert "has no name" in cli("evaluate", path, saved(frame)).err


@pytest.mark.slow
def test_a_closed_pipe_is_quiet(regression, houses, saved):
    command = [sys.executable, "-m", "dither", "predict", regression.model, saved(houses(20_000))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().startswith("mean,")
        process.stdout.close()
        assert process.stderr.read() == "Read as UTF-8 text separated by commas.\n"
