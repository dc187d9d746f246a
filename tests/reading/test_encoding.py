import datetime as dt
import json
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dither._reading._encoder import Encoder
from dither.errors import FileError, InputError

pytestmark = pytest.mark.filterwarnings("error")


def encode(train, new=None, **options):
    train = pd.DataFrame({"c": train})
    return Encoder.fit(train, **options).transform(train if new is None else pd.DataFrame({"c": new}))


@pytest.fixture(scope="module")
def mixed():
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": np.arange(60),
            "size": np.where(random.random(60) < 0.2, np.nan, random.normal(size=60)),
            "colour": random.choice(["red", "Blue", None], 60),
            "open": random.random(60) < 0.5,
            "seen": pd.date_range("2020-01-01", periods=60, freq="157h", tz="Europe/Paris"),
            "at": [dt.time(hour % 24) for hour in range(60)],
            "wait": pd.to_timedelta(random.integers(1000, size=60), "s"),
            "grade": pd.Categorical(random.integers(3, size=60)),
            7: "same",
        }
    )


def test_every_column_has_a_record_and_the_spans_tile_the_matrix(mixed):
    before = mixed.copy()
    encoder = Encoder.fit(mixed)
    values = encoder.transform(mixed).values
    assert [(c.name, c.kind, c.span.start, c.span.stop) for c in encoder.columns] == [
        ("id", "identifier", 0, 0),
        ("size", "number", 0, 2),
        ("colour", "category", 2, 5),
        ("open", "boolean", 5, 6),
        ("seen", "date", 6, 13),
        ("at", "time", 13, 18),
        ("wait", "number", 18, 19),
        ("grade", "category", 19, 22),
        ("7", "constant", 22, 22),
    ]
    assert encoder.columns[2].encoder.levels == ["Blue", "red"]
    assert (values.shape, values.dtype, values.flags.c_contiguous) == ((60, 22), np.float32, True)
    assert np.abs(values).max() < 4
    pd.testing.assert_frame_equal(mixed, before)


def test_a_row_is_encoded_alike_alone_or_among_others(mixed):
    encoder = Encoder.fit(mixed)
    alone = [encoder.transform(mixed.iloc[[row]]).values[0] for row in range(12)]
    np.testing.assert_array_equal(alone, encoder.transform(mixed).values[:12])
    assert encoder.transform(mixed.iloc[:0]).values.shape == (0, 22)


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.astype(object),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: pa.table(frame.rename(columns=str)).to_pandas(types_mapper=pd.ArrowDtype),
        lambda frame: frame.astype(str).assign(wait=frame["wait"]),
        lambda frame: frame.astype("category"),
        lambda frame: frame.iloc[:, ::-1].rename(columns=lambda name: f" {name}".upper()).assign(extra="x"),
        lambda frame: frame.drop(columns=["id", 7]),
        lambda frame: frame.assign(seen=frame["seen"].dt.tz_convert("Asia/Tokyo"), open=frame["open"] * 1),
    ],
)
def test_the_same_rows_in_another_form_are_encoded_alike(mixed, convert):
    encoder = Encoder.fit(mixed)
    other = encoder.transform(convert(mixed))
    np.testing.assert_allclose(other.values, encoder.transform(mixed).values, atol=1e-6)
    assert other.notes == []


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
def test_fitting_does_not_depend_on_the_dtypes(mixed, backend):
    assert Encoder.fit(mixed.convert_dtypes(dtype_backend=backend)) == Encoder.fit(mixed)


def test_descriptions_and_pickles_round_trip(mixed):
    encoder = Encoder.fit(mixed, na=[-200, "x"])
    assert Encoder.from_description(json.loads(json.dumps(encoder.describe(), allow_nan=False))) == encoder
    assert pickle.loads(pickle.dumps(encoder)) == encoder
    with pytest.raises(FileError, match="damaged"):
        Encoder.from_description({"columns": [{}]})


def test_a_saved_description_keeps_its_meaning():
    """Model files hold this, so it has to pass unchanged for ever."""
    measure = {
        "center": 10.0,
        "scale": 2.0,
        "knee": 6.0,
        "low": 7.0,
        "high": 13.0,
        "marks_missing": True,
        "periods": [],
        "day_first": None,
    }
    date = measure | {"center": 0.0, "scale": 86400.0, "marks_missing": False, "periods": [345600.0]}
    codings = [
        ("n", "number", 0, measure),
        ("c", "category", 2, {"levels": ["A", "b"], "rare": ["z"], "marks_missing": True}),
        ("b", "boolean", 6, {"marks_missing": False}),
        ("d", "date", 7, date),
        ("id", "identifier", 10, None),
    ]
    columns = [{"name": n, "kind": k, "reading": "", "start": s, "coding": c} for n, k, s, c in codings]
    encoder = Encoder.from_description({"na": ["-200"], "columns": columns})
    frame = pd.DataFrame(
        {
            "n": [14, -200, 24],
            "c": ["a", "Z", None],
            "b": ["yes", "no", None],
            "d": ["1970-01-02", None, None],
        }
    )
    expected = [
        [2, 0, 1, 0, 0, 0, 1, 1, 1, 0],
        [0, 1, 0, 0, 1, 0, -1, 0, 0, 0],
        [6 + np.log(2), 0, 0, 0, 0, 1, 0, 0, 0, 0],
    ]
    np.testing.assert_allclose(encoder.transform(frame).values, expected, atol=1e-6)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-300, 0), (1e300, 0), (1, 1e15), (8e307, -8e307)])
def test_numbers_are_standardised_at_any_scale(scale, offset):
    values = encode(np.array([0, 1, 2]) * scale + offset).values
    np.testing.assert_allclose(values[:, 0], [-(1.5**0.5), 0, 1.5**0.5], atol=1e-6)


FLOATS = st.lists(st.floats(allow_infinity=False), min_size=1, max_size=6)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(FLOATS, FLOATS)
def test_any_finite_numbers_give_finite_inputs_in_the_same_order(train, new):
    values = encode(train, sorted(value for value in new if value == value) or [0.0]).values
    assert np.isfinite(values).all()
    assert (np.diff(values[:, 0]) >= 0).all()


def test_decimals_are_numbers():
    assert encode([Decimal("1.234"), None, Decimal("3.234")]).values.tolist() == [[-1, 0], [0, 1], [1, 0]]


def test_a_value_missing_only_at_prediction_is_neutral_and_reported():
    encoded = encode([1, 3], [None, 3])
    assert encoded.values.tolist() == [[0], [1]]
    assert "missing in 1 row but never was in training" in encoded.notes[0]


def test_unseen_categories_are_reported_and_still_encoded():
    encoded = encode(["a", "b"], ["B ", "new", "NEW", "other"])
    assert encoded.values.tolist() == [[0, 1], [0, 0], [0, 0], [0, 0]]
    assert encoded.unseen.tolist() == [False, True, True, True]
    assert encoded.notes == [
        "Column 'c' has categories not seen in training: 'new' (2 rows), 'other' (1 row)."
    ]


def test_rare_levels_share_an_input_and_are_not_unseen():
    train = [f"c{level}" for level in range(100) for _ in range(50 if level < 20 else 5)]
    encoded = encode(train, ["c0", "c99", "new"])
    assert encoded.values.shape[1] == 21
    assert encoded.values.argmax(axis=1).tolist() == [0, 20, 20]
    assert encoded.unseen.tolist() == [False, False, True]


def test_a_level_does_not_need_its_companions_to_be_recognised():
    assert encode(["+", "-"], ["-"]).values.tolist() == [[0, 1]]
    assert encode(pd.Categorical([1, 2]), ["2", 2.0, "1.0"]).values.tolist() == [[0, 1], [0, 1], [1, 0]]


def test_training_settles_what_a_single_row_leaves_open():
    assert encode([1000, 3000], ["3,000"]).values.tolist() == [[1]]
    assert encode([1, 3], ["3,000"]).values.tolist() == [[1]]
    encoded = encode(["01/02/2024", "13/02/2024"], ["01/02/2024"])
    assert encoded.values.tolist() == [[-1]]
    assert "read day first, as in training" in encoded.notes[0]
    with pytest.raises(InputError, match="day or the month first"):
        encode(["2024-02-01", "2024-02-13"], ["01/02/2024"])


@pytest.mark.parametrize(
    ("frequency", "periods", "cycles"),
    [("D", 5, ""), ("D", 30, ", weekly"), ("W", 60, ", yearly"), ("h", 72, ", daily"), ("YS", 30, "")],
)
def test_dates_get_the_cycles_that_their_span_supports(frequency, periods, cycles):
    frame = pd.DataFrame({"c": pd.date_range("2000-01-01", periods=periods, freq=frequency)})
    assert Encoder.fit(frame).columns[0].reading.endswith(f"as trend{cycles}")


def test_with_nothing_usable_there_is_still_one_input():
    assert encode(["same"] * 2).values.tolist() == [[0], [0]]


def test_a_lone_counter_is_the_input():
    assert encode(range(50)).values.std() == pytest.approx(1)


def test_a_missing_column_is_named():
    encoder = Encoder.fit(pd.DataFrame({"weight": [1, 2], "T": [1, 2], "t": [3, 1]}))
    with pytest.raises(InputError, match=r"lacks the column 'weight'.* Did you mean 'wieght'"):
        encoder.transform(pd.DataFrame({"wieght": [1], "T": [1], "t": [1]}))
    with pytest.raises(InputError, match="lacks the column 'T'"):
        encoder.transform(pd.DataFrame({"weight": [1], "t": [1]}))
    with pytest.raises(InputError, match="2 columns called 'weight'"):
        encoder.transform(pd.DataFrame({"Weight": [1], "WEIGHT": [1], "T": [1], "t": [1]}))


def test_bad_training_tables():
    with pytest.raises(InputError, match="'oops' in row 30"):
        encode([*range(30), "oops"])
    with pytest.raises(InputError, match="infinite"):
        encode([np.inf, np.inf])
    with pytest.raises(InputError, match="Two columns are called 'a'"):
        Encoder.fit(pd.DataFrame([[1, 2]], columns=["a", "a"]))
    with pytest.raises(InputError, match="no rows"):
        encode([])
