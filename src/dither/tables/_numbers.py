"""Numbers as people write them: 1234.5, 1.234,5, 1 234,5, (12), $3, 45%."""

import contextlib
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dither.errors import InputError
from dither.tables._cells import Cells, MissingCodes, is_text, matches
from dither.tables._names import as_text, fold

# The key in `attrs` for the decimal mark of the file that a column came from: ".", "," or UNSETTLED.
DECIMAL_MARK = "dither.decimal_mark"
UNSETTLED = "?"

_CURRENCY = r"(?:(?:r|us)?\$|[€£¥₹₩₽₺])"
_COMMON_BLANKS = ("", "NA", "N/A", "NULL", "null", "None", "?")


def _pattern(decimal: str, thousands: str) -> str:
    grouped = "|".join(rf"[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+" for mark in (thousands, " ", "'’"))
    lakhs = rf"[1-9]\d?(?:[{thousands}]\d\d)+[{thousands}]\d{{3}}"
    digits = rf"(?:\d+|{grouped}|{lakhs})(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return rf"^[-+]?(?:(?:{digits})(?:e[-+]?\d+)?|inf|infinity)$"


class Readings(NamedTuple):
    """Each text's value if the decimal mark is a point, and if it is a comma. NaN where it has none."""

    point: np.ndarray
    comma: np.ndarray

    @classmethod
    def of(cls, texts: pa.Array) -> "Readings":
        bare = _undecorated(texts)
        divisor = np.where(matches(texts, "%$"), 100, 1)
        return cls(_parse(bare, ".", ",") / divisor, _parse(bare, ",", ".") / divisor)

    @property
    def numeric(self) -> np.ndarray:
        return ~(np.isnan(self.point) & np.isnan(self.comma))

    @property
    def ambiguous(self) -> np.ndarray:
        return (self.point < self.comma) | (self.point > self.comma)

    def marks(self) -> set[str]:
        """The decimal marks that some text cannot be read without."""
        needed = {".": np.isnan(self.comma), ",": np.isnan(self.point)}
        return {mark for mark, other_fails in needed.items() if (other_fails & self.numeric).any()}


def typed_numbers(column: pd.Series) -> np.ndarray | None:
    """The column's numbers if no cell needs interpreting, which is the usual case and the quick one."""
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.categories.dtype.kind in "iufm":
        column = column.astype(object)
    kind = column.dtype.kind
    if kind == "c":
        raise InputError(f"Complex data not supported: column {column.name!r} has dtype {column.dtype}.")
    if kind == "m" or pd.api.types.infer_dtype(column, skipna=True) == "timedelta":
        return column.astype("timedelta64[us]").dt.total_seconds().to_numpy()
    if kind in "biuf" or _holds_number_objects(column):
        return column.to_numpy(dtype=np.float64, na_value=np.nan)
    if isinstance(column.dtype, pd.CategoricalDtype) or not is_text(column):
        return None
    # A failing cast is slow, so the first rows are tried first.
    return None if _plain_numbers(column.iloc[:50]) is None else _plain_numbers(column)


def written_numbers(cells: Cells, usual: tuple[float, float] | None = None) -> np.ndarray:
    """A number for each row. `usual` is a range of likely values, which can settle what 1,234 means."""
    readings, blank = Readings.of(cells.texts), cells.unmeasured()
    cells.refuse(~readings.numeric & ~blank, "a number")
    readings = Readings(*(np.where(blank, np.nan, reading) for reading in readings))
    _refuse_mixed_units(cells, readings)
    first, second = readings
    if readings.ambiguous.any() and _decimal_mark(cells, readings, usual) == ",":
        first, second = second, first
    return cells.spread(np.where(np.isnan(first), second, first), np.nan)


def without_codes(values: np.ndarray, na: MissingCodes) -> np.ndarray:
    """A copy with NaN for the declared codes, however either was spelled."""
    texts = [fold(as_text(code)) for code in na]
    if not texts:
        return values.copy()
    point, comma = Readings.of(pa.array(texts))
    codes = np.where(np.isnan(point), comma, point)
    with np.errstate(over="ignore"):
        # In a float32 column, -999.9 is not quite -999.9.
        return np.where(np.isin(values, [*codes, *codes.astype(np.float32)]), np.nan, values)


def _holds_number_objects(column: pd.Series) -> bool:
    kinds = ("integer", "floating", "mixed-integer-float", "decimal", "boolean")
    return pd.api.types.infer_dtype(column, skipna=True) in kinds


def _plain_numbers(column: pd.Series) -> np.ndarray | None:
    with contextlib.suppress(pa.ArrowException, UnicodeError):
        texts = pa.array(column, from_pandas=True).cast(pa.large_string())
        texts = pc.if_else(pc.is_in(texts, pa.array(_COMMON_BLANKS, texts.type)), None, texts)
        mark = column.attrs.get(DECIMAL_MARK, ".")
        if mark != "." and pc.any(pc.match_substring(texts, ".")).as_py():
            return None
        if _may_be_grouped(texts, "," if mark == "," else "."):
            return None
        if mark == ",":
            texts = pc.replace_substring(texts, ",", ".")
        return np.array(pc.ascii_trim_whitespace(texts).cast(pa.float64()), dtype=np.float64)
    return None


def _may_be_grouped(texts: pa.Array, mark: str) -> bool:
    """Whether the column looks like 987 and 1.234, where the mark could separate thousands after all."""
    if matches(texts[:1000], rf"(^-?0|\d{{4}})[{mark}]|[{mark}](\d\d?|\d{{4,}})$").any():
        return False
    return len(pc.match_substring(texts, mark).drop_null().unique()) == 2


def _undecorated(texts: pa.Array) -> pa.Array:
    if not matches(texts, r"[^-+\d.,e]|-$").any():
        return texts
    for pattern, replacement in (
        ("[−–]", "-"),
        (r"^\((.*)\)$", r"-\1"),
        (rf"^([-+]?){_CURRENCY} ?", r"\1"),
        (rf" ?(?:{_CURRENCY}|%)$", ""),
        (r"^([\d.,]+)-$", r"-\1"),
    ):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def _parse(texts: pa.Array, decimal: str, thousands: str) -> np.ndarray:
    valid = matches(texts, _pattern(decimal, thousands))
    digits = texts.filter(pa.array(valid))
    for old, new in ((thousands, ""), (" ", ""), ("'", ""), ("’", ""), (decimal, "."), ("+", "")):
        digits = pc.replace_substring(digits, old, new)
    values = np.full(len(texts), np.nan)
    values[valid] = digits.cast(pa.float64()).to_numpy()
    return values


def _refuse_mixed_units(cells: Cells, readings: Readings) -> None:
    """Beside 12%, a bare 12 might be 0.12 or 12; dollars and euros are no more alike."""
    amounts = readings.numeric & (readings.point != 0)
    percent = matches(cells.texts, "%$")
    groups = [amounts & percent, amounts & ~percent]
    if not percent.any() and matches(cells.texts, _CURRENCY).any():
        groups = [amounts & matches(cells.texts, f"[{symbol}]") for symbol in "$€£¥₹₩₽₺"]
    groups = sorted((group for group in groups if group.any()), key=lambda group: cells.counts[group].sum())
    if len(groups) > 1:
        raise InputError(f"{cells.first(groups[0])}, in another unit than its other cells. Use one unit.")


def _decimal_mark(cells: Cells, readings: Readings, usual: tuple[float, float] | None) -> str:
    """The mark under which to read texts such as 1.234, from the best evidence there is."""
    marks, doubtful = readings.marks(), readings.ambiguous
    if len(marks) == 1:
        return marks.pop()
    # Ten decimals would not all have three places unless the format were fixed, and then 987 would too.
    hundreds = (readings.point == readings.comma) & (np.abs(readings.point) >= 100)
    if not marks and doubtful.sum() >= 10 and hundreds.sum() >= 3:
        grouped_by_commas = (np.abs(readings.point) > np.abs(readings.comma))[doubtful]
        if grouped_by_commas.all() or not grouped_by_commas.any():
            return "." if grouped_by_commas.all() else ","
    of_file = cells.column.attrs.get(DECIMAL_MARK)
    if not marks and of_file in (".", ","):
        return of_file
    if of_file is None and "," not in marks and not matches(cells.texts.filter(doubtful), ",").any():
        return "."
    if usual is not None:
        likely = [
            mark
            for mark, values in zip(".,", readings, strict=True)
            if ((usual[0] <= values[doubtful]) & (values[doubtful] <= usual[1])).all()
        ]
        if len(likely) == 1:
            return likely[0]
    at = cells.codes[cells.spread(doubtful, False).argmax()]
    small, large = sorted((readings.point[at], readings.comma[at]), key=abs)
    raise InputError(
        f"{cells.first(doubtful)}, which could be {small:g} or {large:g}, and the other cells do not settle "
        f"it. Write {large:g} without a thousands separator or {small:.4f} with four decimals, or save the "
        "table as xlsx."
    )
