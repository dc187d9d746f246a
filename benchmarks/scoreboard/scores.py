"""Every contender ends in a function from inputs to a `Forecast`, and all are scored alike."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from scipy import optimize
from torch import Tensor

from benchmarks.scoreboard.tasks import Task
from dither import metrics


class Forecast(NamedTuple):
    """Class probabilities, or each draw's mean and the noise level."""

    values: Tensor
    noise: Tensor | None = None

    def nlls(self, y: Tensor) -> Tensor:
        if self.noise is None:
            return -self.values.gather(-1, y[..., None])[..., 0].clamp(min=1e-30).log()
        terms = torch.distributions.Normal(self.values, self.noise).log_prob(y)
        return math.log(len(terms)) - terms.logsumexp(0)

    def uncertainty(self) -> Tensor:
        if self.noise is not None:
            return self.values.var(0, correction=0).flatten()
        return torch.special.entr(self.values).sum(-1).reshape(len(self.values), -1).mean(1)


Predictor = Callable[[Tensor], Forecast]


def tempered(outputs: Tensor, scale: float, is_regression: bool) -> Forecast:
    """Of outputs with the draws on a leading axis. `scale` is the temperature, or the noise level."""
    return (
        Forecast(outputs, torch.tensor(scale))
        if is_regression
        else Forecast((outputs / scale).softmax(-1).mean(0))
    )


def best_scale(outputs: Tensor, y: Tensor) -> tuple[float, float]:
    """Temperature scaling, and the NLL that it reaches."""
    if not outputs.isfinite().all():
        return 1.0, math.inf
    found = optimize.minimize_scalar(
        lambda log: tempered(outputs, math.exp(log), y.is_floating_point()).nlls(y).mean().item(),
        bounds=(-4, 4),
        options={"xatol": 1e-3},
    )
    return math.exp(found.x), float(found.fun)


def score(predictor: Predictor, task: Task) -> dict[str, float]:
    """For each target. A regression's error is its RMSE, and its calibration how far 90% intervals miss."""
    x, y = task.scored
    found = predictor(x)
    if found.noise is None:
        errors = (found.values.argmax(-1) != y).float()
        error, unit, calibration = errors.mean(), 1.0, metrics.calibration_error(found.values, y)
    else:
        errors = (found.values.mean(0) - y).square()
        error, levels = errors.mean().sqrt(), torch.distributions.Normal(found.values, found.noise).cdf(y)
        unit, calibration = (
            0.5 / error,
            abs(((levels.mean(0) - 0.5).abs() < 0.45).float().mean().item() - 0.9),
        )
    return {
        "error": float(error),
        "error_by_rows": float(unit * errors.reshape(len(y), -1).mean(1).std() / math.sqrt(len(y))),
        "nll": found.nlls(y).mean().item(),
        "calibration": calibration,
        "shifted_nll": predictor(task.shifted).nlls(y).mean().item(),
        "auroc": metrics.auroc(found.uncertainty(), predictor(task.unfamiliar).uncertainty()),
    }
