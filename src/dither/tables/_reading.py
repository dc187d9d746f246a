"""Opens a table, whatever its format."""

import sys
from collections.abc import Collection
from dataclasses import dataclass
from os import PathLike

import pandas as pd

from dither.tables._names import find_column

__all__ = ["Table", "find_column", "read_table"]


@dataclass(frozen=True)
class Table:
    frame: pd.DataFrame
    notes: list[str]


def read_table(source: str | PathLike[str], *, expected: Collection[str] = ()) -> Table:
    file = sys.stdin if source == "-" else source
    frame = pd.read_csv(file, sep=None, engine="python", dtype=str, keep_default_na=False)
    frame.index = pd.RangeIndex(2, len(frame) + 2, name="line")
    return Table(frame[(frame != "").any(axis=1)], [])
