"""Small problems, and a user's own training loop on them, with the mistakes that such loops make."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dither
from dither.likelihoods import Categorical, Gaussian

Rows = tuple[Tensor, Tensor]
TOKENS, WORDS = 16, 6


class Problem(NamedTuple):
    model: nn.Module
    likelihood: Any
    train: Rows
    test: Rows


def _split(model: nn.Module, likelihood: Any, x: Tensor, y: Tensor, rows: int) -> Problem:
    return Problem(model, likelihood, (x[:rows], y[:rows]), (x[rows:], y[rows:]))


def line(rows: int = 320, noise: float = 0.2) -> Problem:
    x = torch.randn(rows + 1000, 4)
    y = x @ torch.tensor([[1.0], [-0.5], [0.3], [0.0]]) + noise * torch.randn(len(x), 1)
    return _split(nn.Linear(4, 1), Gaussian(noise), x, y, rows)


def curve(rows: int = 320, noise: float = 0.1) -> Problem:
    x = torch.randn(rows + 1000, 3)
    y = (2 * x[:, :1]).sin() + x[:, 1:2].abs() + noise * torch.randn(len(x), 1)
    return _split(nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 1)), Gaussian(noise), x, y, rows)


def blobs(rows: int = 320, apart: float = 0.7) -> Problem:
    y = torch.randint(4, (rows + 1000,))
    x = apart * torch.randn(4, 10)[y] + torch.randn(len(y), 10)
    return _split(nn.Sequential(nn.Linear(10, 24), nn.ReLU(), nn.Linear(24, 4)), Categorical(), x, y, rows)


def softmax(rows: int = 200, apart: float = 0.7) -> Problem:
    return blobs(rows, apart)._replace(model=nn.Sequential(nn.Linear(10, 4)))


def tags(rows: int = 320) -> Problem:
    """Each token of a sequence has a label."""
    x = torch.randint(WORDS, (rows + 1000, TOKENS))
    y = torch.distributions.Categorical(logits=1.5 * torch.randn(WORDS, 3)[x]).sample()
    return _split(nn.Sequential(nn.Embedding(WORDS, 8), nn.Linear(8, 3)), Categorical(), x, y, rows)


LOSSES: dict[str, Callable[[Any, Tensor, Tensor], Tensor]] = {
    "nll": lambda likelihood, outputs, y: likelihood.nll(outputs, y),
    "sum": lambda likelihood, outputs, y: likelihood.nll(outputs, y) * len(y),
    "mse": lambda likelihood, outputs, y: F.mse_loss(outputs, y),
    "tokens": lambda likelihood, outputs, y: F.cross_entropy(outputs.flatten(0, 1), y.flatten()),
}


def own_loop(
    problem: Problem,
    method: str,
    loss: str = "nll",
    *,
    steps: int = 2400,
    batch_size: int = 32,
    clip: float = math.inf,
    **options: Any,
) -> dither.Posterior:
    (x, y), model = problem.train, problem.model
    defaults: dict[str, Any] = {"burn_in": steps // 3}
    if method == "BayesByBackprop":
        defaults = {"lr": dither.schedules.Cosine(0.03, steps)}
    optimizer = getattr(dither, method)(model, **{"num_data": len(y)} | defaults | options)
    for _ in range(steps):
        rows = torch.randperm(len(y))[:batch_size]

        def closure(rows: Tensor = rows) -> Tensor:
            optimizer.zero_grad()
            value = LOSSES[loss](problem.likelihood, model(x[rows]), y[rows])
            value.backward()
            if clip < math.inf:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            return value

        optimizer.step(closure)
    return optimizer.posterior(problem.likelihood)
