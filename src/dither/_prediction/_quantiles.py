"""Inverts many cdfs at once. Each stops when it has converged, so none depends on the others.

`evaluate(y, which)` gives the curves at `y` of the cdfs whose numbers are in `which`. A step that leaves the
bracket, or is not half the step before last, gives way to bisection, so both searches always end.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from dither._prediction._cdfs import Curves

# Halley's method triples the digits, so after a step this small there are twelve.
_LAST_STEP, _RESOLUTION = 1e-4, 1e-13


def continuous_quantile(
    evaluate: Callable[[Tensor, Tensor], Curves], level: Tensor, start: Curves, unit: Tensor
) -> Tensor:
    """Halley's method on the log of the cdf. `start` is the low end, a guess and the high end.

    `unit` is the shortest distance over which the density changes.
    """
    low, y, high = start
    result, which = torch.empty_like(y), torch.arange(len(y))
    last = before_last = torch.full_like(y, math.inf)
    while len(which):
        cdf, density, slope = evaluate(y, which)
        reached = cdf >= level
        low, high = torch.where(reached, low, y), torch.where(reached, y, high)
        newton = (level / cdf).log() * cdf / density
        step = newton / (1 + newton / 2 * (slope / density - density / cdf)).clamp(0.5, 2)
        converged = newton.abs() <= _LAST_STEP * unit
        sound = (low < y + step) & (y + step < high) & (step.abs() <= before_last / 2)
        moved = torch.where(converged | sound, y + step, low / 2 + high / 2)
        going = ~converged & (high - low > _RESOLUTION * unit) & (low < moved) & (moved < high)
        result[which] = moved
        state = which, moved, low, high, level, unit, (moved - y).abs(), last
        which, y, low, high, level, unit, last, before_last = (values[going] for values in state)
    return result


def count_quantile(
    evaluate: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], level: Tensor, start: Curves
) -> Tensor:
    """Newton's method on whole numbers. The answer is above the low end, and at most the high end."""
    low, y, high = start
    result, which = torch.empty_like(y), torch.arange(len(y))
    last = before_last = torch.full_like(y, math.inf)
    while len(which):
        cdf, mass = evaluate(y, which)
        # The mass gives the cdf one count lower too, so a right guess is confirmed at once.
        reached, reached_before = cdf >= level, cdf - mass >= level
        high = torch.where(reached_before, y - 1, torch.where(reached, y, high))
        low = torch.where(reached_before, low, torch.where(reached, y - 1, y))
        step = ((level - cdf) / mass).ceil()
        sound = (low < y + step) & (y + step <= high) & (step.abs() <= before_last / 2)
        moved = torch.where(sound, y + step, ((low + high) / 2).ceil())
        # Beyond 2^53 there are no neighbouring counts to tell apart.
        going = high - low > (high * _RESOLUTION).clamp(min=1)
        result[which] = high
        state = which, moved, low, high, level, (moved - y).abs(), last
        which, y, low, high, level, last, before_last = (values[going] for values in state)
    return result
