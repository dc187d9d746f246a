"""A pruned distribution: another one over the kept weights, and zeros for the rest."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dither._model import Values
from dither._posterior._distributions._distribution import (
    Change,
    Measure,
    WeightDistribution,
    chain_from_tree,
)
from dither._posterior._distributions._mask import Mask, spread_all, take_all


@dataclass(frozen=True)
class Masked(WeightDistribution, kind="pruned"):
    inner: WeightDistribution
    kept: dict[str, Mask]

    masks = property(lambda self: self.kept)
    unmasked = property(lambda self: self.inner)
    size = property(lambda self: self.inner.size)
    shares_statistics = property(lambda self: self.inner.shares_statistics)
    fixed = property(lambda self: self._whole(self.inner.fixed))
    varying = property(lambda self: self._whole(self.inner.varying))
    starting_rho = property(lambda self: self._whole(self.inner.starting_rho))

    def shares(self, count: int) -> Tensor:
        return self.inner.shares(count)

    def sample(self, count: int, key: int) -> Iterator[Values]:
        return map(self._whole, self.inner.sample(count, key))

    def varying_moments(self, name: str) -> tuple[Tensor, Tensor]:
        mean, variance = (self._whole({name: one})[name] for one in self.inner.moments(name))
        return mean, variance

    moments = varying_moments

    def with_statistics(self, measure: Measure) -> "Masked":
        return Masked(self.inner.with_statistics(lambda draws: measure(map(self._whole, draws))), self.kept)

    def with_fixed(self, values: Values) -> "Masked":
        return Masked(self.inner.with_fixed(take_all(self.kept, values)), self.kept)

    def with_draws(self, places: Sequence[int]) -> "Masked":
        return Masked(self.inner.with_draws(places), self.kept)

    def map_tensors(
        self, change: Change, *, of_rho: Change | None = None, store: Change = dict
    ) -> WeightDistribution:
        def on_whole(function: Change, values: Values) -> Values:
            new = function(whole := self._whole(values))
            # What is unchanged stays where it is, which may be on disk.
            same = {name: values[name] for name in whole if new.get(name) is whole[name]}
            return new | same | take_all(self.kept, {name: new[name] for name in new if name not in same})

        change, of_rho = (functools.partial(on_whole, one) for one in (change, of_rho or change))
        inner = self.inner.map_tensors(change, of_rho=of_rho, store=store)
        left = inner.fixed | inner.varying
        return masked(inner, {name: mask for name, mask in self.kept.items() if name in left})

    def to_tree(self, *, stacked: bool = False) -> dict[str, Any]:
        kept = {name: mask.to_tree() for name, mask in self.kept.items()}
        return {"kind": self.kind, "kept": kept, "inner": self.inner.to_tree(stacked=stacked)}

    @classmethod
    def from_tree(cls, tree: dict[str, Any], path: Any, family: Any) -> "Masked":
        kept = {name: Mask.from_tree(mask, path, name) for name, mask in tree["kept"].items()}
        return cls(chain_from_tree(tree["inner"], path, family), kept)

    def _whole(self, values: Values) -> Values:
        return spread_all(self.kept, values)


def masked(inner: WeightDistribution, masks: dict[str, Mask]) -> WeightDistribution:
    """`inner` has a vector of the kept weights for each tensor in `masks`."""
    return Masked(inner, masks) if masks else inner


def with_fixed(chain: WeightDistribution, values: Values, masks: dict[str, Mask]) -> WeightDistribution:
    """Adds whole tensors that are the same in every draw. Those in `masks` stay pruned."""
    masks = chain.masks | {name: mask for name, mask in masks.items() if name in values}
    return masked(chain.unmasked, masks).with_fixed(values)
