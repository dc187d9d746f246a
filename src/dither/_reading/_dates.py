"""Dates and times of day as people write them. Both are held as seconds: since 1970, and since midnight.

pandas' `guess_datetime_format` finds no format for 1/31/24 or 1/31/2024 6:30 PM, and before version 3 its
`to_datetime` refuses 31/12/9999. So a table of patterns finds the fields, and NumPy has the calendar.
"""

import collections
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
# What a field stands for if it is not in digits.
_WORDS = _MONTH_NUMBERS | {"a": 0, "p": 12, "+": 1, "-": -1, "z": 0, "utc": 0, "gmt": 0, "": np.nan}
_NAME = rf"(?P<month>{'|'.join(_MONTH_NUMBERS)})\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_ORDINAL = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_DAYS = (
    # The only pattern in which day and month can change places.
    rf"(?P<left>\d\d?)[-/](?P<right>\d\d?)[-/]{_YEAR}",
    r"(?P<year>\d{4})(?:[-/年]|\. ?)(?P<month>\d\d?)(?:[-/月]|\. ?)(?P<day>\d\d?)[.日]?",
    r"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?(?P<year>\d{4})",
    # With single digits this would take in version numbers.
    r"(?P<day>\d\d)\.(?P<month>\d\d)\.(?P<year>\d\d)",
    rf"{_WEEKDAY}{_ORDINAL}\.?[- /]?{_NAME},?[- /]?{_YEAR}",
    rf"{_WEEKDAY}{_NAME}[- /]{_ORDINAL}(?:, ?|[- /]){_YEAR}",
    rf"(?P<year>\d{{4}})[- /]{_NAME}[- /](?P<day>\d\d?)",
    rf"{_NAME},?[- /](?P<year>\d{{4}})",
    r"(?P<year>(?:19|20)\d\d)[-/](?P<month>\d\d)",
    r"(?P<month>\d\d?)/(?P<year>(?:19|20)\d\d)",
)
_COMPACT = r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)"
_HALF_DAY = r" ?(?P<half>[ap])\.?m\.?"
_ZONE = r"(?: ?(?P<utc>z|utc|gmt))?(?: ?(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?"
_CLOCKS = (
    rf"(?P<hour>\d{{1,3}}):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))?(?:{_HALF_DAY})?{_ZONE}",
    r"(?P<hour>[01]?\d|2[0-4])\.(?P<minute>[0-5]\d)\.(?P<second>[0-5]\d)",
    rf"(?P<hour>0?\d|1[0-2]){_HALF_DAY}",
)
_DAY_THEN_CLOCK = r"(?P<day>.*?)(?:t|,? | at )(?P<clock>\d+(?::.*|\.\d\d\.\d\d| ?[ap]\.?m\.?))"
_SERIAL_OF_1970 = 25_569
_BIRTH_NAME = re.compile(r".*(birth|\bborn\b|\bdob\b|gebur|naissance|nacimiento).*")


class Dates(NamedTuple):
    """Each text's seconds if 01/02 is in February, and if it is in January. NaN where it is no date."""

    day_first: np.ndarray
    month_first: np.ndarray
    years: np.ndarray  # As written, so perhaps with two digits.
    offsets: np.ndarray  # From UTC, as in `Times`.

    @classmethod
    def of(cls, texts: pa.Array, last_year: int = POSIX_LAST_YEAR) -> "Dates":
        # Apart, days and clocks each repeat, however many different moments they make.
        days, clocks = _groups(texts, _DAY_THEN_CLOCK).values()
        day, clock = _fields(pc.coalesce(days, texts), *_DAYS), clock_times(clocks.fill_null("0:00"))
        # A month has no time of day.
        dayless = np.isnan(day["day"]) & np.isnan(day["left"]) & np.asarray(clocks.is_valid())
        years = np.where(dayless, np.nan, _full_years(day["year"], last_year))
        day_first, month_first = (
            _midnights(years, np.fmax(day["month"], day[month]), np.fmax(day["day"], day[other]))
            for other, month in (("left", "right"), ("right", "left"))
        )
        return cls(day_first + clock.seconds, month_first + clock.seconds, day["year"], clock.offsets)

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
    times = Times(cells.spread(seconds, np.nan), cells.spread(dates.offsets, np.nan))
    return DateColumn(times, order, assumed, last_year if len(short) else None)


def date_texts(cells: Cells) -> pa.Array:
    """Only on the user's word can a date with dots have the month first, as one with slashes can."""
    file, texts = Conventions.of(cells.column), pc.if_else(cells.unmeasured(), "", cells.texts)
    if (file.given.dates or file.trained.dates) != "month-first":
        return texts
    return pc.replace_substring_regex(
        texts, r"^(\d\d?)\. ?(\d\d?)\. ?(\d{4})|^(\d\d)\.(\d\d)\.(\d\d)$", r"\1\4/\2\5/\3\6"
    )


def written_times(cells: Cells) -> Times:
    blank = cells.unmeasured()
    seconds, offsets, _ = clock_times(pc.if_else(blank, "", cells.texts))
    cells.refuse(np.isnan(seconds) & ~blank, "a time of day")
    return Times(cells.spread(seconds, np.nan), cells.spread(offsets, np.nan))


def clock_times(texts: pa.Array) -> Times:
    """Seconds since midnight, in UTC if a zone is given. NaN for a text that is no time."""
    clock = _fields(texts, *_CLOCKS)
    hour, half, sign = clock["hour"], clock["half"], clock["sign"]
    hour = np.where(np.isnan(half) | (hour > 12), hour, hour % 12 + half)
    minute, second, zone_minute = (np.nan_to_num(clock[name]) for name in ("minute", "second", "zone_minute"))
    offsets = np.where(np.isnan(sign), clock["utc"], sign * (3600 * clock["zone_hour"] + 60 * zone_minute))
    return Times(3600 * hour + 60 * minute + second - np.nan_to_num(offsets), offsets)


def numbered_dates(texts: pa.Array) -> np.ndarray:
    """20240131 and a spreadsheet's 45322. Only a column known to hold dates is read in this way."""
    readings = Readings.of(texts)
    serial = readings.only(readings.units == "").under(".")
    seconds = np.where((serial > 10_000) & (serial < 80_000), (serial - _SERIAL_OF_1970) * DAY, np.nan)
    compact = _fields(texts, _COMPACT)
    return np.fmax(seconds.round(), _midnights(compact["year"], compact["month"], compact["day"]))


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


def _groups(texts: pa.Array, pattern: str) -> dict[str, pa.Array]:
    """Each named group of the pattern, null in the texts that do not fit it."""
    whole = f"^(?:{pattern})$"
    # Extracting is several times as slow as matching, even where it fails.
    found = pc.extract_regex(pc.if_else(matches(texts, whole), texts, None), whole)
    return {group.name: words for group, words in zip(found.type, found.flatten(), strict=True)}


def _fields(texts: pa.Array, *patterns: str) -> dict[str, np.ndarray]:
    """Each named group as a number for each text, or NaN. No text may fit two of the patterns."""
    distinct = texts.dictionary_encode()
    fields: dict[str, np.ndarray] = collections.defaultdict(lambda: np.full(len(texts), np.nan))
    for pattern in patterns:
        for name, found in _groups(distinct.dictionary, pattern).items():
            if found.null_count < len(found):
                words = found.fill_null("").dictionary_encode()
                numbers = np.array([_WORDS.get(word, word) for word in words.dictionary.to_pylist()], float)
                fields[name] = np.fmax(fields[name], numbers[words.indices][distinct.indices])
    return fields


def _midnights(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    """The seconds at which each day begins, or NaN if there is no such day. With none given it is the 1st."""
    months = np.nan_to_num(12 * (year - 1970) + month - 1).astype(np.int64).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + np.nan_to_num(day - 1).astype(np.int64)
    real = (year >= 0) & (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    return np.where(real, days.astype(np.int64) * float(DAY), np.nan)
