"""Chooses the rows that a trial fit does not see.

scikit-learn's stratified split refuses a class of one row, and its grouped split counts groups and not rows.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from dither._reading import counted, kind_of, quoted, read_dates, read_numbers
from dither.errors import InputError

_FEWEST_ROWS = 25
_SHARE = 0.2
# Enough to know a coverage to within half a point.
_MOST_HELD_OUT = 20_000


def hold_out(
    frame: pd.DataFrame,
    y: np.ndarray,
    classes: np.ndarray | None,
    roles: dict[str, str],
    groups: np.ndarray | None,
    na: Sequence[str],
    seed: int,
) -> tuple[np.ndarray | None, str]:
    """A mask of the held-out rows, if there can be any, and which they are in words."""
    time = roles.get("time", "")
    order = _order(frame[time], na) if time else None
    if len(y) < _FEWEST_ROWS:
        return None, f"{len(y)} rows are too few to hold some out ({_FEWEST_ROWS} are needed)"
    if groups is not None:
        if (count := len(np.unique(groups))) < 2:
            raise InputError(
                f"{quoted(roles['group'])} is the same in every row, so no group can be held out. Give "
                "--group another column, or leave it out."
            )
        held = _by_group(groups, seed) if order is None else _latest_groups(groups, order, time)
        chosen = len(np.unique(groups[held]))
        split = f"all those of {chosen:,} of the {count:,} groups in {quoted(roles['group'])}"
        split += f", the last to begin by {quoted(time)}" if time else ""
    elif order is not None:
        held = latest(order, time)
        start = frame[time].iloc[int(np.where(held, order, np.inf).argmin())]
        split = f"the latest by {quoted(time)}, from {quoted(start)} on"
        if undated := int(np.isnan(order).sum()):
            split += f"; {counted(undated, 'row')} with no time stayed in training"
    elif classes is None:
        held, split = at_random(len(y), seed), "chosen at random"
    else:
        held, split = by_class(y, seed), "chosen at random within each class"
    if not held.any():
        return None, "every class has a single row, so none can be held out"
    if len(np.unique(y[~held])) < 2:
        return None, "the target would never vary in the rows left after holding some out"
    return held, split


def at_random(rows: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(rows) < _wanted(rows)


def by_class(classes: np.ndarray, seed: int) -> np.ndarray:
    """The same share of each class, as nearly as leaves every class a row to train on."""
    generator = np.random.default_rng(seed)
    _, codes, counts = np.unique(classes, return_inverse=True, return_counts=True)
    rank = pd.Series(generator.permutation(len(codes)).argsort()).groupby(codes).rank().to_numpy() - 1
    # The random offset gives a rare class its fair chance of a held-out row.
    position = pd.Series((rank + generator.random(len(counts))[codes]) / counts[codes])
    return (position.rank(method="first").to_numpy() <= _wanted(len(codes))) & (rank < counts[codes] - 1)


def _by_group(groups: np.ndarray, seed: int) -> np.ndarray:
    """Whole groups, of which there must be two or more."""
    distinct, places = np.unique(groups, return_inverse=True)
    return _last(np.random.default_rng(seed).permutation(len(distinct))[places])


def _latest_groups(groups: np.ndarray, times: np.ndarray, name: str) -> np.ndarray:
    """The whole groups that begin last."""
    starts = pd.Series(times).groupby(groups).transform("min").to_numpy()
    if pd.Series(starts).nunique() < 2:
        raise InputError(
            f"Every group begins at the same {name!r}, so none is later than another. Give --group alone to "
            "score new groups, or --time alone to score later rows of the same groups."
        )
    return _last(starts)


def latest(times: np.ndarray, name: str) -> np.ndarray:
    """Rows of one time stay together. Those with none (NaN) are trained on."""
    if (distinct := pd.Series(times).nunique()) < 2:
        raise InputError(
            f"Column {name!r} has {distinct} distinct time(s), so no rows are later than others. "
            "Give --time another column, or leave it out."
        )
    return _last(times)


def _order(times: pd.Series, na: Sequence[str]) -> np.ndarray:
    kind = kind_of(times.rename("time"), na=na)
    if kind == "number":
        return read_numbers(times, na=na)
    if kind == "date":
        return (read_dates(times, na=na) - np.datetime64(0, "us")) / np.timedelta64(1, "us")
    if kind in ("constant", "empty"):
        return np.zeros(len(times))
    raise InputError(
        f"--time needs dates or numbers, but {quoted(times.name)} holds values such as "
        f"{quoted(times.dropna().iloc[0])}. Name a column that puts the rows in order."
    )


def _last(order: np.ndarray) -> np.ndarray:
    """About the wanted share of the rows, without parting equals."""
    distinct, counts = np.unique(order[~np.isnan(order)], return_counts=True)
    from_each_on = counts[::-1].cumsum()[::-1]
    first = 1 + np.abs(np.log(from_each_on[1:] / _wanted(len(order)))).argmin()
    return order >= distinct[first]


def _wanted(rows: int) -> int:
    return min(max(round(_SHARE * rows), 1), _MOST_HELD_OUT)
