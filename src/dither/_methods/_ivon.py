"""IVON, after Shen et al. (2024), "Variational learning is effective for large deep networks"."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

from dither import _checks, _updates
from dither._kernels import inverse_softplus, softplus
from dither._methods._mean_field import MeanFieldFit, MeanFieldOptimizer
from dither._optim import Offsets, ParameterStep, Schedule, Stepper
from dither._traits import Traits

_FIRST_STD, _CLIP_RADIUS = 0.01, 0.01
# After t steps, h averages over about the last (t + delay)/memory of them. With less delay σ grows before a
# network has learned anything, and it never does.
_MEMORY, _DELAY = 8, 1600
_RATE_UNIT = 30.0
# The rule's last term raises h by (1 - β2)/2 times the relative variance of ĥ. That is held under this.
_MOST_BIAS = 0.1
_SLOWEST_SQUARES = 0.01


class IVON(MeanFieldOptimizer):
    """Fits w = m + σ·ε by natural gradients. With λ = N/k, σ² = 1/(λ(h + δ)), and ĝ taken at a draw,

        ĥ = ĝ·(w - m)/σ²        g ← β1·g + (1 - β1)·ĝ
        h ← β2·h + (1 - β2)·ĥ + ½(1 - β2)²(h - ĥ)²/(h + δ)
        m ← m - lr·clip((g/(1 - β1^t) + δ·m)/(h + δ))

    δ is a normal prior's precision over λ. Any other prior's gradient is part of ĝ. It has the optimum of
    `BayesByBackprop`, and treats the module in the same way.

    Args:
        lr: The share of a Newton step to take, as a number or a schedule.
        init_curvature: The starting h. By default each tensor's comes from its first gradient.
        beta1: The momentum.
        beta2: By default each weight's is as low as the noise in its ĥ allows, and rises through the run.
        clip_radius: The longest Newton step of one weight, or `math.inf`.
        max_std_ratio: As in `BayesByBackprop`. It is a floor under h.
        kl_weight: k, a positive number or a schedule. Only 1 gives the Bayesian posterior.

    The other arguments are those of `MAP`.
    """

    traits = Traits("ivon", "IVON", "density")
    rate_unit = _RATE_UNIT

    def __init__(
        self,
        model: nn.Module,
        *,
        num_data: float,
        lr: float | Schedule = 0.1,
        prior: Any = None,
        seed: int | None = None,
        max_grad_norm: float | None = None,
        likelihood: Any = None,
        params: Any = None,
        start: Any = None,
        init_curvature: float | None = None,
        beta1: float = 0.9,
        beta2: float | None = None,
        clip_radius: float = _CLIP_RADIUS,
        max_std_ratio: float | None = None,
        kl_weight: float | Schedule = 1.0,
        fused: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "beta1": _checks.number("beta1", beta1, at_least=0, below=1),
            "beta2": None if beta2 is None else _checks.number("beta2", beta2, at_least=0, at_most=1),
            "clip_radius": math.inf
            if clip_radius == math.inf
            else _checks.number("clip_radius", clip_radius, above=0),
        }
        super().__init__(
            _OnlineNewton,
            model,
            defaults,
            num_data=num_data,
            prior=prior,
            seed=seed,
            max_grad_norm=max_grad_norm,
            likelihood=likelihood,
            params=params,
            start=start,
            fused=fused,
            init_curvature=init_curvature,
            max_std_ratio=max_std_ratio,
            kl_weight=kl_weight,
        )


class _OnlineNewton(MeanFieldFit):
    def __init__(self, stepper: Stepper, *, init_curvature: float | None, **shared: Any) -> None:
        super().__init__(stepper, init_std=_FIRST_STD, kl="auto", family="normal", **shared)
        self._first = (
            None if init_curvature is None else _checks.number("init_curvature", init_curvature, above=0)
        )

    def current_kl_weight(self) -> float:
        return _checks.number("kl_weight", super().current_kl_weight(), above=0)

    def admit(self, params: list[Any]) -> None:
        """Where h or σ is known before any gradient, the other follows from it."""
        super().admit(params)
        prior_scale = self.current_kl_weight() / self.stepper.num_data
        for param in params:
            if param.has_spread and (self._first or param.name in self.trained.start.rho):
                decay = prior_scale * param.prior.precision() if param.prior.is_normal else 0.0
                rho, curvature = param.state["rho"], param.buffer("curvature", self._first or 0.0)
                if param.name in self.trained.start.rho:
                    curvature.copy_(prior_scale / softplus(rho) ** 2 - decay)
                else:
                    rho.copy_(inverse_softplus((prior_scale / (curvature + decay)).sqrt()))

    def before_rule(self, parts: list[ParameterStep]) -> None:
        """At the starting h, the first gradient's Newton step is as long as `clip_radius` usually allows."""
        if not (
            new := [part for part in parts if part.param.has_spread and "curvature" not in part.param.state]
        ):
            return
        gradients = (
            torch.zeros_like(part.weights) if part.gradient is None else part.gradient for part in new
        )
        sizes = [
            part.param.norm(one) / math.sqrt(part.param.size)
            for part, one in zip(new, gradients, strict=True)
        ]
        for part, size in zip(new, sizes, strict=True):
            # The tensors before a layer of zeros have no gradient yet.
            part.param.buffer("curvature", (size or max(sizes) or 1.0) / _CLIP_RADIUS)

    def adam_options(self, part: ParameterStep) -> dict[str, Any]:
        return {"lr": part.group["lr"] / _RATE_UNIT, "betas": (part.group["beta1"], 0.999), "eps": 1e-8}

    def update(
        self, part: ParameterStep, prior_scale: float, clip: float, draws: int, offsets: Offsets
    ) -> _updates.OnlineNewton:
        param, group, state = part.param, part.group, part.param.state
        step = state.get("step", 0) + 1 + offsets
        if draws:
            state["step"] = int(np.max(step))
        is_adaptive = group["beta2"] is None
        return _updates.OnlineNewton(
            weights=part.weights,
            gradient=part.gradient,
            mean=state["mean"],
            rho=state["rho"],
            first=param.buffer("first"),
            second=param.buffer("second"),
            curvature=state["curvature"],
            mean_sum=None if draws == 1 else param.buffer("mean_sum"),
            curvature_sum=None if draws == 1 else param.buffer("rho_sum"),
            prior=part.prior,
            prior_scale=prior_scale,
            exact_kl=part.prior.kind == _updates.NORMAL,
            clip=clip,
            draws=draws,
            lr=group["lr"],
            beta1=group["beta1"],
            debias=1 / (1 - group["beta1"] ** step),
            square_rate=1 / step + _SLOWEST_SQUARES * (1 - 1 / step),
            curvature_rate=_MEMORY / (step + _DELAY) if is_adaptive else 1 - group["beta2"],
            caution=is_adaptive / (2 * _MOST_BIAS),
            least_precision=state.get("max_std", math.inf) ** -2,
            clip_radius=group["clip_radius"],
            **self.noises(part, offsets),
        )
