"""Columns that describe a row without being inputs: its weight, its exposure and its group.

`roles` has the name of each such column, by the option of `dither fit` that named it.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from dither._reading import (
    MissingCodes,
    cell_at,
    counted,
    find_column,
    matching_columns,
    quoted,
    read_numbers,
)
from dither._study._groups import group_numbers
from dither.errors import InputError

AMOUNTS = ("weight", "exposure")


class RowFacts(NamedTuple):
    """Each is None if no column gives it. The names are those of the estimators' `fit`."""

    sample_weight: np.ndarray | None = None
    exposure: np.ndarray | None = None
    groups: np.ndarray | None = None

    @classmethod
    def read(cls, frame: pd.DataFrame, roles: dict[str, str], na: MissingCodes) -> "RowFacts":
        weights, exposure = (
            read_amounts(frame[roles[role]], role, na) if role in roles else None for role in AMOUNTS
        )
        return cls(weights, exposure, group_numbers(frame[roles["group"]], na) if "group" in roles else None)

    def of(self, rows: np.ndarray | slice) -> "RowFacts":
        return RowFacts(*(None if values is None else values[rows] for values in self))


def read_amounts(column: pd.Series, role: str, na: MissingCodes) -> np.ndarray:
    values = read_numbers(column, na=na)
    if (wrong := ~(values > 0)).any():
        cell = cell_at(column.astype(object).fillna(""), int(wrong.argmax()))
        raise InputError(
            f"{cell}, but as the --{role} column it needs a number above 0 there. Correct the cell, or "
            "remove the row."
        )
    return values


def rows_that_count(
    frame: pd.DataFrame, roles: dict[str, str], na: MissingCodes
) -> tuple[np.ndarray, list[str]]:
    """Those with neither a weight nor an exposure of 0, and notes on the rest."""
    kept, notes = np.ones(len(frame), dtype=bool), []
    for name in (roles[role] for role in AMOUNTS if role in roles):
        if (zero := kept & (read_numbers(frame[name], na=na) == 0)).any():
            notes.append(f"Skipped {counted(int(zero.sum()), 'row')} whose {quoted(name)} is 0.")
            kept &= ~zero
            if not kept.any():
                raise InputError(f"{quoted(name)} is 0 in every row, so no row counts. Check the column.")
    return kept, notes


def roles_in(frame: pd.DataFrame, roles: dict[str, str]) -> dict[str, str]:
    """Of a model's roles, those whose column a later table has, by its name there."""
    return {
        role: find_column(frame.columns, name)
        for role, name in roles.items()
        if matching_columns(frame.columns, name)
    }
