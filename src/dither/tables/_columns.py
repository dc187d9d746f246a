"""What a column holds, and its cells as numbers, dates or labels."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from dither.errors import InputError
from dither.tables._cells import Cells, MissingCodes, cell_at, matches
from dither.tables._dates import DateColumn, Dates, clock_seconds, typed_dates, written_dates
from dither.tables._names import label_key, tidy
from dither.tables._numbers import Readings, typed_numbers, without_codes, written_numbers

__all__ = ["kind_of", "label_key", "read_dates", "read_labels", "read_numbers"]

_TRUTH_PAIRS = (
    *(("true", "false"), ("yes", "no"), ("y", "n"), ("t", "f")),
    *(("wahr", "falsch"), ("ja", "nein"), ("vrai", "faux"), ("oui", "non"), ("verdadero", "falso")),
)
TRUTH = {word: word == pair[0] for pair in _TRUTH_PAIRS for word in pair}
_TRUTH_OR_DIGIT = TRUTH | {"1": True, "0": False}
_PLAIN_NUMBER = re.compile(r"(-?)0*(\d+)(?:[.,](\d\d?|\d{4,}))?")

_MOST_ROWS_JUDGED = 20_000
_MOST_CODES = 20
_ID_NAME = re.compile(r"(.* )?(id|uid|uuid|index|idx|row|rowid|rownames?)|id .*|no|nr|unnamed 0|column 1|")
_ID_NAME_IF_SORTED = re.compile(r".* (no|nr|num|number|key)|key|serial")
_DATE_NAME = re.compile(r"(.* )?(?<!to )(date|datetime|datum|fecha)( .*)?")
_AXIS_NAME = re.compile(
    r"x\d*|t|n|k|(.* )?(time|second|minute|hour|day|week|month|quarter|year|period|step|epoch|trend|cycle"
    r"|age|dose|size|depth|distance|rank|level|count)s?( .*)?"
)


class Labels(NamedTuple):
    """A column's distinct labels, in the order of their keys."""

    codes: np.ndarray  # For each row, the place of its label; -1 where it is missing.
    keys: list[str]
    spellings: np.ndarray  # The commonest spelling of each.
    counts: np.ndarray

    @classmethod
    def of(cls, column: pd.Series, na: MissingCodes = (), *, signs: bool = False) -> "Labels":
        """A lone "-" is missing unless "+" occurs too, or `signs` says that it is a label."""
        cells = Cells.of(column, na)
        keys = np.array(cells.texts.to_pylist(), dtype=object)
        for at in np.flatnonzero(matches(cells.texts, r"[.,]0+$|\.$")):
            keys[at] = label_key(keys[at])
        missing = cells.missing if signs or (keys == "+").any() else cells.missing | (keys == "-")
        keys[missing] = None
        places, distinct = pd.factorize(keys, sort=True)
        commonest_first = np.argsort(-cells.counts, kind="stable")
        commonest_first = commonest_first[~missing[commonest_first]]
        chosen = commonest_first[np.unique(places[commonest_first], return_index=True)[1]]
        spellings = np.empty(len(chosen), dtype=object)
        spellings[:] = [tidy(v) if isinstance(v, str) else v for v in cells.values.take(chosen).tolist()]
        codes = cells.spread(places, -1)
        return cls(codes, distinct.tolist(), spellings, np.bincount(codes[codes >= 0]))


def known_labels(keys: Iterable[str], known: Collection[str]) -> list[str | None]:
    """For each key the known one that it means, even if another program saved it. None if there is none."""
    meanings: dict[str, str | None] = {}
    truths = {_TRUTH_OR_DIGIT.get(key) for key in known} == {True, False}

    def meaning(key: str) -> str:
        if truths and key in _TRUTH_OR_DIGIT:
            return "true" if _TRUTH_OR_DIGIT[key] else "false"
        # Spreadsheets change the decimal mark and drop zeros. With three decimals it may be thousands.
        number = _PLAIN_NUMBER.fullmatch(key)
        return f"{number[1]}{number[2]}.{(number[3] or '').rstrip('0')}" if number else key

    for key in known:
        # Where training told 1.1 from 1.10, another spelling could be either.
        meanings[meaning(key)] = None if meaning(key) in meanings else key
    return [key if key in known else meanings.get(meaning(key)) for key in keys]


def read_labels(column: pd.Series, *, na: MissingCodes = ()) -> np.ndarray:
    """The cells as objects, None where missing. Labels with one `label_key` take its commonest spelling."""
    labels = Labels.of(column, na)
    return np.append(labels.spellings, [None])[labels.codes]


def read_numbers(
    column: pd.Series, *, na: MissingCodes = (), usual: tuple[float, float] | None = None
) -> np.ndarray:
    """The cells as float64, NaN where missing. `usual`, a range of likely values, can settle 1,234."""
    values = typed_numbers(column)
    if values is None:
        values = written_numbers(Cells.of(column, na), usual)
    values = without_codes(values, na)
    if np.isinf(values).any():
        raise InputError(
            f"{cell_at(column, int(np.isinf(values).argmax()))}, which is infinite. Correct the cell, or "
            "declare it as a missing value with --na (na= in Python)."
        )
    return values


def read_dates(column: pd.Series, *, na: MissingCodes = ()) -> np.ndarray:
    """The cells as datetime64[us], NaT where missing. Times that carry a zone become UTC."""
    return (date_column(column, na).seconds * 1e6).round().astype("datetime64[us]")


def date_column(column: pd.Series, na: MissingCodes = (), day_first: bool | None = None) -> DateColumn:
    seconds = typed_dates(column)
    if seconds is None:
        return written_dates(Cells.of(column, na), day_first)
    if codes := [code for code in na if isinstance(code, str)]:
        declared = Dates.of(Cells.of(pd.Series(codes)).texts).day_first
        seconds = np.where(np.isin(seconds, declared), np.nan, seconds)
    return DateColumn(seconds)


def read_times(column: pd.Series, *, na: MissingCodes = ()) -> np.ndarray:
    """The cells as seconds since midnight, NaN where missing."""
    if column.dtype.kind == "m":
        return read_numbers(column)
    cells = Cells.of(column, na)
    seconds, blank = clock_seconds(cells.texts), cells.unmeasured()
    cells.refuse(np.isnan(seconds) & ~blank, "a time of day")
    return cells.spread(np.where(blank, np.nan, seconds), np.nan)


def kind_of(column: pd.Series, *, na: MissingCodes = ()) -> str:
    """One of number, category, boolean, date, time, identifier, text, constant and empty.

    A column of numbers with a few stray words is "number": reading it is what names the stray cell.
    """
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.categories.dtype.kind != "M":
        return _kind_of_labels(column, na, declared=True)
    if pd.api.types.infer_dtype(column, skipna=True) == "boolean":
        return _kind_of_labels(column, na, declared=True)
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
        return date_column(column, na).seconds
    return read_numbers(column, na=na) if kind == "number" else read_times(column, na=na)


def _measured_kind(column: pd.Series, na: MissingCodes) -> str | None:
    """Number, date or time, if that is what the cells are but for a few strays."""
    if len(column) > _MOST_ROWS_JUDGED:
        column = column[column.notna()]
        column = column.sample(min(len(column), _MOST_ROWS_JUDGED), random_state=0)
    cells = Cells.of(column, na)
    filled = ~cells.unmeasured()
    if not (filled & matches(cells.texts, r"\d")).any():
        return None
    fits = {"number": Readings.of(cells.texts).numeric & filled}
    if (fits["number"] != filled).any():
        fits["date"] = Dates.of(cells.texts).valid & filled
        fits["time"] = ~np.isnan(clock_seconds(cells.texts)) & filled
    kind = max(fits, key=lambda name: cells.counts[fits[name]].sum())
    good, stray = cells.counts[fits[kind]], cells.counts[filled & ~fits[kind]]
    share = stray.sum() / (good.sum() + stray.sum())
    if len(good) <= _MOST_CODES:
        if kind == "number" and (filled & matches(cells.texts, r"^\d+ ?\+$")).any():
            return None
        # Codes such as 1, 2, 3, "4+" are labels, once the words are too many to be slips.
        return kind if share <= 0.01 or (stray.sum() < 10 and share <= 0.25) else None
    return kind if share <= 0.05 or (len(stray) <= min(10, len(good) / 10) and share < 0.5) else None


def _kind_of_labels(column: pd.Series, na: MissingCodes, *, declared: bool = False) -> str:
    cells = Cells.of(column, na)
    texts = cells.texts.filter(~cells.missing)
    distinct, filled = len(texts.unique()), cells.counts[~cells.missing].sum()
    hardly_repeats = (filled >= 10 and distinct > 0.9 * filled) or distinct > max(20, len(column) / 2)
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
    return bool(_ID_NAME.fullmatch(_words(name)))


def _words(name: object) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", str(name)).lower().strip()


def _numbers_the_days(column: pd.Series, values: np.ndarray, na: MissingCodes) -> bool:
    """20240131 and a spreadsheet's 45322 are dates only in a column that is called one."""
    if not _DATE_NAME.fullmatch(_words(column.name)) or np.nanmin(values) < 20_000:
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
    words = _words(column.name)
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
