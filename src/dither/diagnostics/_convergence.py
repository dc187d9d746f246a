"""The strict checks: whether the chains have mixed, and whether a variational fit has settled."""

import math
from collections.abc import Iterator
from typing import Any

from dither._traits import Traits
from dither.diagnostics._bounds import BEARABLE_FACTOR, ERRORS
from dither.diagnostics._finding import Finding, Tensors, listed, outside

# For a small model, the first of each pair: 400 effective draws put a mean within 0.15 standard deviations.
_FEWEST_EFFECTIVE = {True: 400, False: 100}
LARGEST_R_HAT = {True: 1.05, False: 1.1}
_APART_R_HAT = 1.3
_FEWEST_STORED = 50
_HOTTEST, _COLDEST, _CONFIGURATIONAL_FACTOR = 1.3, 0.7, 2.0
_BALANCED = 0.6, 1.6
_NOISY = 0.2
# A network's predictions bear a chain that has seen only this share of one tensor's variance, or only this
# many steps after burn-in.
_BEARABLE_SHARE, _BEARABLE_STEPS = 0.01, 100
_BEARABLE_DESCENT = 0.25  # nats a target
_BEARABLE_SHIFT = 0.1
_LONGER = "Run longer (more epochs)"


def effective_draws(mixing: dict[str, Any]) -> float:
    return min(mixing["ess"], mixing.get("log_likelihood_ess", math.inf))


def worst_r_hat(mixing: dict[str, Any]) -> float:
    return max(mixing["r_hat"], mixing.get("log_likelihood_r_hat", 1.0))


def wanted_draws(mixing: dict[str, Any]) -> int:
    return _FEWEST_EFFECTIVE[mixing["small"]]


def _unconverged(text: str, *, spoils_predictions: Any = False) -> Finding:
    return Finding(text, unreliable=bool(spoils_predictions), unconverged=True)


def divergences(evidence: list[dict[str, Any]]) -> Iterator[Finding]:
    events = [event for chain in evidence for event in chain.get("divergences", [])]
    late = [event for event in events if not event["in_burn_in"]]
    trajectories = sum(chain.get("trajectories", 0) for chain in evidence)
    if trajectories and len(late) > 0.01 * trajectories:
        yield _unconverged(
            f"{len(late)} of {trajectories} trajectories diverged, so part of the posterior may be "
            "out of reach. Raise burn_in."
        )
    elif (accepted := acceptance(evidence)) < 0.4:
        yield _unconverged(f"Only {accepted:.0%} of the trajectories were accepted. Raise burn_in.")
    if "trajectories" in evidence[0]:  # one that diverges is rejected, and the chain need not go back
        return
    if late:
        text = (
            f"A chain diverged {len(late)} time(s) after burn-in, first at step {late[0]['step']} in "
            f"{late[0]['tensor']!r}. Each time it went back and shortened its step."
        )
        if len(late) > len(evidence):
            yield _unconverged(f'{text} The step was too large: lower group["lr"].')
        else:
            yield Finding(text)
    if early := len(events) - len(late):
        yield Finding(f"A chain diverged {early} time(s) during burn-in, went back and shortened its step.")


def acceptance(evidence: list[dict[str, Any]]) -> float:
    return sum(chain.get("acceptance", 1.0) for chain in evidence) / len(evidence)


def temperatures(settings: dict[str, Any], tensors: Tensors) -> Iterator[Finding]:
    target, tuned = settings.get("temperature", 1.0), settings.get("self_tuned")
    if hot := outside(tensors, "kinetic", -math.inf, _HOTTEST * target):
        lower = 'Lower group["lr"]' if tuned else "Lower lr, or leave it out to have it tuned"
        noise = max(tensors[name].get("gradient_noise", 0.0) for name in hot)
        cause = (
            f" Gradient noise is {noise:.2g} times the injected noise, so larger batches would help too."
            if noise > _NOISY
            else ""
        )
        yield _unconverged(
            f"The step is too large, so the chain is too hot and the posterior too wide: the kinetic "
            f"temperature should be {target:g}, and is {listed(hot)}. {lower}.{cause}",
            spoils_predictions=target and outside(tensors, "kinetic", -math.inf, BEARABLE_FACTOR * target),
        )
    elif wide := outside(tensors, "configurational", -math.inf, _CONFIGURATIONAL_FACTOR * target):
        yield _unconverged(
            f"The chain is still running downhill, or its step is too large: the configurational temperature "
            f"should be {target:g}, and is {listed(wide)}. Raise burn_in; if that does not help, lower lr."
        )
    if cold := outside(tensors, "kinetic", _COLDEST * target, math.inf):
        yield _unconverged(
            f"The chain is too cold, so the posterior is too narrow: the kinetic temperature should be "
            f"{target:g}, and is {listed(cold)}. Lower gradient_variance if you set it, or raise friction.",
            spoils_predictions=outside(tensors, "kinetic", target / BEARABLE_FACTOR, math.inf),
        )
    if narrow := outside(tensors, "configurational", target / _CONFIGURATIONAL_FACTOR, math.inf):
        raised = "use larger batches" if tuned else "raise lr (or leave it out to have it tuned)"
        still = outside(tensors, "configurational", _BEARABLE_SHARE * target, math.inf)
        yield _unconverged(
            f"The step is too small for the length of the run, so the chain has seen only part of the "
            f"posterior: the configurational temperature should be {target:g}, and is {listed(narrow)}. "
            f"{_LONGER}, or {raised}.",
            spoils_predictions=len(still) == sum("configurational" in row for row in tensors.values()),
        )


def descending(settings: dict[str, Any], measured: dict[str, Any] | None) -> list[Finding]:
    if not measured or "descent" not in measured:
        return []
    # At rest, the NLL of N targets wanders by at most sqrt(N/2) nats.
    wander = max(measured["scatter"], 1 / math.sqrt(2 * settings.get("num_data", math.inf)))
    if measured["descent"] <= _BEARABLE_DESCENT + ERRORS / 2 * wander:
        return []
    text = (
        f"The chain was still descending when its draws were taken: the late ones fit better than the early "
        f"ones by {measured['descent']:.2g} nats a target. Run longer, and raise burn_in."
    )
    # On nearly exact data the noise level keeps falling long after the predictions have come to rest.
    spoils = measured["shift"] > _BEARABLE_SHIFT
    return [Finding(text, unreliable=spoils, unconverged=spoils)]


def mixing(
    traits: Traits, settings: dict[str, Any], measured: dict[str, Any] | None, chains: int, draws: int
) -> Iterator[Finding]:
    barely_begun = "burn_in" in settings and settings["steps"] - settings["burn_in"] < _BEARABLE_STEPS
    if measured is None:
        if draws < _FEWEST_STORED:
            yield _unconverged(
                f"The run is too short to judge: it has {draws} draws. {_LONGER}, or keep more draws.",
                spoils_predictions=barely_begun or draws == 1,
            )
        else:
            yield Finding("R-hat and the effective sample size need data: call diagnose((x, y)).")
        return
    if not measured.get("finite", True):
        yield _unconverged(
            "Some draws give outputs that are not finite: the chain has diverged. Lower lr.",
            spoils_predictions=True,
        )
        return
    r_hat, largest = worst_r_hat(measured), LARGEST_R_HAT[measured["small"]]
    ess, wanted = effective_draws(measured), wanted_draws(measured)
    if chains > 1 and r_hat > _APART_R_HAT:
        yield _unconverged(
            f"The chains disagree (R-hat {r_hat:.3g}): they are stuck in different modes, or have not "
            f"had time to meet. The pool weights each equally, which may be wrong. {_LONGER}, or add chains.",
            spoils_predictions=barely_begun,
        )
    elif r_hat > largest or ess < wanted:
        capped = draws < wanted and ess > draws / 2
        advice = f"{_LONGER}, and keep more draws (max_draws, thin)" if capped else _LONGER
        if traits.faster and not capped:
            advice += f', or use method="{traits.faster}", which mixes faster'
        yield _unconverged(
            f"The run is too short: its {draws} draws are worth {ess:.0f} independent ones ({wanted} "
            f"are wanted), and R-hat is {r_hat:.3g} (at most {largest}). {advice}.",
            spoils_predictions=barely_begun,
        )


def variational(tensors: Tensors, *, is_small: bool, saw_data: bool) -> Iterator[Finding]:
    """A network's mean-field optimum often predicts worse than the way there, so none is sent towards it."""

    def advice(text: str) -> str:
        return text if is_small else "A network can predict worse once it has, so go by held-out scores."

    if not any("balance" in row for row in tensors.values()):
        # Nothing vouches for the fit then, unless its predictions can be checked.
        remedy = advice(f"{_LONGER}.") if is_small or saw_data else "Check it on data: diagnose((x, y))."
        yield _unconverged(
            f"The fit is too short to tell whether it has converged. {remedy}",
            spoils_predictions=not saw_data,
        )
    # A σ that is held at its cap stays short of its balance.
    free = {
        name: row for name, row in tensors.items() if not (row.get("capped") and row.get("balance", 1) < 1)
    }
    if moving := outside(free, "balance", *_BALANCED):
        if min(moving.values()) < 1:
            trend, remedy = "growing", advice(f"{_LONGER}, or raise lr or init_std.")
        else:
            trend, remedy = "shrinking", f"{_LONGER}, raise lr, or lower init_std."
        yield _unconverged(
            f"The spread is still {trend}, with a balance of {listed(moving)} where 1 is right, so the fit "
            f"has not converged. {remedy}"
        )
    if pulled := outside(tensors, "pull", -math.inf, 1.0):
        distances = {name: math.sqrt(pull) for name, pull in pulled.items()}
        yield _unconverged(
            f"The means are still pulled one way, by (in standard deviations) {listed(distances)}, so the "
            f"fit has not converged. {advice(f'{_LONGER}, or raise lr.')}"
        )
    silent = [
        repr(name)
        for name, row in tensors.items()
        if row.get("strongest_signal", math.inf) < 1 and row["kl_a_weight"] < 0.3
    ]
    if silent:
        yield _unconverged(
            f"The fit has collapsed to the prior: no weight of {', '.join(silent[:3])} is even one standard "
            "deviation from the prior's centre. Check num_data; then lower kl_weight, or use a sampler.",
            # The data may have no use for a layer, which the predictions then show.
            spoils_predictions=not saw_data,
        )
