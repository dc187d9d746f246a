"""Moves a learned prior scale and its weights together, so that the scale mixes.

A head has thousands of weights that the data says little about. Given them, a Gibbs step can change their
scale by only a percent. This move holds (w - centre)/s instead and draws s from its exact conditional, by
slice sampling. The two together are the interweaving of Yu & Meng (2011).
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dither._methods._exact_moves._slicing import BEYOND_GIBBS, is_due, slice_step
from dither._methods._tuned_langevin import TunedLangevin
from dither._optim import Scales, publish

_WIDTH = 2.0  # of the first interval, in log s
_STEPS_BETWEEN_GIBBS = 200
_MOVES_BETWEEN_WINDOWS = 4
# As a share of s. Where only the prior holds a weight, this widens it by the 4% that the tuner allows.
_LONGEST_STEP = 0.4


class Rescaling:
    def __init__(self, sampler: TunedLangevin, batches: int) -> None:
        self._sampler, self._batches = sampler, batches
        # The step's length widens the weights by a few percent, which each Gibbs step passes on to s, and
        # so back to the weights. It is still needed for a scale that the data pins down, but rarely.
        sampler.gibbs_stride = max(
            sampler.gibbs_stride, min(_STEPS_BETWEEN_GIBBS, sampler.draws.burn_in // 10)
        )

    @torch.no_grad()
    def after(self, steps: int, mean_nll: Callable[[], float]) -> None:
        """Call it when the sampler has taken so many more steps. `mean_nll` is over all the rows."""
        sampler = self._sampler
        if not self._is_due(steps):
            return
        learned = [
            scales
            for scales in sampler.trained.learned_scales()
            if scales.param.tensor.ndim > 1 and not scales.per_input
            if scales.param.kept is None and scales.param.padding is None
        ]
        rng = sampler.stepper.rng(BEYOND_GIBBS)
        for scales in learned * (_MOVES_BETWEEN_WINDOWS if sampler.draws.is_burning_in else 1):
            self._move(scales, mean_nll, rng)
        if not sampler.draws.is_burning_in:
            for scales in learned:
                _limit_steps(scales)
        elif learned:
            sampler.tuner.restart_window()
            self._state["rescaled_at"] = sampler.stepper.steps

    def _is_due(self, steps: int) -> bool:
        sampler = self._sampler
        if not sampler.draws.is_burning_in:
            return is_due(sampler, steps, self._batches)
        # Between the tuner's windows, since within one it would take the jump for gradient noise.
        is_restarting = sampler.stepper.steps <= self._state.get("rescaled_at", 0) + 1
        return sampler.tuner.is_between_windows and not is_restarting

    @property
    def _state(self) -> dict[str, Any]:
        """The optimizer's, so that a checkpoint has it."""
        return self._sampler.trained.params[0].state

    def _move(self, scales: Scales, mean_nll: Callable[[], float], rng: np.random.Generator) -> None:
        param, weight = scales.param, self._sampler.stepper.num_data / self._sampler.temperature
        weights, variance = param.weights(), scales.variance()
        start = weights.detach().clone()
        offsets = start - param.state.get("prior_center", 0.0)

        def energy(change: float) -> float:
            """Up to a constant, with log s changed by this much. It leaves the weights there."""
            weights.copy_(start.add(offsets, alpha=math.expm1(change)))
            publish([param])
            return weight * mean_nll() - change + math.log(scales.guess + variance[0] * math.exp(2 * change))

        scales.set(variance * math.exp(2 * slice_step(energy, _WIDTH, rng)))


def _limit_steps(scales: Scales) -> None:
    """The steps were tuned at one s, and it may now be far smaller. They depend on s alone, so stay exact."""
    state = scales.param.state
    if "length" not in state:
        return
    if "tuned_length" not in state:
        state["tuned_length"] = state["length"].clone()
    length, tuned = state["length"], state["tuned_length"]
    # A chain that blew up has shortened its steps since, and that must last.
    tuned.mul_((length / tuned.clamp(max=state.get("longest", math.inf))).nan_to_num(1.0))
    state["longest"] = _LONGEST_STEP * math.sqrt(scales.variance()[0])
    length.copy_(tuned.clamp(max=state["longest"]))
