"""Stored draws, with their step sizes as weights. A point estimate is a single draw."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from dither._model import Values
from dither._posterior._distributions._distribution import KINDS, Change, Measure, WeightDistribution


@dataclass(frozen=True)
class Draws(WeightDistribution, kind="draws"):
    fixed: Values
    draws: list[Values] = field(default_factory=lambda: [{}])
    weights: list[float] = field(default_factory=lambda: [1.0])

    shares_statistics = False

    @property
    def varying(self) -> Values:
        return self.draws[-1]

    @property
    def size(self) -> int:
        return len(self.draws)

    def shares(self, count: int) -> Tensor:
        weights = torch.tensor([self.weights[index] for index in self._spread(count)], dtype=torch.float64)
        return weights / weights.sum() if weights.sum() > 0 else super().shares(count)

    def sample(self, count: int, key: int) -> Iterator[Values]:
        return (self.fixed | self.draws[index] for index in self._spread(count))

    def varying_moments(self, name: str) -> tuple[Tensor, Tensor]:
        """One draw at a time, since the draws may be on disk."""
        origin = self.varying[name].cpu().double()
        first, second = torch.zeros_like(origin), torch.zeros_like(origin)
        for share, draw in zip(self.shares(self.size).tolist(), self.draws, strict=True):
            offset = draw[name].cpu() - origin
            first.add_(offset, alpha=share)
            second.addcmul_(offset, offset, value=share)
        return origin + first, (second - first**2).clamp(min=0)

    def with_statistics(self, measure: Measure) -> "Draws":
        found = measure(self.sample(self.size, 0))
        fixed = {name: value for name, value in self.fixed.items() if name not in found[0]}
        return Draws(fixed, [draw | own for draw, own in zip(self.draws, found, strict=True)], self.weights)

    def with_fixed(self, values: Values) -> "Draws":
        draws = [{name: value for name, value in draw.items() if name not in values} for draw in self.draws]
        return Draws(self.fixed | values, draws, self.weights)

    def with_draws(self, places: Sequence[int]) -> "Draws":
        return Draws(self.fixed, [self.draws[at] for at in places], [self.weights[at] for at in places])

    def map_tensors(self, change: Change, *, of_rho: Change | None = None, store: Change = dict) -> "Draws":
        def changed(draw: Values) -> Values:
            new = change(draw)
            return new | store({name: value for name, value in new.items() if value is not draw.get(name)})

        return replace(self, fixed=change(self.fixed), draws=list(map(changed, self.draws)))

    def tensor_sets(self) -> list[Values]:
        return self.draws

    def to_tree(self, *, stacked: bool = False) -> dict[str, Any]:
        if not stacked:
            return super().to_tree()
        draws = {name: torch.stack([draw[name] for draw in self.draws]) for name in self.draws[0]}
        return super().to_tree() | {"kind": "stacked_draws", "draws": draws}

    @classmethod
    def from_tree(cls, tree: dict[str, Any], path: Any, family: Any) -> "Draws":
        draws, weights = tree["draws"], tree["weights"]
        if tree["kind"] == "stacked_draws":
            draws = [{name: rows[at].clone() for name, rows in draws.items()} for at in range(len(weights))]
        return cls(tree["fixed"], draws, weights)

    def _spread(self, count: int) -> list[int]:
        """The last of each of `count` equal stretches of the run."""
        return [(position + 1) * self.size // count - 1 for position in range(count)]


KINDS["stacked_draws"] = Draws
