"""Which input columns the predictions depend on."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

DRAWS = 16
_MOST_ROWS, _FEWEST_ROWS = 512, 32
# Rows times columns, so that a wide table costs little more than a narrow one.
_BUDGET = 8192


def importances(
    expected: Callable[[Tensor], Tensor], x: Tensor, spans: Sequence[Any], random: np.random.Generator
) -> np.ndarray:
    """The mean squared change in `expected` when a column takes another row's value, as shares of 1.

    That is the column's total Sobol index, up to a common factor. A span of None is an unused column.
    """
    used = [index for index, span in enumerate(spans) if span is not None]
    changes = np.zeros(len(spans))
    if not used:
        return changes
    count = min(max(_BUDGET // len(used), _FEWEST_ROWS), _MOST_ROWS)
    # Few rows are each used several times, with other partners.
    rows = np.resize(random.choice(len(x), min(count, len(x)), replace=False), count)
    partners = (rows + random.integers(1, len(x), count)) % len(x)
    sample, donors = x[rows], x[partners]
    before = expected(sample)
    together = max(_MOST_ROWS * 4 // count, 1)
    for first in range(0, len(used), together):
        group = used[first : first + together]
        swapped = sample.repeat(len(group), 1, 1)
        for copy, index in zip(swapped, group, strict=True):
            copy[:, spans[index]] = donors[:, spans[index]]
        after = expected(swapped.flatten(0, 1)).reshape(len(group), *before.shape)
        changes[group] = torch.nan_to_num((after - before).square().flatten(1).mean(1), 0, 0).numpy()
    if not changes.any():
        changes[used] = 1
    return changes / changes.sum()
