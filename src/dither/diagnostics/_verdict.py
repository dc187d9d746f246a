"""Sorts the findings of every check into the two answers. docs/diagnostics.md lists the bounds."""

import math
from collections.abc import Iterator
from typing import Any

from dither.diagnostics import _convergence
from dither.diagnostics._diagnosis import Diagnosis
from dither.diagnostics._finding import Finding, Tensors
from dither.diagnostics._loop import loop
from dither.diagnostics._predictions import predictions

_MOST_CLIPPED = 0.1


def judge(
    settings: dict[str, Any],
    evidence: list[dict[str, Any]],
    assessment: dict[str, Any],
    *,
    draws: int | None,
    is_small: bool,
) -> Diagnosis:
    """`evidence` is what each chain's optimizer recorded, and `assessment` what was measured on data.

    People read a small model's weights, so it is only as good as its convergence.
    """
    tensors = _pooled([chain.get("tensors", {}) for chain in evidence])
    training, held_out = assessment.get("training"), assessment.get("held_out")
    findings = list(_target(settings, evidence))
    findings += (descending := _convergence.descending(settings, assessment.get("mixing")))
    # Clipping, or the way down, would pass for a wrong loss.
    if "gradients" in assessment and not descending and not any(one.unreliable for one in findings):
        findings += loop(settings, evidence[0], tensors, assessment["gradients"], is_small=is_small)
    if settings["method"] == "bbb":
        findings += _convergence.variational(tensors, is_small=is_small, saw_data=bool(training or held_out))
    elif settings["method"] != "map":
        findings += _convergence.divergences(settings, evidence)
        findings += _convergence.temperatures(settings, tensors)
        findings += _convergence.mixing(settings, assessment.get("mixing"), len(evidence), draws or 0)
    findings += predictions(settings, training, held_out)
    return Diagnosis(
        warnings=[one.text for one in findings if one.unreliable or (one.unconverged and is_small)],
        unconverged=[one.text for one in findings if one.unconverged],
        notes=[one.text for one in findings if not (one.unreliable or one.unconverged)],
        measures=_measures(settings, evidence, assessment),
        tensors=tensors,
    )


def _target(settings: dict[str, Any], evidence: list[dict[str, Any]]) -> Iterator[Finding]:
    """Whether the run aimed at the Bayesian posterior at all."""
    if settings["method"] == "map":
        yield Finding("MAP finds the posterior's mode, and says nothing of its spread.")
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


def _measures(
    settings: dict[str, Any], evidence: list[dict[str, Any]], assessment: dict[str, Any]
) -> dict[str, Any]:
    measures: dict[str, Any] = {}
    if settings["method"] not in ("map", "bbb"):
        events = (event for chain in evidence for event in chain.get("divergences", []))
        measures["divergences"] = sum(not event["in_burn_in"] for event in events)
    if settings["method"] == "hmc":
        measures["acceptance"] = _convergence.acceptance(evidence)
    mixing, held_out = assessment.get("mixing", {}), assessment.get("held_out", {})
    measures |= {
        key: value for key, value in mixing.items() if key not in ("small", "finite", "scatter", "shift")
    }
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
