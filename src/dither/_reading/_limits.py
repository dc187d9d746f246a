"""The largest tables that are accepted. docs/reading.md states the same figures."""

from dither.errors import InputError

MOST_ROWS = 20_000_000
MOST_COLUMNS = 20_000
MOST_CELLS = 500_000_000
MOST_BYTES = 8 * 10**9
MOST_ENCODED_VALUES = 2 * 10**9
MOST_CLASSES = 1000
_IN_PARTS = "Fit on a sample, and predict in parts"


def check_size(name: str, rows: int, columns: int) -> None:
    for size, limit, unit, advice in (
        (columns, MOST_COLUMNS, "columns", "Keep only the columns that matter"),
        (rows, MOST_ROWS, "rows", _IN_PARTS),
        (rows * columns, MOST_CELLS, "cells", _IN_PARTS),
    ):
        if size > limit:
            raise InputError(f"{name} has at least {size:,} {unit}, and the limit is {limit:,}. {advice}.")


def check_bytes(name: str, size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(f"{name} is larger than the limit of {MOST_BYTES / 1e9:g} GB. {_IN_PARTS}.")
