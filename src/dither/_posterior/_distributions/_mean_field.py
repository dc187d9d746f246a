"""Independent weights, w = μ + softplus(ρ)·ε."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from dither import _updates
from dither._kernels import run, softplus
from dither._model import Values
from dither._posterior._distributions._distribution import Change, Measure, WeightDistribution
from dither._posterior._distributions._families import Family
from dither.errors import FileError

# It keeps no inputs to measure BatchNorm's statistics on later, so its draws then come from a fixed pool.
BATCH_NORM_POOL = 128


@dataclass(frozen=True)
class MeanField(WeightDistribution, kind="mean_field"):
    fixed: Values
    mean: Values
    rho: Values
    family: Family
    statistics: list[Values] = field(default_factory=list)  # of each draw of the pool, if there is one

    @property
    def varying(self) -> Values:
        return self.mean

    @property
    def starting_rho(self) -> Values:
        return self.rho

    @property
    def shares_statistics(self) -> bool:
        return not self.statistics

    def sample(self, count: int, key: int) -> Iterator[Values]:
        drawn = {name: torch.empty_like(mean) for name, mean in self.mean.items()}
        pool, noise = len(self.statistics), self.family.noise
        first, key = (key, 0) if pool else (0, key)
        for position in range(count):
            tick = (first + position) % pool if pool else position
            run(
                [
                    _updates.Draw(drawn[name], mean, self.rho[name], noise(mean, key, index, tick))
                    for index, (name, mean) in enumerate(sorted(self.mean.items()))
                ]
            )
            yield self.fixed | drawn | (self.statistics[tick] if pool else {})

    def varying_moments(self, name: str) -> tuple[Tensor, Tensor]:
        return self.mean[name].cpu().double(), softplus(self.rho[name].cpu().double()) ** 2

    def with_statistics(self, measure: Measure) -> "MeanField":
        pool = replace(self, statistics=[{}] * BATCH_NORM_POOL)
        return replace(self, statistics=measure(pool.sample(BATCH_NORM_POOL, 0)))

    def map_tensors(
        self, change: Change, *, of_rho: Change | None = None, store: Change = dict
    ) -> "MeanField":
        fixed, mean, rho = change(self.fixed), change(self.mean), (of_rho or change)(self.rho)
        # Weights in other places get other noise, to which the pool's statistics do not belong.
        in_place = [one.shape for one in mean.values()] == [one.shape for one in self.mean.values()]
        return MeanField(fixed, mean, rho, self.family, self.statistics if in_place else [])

    def tensor_sets(self) -> list[Values]:
        return [self.mean, self.rho]

    def to_tree(self, *, stacked: bool = False) -> dict[str, Any]:
        tree = super().to_tree() | {"family": self.family.describe()}
        return {key: value for key, value in tree.items() if key != "statistics" or value}

    @classmethod
    def from_tree(cls, tree: dict[str, Any], path: Any, family: Any) -> "MeanField":
        if tree["family"] is None and family is None:
            raise FileError(
                f"{path} uses a family of your own, which a file cannot hold. Pass it as family=."
            )
        family = Family(family) if tree["family"] is None else Family.from_description(tree["family"])
        return cls(tree["fixed"], tree["mean"], tree["rho"], family, tree.get("statistics", []))
