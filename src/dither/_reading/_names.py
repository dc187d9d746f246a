"""When two spellings name the same column or the same label."""

import difflib
import re
import shlex
import unicodedata
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from dither.errors import InputError

# Terminal colours, control characters and marks of no width: nobody sees them in a cell.
_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1f\x7f\xad\u200b\u200e\u200f\u2060\ufeff]")
_RAISED_AFTER_DIGIT = re.compile(r"(?<=\d)(?=[⁰¹²³⁴-⁹])")
_WHOLE_WITH_POINT = re.compile(r"([-+]?\d+)(?:\.0+|,00?)")
_MOST_NAMES_LISTED = 12


def tidy(text: str) -> str:
    """`text` without stray spaces and invisible characters."""
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", text).split()))


def fold(text: str) -> str:
    """`text` tidied, in lower case, and with full-width and other variant letters made plain."""
    # Normalising alone would turn 10² into 102.
    return tidy(unicodedata.normalize("NFKC", _RAISED_AFTER_DIGIT.sub("^", text))).casefold()


def as_text(value: Any) -> str:
    """A typed cell as a text file would hold it."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float | np.floating) and float(value).is_integer() and abs(float(value)) < 1e16:
        return str(int(value))
    return str(value)


def label_key(value: Any) -> str:
    """The form under which labels are compared: " Yes." is "yes", and 1, 1.0 and "1.0" are all "1"."""
    folded = fold(as_text(value))
    whole = _WHOLE_WITH_POINT.fullmatch(folded)
    if whole:
        return whole[1]
    return folded[:-1] if folded.endswith(".") and folded[-2:-1].isalpha() else folded


def quoted(value: Any) -> str:
    """A name or a cell for a message: short, on one line, and harmless in a terminal."""
    text = as_text(value)
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def name_key(name: Any) -> str:
    return re.sub(r"[ _]", "", fold(str(name)))


def words_of(name: Any) -> str:
    """A name in lower-case words: OrderDate and order_date are both order date."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", str(name)).lower().strip()


def matching_columns(columns: Collection[Any], name: Any) -> list[Any]:
    """The columns that `name` may mean, by the strictest comparison that finds any."""
    for key in (str, lambda text: tidy(str(text)), lambda text: fold(str(text)), name_key):
        wanted = key(name)
        if found := [column for column in columns if key(column) == wanted]:
            return found
    return []


def find_column(columns: Iterable[Any], name: str) -> str:
    """The column called `name`, whatever its case, spaces and underscores."""
    columns = list(columns)
    found = matching_columns(columns, name)
    if len(found) > 1:
        raise InputError(f"{quoted(name)} could be any of the columns {listed(found)}. Spell it exactly.")
    if not found:
        hint = nearest_column(columns, name) or f" The columns are {listed(columns)}."
        raise InputError(f"There is no column {quoted(name)}.{hint}")
    return found[0]


def nearest_column(columns: Collection[Any], name: Any) -> str:
    """A sentence to end an error with."""
    by_key = {name_key(column): column for column in columns}
    wanted = name_key(name)
    nearest = difflib.get_close_matches(wanted, by_key, n=1) or [
        key for key in by_key if wanted and key.startswith(wanted)
    ]
    return f" Did you mean {quoted(by_key[nearest[0]])}?" if nearest else ""


def listed(names: Collection[Any]) -> str:
    shown = ", ".join(quoted(name) for name in list(names)[:_MOST_NAMES_LISTED])
    beyond = len(names) - _MOST_NAMES_LISTED
    return f"{shown} and {beyond:,} more" if beyond > 0 else shown


def as_argument(text: str) -> str:
    """As it must be typed after an option."""
    return text if re.fullmatch(r"[\w.,-]+", text) else shlex.quote(text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
