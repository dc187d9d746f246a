"""Adam's bookkeeping, for MAP, for Bayes by Backprop and for a sampler's opening descent."""

from typing import Any

from dither import _checks, _updates
from dither._optim._blocks import Ahead
from dither._optim._gradient_checks import Work


def adam_defaults(betas: tuple[float, float], eps: float) -> dict[str, Any]:
    beta1, beta2 = (_checks.number("betas", beta, at_least=0, below=1) for beta in betas)
    return {"betas": (beta1, beta2), "eps": _checks.number("eps", eps, above=0)}


def next_rates(work: Work, options: dict[str, Any], ahead: Ahead = 0) -> _updates.AdamRates:
    """Counts the steps. `options` has `lr`, `betas` and `eps`."""
    step = work.slot.state.get("step", 0) + 1 + ahead
    work.slot.state["step"] = step if isinstance(step, int) else int(step[-1])
    beta1, beta2 = options["betas"]
    return _updates.AdamRates(
        options["lr"] / (1 - beta1**step), beta1, beta2, (1 - beta2**step) ** -0.5, options["eps"]
    )


def adam_update(
    work: Work, options: dict[str, Any], prior_scale: float, clip: float, ahead: Ahead = 0
) -> _updates.Adam:
    first, second = work.slot.buffer("first"), work.slot.buffer("second")
    return _updates.Adam(
        work.weights,
        work.gradient,
        first,
        second,
        work.prior,
        prior_scale,
        clip,
        next_rates(work, options, ahead),
    )
