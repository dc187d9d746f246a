"""Dates and times of day as people write them. Both are held as seconds: since 1970, and since midnight."""

import contextlib
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dither.errors import InputError
from dither.tables._cells import Cells, is_text, matches
from dither.tables._numbers import Readings

# The key in `attrs` that says whether the file that a column came from puts the day before the month.
DAY_FIRST = "dither.day_first"
DAY = 86_400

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
_ZONE = r"(?: ?(?:z|utc|gmt))?(?: ?(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?"
_CLOCKS = (
    rf"(?P<hour>\d{{1,3}}):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))?(?:{_HALF_DAY})?{_ZONE}",
    r"(?P<hour>[01]?\d|2[0-4])\.(?P<minute>[0-5]\d)\.(?P<second>[0-5]\d)",
    rf"(?P<hour>0?\d|1[0-2]){_HALF_DAY}",
)
_SERIAL_OF_1970 = 25_569


class Dates(NamedTuple):
    """Each text's seconds if 01/02 is in February, and if it is in January. NaN where it is no date."""

    day_first: np.ndarray
    month_first: np.ndarray

    @classmethod
    def of(cls, texts: pa.Array) -> "Dates":
        fields = _fields(texts, _DAY_AND_MONTH)
        swapped = fields.rename(columns={"day": "month", "month": "day"})
        dates = cls(np.full(len(texts), np.nan), np.full(len(texts), np.nan))
        dates.day_first[fields.index] = _seconds(fields)
        dates.month_first[fields.index] = _seconds(swapped)
        for shape in _SHAPES:
            if dates.valid.all():
                break
            fields = _fields(texts, shape)
            dates.day_first[fields.index] = dates.month_first[fields.index] = _seconds(fields)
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
    seconds: np.ndarray
    day_first: bool | None = None  # None where the spelling has no order to choose.
    assumed: bool = False  # Whether the order came from the caller, for want of evidence.


def typed_dates(column: pd.Series) -> np.ndarray | None:
    """The column's seconds if it has a date type or is plain ISO 8601. Zoned times become UTC."""
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    if isinstance(column.dtype, pd.CategoricalDtype) or not (column.dtype.kind == "M" or is_text(column)):
        return None
    with contextlib.suppress(pa.ArrowException, UnicodeError):
        for part in (column.iloc[:50], column):
            stamps = pa.array(part, from_pandas=True)
            stamps = pc.cast(stamps, pa.timestamp("us"), safe=column.dtype.kind != "M")
        return np.array(stamps.cast(pa.int64()).cast(pa.float64(), safe=False), dtype=np.float64) / 1e6
    return None


def written_dates(cells: Cells, day_first: bool | None = None) -> DateColumn:
    """`day_first` is the order to fall back on when nothing in the column or its file shows one."""
    dates, blank = Dates.of(cells.texts), cells.unmeasured()
    dates = Dates(*(np.where(blank, np.nan, reading) for reading in dates))
    orders = dates.orders()
    if len(orders) > 1:
        rarer = min(orders.values(), key=lambda texts: cells.counts[texts].sum())
        raise InputError(
            f"{cells.first(rarer)}, with day and month in the other order than its other dates. "
            "Write the dates as YYYY-MM-DD."
        )
    order, assumed = next(iter(orders), None), False
    if order is None and dates.ambiguous.any():
        order = cells.column.attrs.get(DAY_FIRST)
        if order is None:
            order, assumed = day_first, True
        if order is None:
            raise InputError(
                f"{cells.first(dates.ambiguous)}, which could have the day or the month first, and no "
                "other date settles it. Write the dates as YYYY-MM-DD, or save the table as xlsx."
            )
    seconds = dates.day_first if order else dates.month_first
    if (~dates.valid & ~blank).any():
        seconds = np.where(dates.valid | blank, seconds, _numbered_dates(cells.texts))
    cells.refuse(np.isnan(seconds) & ~blank, "a date")
    return DateColumn(cells.spread(seconds, np.nan), order, assumed)


def clock_seconds(texts: pa.Array) -> np.ndarray:
    """Seconds since midnight, in UTC if a zone is given. NaN for a text that is no time."""
    seconds = np.full(len(texts), np.nan)
    for shape in _CLOCKS:
        fields = _fields(texts, shape)
        hour = _number(fields, "hour")
        if "half" in fields:
            half = fields["half"].to_numpy()
            hour = np.where((half == "") | (hour > 12), hour, hour % 12 + 12 * (half == "p"))
        zone = 3600 * _number(fields, "zone_hour") + 60 * _number(fields, "zone_minute")
        if "sign" in fields:
            zone = np.where(fields["sign"] == "-", -zone, zone)
        seconds[fields.index] = (
            3600 * hour + 60 * _number(fields, "minute") + _number(fields, "second") - zone
        )
    return seconds


def _numbered_dates(texts: pa.Array) -> np.ndarray:
    """20240131 and a spreadsheet's 45322. Only a column known to hold dates is read in this way."""
    serial = Readings.of(texts).point
    seconds = np.where((serial > 10_000) & (serial < 80_000), (serial - _SERIAL_OF_1970) * DAY, np.nan)
    fields = _fields(texts, _COMPACT)
    seconds[fields.index] = _seconds(fields)
    return seconds.round()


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


def _seconds(fields: pd.DataFrame) -> np.ndarray:
    if fields.empty:
        return np.empty(0)
    year, month, day = (_number(fields, name, 1).astype(np.int64) for name in ("year", "month", "day"))
    # The POSIX rule for two-digit years, which does not change with today's date.
    year += np.select([year < 69, year < 100], [2000, 1900], 0)
    months = (12 * (year - 1970) + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1)
    real = (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    seconds = np.where(real, days.astype(np.int64) * float(DAY), np.nan)
    if "clock" in fields:
        codes, clocks = fields["clock"].array.factorize()
        seconds += np.where(clocks == "", 0, clock_seconds(pa.array(clocks.tolist(), pa.string())))[codes]
    return seconds
