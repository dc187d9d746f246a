"""Chen, Fox & Guestrin (2014), "Stochastic gradient Hamiltonian Monte Carlo"."""

import os
from typing import Any

from torch import nn

from dither._methods._sampler import Sampler
from dither._optim import Schedule
from dither._traits import Traits


class SGHMC(Sampler):
    """Stochastic gradient Hamiltonian Monte Carlo. With u = g - ∇log p(w)/N and ξ ~ N(0, I):

        v ← (1 - a)·v - lr·u + sqrt(2·max(a·T - b, 0)·lr/N)·ξ        w ← w + v

    At T = 0 this is SGD with a momentum of 1 - a.

    Args:
        friction: a, from 0 to 1. By default 0.1 with a given `lr`, and tuned without.
        gradient_variance: Var(g), if it is known. Its heat, b = lr·N·Var(g)/2, is then left out of the noise.

    The other arguments are those of `SGLD`.
    """

    traits = Traits("sghmc", "SGHMC", "draws")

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
        friction: float | None = None,
        gradient_variance: float = 0.0,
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
            friction=friction,
            gradient_variance=gradient_variance,
            pace=pace,
            fused=fused,
        )
