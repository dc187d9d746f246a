import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reading.labels import read_labels

from dither._reading._columns import read_dates, read_numbers, read_times
from dither._reading._conventions import Conventions
from dither._reading._kinds import kind_of
from dither._reading._names import label_key
from dither.errors import InputError

NAN = np.nan


def column(values, name="c", **options):
    return pd.Series(values, name=name, **options)


@pytest.mark.parametrize("dtype", [object, "string[pyarrow]", "string[python]", "category"])
@pytest.mark.parametrize(
    ("texts", "numbers"),
    [
        (["1", " 2.5 ", "+3e2", "-.5"], [1, 2.5, 300, -0.5]),
        (["1,5", "1.234", "1,234", "2,5E-1"], [1.5, 1234, 1.234, 0.25]),
        (["1,234.5", "1,234", "12,34,567"], [1234.5, 1234, 1234567]),
        (["1\u202f234,5", "1'234", "1 000 000"], [1234.5, 1234, 1e6]),
        (["0,123", "1,234"], [0.123, 1.234]),
        (["−2", "(3.5)", "4.5-", "１２"], [-2, -3.5, -4.5, 12]),
        (["$1,200.50", "-$3", "$-4", "5"], [1200.5, -3, -4, 5]),
        ([" $-   ", " $1,200.50 ", "$ -"], [0, 1200.5, 0]),
        (["-   €", "3,50 €"], [0, 3.5]),
        (["12%", "0", "7,5 %"], [0.12, 0, 0.075]),
        (["1", "", "NA", "n/a", "-", "?", "None", "#DIV/0!", "NaN", None], [1, *[NAN] * 9]),
    ],
)
def test_numbers_as_people_write_them(texts, numbers, dtype):
    np.testing.assert_array_equal(read_numbers(column(texts, dtype=dtype)), numbers)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(-(10**11), 10**11), min_size=1), st.sampled_from([",.", ".,", " ,", "'."]))
def test_any_amount_in_any_convention(cents, marks):
    texts = [f"{Decimal(amount) / 100:,.2f}".translate(str.maketrans(",.", marks)) for amount in cents]
    assert read_numbers(column(texts)).tolist() == [amount / 100 for amount in cents]


@pytest.mark.parametrize("mark", ",.")
def test_many_groups_of_three_beside_plain_hundreds_are_thousands(mark):
    numbers = list(range(700, 4000, 100))
    grouped = column([f"{number:,}".replace(",", mark) for number in numbers])
    Conventions(decimal=mark).attach(grouped)
    assert read_numbers(grouped).tolist() == numbers


def test_a_whole_code_among_three_decimals_does_not_make_them_thousands():
    numbers = [-200, *(1 + step / 8 for step in range(1, 40, 2))]
    assert read_numbers(column([str(number) for number in numbers])).tolist() == numbers


def test_declared_codes_match_by_value_or_by_word():
    values = read_numbers(column(["-200,0", "1,5", "Refused", "-200"]), na=["-200", "refused"])
    np.testing.assert_array_equal(values, [NAN, 1.5, NAN, NAN])
    np.testing.assert_array_equal(read_numbers(column([-999.9, 1], dtype="float32"), na=[-999.9]), [NAN, 1])
    np.testing.assert_array_equal(read_numbers(column([np.inf, 1]), na=["inf"]), [NAN, 1])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1", "12 kg", "x"], r"Column 'c' has '12 kg' in row 1, which is not a number \(and 1 more"),
        (["1", "10²"], "not a number"),
        (["1", "0x10"], "not a number"),
        (["1", "1,2,3"], "not a number"),
        (["1", "1e999"], "in row 1, which is infinite"),
        ([1, -np.inf], "in row 1, which is infinite"),
        (["12%", "13%", "14"], "'14' in row 2, in another unit"),
        (["$1", "$2", "€3"], "'€3' in row 2, in another unit"),
        (["1.5", "2,5", "1,234"], "could be 1.234 or 1234"),
        ([1j, 2], "Complex"),
        ([[1], [2]], "holds lists"),
    ],
)
def test_what_is_not_a_number_is_named(values, message):
    with pytest.raises(InputError, match=message):
        read_numbers(column(values))


@pytest.mark.parametrize(
    "text",
    [
        *("2024-01-31", "2024/1/31", "31/01/2024", "1/31/24", "31.01.2024", "31-01-2024", "31 Jan 2024"),
        *("31-JAN-24", "January 31st, 2024", "Wed, 31 Jan 2024", "2024年1月31日", "20240131", "45322"),
    ],
)
def test_dates_as_people_write_them(text):
    assert read_dates(column([text, "n/a"])).tolist() == [dt.datetime(2024, 1, 31), None]


@pytest.mark.parametrize(
    "value",
    [
        *("2024-01-31T18:30:00", "2024-01-31 18:30", "1/31/2024 6:30 PM", "31.01.2024 18.30.00"),
        *("2024-01-31T18:30:00.000Z", "2024-02-01T00:00:00+05:30", "2024-01-31 13:30:00 -0500"),
        *(dt.datetime(2024, 1, 31, 18, 30), pd.Timestamp("2024-01-31 19:30", tz="Europe/Paris")),
    ],
)
@pytest.mark.parametrize("dtype", [None, object])
def test_times_are_kept_and_zones_become_utc(value, dtype):
    assert read_dates(column([value], dtype=dtype)).tolist() == [dt.datetime(2024, 1, 31, 18, 30)]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.dates(dt.date(1000, 1, 1), dt.date(9999, 12, 31))),
    st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%b %d %Y"]),
)
def test_one_telling_date_settles_the_rest(dates, style):
    dates = [*dates, dt.date(2024, 1, 13)]
    assert read_dates(column([date.strftime(style) for date in dates])).astype("M8[D]").tolist() == dates


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["01/01/2024", "01/02/2024"], "'01/02/2024' in row 1, which could have the day or the month first"),
        (
            ["13/01/2024", "14/01/2024", "01/15/2024"],
            "'01/15/2024' in row 2, with day and month in the other",
        ),
        (["2024-01-31", "2024-02-30"], "'2024-02-30' in row 1, which is not a date"),
    ],
)
def test_doubtful_dates_are_named(texts, message):
    with pytest.raises(InputError, match=message):
        read_dates(column(texts))


def test_a_date_can_be_declared_missing():
    dates = read_dates(column(["9999-12-31", "2024-01-31"]), na=["9999-12-31"])
    assert dates.tolist() == [None, dt.datetime(2024, 1, 31)]


def test_times_of_day():
    times = column(["18:30", "18.30.00", "6:30 pm", dt.time(18, 30), "12 AM", ""])
    np.testing.assert_array_equal(read_times(times) / 3600, [18.5, 18.5, 18.5, 18.5, 0, NAN])


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        (["male", " Male", "Male", "MALE.", "NA", "-"], ["male"] * 4 + [None] * 2),
        (["b", "B", "B"], ["B"] * 3),
        (["é", "e\u0301"], ["é", "é"]),
        (["None", "Mild", "unknown"], ["None", "Mild", "unknown"]),
        (["+", "-"], ["+", "-"]),
        (["1", "1.0", "01", "1.10", "1.1"], ["1", "1", "01", "1.10", "1.1"]),
        ([3, 1, 3], [3, 1, 3]),
        ([True, None, False], [True, None, False]),
    ],
)
def test_labels(values, labels):
    assert read_labels(column(values)).tolist() == labels


def test_a_code_has_one_key_however_it_is_typed():
    assert {label_key(code) for code in (1, 1.0, "1", " 1.0", "1,0", np.float32(1))} == {"1"}


ROWS = np.arange(100)
SHUFFLED = np.random.default_rng(0).permutation(100)


@pytest.mark.parametrize(
    ("kind", "series"),
    [
        ("number", column([0, 1, 1])),
        ("number", column([*map(str, range(50)), "oops"])),
        ("number", column([*map(str, ROWS / 7), *["<0.5"] * 20])),
        ("number", column([5, None, 5])),
        ("number", column(ROWS + 1920, "year")),
        ("number", column(ROWS, "x")),
        ("number", column(ROWS + 1, "day")),
        ("number", column(ROWS**2, "price")),
        ("number", column(SHUFFLED, "score")),
        ("number", column(SHUFFLED + 40, "heat index")),
        ("number", column(ROWS, 0)),
        ("number", column(pd.to_timedelta(ROWS, "h"))),
        ("number", column(ROWS * 3 + 45_000, "sales to date")),
        ("identifier", column(ROWS + 1, "instant")),
        ("identifier", column(ROWS + 1, "instant").iloc[SHUFFLED[:80]]),
        ("identifier", column(SHUFFLED * 7, "CustomerId")),
        ("identifier", column([f"u{row}" for row in ROWS])),
        ("text", column([f"it was {row} degrees" for row in ROWS])),
        ("category", column(["0", "1", "2", "3+"] * 20)),
        ("category", column([1, 2, 3], dtype="category")),
        ("category", column(["a", "b", "c"])),
        ("category", column(["x", None, "x"])),
        ("category", column(["1.2.10", "1.3.11"] * 3)),
        ("boolean", column(["Yes", "no", None])),
        ("boolean", column([True, None, False], dtype="boolean")),
        ("date", column(["01/02/2024", "02/02/2024"])),
        ("date", column(ROWS + 45_000, "order_date")),
        ("date", column(pd.period_range("2024-01", periods=3, freq="M"))),
        ("time", column(["18.00.00", "01.00.00", "10.10.10"])),
        ("constant", column(["a", " A"])),
        ("constant", column(["1", "1.0"])),
        ("empty", column(["", "NA", None])),
        ("empty", column([NAN, NAN])),
    ],
)
def test_kinds(kind, series):
    assert kind_of(series) == kind
