"""A block is many steps in one call of the compiled loop, with the bookkeeping done once for all of them.

The updates are those of an ordinary step. What changes from step to step, such as the noise's tick or a
scheduled rate, is an array in them.
"""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from dither._kernels import Log
from dither._optim._gradient_checks import ParameterStep

# The steps that an update is for, counted from the present one: 0, or an array in a block.
Offsets = Any
# Reading the temperatures costs as much as many compiled steps, so a run takes only about this many.
READINGS = 64


class Loop(Protocol):
    """Its tensors are the optimizer's, in the same order."""

    def run(
        self,
        first_step: int,
        steps: int,
        queue: Sequence[Any],
        longest: float,
        kept_steps: Collection[int] = (),
    ) -> Log: ...


def at_snapshot(parts: list[ParameterStep], log: Log, step: int) -> list[ParameterStep]:
    """The parameters as they were before that step of a block."""
    weights, gradients = log.snapshots[log.places[step]]
    kept_steps, start = [], 0
    for part in parts:
        span, shape = slice(start, start + part.weights.numel()), part.weights.shape
        own, gradient = (torch.from_numpy(values[span].reshape(shape)) for values in (weights, gradients))
        kept_steps.append(ParameterStep(part.param, part.group, own, gradient, part.prior))
        start = span.stop
    return kept_steps


def multiples(stride: int, after: int, steps: int) -> range:
    """The steps of a block that bring a count, now at `after`, to a multiple of `stride`."""
    return range(-(after + 1) % stride, steps, stride)


def first_change(flags: Sequence[Any]) -> int:
    """How many are like the first."""
    changed = np.flatnonzero(np.asarray(flags) != flags[0])
    return int(changed[0]) if len(changed) else len(flags)
