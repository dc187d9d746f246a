"""The opening of a self-tuned run: Adam, with steps in proportion to each weight's size.

No fixed rate suits both a weight that must reach 100 and one that must settle to within 0.001. A
proportional step reaches either in a number of steps that grows with the logarithm.
"""

import math
from typing import Any

import numpy as np
from torch import Tensor

from dither import _updates, likelihoods
from dither._kernels import run
from dither._optim import Ahead, Work, adam_update

# A short memory, since gradients fall by orders of magnitude on the way down.
_OPTIONS = {"betas": (0.9, 0.97), "eps": 1e-12}
_UNIT_OF_ZEROS = 0.1
_RAMP = 0.05
_PEAK, _SHARE_FOR_TRAINED = 0.04, 0.05  # of a weight's size in a step, and of that
_STEPS_TO_WARM_UP = 600
_NOISE_TRAVEL = math.log(2)  # how far a noise level's log may move, where the mode would fit every row
_NEAR = 0.25  # as a share of the centre's norm


def descent_steps(burn_in: int, most: float = math.inf) -> int:
    return int(min(burn_in * 2 // 5, most))


def is_cold(step: int, burn_in: int, descent: int) -> bool:
    """Whether the noise may not yet have spread the weights that the descent brought to rest."""
    return step < max(burn_in / 2, descent + _STEPS_TO_WARM_UP)


def descent_updates(
    batch: list[Work], share: Any, num_data: float, clip: float = 1.0, ahead: Ahead = 0
) -> list[_updates.Adam]:
    """At `share` of the peak rate."""
    if any("stays_near" not in work.slot.state for work in batch):
        _note_trained(batch)
    queue = []
    for work in batch:
        state, rate = work.slot.state, share * _PEAK * work.group["lr"]
        if "descent_rate" in state:
            lr, growth = share * state["descent_rate"] * work.group["lr"], 0.0
        else:
            rate = rate * _SHARE_FOR_TRAINED if state["stays_near"] else rate
            lr, growth = rate * unit(work), 1 / unit(work)
        update = adam_update(work, {"lr": lr, **_OPTIONS}, 1 / num_data, clip, ahead)
        queue.append(update._replace(growth=growth))
    return queue


def slow_the_noise(batch: list[Work], likelihood: Any, num_data: float, steps: int) -> None:
    """With more weights than rows, the joint mode fits every row and has a noise level of zero.

    A chain tuned in that funnel takes steps too short ever to leave it. Once the chain is warm, its own
    jitter keeps the level from falling further than the posterior asks.
    """
    learns = isinstance(likelihood, likelihoods.Gaussian | likelihoods.StudentT)
    if learns and sum(work.slot.size for work in batch) > num_data:
        for work in batch:
            if any(work.slot.parameter is one for one in likelihood.parameters()):
                work.slot.state["descent_rate"] = 2 * _NOISE_TRAVEL / steps


def _note_trained(batch: list[Work]) -> None:
    """Weights that start at their prior's centre are trained ones, and meant to stay near it.

    The last layer is not held back. It has no features to lose, and may be a fresh head with far to go.
    """
    centred = [work for work in batch if "prior_center" in work.slot.state]
    # A fresh model under an earlier posterior as its prior does not start at the centre.
    trained = any(_starts_at_center(work) for work in centred)
    last = max((work.slot.position for work in batch if work.slot.is_matrix), default=0)
    for work in batch:
        state = work.slot.state
        state.setdefault("stays_near", trained and "prior_center" in state and work.slot.position < last)


def _starts_at_center(work: Work) -> bool:
    center, norm = work.slot.state["prior_center"], work.slot.norm
    return bool(norm(work.weights - center) <= _NEAR * norm(center))


def rate_at(step: Ahead, steps: int) -> Any:
    """A short ramp up, then a cosine down, as a share of the peak."""
    progress = (step + 1) / (steps + 1)
    return np.minimum(progress / _RAMP, 1.0) * 0.5 * (1 + np.cos(math.pi * progress))


def unit(work: Work) -> float:
    """The size of a typical weight in the tensor, when it was first seen."""
    state = work.slot.state
    if "unit" not in state:
        squares = work.slot.total(run([_updates.SumOfSquares(work.weights)])[0])
        state["unit"] = math.sqrt(squares / work.slot.size) or _UNIT_OF_ZEROS
    return state["unit"]


def size(work: Work) -> Tensor:
    return work.weights.detach().abs() + unit(work)


def forget_descent(work: Work) -> None:
    for key in ("first", "second", "step", "descent_rate"):
        work.slot.state.pop(key, None)
