"""Chooses the rows that a trial fit does not see."""

import numpy as np
import pandas as pd

from dither.errors import InputError

FEWEST_ROWS = 25
_SHARE = 0.2
# Enough to know a coverage to within half a point.
_MOST_HELD_OUT = 20_000


def at_random(rows: int, seed: int) -> np.ndarray:
    """A mask of the held-out rows, as the other functions here return."""
    return np.random.default_rng(seed).permutation(rows) < _wanted(rows)


def by_class(classes: np.ndarray, seed: int) -> np.ndarray:
    """The same share of each class, as nearly as leaves every class a row to train on."""
    generator = np.random.default_rng(seed)
    _, codes, counts = np.unique(classes, return_inverse=True, return_counts=True)
    shuffled = generator.permutation(len(codes))
    order = shuffled[np.argsort(codes[shuffled], kind="stable")]
    rank = np.empty(len(codes))
    rank[order] = np.arange(len(codes)) - np.repeat(counts.cumsum() - counts, counts)
    # The random offset gives a rare class its fair chance of a held-out row.
    position = (rank + generator.random(len(counts))[codes]) / counts[codes]
    held = np.zeros(len(codes), dtype=bool)
    held[np.argsort(position, kind="stable")[: _wanted(len(codes))]] = True
    return held & (rank < counts[codes] - 1)


def by_group(groups: np.ndarray, seed: int) -> np.ndarray:
    """Whole groups, of which there must be two or more."""
    distinct, places = np.unique(groups, return_inverse=True)
    return _last(np.random.default_rng(seed).permutation(len(distinct))[places])


def latest_groups(groups: np.ndarray, times: np.ndarray, name: str) -> np.ndarray:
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


def _last(order: np.ndarray) -> np.ndarray:
    """About the wanted share of the rows, without parting equals."""
    distinct, counts = np.unique(order[~np.isnan(order)], return_counts=True)
    from_each_on = counts[::-1].cumsum()[::-1]
    first = 1 + np.abs(np.log(from_each_on[1:] / _wanted(len(order)))).argmin()
    return order >= distinct[first]


def _wanted(rows: int) -> int:
    return min(max(round(_SHARE * rows), 1), _MOST_HELD_OUT)
