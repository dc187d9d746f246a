"""Inverts many cdfs at once. Each stops when it has converged, so none depends on the others."""

import math
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from dither._prediction._cdfs import Curves

BLOCK_VALUES = 2**16  # a block of draws and rows this large stays in the processor's cache
Rows = Tensor | slice
# Halley's method triples the digits, so after a step this small there are twelve.
_LAST_STEP, _RESOLUTION = 1e-4, 1e-13


def search(
    evaluate: Callable[[Tensor, Rows], Curves],
    level: Tensor,
    start: Curves,
    unit: Tensor | None,
    block: int = sys.maxsize,
) -> Tensor:
    """Halley's method on the log of the cdf or, with no `unit`, Newton's on whole numbers.

    `evaluate(y, rows)` gives the curves of at most `block` cdfs. `start` is the low end, a guess and the high
    end, and `unit` the shortest distance over which the density changes. A step that leaves the bracket or
    is not half the step before last gives way to bisection, so the search always ends.
    """
    low, y, high = start
    result, which = torch.empty_like(y), torch.arange(len(y))
    last = before_last = torch.full_like(y, math.inf)
    while len(which):
        blocks = (slice(first, first + block) for first in range(0, len(y), block))
        found = [evaluate(y[one], one if len(y) == len(result) else which[one]) for one in blocks]
        cdf, density, slope = map(torch.cat, zip(*found, strict=True)) if found[1:] else found[0]
        reached = cdf >= level
        low, high = torch.where(reached, low, y), torch.where(reached, y, high)
        middle = low / 2 + high / 2
        if unit is None:
            # The mass gives the cdf one count lower too, so a right guess is confirmed at once.
            before = cdf - density >= level
            converged, high = reached & ~before, torch.where(before, y - 1, high)
            step, middle = ((level - cdf) / density).ceil_().masked_fill_(converged, 0), middle.ceil_()
            beyond, resolution = high + 1, (high * _RESOLUTION).clamp(min=1)  # large floats skip counts
        else:
            newton, own = (level / cdf).log() * cdf / density, unit[which]
            step = newton / (1 + newton / 2 * (slope / density - density / cdf)).clamp(0.5, 2)
            converged, beyond, resolution = newton.abs() <= _LAST_STEP * own, high, _RESOLUTION * own
        aim = y + step
        moved = torch.where((low < aim) & (aim < beyond) & (step.abs() <= before_last / 2), aim, middle)
        result[which] = torch.where(converged, aim, high)
        going = (~converged & (high - low > resolution) & (low < moved) & (moved < beyond)).nonzero()[:, 0]
        state = which, moved, low, high, level, (moved - y).abs(), last
        which, y, low, high, level, last, before_last = (values[going] for values in state)
    return result


def mirrored(level: Tensor) -> tuple[Tensor, Tensor]:
    """A sign and a level. An upper tail is the mirror image's lower one, where a level keeps its digits."""
    return torch.where(level > 0.5, -1.0, 1.0), torch.minimum(level, 1 - level)
