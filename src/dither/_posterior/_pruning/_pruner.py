"""Chooses the weights to remove: those with the least signal-to-noise ratio |μ|/σ, over all tensors."""

from collections.abc import Callable, Collection

import numpy as np
import torch

from dither._model import LIKELIHOOD, MODEL, Network, Values, prefixed, unprefixed
from dither._posterior._distributions import Mask, WeightDistribution, masked, take_all
from dither._posterior._parts import Parts
from dither.errors import StateError

_FEWEST_KEPT = 2**-12  # where a search starts, as a share
_BISECTIONS = 5


def signal_to_noise(parts: Parts) -> Values:
    """For each tensor that has a spread. A pruned weight's is 0."""
    chains, settings = parts.chains, parts.record["settings"]
    if parts.traits.is_point or chains[0].size == 1 or settings.get("temperature") == 0:
        cause = "was sampled at temperature 0" if settings.get("temperature") == 0 else "is one point"
        raise StateError(
            f"This posterior {cause if len(chains) == 1 else 'is made of points'}, so it has no spread "
            'and no signal-to-noise ratio. Fit with method="bbb", or store more draws of a sampler.'
        )
    if len(chains) > 1:
        raise StateError(
            f"This posterior pools {len(chains)} chains. The same weight plays a different part in each, "
            "so a signal-to-noise ratio across them means nothing. Take one chain, as in "
            "posterior.chain(0).prune(...), or fit with chains=1."
        )
    ratios = {}
    for name in _random(chains[0], parts.network.trained):
        mean, variance = chains[0].moments(name)
        ratios[name] = torch.where(mean == 0, 0, mean.abs() / variance.sqrt()).float()
    if not any(ratio.numel() for ratio in ratios.values()):
        raise StateError("Every weight of this posterior is a point, so none has a signal-to-noise ratio.")
    return ratios


def pruned_fraction(chain: WeightDistribution, trained: Collection[str]) -> float:
    """Further training may have added tensors that were never pruned, or frozen some that were."""
    if not (kept := chain.masks):
        return 0.0
    values = chain.unmasked.varying
    added = sum(values[name].numel() for name in _random(chain, trained) if name not in kept)
    weights = sum(one.mask.numel() for one in kept.values())
    return (weights - sum(len(one.index) for one in kept.values())) / max(weights + added, 1)


def has_steady_matrix(chain: WeightDistribution, network: Network) -> bool:
    """Whether all draws have some matrix in common, and so perhaps work that is worth doing only once."""
    drawn = set(_random(chain, network.trained))
    tensors = prefixed(MODEL, [*network.module.named_parameters(), *network.module.named_buffers()])
    return any(tensor.ndim > 1 for name, tensor in tensors.items() if name not in drawn)


class Pruner:
    """Prunes one chain to any depth."""

    def __init__(self, parts: Parts) -> None:
        chain, ratios = parts.chains[0], signal_to_noise(parts)
        self._chain, self._shapes = chain, {name: ratio.shape for name, ratio in ratios.items()}
        self._kept = chain.masks
        # What is already pruned ranks below any weight that merely has a mean of zero.
        ranked = (
            ratio.masked_fill(~self._kept[name].mask.cpu(), -1) if name in self._kept else ratio
            for name, ratio in ratios.items()
        )
        self._ratios = torch.cat([ratio.flatten() for ratio in ranked]).numpy()
        self.weights, self.pruned = len(self._ratios), int((self._ratios < 0).sum())

    def count_for(self, fraction: float) -> int:
        return min(round(fraction * self.weights), self.weights - 1)

    def without(self, count: int) -> WeightDistribution:
        """With this many weights removed in all. Those already removed never come back."""
        if count <= self.pruned:
            return self._chain
        threshold = np.partition(self._ratios, count - 1)[count - 1]
        mask = self._ratios >= threshold
        mask[np.flatnonzero(self._ratios == threshold)[: count - (len(mask) - mask.sum())]] = False
        parts = torch.from_numpy(mask).split([shape.numel() for shape in self._shapes.values()])
        kept = {
            name: Mask(part.reshape(shape).clone())
            for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }
        # Where each kept weight lies among those that the chain stores now.
        among = {
            name: Mask(self._kept[name].take(one.mask)) if name in self._kept else one
            for name, one in kept.items()
        }
        inner = self._chain.unmasked.map_tensors(lambda values: take_all(among, values))
        return masked(inner, self._kept | kept)

    def most_that(self, passes: Callable[[int], bool]) -> int:
        """The largest count found to pass. It comes from the sparse end, where a trial costs least."""
        failed, count = self.weights, self.count_for(1 - _FEWEST_KEPT)
        while count > self.pruned and not passes(count):
            failed, count = count, 2 * count - self.weights
        count = max(count, self.pruned)
        for _ in range(_BISECTIONS):
            if (middle := (count + failed) // 2) == count:
                break
            count, failed = (middle, failed) if passes(middle) else (count, middle)
        return count


def _random(chain: WeightDistribution, trained: Collection[str]) -> list[str]:
    # A likelihood that is part of the model has its parameters under two names. They are not weights.
    last = chain.unmasked.varying
    own = unprefixed(LIKELIHOOD, last).values()
    return [name for name in trained if name in last and not any(last[name].equal(value) for value in own)]
