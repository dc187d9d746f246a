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
from dither._optim import Offsets, ParameterStep, adam_update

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
    parts: list[ParameterStep], share: Any, num_data: float, clip: float = 1.0, offsets: Offsets = 0
) -> list[_updates.Adam]:
    """At `share` of the peak rate."""
    if any("stays_near" not in part.param.state for part in parts):
        _note_trained(parts)
    queue = []
    for part in parts:
        state, rate = part.param.state, share * _PEAK * part.group["lr"]
        if "descent_rate" in state:
            lr, growth = share * state["descent_rate"] * part.group["lr"], 0.0
        else:
            rate = rate * _SHARE_FOR_TRAINED if state["stays_near"] else rate
            lr, growth = rate * unit(part), 1 / unit(part)
        update = adam_update(part, {"lr": lr, **_OPTIONS}, 1 / num_data, clip, offsets)
        queue.append(update._replace(growth=growth))
    return queue


def slow_the_noise(parts: list[ParameterStep], likelihood: Any, num_data: float, steps: int) -> None:
    """With more weights than rows, the joint mode fits every row and has a noise level of zero.

    A chain tuned in that funnel takes steps too short ever to leave it. Once the chain is warm, its own
    jitter keeps the level from falling further than the posterior asks.
    """
    learns = isinstance(likelihood, likelihoods.Gaussian | likelihoods.StudentT)
    if learns and sum(part.param.size for part in parts) > num_data:
        for part in parts:
            if any(part.param.tensor is one for one in likelihood.parameters()):
                part.param.state["descent_rate"] = 2 * _NOISE_TRAVEL / steps


def _note_trained(parts: list[ParameterStep]) -> None:
    """Weights that start at their prior's centre are trained ones, and meant to stay near it.

    The last layer is not held back. It has no features to lose, and may be a fresh head with far to go.
    """
    centred = [part for part in parts if "prior_center" in part.param.state]
    # A fresh model under an earlier posterior as its prior does not start at the centre.
    trained = any(_starts_at_center(part) for part in centred)
    last = max((part.param.position for part in parts if part.param.is_matrix), default=0)
    for part in parts:
        state = part.param.state
        state.setdefault("stays_near", trained and "prior_center" in state and part.param.position < last)


def _starts_at_center(part: ParameterStep) -> bool:
    center, norm = part.param.state["prior_center"], part.param.norm
    return bool(norm(part.weights - center) <= _NEAR * norm(center))


def rate_at(step: Offsets, steps: int) -> Any:
    """A short ramp up, then a cosine down, as a share of the peak."""
    progress = (step + 1) / (steps + 1)
    return np.minimum(progress / _RAMP, 1.0) * 0.5 * (1 + np.cos(math.pi * progress))


def unit(part: ParameterStep) -> float:
    """The size of a typical weight in the tensor, when it was first seen."""
    state = part.param.state
    if "unit" not in state:
        squares = part.param.total(run([_updates.SumOfSquares(part.weights)])[0])
        state["unit"] = math.sqrt(squares / part.param.size) or _UNIT_OF_ZEROS
    return state["unit"]


def size(part: ParameterStep) -> Tensor:
    return part.weights.detach().abs() + unit(part)


def forget_descent(part: ParameterStep) -> None:
    for key in ("first", "second", "step", "descent_rate"):
        part.param.state.pop(key, None)
