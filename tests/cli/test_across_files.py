"""A table reads the same in part as in whole, and in another file's spellings as in training's."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from dither._reading._columns import read_numbers
from dither._reading._encoder import Encoder
from dither._reading._files._table import read_table
from dither._reading._kinds import kind_of
from dither._reading._labels import known_labels
from dither._study._outliers import missing_codes, wild_target
from dither._study.scoring._effects import _grid


def test_categories_are_spread_only_for_the_rows_asked_for():
    rows = np.arange(100_000)
    frame = pd.DataFrame(
        {"a": pd.Categorical(rows % 60), "x": rows % 2 * 2.0, "b": pd.Categorical(rows % 50)}
    )
    encoder = Encoder.fit(frame)
    tracemalloc.start()
    values = encoder.transform(frame).rows(slice(61, 62))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(frame) * encoder.width  # A quarter of the whole, in float32.
    a, _, b = encoder.columns
    assert np.flatnonzero(values).tolist() == [
        a.encoder.levels.index("1"),
        60,
        61 + b.encoder.levels.index("11"),
    ]
    assert values.sum() == 3


def test_the_trial_reads_dates_as_the_whole_table_does(fit, houses):
    frame = houses(200)
    frame["sold"] = [f"01/{1 + row // 17:02}/2024" for row in range(199)] + ["01/13/2024"]
    frame["built"] = [f"{1 + row % 12:02}/01/2020" for row in range(199)] + ["13/01/2020"]
    run = fit(frame, "price", "--time", "sold").run
    assert run.code == 0, run.err
    assert "from '01/10/2024' on" in run.out or "from '01/11/2024' on" in run.out


@pytest.mark.parametrize(
    ("keys", "known", "meant"),
    [
        (["1,5", "1.50", "7", "2"], ["1.5", "007", "3+"], ["1.5", "1.5", "007", None]),
        (["true", "0", "maybe"], ["yes", "no"], ["yes", "no", None]),
        (["1,1", "1.10"], ["1.1", "1.10"], [None, "1.10"]),
        (["true", "1,500"], ["0", "1", "1.5"], [None, None]),
    ],
)
def test_labels_are_found_in_other_spellings(keys, known, meant):
    assert known_labels(keys, known) == meant


def test_inputs_come_back_in_a_spreadsheets_spellings():
    train = pd.DataFrame({"rooms": ["1", "1.5", "3+", "1"], "lift": ["0", "1", "1", "0"]})
    encoder = Encoder.fit(train)
    found = encoder.transform(pd.DataFrame({"rooms": ["1,5", "3+"], "lift": ["TRUE", "FALSE"]}))
    assert found.values.tolist() == [[0, 1, 0, 1], [0, 0, 1, -1]]
    assert not found.notes


def test_evaluate_matches_the_targets_spellings_or_says_that_it_cannot(cli, fit, houses, tmp_path):
    frame = houses().drop(columns="price")
    house = frame.kind == "house"
    done = fit(frame.assign(kind=np.where(house, "yes", "no")), "kind")
    frame.assign(kind=house).to_csv(tmp_path / "truths.csv", index=False)
    frame.to_csv(tmp_path / "words.csv", index=False)
    same, other = (
        json.loads(cli("evaluate", done.model, path, "--json").out)
        for path in (done.table, tmp_path / "truths.csv")
    )
    assert other == same and same["accuracy"] > 0.8
    run = cli("evaluate", done.model, tmp_path / "words.csv")
    assert run.code == 1 and "holds 'flat', 'house', and the model's classes are 'no', 'yes'" in run.err


def test_a_first_row_without_figures_is_not_taken_for_units(tmp_path):
    (tmp_path / "t.csv").write_text("area,tax,town\nXX,XX,north\n50,900,north\n60,1000,south\n")
    assert read_table(tmp_path / "t.csv").frame.area.tolist() == ["XX", "50", "60"]


def test_a_point_in_a_label_does_not_undo_a_workbooks_decimal_commas(tmp_path):
    cells = {"area": ["10,5", "20,5"], "tax": ["1.234", "5.678"], "size": ["1.5", "big"], "x": [1.125, 2.375]}
    pd.DataFrame(cells).to_excel(tmp_path / "t.xlsx", index=False)
    frame = read_table(tmp_path / "t.xlsx").frame
    assert read_numbers(frame.tax).tolist() == [1234, 5678]
    assert read_numbers(frame.x).tolist() == [1.125, 2.375]


def test_an_open_ended_code_makes_a_category_however_rare():
    assert kind_of(pd.Series(["1", "2"] * 20 + ["3+"])) == "category"


def test_a_wild_target_is_named_with_its_line(fit, houses):
    frame = houses()
    frame.loc[7, "price"] = 2.5e7
    assert "Column 'price' has '25000000.0' on line 9, far from" in fit(frame, "price").run.err
    skewed = np.random.default_rng(0).lognormal(0, 2, 5000)
    assert wild_target(pd.Series(skewed), skewed) == []


def test_a_code_is_suspected_when_it_is_the_only_negative_value():
    (warning,) = missing_codes(pd.DataFrame({"price": [-999, *range(700, 3500, 14)]}))
    assert warning.startswith("-999 looks like a code")


def test_pooled_levels_have_one_effect():
    cells = pd.Series(["a", "b"] * 30 + [f"rare {at}" for at in range(15)], name="cabin")
    (column,) = Encoder.fit(cells.to_frame()).columns
    assert _grid(cells, column, ())[0].tolist() == ["a", "b", "(rare ones)"]
