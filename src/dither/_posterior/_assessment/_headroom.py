"""How much better the rows could be fitted by reweighting the outputs that the draws already give.

A run that stopped early, or that its prior holds back, leaves much to gain. A finished one leaves about as
much as its own spread costs it.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dither._model import Values, cast
from dither.likelihoods import Gaussian, _or_base

if TYPE_CHECKING:
    from dither._posterior._posterior import Posterior

_ROWS_A_DIRECTION = 16
_FLATTEST = 1e-5  # of the largest curvature; below it lies rounding
_STEP_LENGTHS = (1.0, 0.5, 0.25, 0.125)
_NEGLIGIBLE_ERROR = 0.1  # of the targets' spread
_NUDGE = 0.01  # of a tensor's typical weight


def nearby(posterior: "Posterior", count: int) -> Iterator[Values]:
    """A point has no draws to give directions, so these stand in for them."""
    point, generator = next(posterior._parts.draws(1, 0)), torch.Generator().manual_seed(0)
    weights = {name: point[name] for name in posterior._parts.network.trained}
    for _ in range(count):
        yield point | {
            name: one
            + _NUDGE * one.square().mean().sqrt() * torch.randn(one.shape, generator=generator).to(one)
            for name, one in weights.items()
        }


@torch.inference_mode(False)
@torch.no_grad()
def measure_headroom(outputs: Tensor, likelihood: Any, y: Tensor) -> dict[str, float]:
    """In nats a target. `outputs` has the draws on its leading axis."""
    if latent := _or_base(likelihood)._on_latent_scale(outputs, y):
        outputs, y = latent  # draws give a mixture's parts different roles, so only middles can be averaged
        likelihood = Gaussian(max(float((outputs.mean(0) - y).square().mean().sqrt()), _NEGLIGIBLE_ERROR))
    y, center = cast(y, outputs).clone(), outputs.mean(0)
    targets = y.numel() / len(y)

    def loss(values: Tensor) -> Tensor:
        return likelihood.nll(values, y).mean() / targets

    directions = _directions(outputs, center)
    try:
        step, by_chance = _newton_step(loss, center, directions)
        best = min(float(loss(center + length * step).nan_to_num(torch.inf)) for length in _STEP_LENGTHS)
    except (RuntimeError, ValueError):  # a user's likelihood may lack a second derivative, or a density there
        return {}
    start = float(loss(center))
    return {
        "headroom": max(start - best, 0.0),
        "headroom_by_chance": by_chance,
        "cost_of_spread": sum(float(loss(drawn)) for drawn in outputs) / len(outputs) - start,
    }


def _directions(outputs: Tensor, center: Tensor) -> Tensor:
    """A shift, a stretch, and as many of the draws' departures as the rows can test."""
    departures = outputs[1 : 1 + len(center) // _ROWS_A_DIRECTION] - center
    directions = torch.stack([torch.ones_like(center), center - center.mean(0), *departures]).flatten(1)
    lengths = directions.norm(dim=1, keepdim=True)
    return (directions / lengths)[lengths[:, 0] > 0]


def _newton_step(
    loss: Callable[[Tensor], Tensor], center: Tensor, directions: Tensor
) -> tuple[Tensor, float]:
    """The step, and a gain that the rows' own scatter would seldom give it."""
    with torch.enable_grad():
        leaf = center.flatten().clone().requires_grad_()
        (gradient,) = torch.autograd.grad(loss(leaf.view_as(center)), leaf, create_graph=True)
        bent = [torch.autograd.grad(gradient, leaf, one, retain_graph=True)[0] for one in directions]
    curvatures, axes = torch.linalg.eigh((directions @ torch.stack(bent).T).cpu().double())
    # Heavy tails bend the loss the other way, where the step must still go downhill.
    curvatures = curvatures.abs().clamp(min=_FLATTEST * float(curvatures.abs().max()))
    slopes = axes.T @ (directions * gradient).view(len(directions), len(center), -1).sum(2).cpu().double()
    step = -(axes @ (slopes.sum(1) / curvatures)).to(directions) @ directions
    scatter = (slopes - slopes.mean(1, keepdim=True)).square().sum(1) / curvatures / 2
    # Each axis gains its scatter times a chi-square. This is about their sum's 99.9th percentile.
    return step.view_as(center), float(2 * scatter.sum() + 9 * scatter.max())
