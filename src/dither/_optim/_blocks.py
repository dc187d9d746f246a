"""A leap: many steps in one call of a compiled loop, with the bookkeeping done once for all of them.

The updates are those of an ordinary step. What changes from step to step, such as the noise's tick or a
scheduled rate, is an array in them.
"""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from dither._kernels import Log
from dither._optim._gradient_checks import Work

# The steps that an update is for, counted from the present one: 0, or an array in a leap.
Ahead = Any
# Reading the temperatures costs as much as many compiled steps, so a run takes only about this many.
READINGS = 64


class Loop(Protocol):
    """Its tensors are the optimizer's, in the same order."""

    def run(
        self, first_step: int, steps: int, queue: Sequence[Any], longest: float, taped: Collection[int] = ()
    ) -> Log: ...


def as_taped(batch: list[Work], log: Log, step: int) -> list[Work]:
    """The batch as it was before that step of a leap."""
    weights, gradients = log.tape[log.places[step]]
    taped, start = [], 0
    for work in batch:
        part, shape = slice(start, start + work.weights.numel()), work.weights.shape
        own, gradient = (torch.from_numpy(values[part].reshape(shape)) for values in (weights, gradients))
        taped.append(Work(work.slot, work.group, own, gradient, work.prior))
        start = part.stop
    return taped


def multiples(stride: int, after: int, steps: int) -> range:
    """The steps of a leap that bring a count, now at `after`, to a multiple of `stride`."""
    return range(-(after + 1) % stride, steps, stride)


def first_change(flags: Sequence[Any]) -> int:
    """How many are like the first."""
    changed = np.flatnonzero(np.asarray(flags) != flags[0])
    return int(changed[0]) if len(changed) else len(flags)
