"""Adam's bookkeeping, for MAP, for Bayes by Backprop and for a sampler's opening descent."""

import math
from typing import Any

from dither import _checks
from dither.kernels import _jobs as jobs
from dither.optim._screen import Work


def adam_defaults(betas: tuple[float, float], eps: float) -> dict[str, Any]:
    beta1, beta2 = (_checks.number("betas", beta, at_least=0, below=1) for beta in betas)
    return {"betas": (beta1, beta2), "eps": _checks.number("eps", eps, above=0)}


def next_rates(work: Work, options: dict[str, Any]) -> jobs.AdamRates:
    """Counts the step. `options` has `lr`, `betas` and `eps`."""
    step = work.slot.state["step"] = work.slot.state.get("step", 0) + 1
    beta1, beta2 = options["betas"]
    return jobs.AdamRates(
        options["lr"] / (1 - beta1**step), beta1, beta2, 1 / math.sqrt(1 - beta2**step), options["eps"]
    )


def adam_job(work: Work, options: dict[str, Any], prior_scale: float, clip: float) -> jobs.Adam:
    first, second = work.slot.buffer("first"), work.slot.buffer("second")
    return jobs.Adam(
        work.weights, work.gradient, first, second, work.prior, prior_scale, clip, next_rates(work, options)
    )
