"""Moves a head's bias against the weights that imitate it.

Features that are far from centred can nearly make a constant. The posterior then has a long ridge, along
which the bias rises as those weights fall, and which no rotation of the features alone can straighten.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from dither._methods import Sampler
from dither._optim import publish
from dither._training._exact_moves._slicing import generator, is_due, slice_step

_WIDTH = 200  # of the first interval, in steps of the bias


class BiasMove:
    def __init__(self, sampler: Sampler, batches: int, layer: str, constant: Tensor) -> None:
        """`constant` holds the weights that bring the features of `layer` closest to 1."""
        self._sampler, self._batches, self._layer, self._constant = sampler, batches, layer, constant

    @torch.no_grad()
    def after(self, steps: int, mean_nll: Callable[[], float]) -> None:
        """Call it when the sampler has taken so many more steps. `mean_nll` is over all the rows."""
        sampler = self._sampler
        if sampler.steps < sampler._burn_in or not is_due(sampler, steps, self._batches):
            return
        by_name = {
            slot.name: (slot, prior) for slot, prior in zip(sampler._slots, sampler._priors, strict=True)
        }
        parts = [by_name.get(f"{self._layer}.{kind}") for kind in ("weight", "bias")]
        if parts[0] is None or parts[1] is None or "length" not in parts[1][0].state:
            return
        slots, priors = [parts[0][0], parts[1][0]], [parts[0][1], parts[1][1]]
        rng, starts = generator(sampler), [slot.weights().detach().clone() for slot in slots]
        rise = torch.from_numpy(rng.standard_normal(len(starts[1]))).to(starts[1]) * slots[1].state["length"]

        def energy(change: float) -> float:
            for slot, start, direction in zip(
                slots, starts, (-rise.outer(self._constant), rise), strict=True
            ):
                slot.weights().copy_(start.add(direction, alpha=change))
            publish(slots)
            log_prior = sum(
                float(p.log_prob(s.weights().double())) for s, p in zip(slots, priors, strict=True)
            )
            return (sampler.num_data * mean_nll() - log_prior) / sampler.temperature

        slice_step(energy, _WIDTH, rng)
