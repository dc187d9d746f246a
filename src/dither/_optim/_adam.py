"""Adam's bookkeeping, for MAP, for Bayes by Backprop and for a sampler's opening descent."""

from typing import Any

from dither import _checks, _updates
from dither._optim._blocks import Offsets
from dither._optim._gradient_checks import ParameterStep


def adam_defaults(betas: tuple[float, float], eps: float) -> dict[str, Any]:
    beta1, beta2 = (_checks.number("betas", beta, at_least=0, below=1) for beta in betas)
    return {"betas": (beta1, beta2), "eps": _checks.number("eps", eps, above=0)}


def next_rates(part: ParameterStep, options: dict[str, Any], offsets: Offsets = 0) -> _updates.AdamRates:
    """Counts the steps. `options` has `lr`, `betas` and `eps`."""
    step = part.param.state.get("step", 0) + 1 + offsets
    part.param.state["step"] = step if isinstance(step, int) else int(step[-1])
    beta1, beta2 = options["betas"]
    return _updates.AdamRates(
        options["lr"] / (1 - beta1**step), beta1, beta2, (1 - beta2**step) ** -0.5, options["eps"]
    )


def adam_update(
    part: ParameterStep, options: dict[str, Any], prior_scale: float, clip: float, offsets: Offsets = 0
) -> _updates.Adam:
    first, second = part.param.buffer("first"), part.param.buffer("second")
    return _updates.Adam(
        part.weights,
        part.gradient,
        first,
        second,
        part.prior,
        prior_scale,
        clip,
        next_rates(part, options, offsets),
    )
