"""Finds the thresholds at which a target jumps, which a smooth network is slow to learn.

A small forest proposes them. One is kept if, among the rows that the trees split there, a step explains
more than a cubic does. Steps along a smooth slope would only be a rough short cut for the network.
"""

import collections
import math
from typing import Any

import numpy as np

_MOST_ROWS, _MOST_VALUES, _BINS = 30_000, 1_000_000, 256
_TREES, _LEAF_ROWS, _DEGREE = 8, 3, 3
_MOST_STEPS, _FEWEST_TREES = 64, 2
# Labels often come from rules. Numbers more often follow a smooth law, where a false step costs accuracy.
_EVIDENCE_FOR_LABELS, _EVIDENCE_FOR_NUMBERS = 5, 12


def find_steps(
    x: np.ndarray, guide: np.ndarray, weights: np.ndarray, random: np.random.Generator
) -> tuple[list[int], list[float]]:
    """Their columns and cuts."""
    from sklearn.ensemble import RandomForestRegressor

    rows = random.permutation(len(x))[: min(_MOST_ROWS, _MOST_VALUES // x.shape[1])]
    edges, y = [_edges(column) for column in x[rows].T], guide[rows]
    if max(map(len, edges)) <= _DEGREE:
        return [], []
    binned = np.stack([np.searchsorted(*pair) for pair in zip(edges, x[rows].T, strict=True)], 1)
    forest = RandomForestRegressor(
        _TREES,
        max_leaf_nodes=math.ceil(2 * math.sqrt(len(rows))),
        min_samples_leaf=_LEAF_ROWS,
        random_state=int(random.integers(2**31)),
    ).fit(binned, y[:, 0] if y.shape[1] == 1 else y, weights[rows])
    splits = collections.defaultdict(list)
    for number, tree in enumerate(forest.estimators_):
        for cut, reached in _splits(tree, binned):
            splits[cut].append((number, reached))
    evidence = {
        (column, at): sum(_jump(binned[reached, column], at, y[reached]) for _, reached in uses) / _TREES
        for (column, at), uses in splits.items()
        if len({number for number, _ in uses}) >= _FEWEST_TREES
    }
    ranked = collections.Counter(evidence).most_common(_MOST_STEPS)
    least = _EVIDENCE_FOR_LABELS if len(np.unique(y[:, 0])) <= 2 else _EVIDENCE_FOR_NUMBERS
    kept = dict.fromkeys(
        (
            column,
            _exact_cut(x[rows, column], binned[:, column] - at, y, [one for _, one in splits[column, at]]),
        )
        for (column, at), statistic in ranked
        if statistic > least
    )
    return [column for column, _ in kept], [cut for _, cut in kept]


def _exact_cut(values: np.ndarray, bins: np.ndarray, y: np.ndarray, nodes: list[np.ndarray]) -> float:
    """The best one within the bins 0 and 1, which a split parts. `nodes` has the rows that it split."""
    near, costs = [], []
    for rows in nodes:
        left, right = (y[rows[side]].mean(0) for side in (bins[rows] <= 0, bins[rows] > 0))
        near.append(rows[(bins[rows] == 0) | (bins[rows] == 1)])
        costs.append(np.square(y[near[-1]] - left).sum(1) - np.square(y[near[-1]] - right).sum(1))
    # The nearest values outside stay on their sides.
    ends = [*np.sort(values[bins < 0])[-1:], *np.sort(values[bins > 1])[:1]]
    distinct, places = np.unique(np.r_[values[np.concatenate(near)], ends], return_inverse=True)
    best = np.bincount(places, np.r_[np.concatenate(costs), np.zeros(len(ends))]).cumsum()[:-1].argmin()
    return float(distinct[best] / 2 + distinct[best + 1] / 2)


def _edges(column: np.ndarray) -> np.ndarray:
    """Halfway between neighbouring values: all of them, or those after some quantiles."""
    values = np.unique(column)
    below = np.arange(len(values))
    if len(values) > _BINS:
        below = np.unique(np.searchsorted(values, np.sort(column)[:: max(len(column) // _BINS, 1)]))
    below = below[below < len(values) - 1]
    return values[below] / 2 + values[below + 1] / 2


def _splits(tree: Any, binned: np.ndarray) -> list[tuple[tuple[int, int], np.ndarray]]:
    """Each one's column and last bin on the left, and the rows that reach it."""
    paths, nodes = tree.decision_path(binned).tocsc(), tree.tree_
    return [
        (
            (int(nodes.feature[at]), int(nodes.threshold[at])),
            paths.indices[paths.indptr[at] : paths.indptr[at + 1]],
        )
        for at in np.flatnonzero(nodes.children_left >= 0)
    ]


def _jump(bins: np.ndarray, cut: int, y: np.ndarray) -> float:
    """The likelihood-ratio statistic of a step on top of a cubic, less the 1 that it has by chance."""
    values, places, counts = np.unique(bins, return_inverse=True, return_counts=True)
    if len(values) <= _DEGREE + 1:
        return 0.0
    root, y = np.sqrt(counts)[:, None], y - y.mean(0)
    means = np.stack([np.bincount(places, column) for column in y.T], 1) / counts[:, None]
    terms = np.column_stack([np.vander(np.linspace(-1, 1, len(values)), _DEGREE + 1), values > cut])
    explained = np.square(np.linalg.qr(root * terms)[0].T @ (root * means)).sum(1)
    left = max(np.square(y).sum() - explained.sum(), 1e-3 * np.square(y).sum(), 1e-12)
    return (len(y) - _DEGREE - 2) * math.log1p(explained[-1] / left) - 1
