"""Units, codes, years and zones as people type them, in training and afterwards."""

import dataclasses
import datetime as dt

import numpy as np
import pandas as pd
import pytest
from reading.labels import read_labels

from dither._estimators._inputs._frames import as_frame, lined_up
from dither._reading._columns import as_dates, read_dates, read_numbers
from dither._reading._encoder import Encoder
from dither._reading._kinds import kind_of
from dither.errors import DitherWarning, InputError

AMOUNTS = np.arange(20, 80) + 0.25
NOW = dt.date.today().year


def column(values, name="c"):
    return pd.Series(values, name=name)


def later(train, new):
    """What a model that was trained on one column makes of another: the values, and its notes."""
    (fitted,) = Encoder.fit(column(train).to_frame()).columns
    return fitted.encoder.read(column(new), fitted.kind, ())


def years(seconds):
    return pd.to_datetime(seconds, unit="s").year.tolist()


@pytest.mark.parametrize(
    "form", ["{} lb", "{}cm", "{} CHF", "SEK {}", "{} m²", "{} °C", "{} km/h", "${} USD"]
)
@pytest.mark.parametrize("rows", [5, 60])
def test_a_unit_is_left_off(form, rows):
    cells = column([form.format(amount) for amount in AMOUNTS[:rows]])
    assert kind_of(cells) == "number"
    assert read_numbers(cells).tolist() == AMOUNTS[:rows].tolist()


@pytest.mark.parametrize(
    ("texts", "numbers"),
    [
        (["1 year", "2 years", "3 Years", "4"], [1, 2, 3, 4]),
        (["1.234,5 EUR", "€7", "(2,5) EUR", "3- EUR"], [1234.5, 7, -2.5, -3]),
        (["1e2", "2e3", "1 000", "3e-2"], [100, 2000, 1000, 0.03]),
        (["1e2 kg", "5 kg"], [100, 5]),
    ],
)
def test_spellings_of_one_unit(texts, numbers):
    assert read_numbers(column(texts)).tolist() == numbers


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([*(f"{amount} kg" for amount in AMOUNTS), "900 g"], "'900 g' in row 60, in another unit"),
        ([*map(str, AMOUNTS), "12k"], "'12k' in row 60, which is not a number.*--na.*--category"),
    ],
)
def test_an_odd_unit_is_named(texts, message):
    with pytest.raises(InputError, match=message):
        Encoder.fit(column(texts).to_frame())


@pytest.mark.parametrize(
    ("kind", "cells"),
    [
        ("category", column(["3G", "4G", "5G"] * 9)),
        ("category", column(["1 day", "1 week", "2 weeks"] * 9)),
        ("category", column([*["1 bedroom", "2 bedrooms"] * 20, "studio"])),
        ("category", column([f"{row}{seat}" for row in range(9) for seat in "ABCDEF"] * 3)),
        ("time", column([f"{hour} PM" for hour in range(1, 9)])),
        ("category", column(["01067", "20095", "80331", "n/a"] * 9, "plz")),
        ("category", column(["030", "0221", "089"] * 9, 0)),
        ("identifier", column([f"{7 * row:06}" for row in range(50)], "account")),
        ("number", column([f"{1 + row % 12:02}" for row in range(50)], "month")),
        ("number", column([f"{7 * row:06}" for row in range(50)], "net_amount")),
        ("number", column([*map(str, range(200, 1, -3)), "05"])),
        ("number", column(["01.5", "02", "10.5"])),
        ("category", column([f"shop {row % 5000}" for row in range(20_000)])),
        ("category", column([f"AB{code}" for code in np.random.default_rng(0).integers(4000, size=5000)])),
        ("identifier", column([f"AB{code}" for code in np.random.default_rng(0).integers(9000, size=3000)])),
        ("number", column([*map(str, range(40_000, 41_000, 10)), "2024-01-31"], "salary")),
    ],
)
def test_what_only_looks_like_a_quantity(kind, cells):
    assert kind_of(cells) == kind


@pytest.mark.parametrize(
    ("train", "new", "meant", "noted"),
    [
        ([0, 50, 100], ["23%"], 23, True),
        ([0, 0.5, 1], ["23%"], 0.23, True),
        ([0, 0.5, 1], ["1%"], 0.01, True),
        ([0.8, 1, 2.5], ["120%"], 1.2, True),
        ([0.2, 0.5, 0.9], ["0.4%"], 0.4, True),
        (["0%", "50%", "100%"], [23], 0.23, True),
        (["0%", "50%", "100%"], [0.23], 0.23, False),
        (["0%", "50%", "250%"], [2.5], 2.5, False),
        (["5 kg", "9 kg"], [7], 7, False),
        ([5, 9], ["7 kg"], 7, True),
        (["€5", "€9"], ["7 EUR"], 7, False),
    ],
)
def test_later_numbers_are_read_in_trainings_unit(train, new, meant, noted):
    values, notes = later(train, new)
    assert (values.tolist(), bool(notes)) == ([pytest.approx(meant)], noted)


@pytest.mark.parametrize(
    ("train", "new"), [(["5 kg", "9 kg"], ["7 lb"]), (["$5", "$9"], ["€7"]), ([5000, 9000], ["7k"])]
)
def test_another_unit_later_is_refused(train, new):
    with pytest.raises(InputError, match=r"in training it had them.*Convert them"):
        later(train, new)


@pytest.mark.parametrize(
    ("cells", "na", "is_label"),
    [
        (["EMEA", "NA", "APAC", None], (), True),
        (["ZA", "NA", "BW"], (), True),
        (["EMEA", "NA", "APAC"], ["NA"], False),
        (["red", "NA", "blue"], (), False),
        (["YES", "NA", "NO"], (), False),
        (["M", "NA", "F"], (), False),
    ],
)
def test_na_beside_other_places_is_one(cells, na, is_label):
    assert read_labels(column(cells), na=na)[1] == ("NA" if is_label else None)


def test_training_decides_what_a_later_na_is():
    def encoded(train, new):
        return Encoder.fit(column(train * 5).to_frame()).transform(column(new).to_frame()).rows(slice(None))

    place, blank = encoded(["EU", "NA", "APAC", None], ["NA", None])
    assert place.tolist() != blank.tolist()
    missing, blank, *_ = encoded(["DE", "FR", None], ["NA", None, "DE", "FR"])
    assert missing.tolist() == blank.tolist()


@pytest.mark.parametrize("every", [2, 7])
def test_dates_that_lost_their_format(every):
    days = pd.date_range("2023-03-01", periods=90)
    serials = (days - pd.Timestamp("1899-12-30")).days
    cells = column([f"{days[at]:%d/%m/%Y}" if at % every == 0 else str(serials[at]) for at in range(90)])
    assert kind_of(cells) == "date"
    assert (read_dates(cells) == days).all()


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("c", range(NOW - 85, NOW - 58)),
        ("c", range(NOW - 95, NOW)),
        ("date_of_birth", range(NOW - 98, NOW - 70)),
        ("due", range(NOW - 3, NOW + 30)),
    ],
)
def test_two_digit_years(name, meant):
    dates = read_dates(column([f"25/03/{year % 100:02}" for year in meant], name))
    assert pd.DatetimeIndex(dates).year.tolist() == list(meant)


def test_later_two_digit_years_are_those_nearest_to_training():
    assert years(later(["1935-01-01", "1990-01-01"], ["25/03/30", "25/03/01"])[0]) == [1930, 2001]
    assert years(later(["2020-01-01", "2024-01-01"], ["25/03/50"])[0]) == [2050]


LOCAL = pd.date_range("2023-02-01", periods=200, freq="1913min", tz="Australia/Sydney")


@pytest.mark.parametrize(
    ("train", "new"),
    [
        (LOCAL, LOCAL.tz_localize(None)),
        (LOCAL, LOCAL.strftime("%d %b %Y %H:%M")),
        (LOCAL[:20].astype(str), LOCAL[:20].tz_localize(None)),
        (LOCAL.tz_localize(None), LOCAL),
        (LOCAL.tz_localize(None), LOCAL.astype(str)),
        (["08:00+02:00", "17:30+02:00"], ["08:00", "17:30"]),
    ],
)
def test_times_with_a_zone_on_one_side_only_keep_their_hour(train, new):
    values, notes = later(train, new)
    assert values.tolist() == later(train, train)[0].tolist()
    assert "zone" in notes[0]


def test_no_zone_after_several_offsets_is_refused():
    with pytest.raises(InputError, match="in row 0, with no time zone"):
        later(LOCAL.astype(str), LOCAL.tz_localize(None))


@pytest.mark.parametrize("train", [LOCAL, LOCAL.astype(str), LOCAL.tz_localize(None)])
def test_typed_dates_read_as_the_cells_that_they_came_from(train):
    values, notes = later(train, as_dates(column(train)))
    assert (values.tolist(), notes) == (later(train, train)[0].tolist(), [])


@pytest.mark.parametrize(
    ("train", "kind", "new", "meant"),
    [
        ([0, 100], "number", "23%", 0.23),
        (LOCAL, "date", "1970-01-01 01:00", 3600),
        (LOCAL.tz_localize(None), "date", "1970-01-01 01:00+01:00", 0),
        (["1935-01-01", "1990-01-01"], "date", "25/03/45", pd.Timestamp("2045-03-25").timestamp()),
    ],
)
def test_a_file_without_unit_zone_and_century_reads_as_it_always_did(train, kind, new, meant):
    encoder = Encoder.fit(column(train).to_frame()).columns[0].encoder
    saved = {k: v for k, v in dataclasses.asdict(encoder).items() if k not in ("unit", "zone", "last_year")}
    assert type(encoder)(**saved).read(column([new]), kind, ())[0].tolist() == [meant]


def test_an_array_goes_by_position_whatever_numbers_label_the_columns():
    frame = pd.DataFrame([[10, 11, 12]], columns=[1, 2, 0])
    names = ["1", "2", "0"]
    assert lined_up(as_frame(frame.to_numpy()), names, "it").rename(columns=str)["1"].item() == 10
    assert lined_up(as_frame(frame[[0, 1, 2]]), names, "it").rename(columns=str)["1"].item() == 10


def test_numbers_out_of_order_after_training_on_positions_are_reported():
    with pytest.warns(DitherWarning, match="numbered out of order"):
        assert lined_up(pd.DataFrame([[10, 11]], columns=[1, 0]), ["0", "1"], "it")[0].item() == 11


@pytest.mark.parametrize("dtype", [np.int16, np.uint8, np.float32, bool, str, object])
def test_masked_cells_are_missing(dtype):
    masked = np.ma.masked_array(np.array([[1, 0], [0, 1]]).astype(dtype), [[0, 1], [0, 0]])
    frame = as_frame(masked)
    assert frame.isna().to_numpy().tolist() == masked.mask.tolist()
    assert frame.iloc[1, 1] == masked[1, 1]
