"""Welling & Teh (2011), "Bayesian learning via stochastic gradient Langevin dynamics"."""

import os
from typing import Any

from torch import nn

from dither._methods._sampler import Sampler
from dither._optim import Schedule
from dither._traits import Traits


class SGLD(Sampler):
    """Stochastic gradient Langevin dynamics. With u = g - ∇log p(w)/N and ξ ~ N(0, I):

        w ← w - lr·u + sqrt(2·lr·T/N)·ξ

    The paper's ε is 2·lr/N. At T = 0 this is SGD.

    Args:
        lr: A number or a schedule gives exactly the rule above. Without one, the sampler finds the mode
            and then a step for each weight during `burn_in`; afterwards `group["lr"]` multiplies that step.
        temperature: T. Only 1 gives the Bayesian posterior.
        burn_in: Steps before any draw is kept. By default 2,000, or half of a run too short for that.
        thin: Steps between draws.
        max_draws: The most draws to keep. At the limit every other one is dropped and `thin` doubles.
            By default as many as fit in 256 MiB, from 8 to 1,000.
        draws_dir: A folder whose disk holds the draws instead of memory.
        pace: How long the tuned steps are. "careful" keeps the variance of every direction within about
            10% of the posterior's. "brisk" bounds mostly the average, and explores a network much faster.

    The other arguments are those of `MAP`.
    """

    traits = Traits("sgld", "SGLD", "draws", faster="sghmc")

    def __init__(
        self,
        model: nn.Module,
        *,
        num_data: float,
        lr: float | Schedule | None = None,
        prior: Any = None,
        seed: int | None = None,
        max_grad_norm: float | None = None,
        likelihood: Any = None,
        params: Any = None,
        start: Any = None,
        temperature: float = 1.0,
        burn_in: int | None = None,
        thin: int = 10,
        max_draws: int | None = None,
        draws_dir: str | os.PathLike[str] | None = None,
        pace: str = "careful",
        fused: bool = True,
    ) -> None:
        super().__init__(
            model,
            num_data=num_data,
            lr=lr,
            prior=prior,
            seed=seed,
            max_grad_norm=max_grad_norm,
            likelihood=likelihood,
            params=params,
            start=start,
            temperature=temperature,
            burn_in=burn_in,
            thin=thin,
            max_draws=max_draws,
            draws_dir=draws_dir,
            friction=1.0,
            gradient_variance=0.0,
            pace=pace,
            fused=fused,
        )
