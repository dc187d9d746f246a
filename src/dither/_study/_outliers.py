"""Values that stand apart from their column: codes for a missing value, and slips in the target."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from dither._reading import MissingCodes, as_text, cell_at, counted, listed
from dither._study._readable import readable_columns

_NINES = re.compile(r"-?9{2,}(\.9+)?|-9|-?(7{3,}|8{3,})|-?9{2,}8")
_OTHER_CODES = re.compile(r"-[1-9]0{2,}|-32768|32767|65535")
_FEWEST_ROWS = 30
_WILD_GAP = 20


def missing_codes(frame: pd.DataFrame, *, na: MissingCodes = ()) -> list[str]:
    """A warning for each value, such as -999, that looks more like a code than a measurement."""
    found: dict[str, dict[str, int]] = {}
    for name, _, values in readable_columns(frame, ["number"], na):
        for code, rows in _codes(values[~np.isnan(values)]):
            found.setdefault(code, {})[name] = rows
    return [
        f"{code} looks like a code for a missing value: it stands apart from the other values in "
        f"{listed(columns)} ({counted(sum(columns.values()), 'cell')}). If it is one, declare it with "
        f"--na {code}, which applies to every column."
        for code, columns in found.items()
    ]


def _codes(values: np.ndarray) -> Iterator[tuple[str, int]]:
    if not len(values):
        return
    for extreme in (values.min(), values.max()):
        code = as_text(extreme)
        nines = bool(_NINES.fullmatch(code))
        if not (nines or code == "-1" or _OTHER_CODES.fullmatch(code)):
            continue
        rows = int((values == extreme).sum())
        gaps = np.unique(np.abs(values - extreme))[1:]
        if len(gaps) < 2:
            continue
        nearest = gaps[:11]
        apart = gaps[0] > 10 * (nearest[-1] - nearest[0]) / (len(nearest) - 1)
        far = gaps[0] > gaps[-1] - gaps[0]
        # A pile on the only negative value of a quantity that is otherwise never negative.
        piled = extreme < 0 and (values < 0).sum() == rows and len(gaps) >= 10 and rows >= len(values) / 100
        if code == "-1":
            piled &= rows > 3 * (np.abs(values - extreme) == gaps[0]).sum() or gaps[0] > 5
            apart = False
        lone_negative = nines and extreme <= -99 and (values < 0).sum() == rows and len(gaps) >= 10
        if (apart and (rows >= 3 or (nines and far))) or (piled and rows >= 3) or lone_negative:
            yield code, rows


def wild_target(column: pd.Series, values: np.ndarray) -> list[str]:
    """A warning if a few of the column's `values` lie beyond a gap many times as wide as all the rest."""
    if len(values) < _FEWEST_ROWS or any(_codes(values)):
        return []
    # Halved, since the difference of two finite numbers need not be finite.
    distances = np.abs(values / 2 - np.quantile(values, 0.5, method="lower") / 2)
    farthest = np.sort(distances)[-max(len(values) // 100, 1) - 1 :]
    gaps = (farthest[:-1] > 0) & (farthest[1:] / _WILD_GAP > farthest[:-1])
    if not gaps.any():
        return []
    wild = distances > farthest[gaps.argmax()]
    more = f" (and {wild.sum() - 1:,} more like it)" if wild.sum() > 1 else ""
    return [
        f"{cell_at(column, int(wild.argmax()))}{more}, far from its other values, which run from "
        f"{values[~wild].min():.6g} to {values[~wild].max():.6g}. That distorts the scores and the "
        "baselines. If it is a slip, correct the cell or declare it with --na."
    ]
