"""The likelihood's gradients at a posterior's draws, to compare with what a user's own loop gave it.

A figure is for one row's NLL. A tensor's is a mean over its weights, each in units of its posterior spread.
"""

import math
import statistics
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dither._model import (
    MODEL,
    Batch,
    cast,
    copy_sharing_parameters,
    load_draw,
    prefixed,
    set_training_mode,
    spread_rows,
)
from dither._prediction import widened
from dither.diagnostics import paired_groups

if TYPE_CHECKING:
    from dither._posterior._posterior import Posterior

FEWEST_ROWS = 8
_ROWS, _DRAWS = (32, 1024), (16, 128)  # the fewest that a large model gets, and the most
_WEIGHTS_TIMES_ROWS, _WEIGHTS_TIMES_DRAWS, _MOST_INPUTS = 2e8, 4e6, 2**19
_WEIGHTS_A_TENSOR = 256
_STRETCHES, _LATE_DRAWS = 16, 5
_PAIRS, _MOST_GROUP_PASSES = (16, 64), 1024
PASSES = 64  # over the affordable rows, for `group_gradients`


class _Reading(NamedTuple):
    """Of one draw, on half of the rows."""

    gradient: Tensor  # of the watched weights
    curvature: Tensor
    squares: Tensor  # over all weights: a row's squared gradient, and its curvature
    by_row: Tensor  # each row's curvature in its outputs


def affordable_rows(posterior: "Posterior", batch: Batch) -> int:
    inputs = sum(value.numel() for value in batch[0].tensors().values()) / len(batch[1])
    return _within(_ROWS, min(_WEIGHTS_TIMES_ROWS / _weights(posterior), _MOST_INPUTS / max(inputs, 1)))


def _weights(posterior: "Posterior") -> int:
    return sum(map(torch.numel, posterior._parts.network.module.parameters()))


def _within(bounds: tuple[int, int], count: float) -> int:
    return int(min(max(count, bounds[0]), bounds[1]))


def _for_autograd(posterior: "Posterior") -> tuple[nn.Module, dict[str, Tensor], dict[str, Tensor]]:
    """A module, all its tensors, and the trained ones."""
    # Its own copies of the trained weights, which a prediction in inference mode leaves unfit for autograd.
    module = copy_sharing_parameters(posterior._parts.network.module, posterior._summary[0])
    tensors = prefixed(MODEL, [*module.named_parameters(), *module.named_buffers()])
    trained = {name: tensors[name].requires_grad_() for name in posterior._parts.network.trained}
    set_training_mode(module)
    return module, tensors, trained


@torch.inference_mode(False)
@torch.enable_grad()
def group_gradients(posterior: "Posterior", batch: Batch, passes: int) -> Tensor:
    """For each of the rows' `paired_groups`, the gradient in some weights, summed over rows and draws."""
    module, tensors, trained = _for_autograd(posterior)
    for part in module.modules():
        if isinstance(part, _BatchNorm):  # a group may be a single row
            part.eval()
    weights, (x, y) = list(trained.values()), batch
    watched = [spread_rows(one.numel(), _WEIGHTS_A_TENSOR) for one in weights]
    groups = [
        (x.take(rows).to(weights[0]), cast(y[rows], weights[0]))
        for rows in paired_groups(y, _within(_PAIRS, sum(map(len, watched))))
    ]
    (chain,) = posterior._parts.chains
    count = chain.available(min(passes, _MOST_GROUP_PASSES // len(groups)))
    sums = torch.zeros(len(groups), sum(map(len, watched)), dtype=torch.float64)
    for values, likelihood in zip(chain.sample(count, 0), posterior._parts.likelihoods(count), strict=True):
        load_draw(tensors, values)
        for total, (inputs, targets) in zip(sums, groups, strict=True):
            loss = likelihood.nll(widened(inputs.copy().call(module)), targets).mean() * len(targets)
            found = torch.autograd.grad(loss, weights, materialize_grads=True)
            total += _of_watched([one.to_dense().flatten() for one in found], watched)
    return sums


def _of_watched(values: list[Tensor], watched: list[Tensor]) -> Tensor:
    return torch.cat([one[index].cpu().double() for one, index in zip(values, watched, strict=True)])


@torch.inference_mode(False)
def measure_gradients(posterior: "Posterior", batch: Batch) -> dict[str, Any]:
    """Of a posterior with one chain. It draws on the global generator."""
    module, tensors, trained = _for_autograd(posterior)
    weights, (x, y) = list(trained.values()), batch
    like = weights[0]
    halves = [(x.take(rows).to(like), cast(y[rows], like)) for rows in torch.randperm(len(y)).chunk(2)]
    watched = [spread_rows(one.numel(), _WEIGHTS_A_TENSOR) for one in weights]

    (chain,) = posterior._parts.chains
    count = chain.available(_within(_DRAWS, _WEIGHTS_TIMES_DRAWS / _weights(posterior)))
    readings: list[_Reading] = []
    mean_squares = []
    for values, likelihood in zip(chain.sample(count, 0), posterior._parts.likelihoods(count), strict=True):
        load_draw(tensors, values)
        pair, whole = zip(
            *(_read(module, likelihood, half, weights, watched) for half in halves), strict=True
        )
        readings += pair
        mean_squares.append(sum(float(one @ other) for one, other in zip(*whole, strict=True)))

    gradients, curvatures, squares, by_row = zip(*readings, strict=True)
    row_square, row_curvature = torch.stack(squares).mean(0).tolist()
    has_all_rows = len(y) >= posterior._parts.record["settings"]["num_data"]
    found: dict[str, Any] = {
        # A sample may lack the few rows that are still fitted badly. The curvature then stands in for them.
        "row_square": row_square if has_all_rows else max(row_square, row_curvature),
        # Of all the rows' mean gradient, late in the run, which is when the loop's was taken.
        "mean_square": statistics.median(mean_squares[-_LATE_DRAWS:]),
        "row_error": _row_error(by_row),
        "weights": sum(map(torch.numel, weights)),
        "tensors": {},
    }
    if count < _STRETCHES:
        return found
    sizes, (mean, std) = [len(index) for index in watched], posterior._summary
    parts = (torch.stack(one).view(count, 2, -1).split(sizes, dim=2) for one in (gradients, curvatures))
    for key, index, gradient, curvature in zip(trained, watched, *parts, strict=True):
        name = key.removeprefix(MODEL)
        center, spread = (one[name].flatten()[index].cpu().double() for one in (mean, std))
        if (curvature * spread).any():
            found["tensors"][name] = _of_tensor(gradient * spread, curvature * spread**2, center * spread)
    return found


@torch.enable_grad()
def _read(
    module: nn.Module, likelihood: Any, batch: Batch, weights: list[Tensor], watched: list[Tensor]
) -> tuple[_Reading, list[Tensor]]:
    """With the whole gradient. The curvature is Gauss-Newton's: E[(J'z)·(J'Hz)] over random signs z."""
    x, y = batch
    outputs = widened(x.copy().call(module))
    leaf = outputs.detach().requires_grad_()
    (slope,) = torch.autograd.grad(likelihood.nll(leaf, y).mean(), leaf, create_graph=True)
    signs = torch.randint(2, leaf.shape).mul(2).sub(1).to(leaf)
    (bent,) = torch.autograd.grad(slope, leaf, signs)

    def back(direction: Tensor) -> list[Tensor]:
        found = torch.autograd.grad(outputs, weights, direction, retain_graph=True, materialize_grads=True)
        return [widened(one.to_dense().flatten()) for one in found]

    gradient = back(slope.detach())
    curvature = [one * other for one, other in zip(back(signs), back(bent), strict=True)]
    # With a random sign for each row, the products of different rows' gradients cancel.
    scattered = slope.detach().reshape(len(y), -1) * signs.reshape(len(y), -1)[:, :1]
    row_square = len(y) * sum(float(one.square().sum()) for one in back(scattered.view(slope.shape)))
    squares = row_square, sum(float(one.sum()) for one in curvature)
    by_row = (signs * bent).reshape(len(y), -1).sum(1).cpu().double()
    some = _of_watched(gradient, watched), _of_watched(curvature, watched)
    return _Reading(*some, torch.tensor(squares), by_row), gradient


def _row_error(by_row: tuple[Tensor, ...]) -> float:
    """The relative error of a curvature that is taken on other rows than those of the fit.

    In a confident classifier a few doubtful rows have nearly all of it. Normal inputs add a variance of 2.
    """
    rows = torch.cat([torch.stack(by_row[half::2]).mean(0) for half in range(2)])
    return math.sqrt((2 + float(rows.var() / rows.mean().square().clamp(min=1e-300))) / len(rows))


def _of_tensor(gradients: Tensor, curvatures: Tensor, center: Tensor) -> dict[str, float]:
    """The first two have shape (draws, halves, weights). In the halves' product, the rows' noise cancels."""
    mean = gradients.mean(0)
    departures = gradients - mean
    # On the training rows the mean gradient only offsets the prior, which pulls along the weights.
    along = center / center.norm().clamp(min=1e-300)
    unexplained = mean - (mean @ along)[:, None] * along
    return {
        **_with_error("curvature", curvatures.mean((1, 2))),
        **_with_error("variation", departures.prod(1).mean(1)),
        "row_noise": float((departures[:, 0] - departures[:, 1]).square().mean()) / 4,
        "misfit": float(unexplained.prod(0).mean()),
    }


def _with_error(name: str, series: Tensor) -> dict[str, float]:
    stretches = torch.stack([stretch.mean() for stretch in series.tensor_split(_STRETCHES)])
    return {name: float(series.mean()), f"{name}_error": float(stretches.std()) / math.sqrt(_STRETCHES)}
