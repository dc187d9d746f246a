"""Schedules: functions from the number of steps taken, starting at 0, to a value.

Pass one as `lr=` or `kl_weight=`. Any such function serves, and torch's LR schedulers work too.
"""

import math
from dataclasses import dataclass

from dither import _checks

__all__ = ["Cosine", "Cyclical", "GeometricKL", "KLWarmup", "Polynomial"]


@dataclass(frozen=True)
class Polynomial:
    """`scale`·(`offset` + t)^-`exponent`: the decay a(b + t)^-γ of Welling & Teh (2011)."""

    scale: float
    offset: float = 1.0
    exponent: float = 0.55

    def __post_init__(self) -> None:
        _checks.number("scale", self.scale, above=0)
        _checks.number("offset", self.offset, above=0)
        _checks.number("exponent", self.exponent, at_least=0)

    @classmethod
    def between(cls, first: float, last: float, *, steps: int, exponent: float = 0.55) -> "Polynomial":
        """The decay that gives `first` at the first of `steps` steps and `last` at the last."""
        _checks.number("last", last, above=0, below=_checks.number("first", first, above=0))
        stretch = (first / last) ** (1 / _checks.number("exponent", exponent, above=0))
        offset = (_checks.count("steps", steps, at_least=2) - 1) / (stretch - 1)
        return cls(first * offset**exponent, offset, exponent)

    def __call__(self, step: int) -> float:
        return self.scale * (self.offset + step) ** -self.exponent


@dataclass(frozen=True)
class Cosine:
    """Falls from `first` to `last` along half a cosine over `steps` steps, then stays there."""

    first: float
    steps: int
    last: float = 0.0

    def __post_init__(self) -> None:
        _checks.number("first", self.first, at_least=0)
        _checks.count("steps", self.steps)
        _checks.number("last", self.last, at_least=0)

    def __call__(self, step: int) -> float:
        return self.last + (self.first - self.last) * _half_cosine(min(step / self.steps, 1))


@dataclass(frozen=True)
class Cyclical:
    """Falls from `peak` towards 0 and jumps back, every `period` steps (Zhang et al. 2020).

    For the first `exploration` of each cycle a sampler adds no noise and keeps no draws: its long steps
    are for finding another mode.
    """

    peak: float
    period: int
    exploration: float = 0.8

    def __post_init__(self) -> None:
        _checks.number("peak", self.peak, above=0)
        _checks.count("period", self.period, at_least=2)
        _checks.number("exploration", self.exploration, at_least=0, at_most=1 - 1 / self.period)

    def __call__(self, step: int) -> float:
        return self.peak * _half_cosine(step % self.period / self.period)

    def explores(self, step: int) -> bool:
        """Whether this step falls in the exploring part of its cycle."""
        return step % self.period / self.period < self.exploration - 1e-12


@dataclass(frozen=True)
class KLWarmup:
    """Raises the KL's weight in a straight line to `final` over `steps` steps."""

    steps: int
    final: float = 1.0

    def __post_init__(self) -> None:
        _checks.count("steps", self.steps)
        _checks.number("final", self.final, at_least=0)

    def __call__(self, step: int) -> float:
        return self.final * min((step + 1) / self.steps, 1)


@dataclass(frozen=True)
class GeometricKL:
    """The KL weights of Blundell et al. (2015): M·2^-i / (1 - 2^-M) for batch i of M = `batches`.

    They average 1 over an epoch.
    """

    batches: int

    def __post_init__(self) -> None:
        _checks.count("batches", self.batches)

    def __call__(self, step: int) -> float:
        return self.batches * 0.5 ** (step % self.batches + 1) / (1 - 0.5**self.batches)


def _half_cosine(progress: float) -> float:
    return 0.5 * (1 + math.cos(math.pi * progress))
