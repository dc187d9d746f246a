"""Tells a wild value from a rare one, which is large too but comes again.

The most extreme values are kept apart from the running moments, so each can be judged anew as evidence grows.
"""

import math
from typing import NamedTuple

import numpy as np

_KEPT = 8  # at each end
# New values wait among the kept ones until there are this many, since to sort them one by one is slow.
MOST_WAITING = 4 * _KEPT
# A value is wild if it lies this many times the confirmed range beyond that range.
_SLACK = 2.0


class Range(NamedTuple):
    """What enough values have reached, for each column."""

    low: np.ndarray
    high: np.ndarray

    def tame(self, values: np.ndarray) -> np.ndarray:
        """Moves wild values to the range's edge. Until it has a width, nothing says what is far."""
        slack = np.where(self.high > self.low, _SLACK * (self.high - self.low), np.inf)
        with np.errstate(invalid="ignore"):  # an empty range runs from ∞ to -∞
            wild = (values > self.high + slack) | (values < self.low - slack)
        return np.where(wild, values.clip(self.low, self.high), values)

    def widened(self, ends: np.ndarray, count: float) -> "Range":
        """By what the `ends` of `count` values confirm.

        The witnesses needed grow as log(count). So a few accidents are outgrown, while whatever comes at a
        steady rate is believed in the end, and the rewards' mean is learned without bias.
        """
        witnesses = min(max(int(math.log(max(count, 1) / 10)), 2), _KEPT)
        if len(ends) < witnesses:
            return self
        ends = np.sort(ends, axis=0)
        return Range(np.minimum(self.low, ends[witnesses - 1]), np.maximum(self.high, ends[-witnesses]))


def split(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows at both ends, and those between, which can never be wild."""
    stop = max(len(ordered) - _KEPT, _KEPT)
    return np.concatenate([ordered[:_KEPT], ordered[stop:]]), ordered[_KEPT:stop]
