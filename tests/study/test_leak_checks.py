import shlex

import numpy as np
import pandas as pd
import pytest
from reading.labels import read_labels

from dither._reading._columns import read_numbers
from dither._reading._files._table import read_table
from dither._study._leak_checks import leaks
from dither._study._outliers import missing_codes

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def frame(random):
    return pd.DataFrame(random.uniform(1, 10, (300, 3)).round(2), columns=["a", "b", "unit price"])


def dropped(frame, target, classification=False):
    warnings = leaks(frame, np.asarray(target), classification=classification)
    return [warning.rpartition("--drop ")[2].removesuffix(".") for warning in warnings]


@pytest.mark.parametrize(("code", "rows"), [(-200, 20), (-999, 1), (9999, 3), (99, 5), (-1, 40), (999.9, 2)])
def test_codes_are_found_until_they_are_declared(frame, code, rows):
    frame.loc[: rows - 1, ["a", "b"]] = code
    (warning,) = missing_codes(frame)
    assert f"in 'a', 'b' ({2 * rows} cells). If it is one, declare it with --na {code}," in warning
    assert missing_codes(frame, na=[str(code)]) == []


def test_honest_extremes_are_not_codes(random):
    honest = {
        "percent": random.integers(0, 100, 1000),
        "sign": random.choice([-1, 0, 1], 1000),
        "change": random.integers(-1, 30, 1000),
        "clipped": random.normal(0, 150, 1000).round().clip(-200, None),
        "cosine": np.cos(np.arange(1000) * np.pi / 6),
        "price": random.choice([199, 299, 499, 699, 999], 1000),
        "word": "-999 or so",
    }
    assert missing_codes(pd.DataFrame(honest)) == []


def test_the_advice_can_be_typed_as_it_is_given():
    frame = pd.DataFrame(np.random.default_rng(0).random((100, 2)), columns=["net, $", "buyer's fee"])
    (warning,) = leaks(frame, frame.sum(axis=1).to_numpy(), classification=False)
    typed = shlex.split(warning[warning.index("--drop") : -1])
    assert typed == ["--drop", "net, $", "--drop", "buyer's fee"]


def test_formulas(frame):
    assert dropped(frame, frame["a"] - 2 * frame["b"]) == ["a,b"]
    assert dropped(frame, frame["a"] * frame["unit price"]) == ["'a,unit price'"]
    assert dropped(frame, np.exp(frame["b"])) == ["b"]


def test_a_formula_shows_through_missing_values(frame):
    target = frame["a"] + frame["b"]
    frame.loc[:20, "a"], target[280:] = np.nan, np.nan
    assert dropped(frame, target) == ["a,b"]


def test_classes_given_away(frame, random):
    sick = frame["a"] > 6
    frame["ward"] = np.where(sick, random.choice(["w1", "w2"], 300), random.choice(["home", "work"], 300))
    frame["dose"] = frame["b"].where(sick & (random.random(300) < 0.5))
    assert dropped(frame, sick, classification=True) == ["a", "ward", "dose"]


def test_strong_but_honest_predictors_pass(frame, random):
    noise = random.normal(size=300)
    frame["gappy"] = frame["b"].where(random.random(300) < 0.5)
    frame["group"] = [f"g{value:.0f}" for value in frame["a"]]
    assert dropped(frame, frame["a"] + 0.2 * noise) == []
    assert dropped(frame, frame["a"] + frame["b"] + 0.05 * noise) == []
    assert dropped(frame, frame["a"] + 0.5 * noise > 5, classification=True) == []


def test_neither_a_sorted_target_nor_a_wide_table_is_a_leak(random):
    wide = pd.DataFrame(random.integers(2, size=(60, 80)))
    assert dropped(wide, np.arange(60) < 30, classification=True) == []
    assert dropped(wide, random.normal(size=60)) == []


@pytest.mark.parametrize(
    ("name", "target", "classification", "expected"),
    [
        ("titanic3", "survived", True, ["boat", "body"]),
        ("day", "cnt", False, ["casual,registered"]),
        ("penguins", "species", True, []),
        ("bank", "y", True, []),
        ("winequality-white", "quality", False, []),
    ],
)
def test_real_leaks(data_dir, name, target, classification, expected):
    frame = read_table(data_dir / "tables" / f"{name}.csv").frame
    values = (read_labels if classification else read_numbers)(frame[target])
    assert dropped(frame.drop(columns=target), values, classification) == expected
