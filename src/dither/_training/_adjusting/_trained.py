"""Tells whether a module has been trained already, and how far its weights may stray from what it knows."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from dither import _random
from dither._model import Values, cast
from dither._training._adjusting._sample import Sample, centers_and_targets, columns, is_regression
from dither._training._start import comparable_outputs, scatter, working_copy

_RIVALS, _STANDARD_ERRORS, _LEAST_LOG_SPREAD = 8, 3.0, 0.1
_MOST_UNEXPLAINED, _LEAST_UNEXPLAINED = 0.9, 0.02
_TEMPERATURES = (1, 2, 4, 8, 16)
_SIZE_OF_ZEROS, _NUDGE, _NUDGES = 0.1, 0.02, 4
_SHARE_OF_THE_ERROR, _TIGHTEST, _LOOSEST = 0.7, 0.005, 0.5


def is_untouched(trained: Values) -> bool:
    """Whether each matrix is as torch's layers make it, uniform within ±1/√(fan-in). Training ends that."""
    matrices = [one.detach().float() * math.sqrt(one[0].numel()) for one in trained.values() if one.ndim > 1]
    if not matrices or any(one.abs().max() > 1.001 for one in matrices if one.numel()):
        return False
    return sum(float(one.square().sum()) for one in matrices) >= sum(map(torch.numel, matrices)) / 6


@torch.no_grad()
def unexplained_share(model: nn.Module, trained: Values, likelihood: Any, sample: Sample) -> float | None:
    """The module's error over a constant's, or None unless it predicts clearly better than chance would."""
    module = working_copy(model, trained).eval()
    if not (own := _relative_error(module, likelihood, sample)) < _MOST_UNEXPLAINED:
        return None
    tensors = [module.get_parameter(name) for name in trained]
    errors = []
    for _ in range(_RIVALS):
        scatter([one for one in tensors if one.ndim > 1] or tensors, 1.0)
        errors.append(_relative_error(module, likelihood, sample))
    # A rival whose outputs overflow is no worse than one that is merely useless.
    logs = torch.tensor(errors).nan_to_num(1.0).clamp(1e-30, 1.0).log()
    chance = logs.mean() - _STANDARD_ERRORS * max(float(logs.std()), _LEAST_LOG_SPREAD)
    return own if own < chance.exp() else None


def _relative_error(module: nn.Module, likelihood: Any, sample: Sample) -> float:
    """A regression's squared error over the variance. Otherwise the NLL over that of outputs of zero, at
    the best temperature, since a network is overconfident on rows unlike those that it knows.
    """
    if is_regression(likelihood):
        pairs = [centers_and_targets(likelihood, *pair) for pair in sample.outputs(module)]
        centers, targets = (columns(list(part)) for part in zip(*pairs, strict=True))
        return float(((centers - targets).square().mean(0) / targets.var(0, correction=0)).nanmean())
    totals = torch.zeros(len(_TEMPERATURES) + 1, dtype=torch.float64)
    for outputs, y in sample.outputs(module):
        with torch.no_grad():
            losses = [
                likelihood.nll(outputs / t, cast(y, outputs)).mean() for t in (*_TEMPERATURES, math.inf)
            ]
        totals += torch.stack(losses).cpu()
    return float(totals[:-1].min() / totals[-1]) if (totals >= 0).all() else math.inf


@torch.no_grad()
def prior_stds(
    model: nn.Module, known: Values, unexplained: float, likelihood: Any, sample: Sample
) -> dict[str, float]:
    """One share of each tensor's size, at which the outputs vary by somewhat less than they are wrong."""
    module, (x, y) = working_copy(model, known).eval(), sample.batches[0]
    sizes = {name: float(value.float().square().mean().sqrt()) for name, value in known.items()}
    sizes = {
        name: size if size and known[name].ndim > 1 else max(size, _SIZE_OF_ZEROS)
        for name, size in sizes.items()
    }

    def predicted() -> Tensor:
        outputs = comparable_outputs(module, x)
        return centers_and_targets(likelihood, outputs, y)[0] if is_regression(likelihood) else outputs

    first, change = predicted().clone(), 0.0
    for _ in range(_NUDGES):
        for name, value in known.items():
            module.get_parameter(name).copy_(
                value
                + _NUDGE
                * sizes[name]
                * torch.randn(value.shape, generator=_random.current(), device="cpu").to(value)
            )
        change += float((predicted() - first).square().mean()) / _NUDGES
    wanted = max(unexplained, _LEAST_UNEXPLAINED) * float(first.var(0, correction=0).mean())
    share = _NUDGE * _SHARE_OF_THE_ERROR * math.sqrt(wanted / change) if change > 0 else _LOOSEST
    return {name: min(max(share, _TIGHTEST), _LOOSEST) * size for name, size in sizes.items()}
