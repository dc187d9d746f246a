"""Which input columns the predictions depend on."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from dither._estimators._ensemble import StackedDraws

DRAWS = 16
_MOST_ROWS, _FEWEST_ROWS = 512, 32
# Rows times columns, so that a wide table costs little more than a narrow one.
_BUDGET = 8192


def importances(
    stack: StackedDraws,
    expected: Callable[[Tensor], Tensor],
    x: Tensor,
    spans: Sequence[Tensor],
    random: np.random.Generator,
) -> np.ndarray:
    """The mean squared change in `expected(outputs)` when a column takes another row's value.

    That is the column's total Sobol index, scaled to add up to 1. An unused column has an empty span.
    """
    used = [index for index, span in enumerate(spans) if len(span)]
    changes = np.zeros(len(spans))
    if not used:
        return changes
    count = min(max(_BUDGET // len(used), _FEWEST_ROWS), _MOST_ROWS)
    # Few rows are each used several times, with other partners.
    rows = np.resize(random.choice(len(x), min(count, len(x)), replace=False), count)
    partners = (rows + random.integers(1, len(x), count)) % len(x)
    swaps = stack.outputs_after_swaps(x[rows], x[partners], [spans[0][:0], *(spans[index] for index in used)])
    before = expected(next(swaps))
    changes[used] = [
        float((expected(outputs) - before).square().nan_to_num(0, 0).mean()) for outputs in swaps
    ]
    if not changes.any():
        changes[used] = 1
    return changes / changes.sum()
