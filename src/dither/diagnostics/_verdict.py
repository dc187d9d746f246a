"""Sorts the findings of every check into the two answers. docs/diagnostics.md lists the bounds."""

import math
from collections.abc import Iterator
from typing import Any

from dither._traits import Traits
from dither.diagnostics import _convergence
from dither.diagnostics._diagnosis import Diagnosis
from dither.diagnostics._finding import Finding, Tensors
from dither.diagnostics._loop import loop
from dither.diagnostics._predictions import predictions

_MOST_CLIPPED = 0.1


def judge(
    traits: Traits,
    settings: dict[str, Any],
    evidence: list[dict[str, Any]],
    assessment: dict[str, Any],
    *,
    draws: int | None,
    is_small: bool,
) -> Diagnosis:
    """`evidence` is what each chain's optimizer recorded, and `assessment` what was measured on data.

    A check is made where the method has supplied its evidence, which may also hold "findings" of its own.
    People read a small model's weights, so it is only as good as its convergence.
    """
    tensors = _pooled([chain.get("tensors", {}) for chain in evidence])
    training, held_out = assessment.get("training"), assessment.get("held_out")
    findings = list(_target(traits, settings, evidence))
    findings += (descending := _convergence.descending(settings, assessment.get("mixing")))
    # Clipping, or the way down, would pass for a wrong loss.
    if "gradients" in assessment and not descending and not any(one.unreliable for one in findings):
        findings += loop(traits, settings, evidence[0], tensors, assessment["gradients"], is_small=is_small)
    if traits.is_density and "tensors" in evidence[0]:
        findings += _convergence.variational(tensors, is_small=is_small, saw_data=bool(training or held_out))
    elif traits.is_sampler:
        findings += _convergence.divergences(evidence)
        findings += _convergence.temperatures(settings, tensors)
        findings += _convergence.mixing(traits, settings, assessment.get("mixing"), len(evidence), draws or 0)
    findings += dict.fromkeys(Finding(*one) for chain in evidence for one in chain.get("findings", []))
    findings += predictions(settings, training, held_out)
    return Diagnosis(
        warnings=[one.text for one in findings if one.unreliable or (one.unconverged and is_small)],
        unconverged=[one.text for one in findings if one.unconverged],
        notes=[one.text for one in findings if not (one.unreliable or one.unconverged)],
        measures=_measures(evidence, assessment),
        tensors=tensors,
    )


def _target(traits: Traits, settings: dict[str, Any], evidence: list[dict[str, Any]]) -> Iterator[Finding]:
    """Whether the run aimed at the Bayesian posterior at all."""
    if traits.is_point:
        yield Finding(f"{traits.title} finds the posterior's mode, and says nothing of its spread.")
    elif (clipped := settings.get("clipped_fraction", 0)) > _MOST_CLIPPED:
        yield Finding(
            f"max_grad_norm shortened {clipped:.0%} of the steps, which distorts the posterior. Raise it.",
            unreliable=True,
        )
    if (clipped := max(chain.get("clipped_outside", 0) for chain in evidence)) > _MOST_CLIPPED:
        yield Finding(
            f"{clipped:.0%} of the gradients were clipped outside the optimizer, which widens the posterior. "
            "Remove the clipping, or pass max_grad_norm= to the optimizer instead.",
            unreliable=True,
        )
    for name in ("temperature", "kl_weight"):
        if settings.get(name, 1) != 1:
            yield Finding(f"{name} is {settings[name]}. Only 1 gives the Bayesian posterior.")
    if ratio := settings.get("max_std_ratio"):
        yield Finding(
            f"Each std is capped at {ratio:g} times its tensor's root mean square. max_std_ratio=math.inf "
            "gives the plain evidence bound."
        )
    if settings.get("shrinkage"):
        yield Finding("The weights decay, apart from the prior. shrinkage=0 leaves them to the prior alone.")


def _measures(evidence: list[dict[str, Any]], assessment: dict[str, Any]) -> dict[str, Any]:
    measures: dict[str, Any] = {}
    if "divergences" in evidence[0]:
        measures["divergences"] = sum(
            not one["in_burn_in"] for chain in evidence for one in chain["divergences"]
        )
    if "acceptance" in evidence[0]:
        measures["acceptance"] = _convergence.acceptance(evidence)
    mixing, held_out = assessment.get("mixing", {}), assessment.get("held_out", {})
    measures |= {key: mixing[key] for key in mixing if key not in ("small", "finite", "scatter", "shift")}
    if "r_hat" in mixing:
        measures["r_hat_bound"] = _convergence.LARGEST_R_HAT[mixing["small"]]
    return measures | {key: held_out[key] for key in ("coverage", "overconfidence") if key in held_out}


def _pooled(chains: list[Tensors]) -> Tensors:
    pooled: Tensors = {}
    for name in dict.fromkeys(name for chain in chains for name in chain):
        rows = [chain[name] for chain in chains if name in chain]
        for key in dict.fromkeys(key for row in rows for key in row):
            values = [row[key] for row in rows if key in row]
            total = math.hypot(*values) if key.endswith("_error") else sum(values)
            pooled.setdefault(name, {})[key] = total / len(values)
    return pooled
