"""The kinds of component that a posterior is made of, one for each chain.

Values are keyed "model.<name>" or "likelihood.<name>". Components never change once made.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from dither import _updates
from dither._kernels import run, softplus
from dither._model import Values
from dither._posterior._distributions._families import Family
from dither._posterior._distributions._mask import Mask, spread_all, take_all


@dataclass(frozen=True)
class Draws:
    """Stored draws, with their step sizes as weights. A point estimate is a single draw."""

    fixed: Values
    draws: list[Values] = field(default_factory=lambda: [{}])
    weights: list[float] = field(default_factory=lambda: [1.0])

    @property
    def size(self) -> int | None:
        return len(self.draws)

    def shares(self, count: int) -> Tensor:
        weights = torch.tensor([self.weights[index] for index in self._spread(count)], dtype=torch.float64)
        return weights / weights.sum() if weights.sum() > 0 else torch.full_like(weights, 1 / count)

    def sample(self, count: int, key: int) -> Iterator[Values]:
        return (self.fixed | self.draws[index] for index in self._spread(count))

    def moments(self, name: str) -> tuple[Tensor, Tensor]:
        """In float64, and one draw at a time, since the draws may be on disk."""
        if name in self.fixed:
            mean = self.fixed[name].cpu().double()
            return mean, torch.zeros_like(mean)
        shares = self.shares(len(self.draws)).tolist()
        origin = self.draws[-1][name].cpu().double()
        first, second = torch.zeros_like(origin), torch.zeros_like(origin)
        for share, draw in zip(shares, self.draws, strict=True):
            offset = draw[name].cpu() - origin
            first.add_(offset, alpha=share)
            second.addcmul_(offset, offset, value=share)
        return origin + first, (second - first**2).clamp(min=0)

    def _spread(self, count: int) -> list[int]:
        """The last of each of `count` equal stretches of the run."""
        return [(position + 1) * len(self.draws) // count - 1 for position in range(count)]


@dataclass(frozen=True)
class MeanField:
    """Independent weights, w = μ + softplus(ρ)·ε."""

    fixed: Values
    mean: Values
    rho: Values
    family: Family
    # If there are any, the draws come from a fixed pool, and these are each one's BatchNorm statistics.
    statistics: list[Values] = field(default_factory=list)

    @property
    def size(self) -> int | None:
        return None

    def shares(self, count: int) -> Tensor:
        return torch.full((count,), 1 / count, dtype=torch.float64)

    def sample(self, count: int, key: int) -> Iterator[Values]:
        """Each draw overwrites the one before."""
        drawn = {name: torch.empty_like(mean) for name, mean in self.mean.items()}
        pool = len(self.statistics)
        first, key = (key, 0) if pool else (0, key)
        for position in range(count):
            tick = (first + position) % pool if pool else position
            run(
                [
                    _updates.Draw(
                        drawn[name], mean, self.rho[name], self.family.noise(mean, key, index, tick)
                    )
                    for index, (name, mean) in enumerate(sorted(self.mean.items()))
                ]
            )
            yield self.fixed | drawn | (self.statistics[tick] if pool else {})

    def moments(self, name: str) -> tuple[Tensor, Tensor]:
        if name in self.fixed:
            return Draws(self.fixed).moments(name)
        return self.mean[name].cpu().double(), softplus(self.rho[name].cpu().double()) ** 2


@dataclass(frozen=True)
class Pruned:
    """`inner` has a vector of the kept weights for each tensor in `kept`. The others are zero."""

    inner: Draws | MeanField
    kept: dict[str, Mask]

    @property
    def fixed(self) -> Values:
        return spread_all(self.kept, self.inner.fixed)

    @property
    def size(self) -> int | None:
        return self.inner.size

    def shares(self, count: int) -> Tensor:
        return self.inner.shares(count)

    def sample(self, count: int, key: int) -> Iterator[Values]:
        return (spread_all(self.kept, values) for values in self.inner.sample(count, key))

    def moments(self, name: str) -> tuple[Tensor, Tensor]:
        mean, variance = self.inner.moments(name)
        if name not in self.kept:
            return mean, variance
        return self.kept[name].spread(mean), self.kept[name].spread(variance)


WeightDistribution = Draws | MeanField | Pruned


def wrapped(inner: Draws | MeanField, kept: dict[str, Mask]) -> WeightDistribution:
    return Pruned(inner, kept) if kept else inner


def unwrapped(component: WeightDistribution) -> tuple[Draws | MeanField, dict[str, Mask]]:
    return (component.inner, component.kept) if isinstance(component, Pruned) else (component, {})


def with_fixed(component: WeightDistribution, values: Values, kept: dict[str, Mask]) -> WeightDistribution:
    """Adds whole tensors that are the same in every draw. Those in `kept` stay pruned."""
    inner, own = unwrapped(component)
    kept = {name: one for name, one in kept.items() if name in values}
    return wrapped(replace(inner, fixed=inner.fixed | take_all(kept, values)), own | kept)
