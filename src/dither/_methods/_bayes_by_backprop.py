"""Mean-field variational inference, after Blundell et al. (2015), "Weight uncertainty in neural networks"."""

import math
from typing import Any

from torch import distributions, nn

from dither import _updates
from dither._methods._mean_field import MeanFieldFit, MeanFieldOptimizer
from dither._optim import (
    Offsets,
    ParameterStep,
    Schedule,
    adam_defaults,
    next_rates,
)
from dither._traits import Traits


class BayesByBackprop(MeanFieldOptimizer):
    """Fits w = μ + σ·ε, with σ = softplus(ρ), by minimising E[mean NLL] + k·KL(q‖p)/N.

    With the sampled KL and h = g - k·∇log p(w)/N, Adam follows

        ∂μ = h        ∂ρ = (h·ε - k/(N·σ))·sigmoid(ρ)

    The means start from the module's weights. A pass in training mode sees a draw, and at all other times
    the module holds the mean. A likelihood's parameters are points.

    Args:
        init_std: The starting σ.
        max_std_ratio: Caps each σ at this many times its tensor's root mean square, which departs from the
            plain bound. By default 1 for a network under the default prior, and otherwise `math.inf`.
        kl: "sampled" works with any prior, "exact" needs a normal one, and "auto" is exact where it can be.
        kl_weight: k, a number or a schedule. Only 1 gives the Bayesian posterior.
        family: The shape of ε: "normal", "laplace" or a scalar torch distribution, which is standardised.

    The other arguments are those of `MAP`.
    """

    traits = Traits("bbb", "Bayes by Backprop", "density")

    def __init__(
        self,
        model: nn.Module,
        *,
        num_data: float,
        lr: float | Schedule = 1e-3,
        prior: Any = None,
        seed: int | None = None,
        max_grad_norm: float | None = None,
        likelihood: Any = None,
        params: Any = None,
        start: Any = None,
        init_std: float = 0.01,
        max_std_ratio: float | None = None,
        kl: str = "auto",
        kl_weight: float | Schedule = 1.0,
        family: str | distributions.Distribution = "normal",
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        fused: bool = True,
    ) -> None:
        super().__init__(
            Backprop,
            model,
            {"lr": lr, **adam_defaults(betas, eps)},
            num_data=num_data,
            prior=prior,
            seed=seed,
            max_grad_norm=max_grad_norm,
            likelihood=likelihood,
            params=params,
            start=start,
            fused=fused,
            init_std=init_std,
            max_std_ratio=max_std_ratio,
            kl=kl,
            kl_weight=kl_weight,
            family=family,
        )


class Backprop(MeanFieldFit):
    def update(
        self, part: ParameterStep, prior_scale: float, clip: float, draws: int, offsets: Offsets
    ) -> _updates.Variational:
        param, kind = part.param, part.prior.kind
        rates = next_rates(part, self.adam_options(part), offsets) if draws else _updates.STANDSTILL
        return _updates.Variational(
            weights=part.weights,
            gradient=part.gradient,
            mean=param.state["mean"],
            rho=param.state["rho"],
            mean_first=param.buffer("first"),
            mean_second=param.buffer("second"),
            rho_first=param.buffer("rho_first"),
            rho_second=param.buffer("rho_second"),
            mean_sum=None if draws == 1 else param.buffer("mean_sum"),
            rho_sum=None if draws == 1 else param.buffer("rho_sum"),
            prior=part.prior,
            prior_scale=prior_scale,
            exact_kl=self.uses_exact_kl(param, kind == _updates.NORMAL, kind == _updates.FLAT),
            clip=clip,
            draws=draws,
            rates=rates,
            rho_rates=rates,
            **self.noises(part, offsets),
            most_rho=_rho_of(param.state.get("max_std", math.inf)),
        )


def _rho_of(std: float) -> float:
    return std + math.log(-math.expm1(-std))
