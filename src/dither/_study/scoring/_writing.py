"""Writes CSV a column at a time, in a form that a spreadsheet will not run.

`DataFrame.to_csv` takes seven times as long, and Arrow's writer puts every text in quotes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dither._reading import as_text

_DIGITS = 7
_FORMULA = r"^([\s\x{a0}]*[=+\-@＝＋－＠]|[\t\r])"
# A signed number, in any country's notation, or dashes that stand for a missing one.
_HARMLESS = r"^ *([+-][\d.,' \x{a0}\x{202f}]*\d[.,]?([eE][+-]?\d+)? ?%?|-+|\+) *$"
# Some spreadsheets split at semicolons and tabs too.
_NEEDS_QUOTES = r'[,;"\t\r\n]'


def text_cells(values: Any) -> pa.Array:
    """Each value as written, but for an apostrophe before one that would start a formula."""
    column = pd.Series(values)
    texts = column.map(as_text) if column.dtype == object else column
    cells = pa.array(texts.astype(str).mask(column.isna(), ""), pa.string())
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.combine_chunks()
    if not pd.api.types.is_numeric_dtype(column):
        runs = pc.and_not(
            pc.match_substring_regex(cells, _FORMULA), pc.match_substring_regex(cells, _HARMLESS)
        )
        cells = pc.if_else(runs, pc.binary_join_element_wise("'", cells, ""), cells)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(cells, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(cells, _NEEDS_QUOTES), quoted, cells)


def number_cells(values: Any, *, resolving: Any = np.inf) -> pa.Array:
    """Seven significant digits, and more where a value is large beside the spread it must be `resolving`."""
    numbers = np.asarray(values, dtype=np.float64)
    with np.errstate(all="ignore"):
        size = np.minimum(np.abs(numbers), 100 * np.asarray(resolving, dtype=np.float64))
        decimals = _DIGITS - 1 - np.floor(np.log10(size))
        # Only whole powers of ten are exact, so that the result has a short decimal form.
        power = 10.0 ** np.abs(decimals)
        rounded = np.where(decimals >= 0, np.rint(numbers * power) / power, np.rint(numbers / power) * power)
    # Adding zero turns -0 into 0.
    return pa.array(np.where(np.isfinite(rounded), rounded, numbers) + 0.0).cast(pa.string())


def flag_cells(values: Any) -> pa.Array:
    return pc.if_else(pa.array(np.asarray(values, dtype=bool)), "True", "False")


def header_line(names: Sequence[str]) -> bytes:
    return (",".join(text_cells(names).to_pylist()) + "\n").encode()


def lines(columns: Sequence[pa.Array]) -> bytes:
    """A line of UTF-8 for each row of the cells."""
    rows = pc.binary_join_element_wise(*columns, ",").to_pylist()
    return "\n".join([*rows, ""]).encode()
