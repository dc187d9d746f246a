"""Turns what was measured into warnings that say what to change. docs/diagnostics.md lists the bounds."""

import math
from typing import Any

from dither.diagnostics._diagnosis import Diagnosis

# For a small model, the first of each pair: 400 effective draws put a mean within 0.15 standard deviations.
_FEWEST_EFFECTIVE = {True: 400, False: 100}
_LARGEST_R_HAT = {True: 1.05, False: 1.1}
_APART_R_HAT = 1.3
_FEWEST_STORED = 50
_ERRORS = 4  # standard errors by which a figure must pass its bound, since there are many figures
_HOTTEST, _COLDEST, _CONFIGURATIONAL_FACTOR = 1.3, 0.7, 2.0
_NOISY = 0.2
_LONGER = "Run longer (more epochs)"


def effective_draws(mixing: dict[str, Any]) -> float:
    return min(mixing["ess"], mixing.get("log_likelihood_ess", math.inf))


def wanted_draws(mixing: dict[str, Any]) -> int:
    return _FEWEST_EFFECTIVE[mixing["small"]]


def judge(
    settings: dict[str, Any], evidence: list[dict[str, Any]], assessment: dict[str, Any], draws: int | None
) -> Diagnosis:
    """`evidence` is what each chain's optimizer recorded, and `assessment` what was measured on data."""
    diagnosis = Diagnosis(tensors=_pooled([chain.get("tensors", {}) for chain in evidence]))
    if settings["method"] == "map":
        diagnosis.notes.append("MAP finds the posterior's mode, and says nothing of its spread.")
    elif settings["method"] == "bbb":
        _variational(diagnosis)
    else:
        _divergences(diagnosis, settings, evidence)
        _temperatures(diagnosis, settings)
        _mixing(diagnosis, assessment.get("mixing"), len(evidence), draws or 0, settings)
    _skill(diagnosis, assessment)
    for name in ("temperature", "kl_weight"):
        if settings.get(name, 1) != 1:
            diagnosis.notes.append(f"{name} is {settings[name]}. Only 1 gives the Bayesian posterior.")
    if (clipped := settings.get("clipped_fraction", 0)) > 0.1 and settings["method"] != "map":
        diagnosis.warnings.append(
            f"max_grad_norm shortened {clipped:.0%} of the steps, which distorts the posterior. Raise it."
        )
    return diagnosis


def _pooled(chains: list[dict[str, dict[str, float]]]) -> dict[str, dict[str, float]]:
    pooled: dict[str, dict[str, float]] = {}
    for name in dict.fromkeys(name for chain in chains for name in chain):
        rows = [chain[name] for chain in chains if name in chain]
        for key in dict.fromkeys(key for row in rows for key in row):
            values = [row[key] for row in rows if key in row]
            total = math.hypot(*values) if key.endswith("_error") else sum(values)
            pooled.setdefault(name, {})[key] = total / len(values)
    return pooled


def _outside(diagnosis: Diagnosis, key: str, low: float, high: float) -> dict[str, float]:
    """The tensors whose figure is clearly outside the range."""
    return {
        name: row[key]
        for name, row in diagnosis.tensors.items()
        if key in row
        and not low - _ERRORS * row[f"{key}_error"] <= row[key] <= high + _ERRORS * row[f"{key}_error"]
    }


def _listed(figures: dict[str, float]) -> str:
    more = f" and {len(figures) - 3} more" if len(figures) > 3 else ""
    return ", ".join(f"{value:.3g} in {name!r}" for name, value in list(figures.items())[:3]) + more


def _divergences(diagnosis: Diagnosis, settings: dict[str, Any], evidence: list[dict[str, Any]]) -> None:
    events = [event for chain in evidence for event in chain.get("divergences", [])]
    late = [event for event in events if not event["in_burn_in"]]
    diagnosis.measures["divergences"] = len(late)
    if settings["method"] == "hmc":
        trajectories = sum(chain["trajectories"] for chain in evidence)
        acceptance = diagnosis.measures["acceptance"] = sum(chain["acceptance"] for chain in evidence) / len(
            evidence
        )
        if len(late) > 0.01 * trajectories:
            diagnosis.warnings.append(
                f"{len(late)} of {trajectories} trajectories diverged, so part of the posterior may be "
                "out of reach. Raise burn_in, or use a narrower prior."
            )
        elif acceptance < 0.4:
            diagnosis.warnings.append(
                f"Only {acceptance:.0%} of the trajectories were accepted. Raise burn_in."
            )
        return
    if late:
        text = (
            f"A chain diverged {len(late)} time(s) after burn-in, first at step {late[0]['step']} in "
            f"{late[0]['tensor']!r}. Each time it went back and shortened its step."
        )
        if len(late) > len(evidence):
            diagnosis.warnings.append(
                f'{text} The step was too large: raise burn_in, and keep group["lr"] at 1 or less.'
            )
        else:
            diagnosis.notes.append(text)
    if early := len(events) - len(late):
        diagnosis.notes.append(
            f"A chain diverged {early} time(s) during burn-in, went back and shortened its step."
        )


def _temperatures(diagnosis: Diagnosis, settings: dict[str, Any]) -> None:
    target = settings["temperature"]
    lower = (
        'Lower group["lr"] or raise burn_in'
        if settings.get("self_tuned")
        else "Lower lr, or leave it out to have it tuned"
    )
    if hot := _outside(diagnosis, "kinetic", -math.inf, _HOTTEST * target):
        noise = max(diagnosis.tensors[name].get("gradient_noise", 0.0) for name in hot)
        cause = (
            f" Gradient noise is {noise:.2g} times the injected noise, so larger batches would help too."
            if noise > _NOISY
            else ""
        )
        diagnosis.warnings.append(
            f"The step is too large, so the chain is too hot and the posterior too wide: the kinetic "
            f"temperature should be {target:g}, and is {_listed(hot)}. {lower}.{cause}"
        )
    elif wide := _outside(diagnosis, "configurational", -math.inf, _CONFIGURATIONAL_FACTOR * target):
        diagnosis.warnings.append(
            f"The chain is still running downhill, or its step is too large: the configurational temperature "
            f"should be {target:g}, and is {_listed(wide)}. Raise burn_in; if that does not help, lower lr."
        )
    if cold := _outside(diagnosis, "kinetic", _COLDEST * target, math.inf):
        diagnosis.warnings.append(
            f"The chain is too cold, so the posterior is too narrow: the kinetic temperature should be "
            f"{target:g}, and is {_listed(cold)}. Lower gradient_variance, or raise friction or burn_in."
        )
    if narrow := _outside(diagnosis, "configurational", target / _CONFIGURATIONAL_FACTOR, math.inf):
        raised = (
            "use larger batches"
            if settings.get("self_tuned")
            else "raise lr (or leave it out to have it tuned)"
        )
        diagnosis.warnings.append(
            f"The step is too small for the length of the run, so the chain has seen only part of the "
            f"posterior: the configurational temperature should be {target:g}, and is {_listed(narrow)}. "
            f"{_LONGER}, or {raised}."
        )


def _mixing(
    diagnosis: Diagnosis, mixing: dict[str, Any] | None, chains: int, draws: int, settings: dict[str, Any]
) -> None:
    if mixing is None:
        if draws < _FEWEST_STORED:
            diagnosis.warnings.append(
                f"The run is too short to judge: it has {draws} draws. {_LONGER}, or keep more draws."
            )
        else:
            diagnosis.notes.append("R-hat and the effective sample size need data: call diagnose((x, y)).")
        return
    if not mixing.get("finite", True):
        diagnosis.warnings.append(
            "Some draws give outputs that are not finite: the chain has diverged. Lower lr."
        )
        return
    diagnosis.measures.update({key: value for key, value in mixing.items() if key != "small"})
    r_hat = max(mixing["r_hat"], mixing.get("log_likelihood_r_hat", 1.0))
    ess, wanted = effective_draws(mixing), wanted_draws(mixing)
    if chains > 1 and r_hat > _APART_R_HAT:
        diagnosis.warnings.append(
            f"The chains disagree (R-hat {r_hat:.3g}): they are stuck in different modes, or have not "
            f"had time to meet. The pool weights each equally, which may be wrong. {_LONGER}, add chains, "
            "or use schedules.Cyclical as lr."
        )
    elif r_hat > _LARGEST_R_HAT[mixing["small"]] or ess < wanted:
        capped = draws < wanted and ess > draws / 2
        advice = f"{_LONGER}, and keep more draws (max_draws, thin)" if capped else _LONGER
        if settings["method"] == "sgld" and not capped:
            advice += ', or use method="sghmc", which mixes faster'
        diagnosis.warnings.append(
            f"The run is too short: its {draws} draws are worth {ess:.0f} independent ones ({wanted} "
            f"are wanted), and R-hat is {r_hat:.3g} (at most {_LARGEST_R_HAT[mixing['small']]}). {advice}."
        )


def _variational(diagnosis: Diagnosis) -> None:
    if not any("balance" in row for row in diagnosis.tensors.values()):
        diagnosis.warnings.append(f"The fit is too short to tell whether it has converged. {_LONGER}.")
    if unbalanced := _outside(diagnosis, "balance", 0.6, 1.6):
        growing = min(unbalanced.values()) < 1
        trend = "growing, so the posterior is too narrow" if growing else "shrinking"
        diagnosis.warnings.append(
            f"The fit has not converged: σ is still {trend}. "
            f"Its balance should be 1, and is {_listed(unbalanced)}. {_LONGER}, raise lr, or start from a "
            f"{'larger' if growing else 'smaller'} init_std."
        )
    if moving := _outside(diagnosis, "pull", -math.inf, 1.0):
        distances = {name: math.sqrt(pull) for name, pull in moving.items()}
        diagnosis.warnings.append(
            f"The fit has not converged: the means are still pulled one way, by (in σ) {_listed(distances)}. "
            f"{_LONGER}, or raise lr."
        )
    silent = [
        repr(name)
        for name, row in diagnosis.tensors.items()
        if row.get("strongest_signal", math.inf) < 1 and row["kl_a_weight"] < 0.3
    ]
    if silent:
        diagnosis.warnings.append(
            f"The fit has collapsed to the prior: no weight of {', '.join(silent[:3])} is even one σ from "
            "the prior's centre. Check num_data; then use a smaller network, a wider prior, KLWarmup or a "
            "lower kl_weight."
        )


def _skill(diagnosis: Diagnosis, assessment: dict[str, Any]) -> None:
    training, held_out = assessment.get("training", {}), assessment.get("held_out")
    if not (training.get("finite", True) and (held_out or {}).get("finite", True)):
        diagnosis.warnings.append("Some predictions are not finite. Standardise the inputs, or lower lr.")
    elif training.get("gain", math.inf) <= 2 * training.get("gain_error", 0.0):
        diagnosis.warnings.append(
            "The fit is no better than a constant, even on the training data. Standardise the inputs and the "
            "target, check that they belong together, train longer, or widen the prior."
        )
    elif held_out and held_out.get("gain", math.inf) <= 0:
        diagnosis.warnings.append(
            "On held-out data the fit is no better than a constant. Use more data or a narrower prior, and "
            "check that the two sets come from the same source."
        )
    if held_out is None:
        diagnosis.notes.append("Calibration needs held-out data: pass validation= to fit() or diagnose().")
        return
    diagnosis.measures.update(
        {key: held_out[key] for key in ("coverage", "overconfidence") if key in held_out}
    )
    # Twice the binomial error at 90%.
    slack = 0.05 + 0.6 / math.sqrt(held_out["rows"])
    miss = held_out.get("coverage", 0.9) - 0.9
    if miss < -slack or (miss > slack and not held_out["counts"]):
        advice = 'Try likelihood="heteroscedastic" or "student_t", a learned noise level, or more chains.'
        diagnosis.warnings.append(
            f"The 90% intervals cover {held_out['coverage']:.0%} of the held-out targets. {advice}"
        )
    if abs(gap := held_out.get("overconfidence", 0.0)) > slack:
        advice = (
            "Use a narrower prior or more chains"
            if gap > 0
            else "Train longer, or use a wider prior or a sampler"
        )
        diagnosis.warnings.append(
            f"On held-out data the model is {100 * abs(gap):.0f} points {'more' if gap > 0 else 'less'} "
            f"confident than it is accurate. {advice}."
        )
