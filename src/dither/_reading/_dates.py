"""Dates and times of day as people write them. Both are held as seconds: since 1970, and since midnight."""

import contextlib
import datetime
import re
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dither._reading._cells import Cells, is_text, matches
from dither._reading._conventions import DAY_FIRST, Conventions
from dither._reading._names import words_of
from dither._reading._numbers import Readings
from dither._reading._zones import Times
from dither.errors import InputError

DAY = 86_400
# A two-digit year is one of the hundred that end with a last year. This is the one that POSIX has.
POSIX_LAST_YEAR = 2068

_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MONTH_NUMBERS = {name[:end]: at for at, name in enumerate(_MONTHS, 1) for end in (3, 4, None)}
_NAME = rf"(?P<month>{'|'.join(_MONTH_NUMBERS)})\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_ORDINAL = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_THEN_CLOCK = r"(?:(?:t|,? | at )(?P<clock>\d.*))?"
# The only shape in which day and month can change places.
_DAY_AND_MONTH = rf"(?P<day>\d\d?)[-/](?P<month>\d\d?)[-/]{_YEAR}{_THEN_CLOCK}"
_SHAPES = (
    rf"(?P<year>\d{{4}})(?:[-/年]|\. ?)(?P<month>\d\d?)(?:[-/月]|\. ?)(?P<day>\d\d?)[.日]?{_THEN_CLOCK}",
    rf"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?(?P<year>\d{{4}}){_THEN_CLOCK}",
    # With single digits this would take in version numbers.
    rf"(?P<day>\d\d)\.(?P<month>\d\d)\.(?P<year>\d\d){_THEN_CLOCK}",
    rf"{_WEEKDAY}{_ORDINAL}\.?[- /]?{_NAME},?[- /]?{_YEAR}{_THEN_CLOCK}",
    rf"{_WEEKDAY}{_NAME}[- /]{_ORDINAL}(?:, ?|[- /]){_YEAR}{_THEN_CLOCK}",
    rf"(?P<year>\d{{4}})[- /]{_NAME}[- /](?P<day>\d\d?){_THEN_CLOCK}",
    rf"{_NAME},?[- /](?P<year>\d{{4}})",
    r"(?P<year>(?:19|20)\d\d)[-/](?P<month>\d\d)",
    r"(?P<month>\d\d?)/(?P<year>(?:19|20)\d\d)",
)
_COMPACT = r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)"
_HALF_DAY = r" ?(?P<half>[ap])\.?m\.?"
_ZONE = r"(?P<zone>(?: ?(?:z|utc|gmt))?(?: ?(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)"
_CLOCKS = (
    rf"(?P<hour>\d{{1,3}}):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))?(?:{_HALF_DAY})?{_ZONE}",
    r"(?P<hour>[01]?\d|2[0-4])\.(?P<minute>[0-5]\d)\.(?P<second>[0-5]\d)",
    rf"(?P<hour>0?\d|1[0-2]){_HALF_DAY}",
)
_SERIAL_OF_1970 = 25_569
_BIRTH_NAME = re.compile(r".*(birth|\bborn\b|\bdob\b|gebur|naissance|nacimiento).*")


class Dates(NamedTuple):
    """Each text's seconds if 01/02 is in February, and if it is in January. NaN where it is no date."""

    day_first: np.ndarray
    month_first: np.ndarray
    years: np.ndarray  # As written, so perhaps with two digits.

    @classmethod
    def of(cls, texts: pa.Array, last_year: int = POSIX_LAST_YEAR) -> "Dates":
        dates = cls(*np.full((3, len(texts)), np.nan))
        for shape in (_DAY_AND_MONTH, *_SHAPES):
            if dates.valid.all():
                break
            fields = _fields(texts, shape)
            dates.years[fields.index] = _number(fields, "year")
            dates.day_first[fields.index] = dates.month_first[fields.index] = _seconds(fields, last_year)
            if shape == _DAY_AND_MONTH:
                swapped = fields.rename(columns={"day": "month", "month": "day"})
                dates.month_first[fields.index] = _seconds(swapped, last_year)
        return dates

    @property
    def valid(self) -> np.ndarray:
        return ~(np.isnan(self.day_first) & np.isnan(self.month_first))

    @property
    def ambiguous(self) -> np.ndarray:
        return np.abs(self.day_first - self.month_first) > 0

    def orders(self) -> dict[bool, np.ndarray]:
        """Which texts need the day first (True), and which the month (False). Only orders that occur."""
        needed = {True: np.isnan(self.month_first), False: np.isnan(self.day_first)}
        return {order: fails & self.valid for order, fails in needed.items() if (fails & self.valid).any()}


class DateColumn(NamedTuple):
    times: Times
    day_first: bool | None = None  # None where the spelling has no order to choose.
    assumed: bool = False  # Whether the order came from training, for want of evidence.
    last_year: int | None = None  # None where no year has two digits.


def typed_dates(column: pd.Series) -> Times | None:
    """The column's times if it has a date type or is plain ISO 8601."""
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    if isinstance(column.dtype, pd.CategoricalDtype) or not (column.dtype.kind == "M" or is_text(column)):
        return None

    def seconds_of(stamps: pa.Array) -> np.ndarray:
        stamps = pc.cast(stamps, pa.timestamp("us"), safe=column.dtype.kind != "M")
        return np.array(stamps.cast(pa.int64()).cast(pa.float64(), safe=False), dtype=np.float64) / 1e6

    with contextlib.suppress(pa.ArrowException, UnicodeError):
        for part in (column.iloc[:50], column):
            stamps = pa.array(part, from_pandas=True)
            seconds = seconds_of(stamps)
        if not (zone := getattr(stamps.type, "tz", None)):
            return Times(seconds, np.full(len(seconds), np.nan))
        written = seconds_of(pa.array(column.dt.tz_localize(None), from_pandas=True))
        return Times(seconds, (written - seconds).round(), zone)
    return None


def written_dates(cells: Cells, day_first: bool | None = None, last_year: int | None = None) -> DateColumn:
    """`day_first` and `last_year` are training's. The order applies if nothing else shows one."""
    texts, blank = date_texts(cells), cells.unmeasured()
    dates = Dates.of(texts)
    short = np.unique(dates.years[dates.years < 100])
    last_year = last_year or _last_year(short, cells.column.name)
    if (_full_years(short, last_year) != _full_years(short, POSIX_LAST_YEAR)).any():
        dates = Dates.of(texts, last_year)
    order, assumed = _order(cells, dates, day_first)
    seconds = dates.day_first if order else dates.month_first
    if (~dates.valid & ~blank).any():
        seconds = np.where(dates.valid, seconds, numbered_dates(texts))
    cells.refuse(np.isnan(seconds) & ~blank, "a date")
    return DateColumn(_times(cells, seconds), order, assumed, last_year if len(short) else None)


def date_texts(cells: Cells) -> pa.Array:
    """Only on the user's word can a date with dots have the month first, as one with slashes can."""
    file, texts = Conventions.of(cells.column), pc.if_else(cells.unmeasured(), "", cells.texts)
    if (file.given.dates or file.trained.dates) != "month-first":
        return texts
    return pc.replace_substring_regex(
        texts, r"^(\d\d?)\. ?(\d\d?)\. ?(\d{4})|^(\d\d)\.(\d\d)\.(\d\d)$", r"\1\4/\2\5/\3\6"
    )


def written_times(cells: Cells) -> Times:
    seconds, blank = clock_seconds(cells.texts), cells.unmeasured()
    cells.refuse(np.isnan(seconds) & ~blank, "a time of day")
    return _times(cells, np.where(blank, np.nan, seconds))


def clock_seconds(texts: pa.Array) -> np.ndarray:
    """Seconds since midnight, in UTC if a zone is given. NaN for a text that is no time."""
    seconds = np.full(len(texts), np.nan)
    for shape in _CLOCKS:
        fields = _fields(texts, shape)
        hour = _number(fields, "hour")
        if "half" in fields:
            half = fields["half"].to_numpy()
            hour = np.where((half == "") | (hour > 12), hour, hour % 12 + 12 * (half == "p"))
        seconds[fields.index] = (
            3600 * hour + 60 * _number(fields, "minute") + _number(fields, "second") - _offsets(fields)
        )
    return seconds


def numbered_dates(texts: pa.Array) -> np.ndarray:
    """20240131 and a spreadsheet's 45322. Only a column known to hold dates is read in this way."""
    readings = Readings.of(texts)
    serial = readings.only(readings.units == "").under(".")
    seconds = np.where((serial > 10_000) & (serial < 80_000), (serial - _SERIAL_OF_1970) * DAY, np.nan)
    fields = _fields(texts, _COMPACT)
    seconds[fields.index] = _seconds(fields, POSIX_LAST_YEAR)
    return seconds.round()


def _order(cells: Cells, dates: Dates, trained: bool | None) -> tuple[bool | None, bool]:
    """Whether the day is first, and whether only training says so."""
    file, orders = Conventions.of(cells.column), dates.orders()
    given = DAY_FIRST.get(file.given.dates or "")
    if len(orders) > 1:
        rarer = min(orders.values(), key=lambda texts: cells.counts[texts].sum())
        raise InputError(
            f"{cells.first(rarer)}, with day and month in the other order than its other dates, which "
            "--dates cannot settle. Write the dates as YYYY-MM-DD."
        )
    shown = next(iter(orders), None)
    if not dates.ambiguous.any():
        return shown, False
    if shown is not None and given not in (None, shown):
        raise InputError(
            f"{cells.first(orders[shown])}, which does not fit --dates {file.given.dates}. Leave the option "
            "out, or correct the cell."
        )
    for at, order in enumerate(
        (shown, given, file.day_first, trained, DAY_FIRST.get(file.trained.dates or ""))
    ):
        if order is not None:
            return order, at > 2
    raise InputError(
        f"{cells.first(dates.ambiguous)}, which could have the day or the month first, and no other date "
        "settles it. Give --dates day-first or --dates month-first. In Python, use pandas.to_datetime."
    )


def _last_year(short: np.ndarray, name: object) -> int:
    """Two-digit years are in the past, but for those that carry on from the present, as due dates do."""
    last = now = datetime.date.today().year
    if _BIRTH_NAME.fullmatch(words_of(name)):
        return now
    for year in np.sort(_full_years(short, now + 100)):
        last = int(year) if year <= last + 10 else last
    # Years that go on for longer are a lifetime's, and began a century ago.
    return last if last <= now + 40 else now


def _full_years(years: np.ndarray, last_year: int) -> np.ndarray:
    return np.where(years < 100, last_year - (last_year - years) % 100, years)


def _times(cells: Cells, seconds: np.ndarray) -> Times:
    """From the seconds of each distinct value."""
    offsets = np.full(len(seconds), np.nan)
    if matches(cells.texts, r":.*[-+zt]").any():
        fields = _fields(cells.texts, f"[^:]*?{_CLOCKS[0]}")
        offsets[fields.index] = np.where(fields["zone"] == "", np.nan, _offsets(fields))
    offsets[np.isnan(seconds)] = np.nan
    return Times(cells.spread(seconds, np.nan), cells.spread(offsets, np.nan))


def _offsets(fields: pd.DataFrame) -> np.ndarray:
    size = 3600 * _number(fields, "zone_hour") + 60 * _number(fields, "zone_minute")
    return np.where(fields["sign"] == "-", -size, size) if "sign" in fields else size


def _fields(texts: pa.Array, shape: str) -> pd.DataFrame:
    """The named groups of the texts that have this shape, indexed by their places."""
    pattern = f"^(?:{shape})$"
    places = np.flatnonzero(matches(texts, pattern))
    groups = pa.Table.from_struct_array(pc.extract_regex(texts.take(places), pattern))
    return groups.to_pandas(types_mapper=pd.ArrowDtype).set_axis(places)


def _number(fields: pd.DataFrame, name: str, default: int = 0) -> np.ndarray:
    if name not in fields or fields.empty:
        return np.full(len(fields), float(default))
    codes, texts = fields[name].array.factorize()
    return np.array([float(_MONTH_NUMBERS.get(text, text or default)) for text in texts.tolist()])[codes]


def _seconds(fields: pd.DataFrame, last_year: int) -> np.ndarray:
    if fields.empty:
        return np.empty(0)
    year, month, day = (_number(fields, name, 1).astype(np.int64) for name in ("year", "month", "day"))
    year = _full_years(year, last_year)
    months = (12 * (year - 1970) + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1)
    real = (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    seconds = np.where(real, days.astype(np.int64) * float(DAY), np.nan)
    if "clock" in fields:
        codes, clocks = fields["clock"].array.factorize()
        seconds += np.where(clocks == "", 0, clock_seconds(pa.array(clocks.tolist(), pa.string())))[codes]
    return seconds
