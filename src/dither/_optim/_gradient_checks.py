"""Looks at a step's gradients before anything moves: refuses bad ones, and clips long ones."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dither import _updates, _warning
from dither._kernels import run
from dither._optim._parameter_state import Slot, totals
from dither.errors import DivergenceError

# Below these norms the next update cannot overflow a float32.
LARGEST_WEIGHTS = 1e12
LARGEST_GRADIENT = 1e18
_SAME_NORM_STEPS = 5
# A hundred times the change that counts as the same norm.
_TURNED = 1e-3
DIVERGED = "The run has diverged: lower lr."


class Work(NamedTuple):
    """One tensor's part in a step."""

    slot: Slot
    group: dict[str, Any]
    weights: Tensor
    gradient: Tensor | None
    prior: _updates.PriorGradient


def over_ranks(batch: Sequence[Work], sums: list[float]) -> list[float]:
    """Each tensor's sum, given the one over this rank's part of it."""
    return totals([work.slot for work in batch], sums) if batch and batch[0].slot.sharding else sums


def unscaled(batch: list[Work], scale: Tensor) -> list[Work]:
    """Undoes a GradScaler's factor."""
    given = [work.gradient for work in batch if work.gradient is not None]
    divided = iter(torch._foreach_div(given, float(scale)) if given else [])
    return [work if work.gradient is None else work._replace(gradient=next(divided)) for work in batch]


def gradient_norms(batch: Sequence[Work], step: int, *, fused: bool) -> list[float]:
    """Raises if a tensor's gradient, or its prior's, would spoil the update."""
    sums = iter(
        run(
            [_updates.SumOfSquares(work.gradient) for work in batch if work.gradient is not None], fused=fused
        )
    )
    squares = over_ranks(batch, [0.0 if work.gradient is None else next(sums) for work in batch])
    norms = list(map(math.sqrt, squares))
    for work, norm in zip(batch, norms, strict=True):
        if work.gradient is not None and not norm < LARGEST_GRADIENT:
            check_weights(batch, step)
            advice = "Look for NaN in the batch; if there is none the run has diverged, so lower lr."
            raise refusal(
                step, work.slot, f"the gradient of {{}} is {_fault(work.slot, work.gradient)}", advice
            )
        pull = work.prior.values
        if (
            work.prior.kind == _updates.GIVEN
            and pull is not None
            and not work.slot.norm(pull) < LARGEST_GRADIENT
        ):
            advice = "A prior must have a density at every value that the weights can reach."
            raise refusal(
                step, work.slot, f"the prior's gradient for {{}} is {_fault(work.slot, pull)}", advice
            )
    return norms


def check_weights(batch: Sequence[Work], step: int) -> None:
    """Costs a pass over the weights, so it is for when something already looks wrong."""
    for work in batch:
        if not work.slot.norm(work.weights) < LARGEST_WEIGHTS:
            raise refusal(
                step, work.slot, f"the weights of {{}} are {_fault(work.slot, work.weights)}", DIVERGED
            )


def refusal(step: int, slot: Slot, cause: str, advice: str) -> DivergenceError:
    message = f"Step {step} was refused, and nothing has changed: {cause.format(repr(slot.label))}. {advice}"
    return DivergenceError(message, step, slot.label)


def _fault(slot: Slot, values: Tensor) -> str:
    values = slot.whole(values)
    if values.isnan().any():
        return "not finite (NaN)"
    return "not finite (inf)" if values.isinf().any() else f"too large (up to {values.abs().max():.1e})"


class OutsideClipping:
    """Spots `clip_grad_norm_`, which shrinks the data's pull but not the prior's or the noise.

    Its mark is a gradient that was edited in place and keeps the same norm while its direction changes.
    """

    def __init__(self) -> None:
        self._norm, self._repeats = 0.0, 0
        self._sums: list[float] = []
        self.steps = 0  # that were clipped, once the clipping had been spotted

    def watch(self, batch: Sequence[Work], norm: float) -> None:
        if self._repeats >= _SAME_NORM_STEPS:
            self.steps += math.isclose(norm, self._norm, rel_tol=1e-5)
            return
        if math.isclose(norm, self._norm, rel_tol=1e-5):
            self._repeats += self._looks_clipped(batch, norm)
            if self._repeats == _SAME_NORM_STEPS:
                _warning.warn(
                    f"The gradient's norm keeps being {norm:.4g}, so it looks clipped outside the optimizer. "
                    "That widens the posterior. Pass max_grad_norm= to the optimizer instead.",
                    stacklevel=2,
                )
        elif norm > self._norm or not self._repeats:
            # Steps too short to be clipped do not break a run of clipped ones.
            self._norm, self._repeats, self._sums = norm, 0, []

    def _looks_clipped(self, batch: Sequence[Work], norm: float) -> bool:
        gradients = [work.gradient for work in batch if work.gradient is not None]
        # Autograd's own copies and sums count as edits too, so this alone would accuse a steady gradient.
        if not any(gradient._version for gradient in gradients):
            return False
        sums = [float(gradient.sum()) for gradient in gradients]
        if len(sums) != len(self._sums):
            self._sums = sums
        return math.dist(sums, self._sums) > _TURNED * norm
