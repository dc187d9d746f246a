"""What a column holds, judged from its cells and its name."""

import re

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from dither._reading._cells import Cells, MissingCodes, is_text, matches
from dither._reading._columns import date_column, read_numbers, read_times
from dither._reading._dates import Dates, clock_times, date_texts, numbered_dates, typed_dates
from dither._reading._labels import TRUTH, Labels
from dither._reading._names import words_of
from dither._reading._numbers import column_readings, typed_numbers, without_codes
from dither.errors import InputError

_MOST_ROWS_JUDGED = 20_000
_MOST_CODES = 20
_MOST_UNITS = 3
_ID_NAME = re.compile(r"(.* )?(id|uid|uuid|index|idx|row|rowid|rownames?)|id .*|no|nr|unnamed 0|column 1|")
_ID_NAME_IF_SORTED = re.compile(r".* (no|nr|num|number|key)|key|serial")
_DATE_NAME = re.compile(r"(.* )?(?<!to )(date|datetime|datum|fecha)( .*)?")
_AXIS_NAME = re.compile(
    r"x\d*|t|n|k|(.* )?(time|second|minute|hour|day|week|month|quarter|year|period|step|epoch|trend|cycle"
    r"|age|dose|size|depth|distance|rank|level|count)s?( .*)?"
)
_AMOUNT_NAME = re.compile(r"(.* )?(amount|price|cost|total|qty|quantity|weight|height|score|value)s?( .*)?")


def kind_of(column: pd.Series, *, na: MissingCodes = ()) -> str:
    """One of number, category, boolean, date, time, identifier, text, constant and empty.

    A column of numbers with a few stray words is "number": reading it is what names the stray cell.
    """
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.categories.dtype.kind != "M":
        return _kind_of_labels(column, na, declared=True)
    if pd.api.types.infer_dtype(column, skipna=True) == "boolean":
        return _kind_of_labels(column, na, declared=True)
    if _has_padded_codes(column, na):
        return _kind_of_labels(column, na)
    values = typed_numbers(column)
    if values is None:
        kind = "date" if typed_dates(column) is not None else _measured_kind(column, na)
        if kind is None:
            return _kind_of_labels(column, na)
        try:
            values = _measurements(column, kind, na)
        except InputError:
            return kind
    else:
        kind = "number"
        values = without_codes(values, na)
    if np.isnan(values).all():
        return "empty"
    if (values == values[0]).all() and np.isfinite(values[0]):
        return "constant"
    if kind == "number" and _numbers_the_days(column, values, na):
        return "date"
    return "identifier" if kind == "number" and _numbers_the_rows(column, values) else kind


def _measurements(column: pd.Series, kind: str, na: MissingCodes) -> np.ndarray:
    if kind == "date":
        return date_column(column, na).times.seconds
    return read_numbers(column, na=na) if kind == "number" else read_times(column, na=na)


def _judged(column: pd.Series) -> pd.Series:
    if len(column) <= _MOST_ROWS_JUDGED:
        return column
    column = column[column.notna()]
    return column.sample(min(len(column), _MOST_ROWS_JUDGED), random_state=0)


def _has_padded_codes(column: pd.Series, na: MissingCodes) -> bool:
    """02134 is a postcode, unless the column is named as a quantity, as a month or an amount may be."""
    words = words_of(column.name)
    if not is_text(column) or _AXIS_NAME.fullmatch(words) or _AMOUNT_NAME.fullmatch(words):
        return False
    cells = Cells.of(_judged(column), na)
    filled = ~cells.unmeasured()
    texts, counts = cells.texts.filter(filled), cells.counts[filled]
    padded, digits = matches(texts, r"^0\d+$"), matches(texts, r"^\d+$")
    if not padded.any() or counts[digits].sum() < counts.sum() / 2 or matches(texts, r"^-\d|\d[.,]\d").any():
        return False
    # Among numbers of all lengths, a rare 05 is a slip.
    one_width = len(pc.utf8_length(texts.filter(digits)).unique()) == 1
    return bool(one_width or counts[padded].sum() >= counts[digits].sum() / 20)


def _numbers_among(cells: Cells, filled: np.ndarray) -> np.ndarray:
    """Which values are numbers. Those with a word count only if it is a unit, as in 72 kg and unlike 12B."""
    readings = column_readings(cells)
    worded = readings.worded
    if not worded.any():
        return readings.numeric
    rows = pd.Series(cells.counts[worded]).groupby(readings.units[worded]).sum()
    spaced = matches(cells.texts.filter(worded), r"\d \D|\D \d|\d[.,]\d").mean() > 0.5
    if filled.sum() > _MOST_CODES:
        # A few units are a measurement still, and reading it says that they are mixed.
        is_unit = rows.max() >= 0.95 * rows.sum() or (spaced and len(rows) <= _MOST_UNITS)
    else:
        # So few values make a sound category, as 3G and 4G or "1 day" and "1 week" do.
        repeats = cells.counts[filled].mean() >= 2
        is_unit = len(rows) == 1 and (readings.numeric == filled).all() and (spaced or not repeats)
    return readings.numeric if is_unit else readings.numeric & ~worded


def _measured_kind(column: pd.Series, na: MissingCodes) -> str | None:
    """Number, date or time, if that is what the cells are but for a few bad ones."""
    cells = Cells.of(_judged(column), na)
    filled = ~cells.unmeasured()
    if not (filled & matches(cells.texts, r"\d")).any():
        return None
    fits = {"number": _numbers_among(cells, filled)}
    # 6 PM is no number with a unit.
    if (fits["number"] != filled).any() or matches(cells.texts, r"[ap]\.?m\.?$").any():
        dates = Dates.of(date_texts(cells)).valid
        named = dates.any() and _DATE_NAME.fullmatch(words_of(column.name))
        if named or cells.counts[dates].sum() >= cells.counts[filled].sum() / 10:
            # A spreadsheet shows a date that has lost its format as 45322.
            dates |= ~np.isnan(numbered_dates(cells.texts)) & filled
        times = ~np.isnan(clock_times(cells.texts).seconds) & filled
        fits = {"number": fits["number"] & ~times, "time": times, "date": dates}
    kind = max(fits, key=lambda name: cells.counts[fits[name]].sum())
    good, bad = cells.counts[fits[kind]], cells.counts[filled & ~fits[kind]]
    share = bad.sum() / (good.sum() + bad.sum())
    if len(good) <= _MOST_CODES:
        if kind == "number" and (filled & matches(cells.texts, r"^\d+ ?\+$")).any():
            return None
        # Codes such as 1, 2, 3, "4+" are labels, once the words are too many to be slips.
        return kind if share <= 0.01 or (bad.sum() < 10 and share <= 0.25) else None
    return kind if share <= 0.05 or (len(bad) <= min(10, len(good) / 10) and share < 0.5) else None


def _kind_of_labels(column: pd.Series, na: MissingCodes, *, declared: bool = False) -> str:
    cells = Cells.of(column, na)
    texts = cells.texts.filter(~cells.missing)
    distinct, filled = len(texts.unique()), cells.counts[~cells.missing].sum()
    # A long tail of shops or postcodes is still worth learning from if most rows share theirs with another.
    mostly_single = 2 * (cells.counts[~cells.missing] == 1).sum() > filled
    many = distinct > max(20, len(column) / 2)
    hardly_repeats = (filled >= 10 and distinct > 0.9 * filled) or (many and mostly_single)
    if hardly_repeats and not declared:
        return "text" if pc.mean(pc.count_substring(texts, " ")).as_py() >= 2 else "identifier"
    if distinct > _MOST_CODES:
        return "category"
    labels = Labels.of(column, na)
    if not labels.keys:
        return "empty"
    if labels.counts[0] == len(column):
        return "constant"
    return "boolean" if {TRUTH.get(key) for key in labels.keys} == {True, False} else "category"


def is_called_an_identifier(name: object) -> bool:
    return bool(_ID_NAME.fullmatch(words_of(name)))


def _numbers_the_days(column: pd.Series, values: np.ndarray, na: MissingCodes) -> bool:
    """20240131 and a spreadsheet's 45322 are dates only in a column that is called one."""
    if not _DATE_NAME.fullmatch(words_of(column.name)) or np.nanmin(values) < 20_000:
        return False
    try:
        date_column(column, na)
    except InputError:
        return False
    return True


def _numbers_the_rows(column: pd.Series, values: np.ndarray) -> bool:
    """Being unique or sorted is not enough, as a measurement can be both. Nor has an array identifiers."""
    if not isinstance(column.name, str) or len(values) < 10 or not (values == np.round(values)).all():
        return False
    words = words_of(column.name)
    if np.isinf(values).any() or not pd.Index(values).is_unique:
        return False
    steps = np.diff(values)
    counts_rows = bool((steps == 1).all())
    if column.index.dtype.kind in "iu":
        # Shuffled or split, a row number still keeps step with the index.
        counts_rows |= np.ptp(values - column.index.to_numpy()) == 0
    # A "heat index" is a measurement, unless it counts.
    if _ID_NAME.fullmatch(words) and (counts_rows or not words.endswith(" index")):
        return True
    if _ID_NAME_IF_SORTED.fullmatch(words) and not _AXIS_NAME.fullmatch(words):
        return counts_rows or bool((steps > 0).all())
    from_the_start = 0 <= values.min() <= 1 + len(values) / 20
    return bool(counts_rows and from_the_start and len(values) >= 20 and not _AXIS_NAME.fullmatch(words))
