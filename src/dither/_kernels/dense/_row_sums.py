"""Sums over the rows of a tile, under their weights if they have any. `loss` is a `LOSS`."""

from typing import Any

from dither._kernels.fused import ZERO, floats, helper, reduction


@reduction
def _sum(values: Any, start: int, count: int) -> Any:
    total = ZERO
    for i in range(count):
        total += values[start + i]
    return total


@reduction
def _weighted_sum(weights: Any, values: Any, start: int, count: int) -> Any:
    total = ZERO
    for i in range(count):
        total += weights[i] * values[start + i]
    return total


@helper
def row_sum(loss: Any, values: Any, start: int, count: int) -> Any:
    if loss.weights:
        return _weighted_sum(floats(loss.weights), values, start, count)
    return _sum(values, start, count)


@helper
def row_count(loss: Any, count: int) -> float:
    """The `row_sum` of ones, by which a term that all rows share is multiplied."""
    return float(_sum(floats(loss.weights), 0, count)) if loss.weights else float(count)


@helper
def row_weight(loss: Any, row: int) -> float:
    """For a sum that needs double precision."""
    return float(floats(loss.weights)[row]) if loss.weights else 1.0
