"""Each public table goes from `fit` to `predict` and `evaluate` as its publisher saved it."""

import json

import numpy as np
import pytest

pytestmark = pytest.mark.slow

# The file, the target, further options, its rows, and something that `fit` must say.
CASES = [
    ("penguins.csv", "body_mass_g", [], 344, "Skipped 2 rows"),
    ("penguins_raw.csv", "Species", [], 344, "classification into 3 classes"),
    ("titanic3.csv", "survived", [], 1309, "--drop boat"),
    ("winequality-white.csv", "quality", [], 4898, "by regression"),
    ("day.csv", "cnt", ["--time", "dteday"], 731, "'registered'"),
    ("bank.csv", "y", [], 4521, "classification into 2 classes"),
    ("AirQualityUCI.csv", "CO(GT)", [], 9357, "--na -200"),
    ("AirQualityUCI.csv", "CO(GT)", ["--na", "-200", "--time", "Date"], 9357, "Skipped 1,683 rows"),
]


def test_no_table_is_left_out(data_dir):
    assert {path.name for path in (data_dir / "tables").iterdir()} == {case[0] for case in CASES}


@pytest.mark.parametrize(("name", "target", "options", "rows", "said"), CASES)
def test_a_table_goes_from_fit_to_predict(cli, data_dir, tmp_path, name, target, options, rows, said):
    table, model, report = data_dir / "tables" / name, tmp_path / "model", tmp_path / "report.html"
    run = cli("fit", table, "--target", target, "--out", model, "--report", report, "--effort", 0.1, *options)
    assert run.code == 0, run.err
    assert said in run.err
    assert report.read_text("utf-8").count("<img") >= 5

    predictions = cli("predict", model, table).table()
    assert len(predictions) == rows
    assert np.isfinite(predictions.select_dtypes("number")).all(axis=None)
    scores = json.loads(cli("evaluate", model, table, "--json").out)
    loss = "crps" if scores["task"] == "regression" else "nll"
    assert scores[loss] < scores["baselines"]["constant"][loss]
