"""Slice sampling along one line (Neal 2003), for exact moves between a sampler's steps."""

from collections.abc import Callable

import numpy as np

from dither._methods._tuned_langevin import TunedLangevin

_MOST_TRIES = 20
BEYOND_GIBBS = 2**128  # far along the stream that a step's Gibbs draws come from
_FEWEST_STEPS, _EPOCHS_BETWEEN = 20, 10


def slice_step(energy: Callable[[float], float], width: float, rng: np.random.Generator) -> float:
    """A move from 0 that keeps exp(-energy) invariant. The last call of `energy` is at the result."""
    level, low = energy(0.0) + rng.standard_exponential(), -width * rng.random()
    high = low + width
    for _ in range(_MOST_TRIES):
        if energy(change := rng.uniform(low, high)) < level:
            return change
        low, high = (change, high) if change < 0 else (low, change)
    energy(0.0)
    return 0.0


def is_due(sampler: TunedLangevin, steps: int, batches: int) -> bool:
    """Whether one of the last so many steps calls for a move, which takes several passes over the data."""
    stride = max(_FEWEST_STEPS, _EPOCHS_BETWEEN * batches)
    return sampler.stepper.steps // stride > (sampler.stepper.steps - steps) // stride
