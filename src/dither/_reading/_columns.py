"""What a column holds, and its cells as numbers, dates or labels."""

import re
from collections.abc import Collection, Container, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from dither._reading._cells import Cells, MissingCodes, cell_at, declared_spellings, is_text, matches
from dither._reading._conventions import Conventions
from dither._reading._dates import (
    DateColumn,
    Dates,
    clock_times,
    date_texts,
    numbered_dates,
    typed_dates,
    written_dates,
    written_times,
)
from dither._reading._names import label_key, tidy, words_of
from dither._reading._numbers import column_readings, typed_numbers, without_codes, written_numbers
from dither._reading._units import Amounts
from dither._reading._zones import Times
from dither.errors import InputError

_TRUTH_PAIRS = (
    *(("true", "false"), ("yes", "no"), ("y", "n"), ("t", "f")),
    *(("wahr", "falsch"), ("ja", "nein"), ("vrai", "faux"), ("oui", "non"), ("verdadero", "falso")),
)
TRUTH = {word: word == pair[0] for pair in _TRUTH_PAIRS for word in pair}
_TRUTH_OR_DIGIT = TRUTH | {"1": True, "0": False}
_PLAIN_NUMBER = re.compile(r"(-?)0*(\d+)(?:[.,](\d\d?|\d{4,}))?")

_MOST_ROWS_JUDGED = 20_000
_MOST_CODES = 20
_MOST_UNITS = 3
_REGIONS = {"eu", "eur", "europe", "emea", "apac", "apj", "asia", "latam", "mea", "mena", "anz"}
_ID_NAME = re.compile(r"(.* )?(id|uid|uuid|index|idx|row|rowid|rownames?)|id .*|no|nr|unnamed 0|column 1|")
_ID_NAME_IF_SORTED = re.compile(r".* (no|nr|num|number|key)|key|serial")
_DATE_NAME = re.compile(r"(.* )?(?<!to )(date|datetime|datum|fecha)( .*)?")
_AXIS_NAME = re.compile(
    r"x\d*|t|n|k|(.* )?(time|second|minute|hour|day|week|month|quarter|year|period|step|epoch|trend|cycle"
    r"|age|dose|size|depth|distance|rank|level|count)s?( .*)?"
)
_AMOUNT_NAME = re.compile(r"(.* )?(amount|price|cost|total|qty|quantity|weight|height|score|value)s?( .*)?")


class Labels(NamedTuple):
    """A column's distinct labels, in the order of their keys."""

    codes: np.ndarray  # For each row, the place of its label; -1 where it is missing.
    keys: list[str]
    spellings: np.ndarray  # The commonest spelling of each.
    counts: np.ndarray

    @classmethod
    def of(cls, column: pd.Series, na: MissingCodes = (), *, known: Container[str] | None = None) -> "Labels":
        """A lone "-" and NA are missing, unless the other labels or training's `known` keys say not."""
        cells = Cells.of(column, na)
        keys = np.array(cells.texts.to_pylist(), dtype=object)
        for at in np.flatnonzero(matches(cells.texts, r"[.,]0+$|\.$")):
            keys[at] = label_key(keys[at])
        signs = "-" in (known or ()) or (keys == "+").any()
        missing = cells.missing if signs else cells.missing | (keys == "-")
        if (place := keys == "na").any() and "na" not in declared_spellings(na):
            is_label = _na_is_a_place(cells, place, ~missing) if known is None else "na" in known
            missing = missing & ~(place & is_label)
        keys[missing] = None
        places, distinct = pd.factorize(keys, sort=True)
        commonest_first = np.argsort(-cells.counts, kind="stable")
        commonest_first = commonest_first[~missing[commonest_first]]
        chosen = commonest_first[np.unique(places[commonest_first], return_index=True)[1]]
        spellings = np.empty(len(chosen), dtype=object)
        spellings[:] = [tidy(v) if isinstance(v, str) else v for v in cells.values.take(chosen).tolist()]
        codes = cells.spread(places, -1)
        return cls(codes, distinct.tolist(), spellings, np.bincount(codes[codes >= 0]))


def _na_is_a_place(cells: Cells, place: np.ndarray, labels: np.ndarray) -> bool:
    """North America beside EU and APAC, or Namibia among the codes of other countries."""
    if "NA" not in map(str.strip, map(str, cells.values[place])):
        return False
    keys = set(cells.texts.filter(labels).to_pylist())
    if keys & _REGIONS or Conventions.of(cells.column).na_among_numbers:
        return bool(keys & _REGIONS)
    codes = all(re.fullmatch(r" *[A-Z]{2} *", str(label)) for label in cells.values[labels])
    return codes and len(keys) > 1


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
    return number_column(column, na, usual).values


def number_column(
    column: pd.Series, na: MissingCodes = (), usual: tuple[float, float] | None = None
) -> Amounts:
    typed = typed_numbers(column)
    values, unit = written_numbers(Cells.of(column, na), usual) if typed is None else Amounts(typed)
    values = without_codes(values, na)
    if np.isinf(values).any():
        raise InputError(
            f"{cell_at(column, int(np.isinf(values).argmax()))}, which is infinite. Correct the cell, or "
            "declare it as a missing value with --na (na= in Python)."
        )
    return Amounts(values, unit)


def read_dates(column: pd.Series, *, na: MissingCodes = ()) -> np.ndarray:
    """The cells as datetime64[us], NaT where missing. If some carry a zone, all become UTC."""
    return _stamps(date_column(column, na).times)


def as_dates(column: pd.Series, *, na: MissingCodes = ()) -> pd.Series:
    """`read_dates` as a column that says if it is in UTC, so that a model reads it as it does the cells."""
    times = date_column(column, na).times
    dates = pd.Series(_stamps(times), column.index, name=column.name)
    return dates.dt.tz_localize("UTC") if times.zone else dates


def _stamps(times: Times) -> np.ndarray:
    return (times.on_clock(times.zone) * 1e6).round().astype("datetime64[us]")


def date_column(
    column: pd.Series, na: MissingCodes = (), day_first: bool | None = None, last_year: int | None = None
) -> DateColumn:
    times = typed_dates(column)
    if times is None:
        return written_dates(Cells.of(column, na), day_first, last_year)
    if codes := [code for code in na if isinstance(code, str)]:
        declared = Dates.of(Cells.of(pd.Series(codes)).texts).day_first
        times = times._replace(seconds=np.where(np.isin(times.seconds, declared), np.nan, times.seconds))
    return DateColumn(times)


def read_times(column: pd.Series, *, na: MissingCodes = ()) -> np.ndarray:
    """The cells as seconds since midnight, NaN where missing."""
    times = time_column(column, na)
    return times.on_clock(times.zone)


def time_column(column: pd.Series, na: MissingCodes = ()) -> Times:
    if column.dtype.kind == "m":
        # A duration counts from the model's own midnight, so it lacks no zone.
        return Times(read_numbers(column), np.zeros(len(column)))
    return written_times(Cells.of(column, na))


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
    """Number, date or time, if that is what the cells are but for a few strays."""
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
