"""A column as its distinct values, so that each is parsed once, and the spellings of a missing value."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dither._reading._names import as_text, fold, label_key, quoted
from dither.errors import InputError

MissingCodes = Iterable[str | float]

_MISSING = (
    *("", "na", "n/a", "n.a.", "n.a", "nan", "-nan", "nat", "<na>", "null", "(null)", "\\n", "(blank)"),
    *("missing", "?", ".", "..", "...", "--", "---", "–", "—"),
    *("#n/a", "#na", "#nv", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"),
)
# Among labels these can be real answers: "none, mild, severe".
_MISSING_MEASUREMENT = ("-", "none", "nil", "unknown", "undefined", "not available", "n/d", "n.d.", "k.a.")


@dataclass(frozen=True)
class Cells:
    column: pd.Series
    codes: np.ndarray  # For each row, its place among the distinct values; -1 where it holds nothing.
    values: Any  # The distinct values, as the column holds them.
    texts: pa.Array  # The same, as folded text.
    counts: np.ndarray
    missing: np.ndarray  # Which distinct values say that the cell is missing.

    @classmethod
    def of(cls, column: pd.Series, na: MissingCodes = ()) -> "Cells":
        try:
            codes, values = column.array.factorize()
        except (TypeError, pa.ArrowException) as error:
            raise InputError(
                f"Column {quoted(column.name)} holds lists or other containers, but a cell must be a "
                "string, a number or a date. Leave the column out with --drop, or spread it over several."
            ) from error
        texts = _folded(_as_texts(values))
        missing = _among(texts, [*_MISSING, *declared_spellings(na)])
        counts = np.bincount(codes[codes >= 0], minlength=len(values))
        return cls(column, codes, values, texts, counts, missing)

    def unmeasured(self) -> np.ndarray:
        """Which distinct values mean "missing" in a column of numbers, dates or times."""
        return self.missing | _among(self.texts, _MISSING_MEASUREMENT)

    def spread(self, per_value: np.ndarray, blank: Any) -> np.ndarray:
        """From one entry for each distinct value to one for each row."""
        return np.append(per_value, np.array([blank], dtype=per_value.dtype))[self.codes]

    def first(self, chosen: np.ndarray) -> str:
        """Names the first cell that holds one of the chosen distinct values."""
        return cell_at(self.column, int(self.spread(chosen, False).argmax()))

    def refuse(self, unreadable: np.ndarray, wanted: str) -> None:
        if unreadable.any():
            others = int(self.counts[unreadable].sum()) - 1
            more = f" (and {others:,} more like it)" if others else ""
            raise InputError(
                f"{self.first(unreadable)}, which is not {wanted}{more}. Correct the cell, declare it as a "
                "missing value with --na (na= in Python), or fit with the column in --category or --drop."
            )


def cell_at(column: pd.Series, position: int) -> str:
    """The start of an error about one cell."""
    name = "The column" if column.name is None else f"Column {quoted(column.name)}"
    unit = "on line" if column.index.name == "line" else "in row"
    return f"{name} has {quoted(column.iloc[position])} {unit} {column.index[position]}"


def declared_spellings(na: MissingCodes) -> list[str]:
    keys = [label_key(code) for code in na]
    return [*keys, *(key + end for key in keys if key.lstrip("-").isdecimal() for end in (".0", ",0"))]


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    found = pc.match_substring_regex(texts, pattern).fill_null(False)
    return found.to_numpy(zero_copy_only=False)


def is_text(values: Any) -> bool:
    return pd.api.types.infer_dtype(values, skipna=True) == "string"


def _among(texts: pa.Array, spellings: Iterable[str]) -> np.ndarray:
    return pc.is_in(texts, pa.array(list(spellings), texts.type)).to_numpy(zero_copy_only=False)


def _as_texts(values: Any) -> pa.Array:
    if not isinstance(values, pd.arrays.ArrowExtensionArray) or not is_text(values):
        # Lone surrogates, which undecodable file names leave behind, cannot go into Arrow.
        values = [as_text(value).encode(errors="backslashreplace") for value in values]
        return pa.array(values, pa.large_string())
    texts = pa.array(values).cast(pa.large_string())
    return texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts


def _folded(texts: pa.Array) -> pa.Array:
    """`fold` for each text; in Python only for those that are not plain ASCII."""
    unusual = pa.array(matches(texts, r"[^ -~]|  "))
    careful = pa.array([fold(text) for text in texts.filter(unusual).to_pylist()], texts.type)
    return pc.replace_with_mask(pc.ascii_lower(pc.ascii_trim_whitespace(texts)), unusual, careful)
