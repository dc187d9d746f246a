"""Scores a fitted estimator, and its baselines, on rows whose target is known."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from dither._reading import Encoded, NumericEncoder, as_text, counted, known_labels, label_key, listed, quoted
from dither._study._roles import RowFacts, roles_in, rows_that_count
from dither._study._task import read_target
from dither._study.scoring import _baselines
from dither._study.scoring._scores import LEVELS, UNSEEN, Forecast, LabelForecast, NumberForecast, sample_crps
from dither._study.scoring._truth import Truth
from dither.errors import InputError

MODEL, LINEAR, CONSTANT = "model", "linear", "constant"
_SAMPLE_ROWS = 300
# For the CRPS: in all, and at least and at most for a row. Their noise averages out over the rows.
_SAMPLES, _FEWEST_SAMPLES, _MOST_SAMPLES = 2**22, 32, 2048


class Intervals(NamedTuple):
    actual: np.ndarray
    mean: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


@dataclass(frozen=True)
class Evaluation:
    forecasts: dict[str, Forecast]  # The model's, then the baselines'.
    classes: list[str] | None
    unseen: dict[str, int]  # The rows of each class that the model never met.
    unfamiliar: float
    false_alarm_rate: float
    intervals: Intervals | None  # At 90%, for a sample of the rows.
    skipped: int
    notes: list[str]
    roles: dict[str, str] = field(default_factory=dict)  # As in the model's study.

    @property
    def own(self) -> Forecast:
        return self.forecasts[MODEL]

    @property
    def rows(self) -> int:
        return len(self.own.actual)

    def as_json(self) -> dict[str, Any]:
        """JSON has no NaN, so a score that is not defined is None."""
        scores = {
            name: {key: value if np.isfinite(value) else None for key, value in forecast.scores().items()}
            for name, forecast in self.forecasts.items()
        }
        result: dict[str, Any] = {
            "task": "regression" if self.classes is None else "classification",
            "rows": self.rows,
            "rows_without_target": self.skipped,
            **scores.pop(MODEL),
            "unfamiliar": self.unfamiliar,
        }
        if isinstance(self.own, NumberForecast):
            result["coverage_by_level"] = {str(level): self.own.coverage(level) for level in LEVELS}
        else:
            result["unseen_classes"] = self.unseen
            if self.classes and self.own.ranking:
                result["rarer_class"] = self.classes[self.own.ranking.rarer]
        return result | {"baselines": scores}


def evaluate_table(model: Any, inputs: pd.DataFrame, column: pd.Series) -> Evaluation:
    """`inputs` also has the columns that gave the model's study its weights, exposure and groups."""
    wanted, na, notes = model._about.get("roles", {}), model._encoder.na, []
    roles = roles_in(inputs, wanted)
    if "exposure" in wanted.keys() - roles:
        raise InputError(
            f"The model predicts for a given exposure, and the table lacks that column, "
            f"{quoted(wanted['exposure'])}. Add it."
        )
    if "weight" in wanted.keys() - roles:
        notes.append(f"The table has no column {quoted(wanted['weight'])}, so every row counts the same.")
    counting, skipping = rows_that_count(inputs, roles, na)
    present = read_target(column, model._task, na).present
    if not (kept := counting & present).any():
        raise InputError(f"No row has a value for the target {quoted(column.name)}, so none can be scored.")
    if skipped := int((counting & ~present).sum()):
        notes.append(f"Skipped {counted(skipped, 'row')} with no {quoted(column.name)}.")
    if "target" in model._about:
        values, assumed = NumericEncoder(**model._about["target"]).read(column, "number", na)
        column, notes = pd.Series(values, column.index, name=column.name), notes + assumed
    if not kept.all():
        inputs, column = inputs[kept], column[kept]
    found = evaluate(model, inputs, column, RowFacts.read(inputs, roles, na))
    return dataclasses.replace(found, skipped=skipped, notes=[*skipping, *notes, *found.notes])


def evaluate(model: Any, inputs: pd.DataFrame, column: pd.Series, facts: RowFacts) -> Evaluation:
    """`column` is the target as the file has it, with a value in every row."""
    classes = [as_text(label) for label in model.classes_] if hasattr(model, "classes_") else None
    target = read_target(column, model._task, model._encoder.na)
    actual, notes = target.values, []
    unseen: dict[str, int] = {}
    if classes is not None and target.classes is not None:
        actual, unseen = _renumbered(actual, target.classes, classes)
    if classes is not None and sum(unseen.values()) == len(actual):
        raise InputError(
            f"No row can be scored: {quoted(column.name)} holds {listed(unseen)}, and the model's classes "
            f"are {listed(classes)}. Spell them as in training."
        )
    if unseen:
        notes.append(
            f"The model never met the class{'es' * (len(unseen) > 1)} {listed(unseen)} "
            f"({counted(sum(unseen.values()), 'row')}). That counts as wrong, and is left out of the NLL."
        )
    truth = Truth.of(actual, facts.sample_weight, facts.groups)
    baselines = model._about.get("baselines")
    if baselines is None:
        notes.append(
            "The model was saved without baselines, so the constant is the best one for this very table."
        )
        known = truth if classes is None else truth[actual != UNSEEN]
        baselines = {CONSTANT: _baselines.constant(known, len(classes or ()))}

    parts: dict[str, list[Any]] = defaultdict(list)
    flagged = 0
    encoded = model._encode(inputs)
    read = {
        name: _baselines.Inputs.read(one, encoded, inputs, model._encoder.na)
        for name, one in baselines.items()
    }
    samples = min(max(_SAMPLES // len(truth), _FEWEST_SAMPLES), _MOST_SAMPLES)
    for rows, distribution, unfamiliar in model._in_batches(encoded, exposure=facts.exposure):
        flagged += int(unfamiliar.sum())
        if classes is None:
            parts[MODEL].append(_numbers(distribution, truth[rows], samples, seed=rows.start))
        else:
            parts[MODEL].append(LabelForecast.of(truth[rows], distribution._log_mixture().numpy()))
        for name, baseline in baselines.items():
            parts[name].append(
                _baselines.forecast(baseline, read[name], rows, truth[rows], facts.of(rows).exposure)
            )
    roles = model._about.get("roles", {})
    if facts.sample_weight is not None:
        notes.append(f"The scores are weighted by {quoted(roles['weight'])}.")
    return Evaluation(
        forecasts={name: type(batches[0]).joined(truth, batches) for name, batches in parts.items()},
        classes=classes,
        unseen=unseen,
        unfamiliar=flagged / len(actual),
        false_alarm_rate=float(model.false_alarm_rate_),
        intervals=_intervals(model, encoded, actual, facts) if classes is None else None,
        skipped=0,
        notes=notes,
        roles=roles,
    )


def _renumbered(actual: np.ndarray, met: np.ndarray, classes: list[str]) -> tuple[np.ndarray, dict[str, int]]:
    """From places among the table's classes to places among the model's."""
    exact = {label: at for at, label in enumerate(classes)}
    loose = {label_key(label): at for at, label in enumerate(classes)}
    nearest = [UNSEEN if key is None else loose[key] for key in known_labels(map(label_key, met), loose)]
    places = np.array([exact.get(as_text(label), at) for label, at in zip(met, nearest, strict=True)])
    counts = np.bincount(actual)
    return places[actual], {as_text(met[at]): int(counts[at]) for at in np.flatnonzero(places == UNSEEN)}


def _numbers(distribution: Any, truth: Truth, samples: int, *, seed: int) -> NumberForecast:
    """The cdf tells whether any interval covers, and samples give the CRPS. Quantiles cost far more."""
    y = torch.tensor(truth.values).reshape(distribution.mean.shape)
    fields = distribution.mean, -distribution.log_prob(y), distribution.std
    mean, nll, std, below, up_to = (
        one.flatten().numpy() for one in (*fields, distribution._chance_below(y), distribution.cdf(y))
    )
    crps = sample_crps(distribution.sample(samples, seed=seed).flatten(1).numpy(), truth.values)
    return NumberForecast(truth, mean, nll, std, crps, below, up_to)


def _intervals(model: Any, encoded: Encoded, actual: np.ndarray, facts: RowFacts) -> Intervals:
    rows = np.sort(np.random.default_rng(0).permutation(len(actual))[:_SAMPLE_ROWS])
    inputs = model._design.rows(encoded, rows)
    distribution = model._distribution_of(model._stacks(None), inputs, facts.of(rows).exposure)
    fields = distribution.mean, *distribution.interval(0.9)
    columns = np.stack([actual[rows], *(field.flatten().numpy() for field in fields)])
    return Intervals(*columns[:, np.isfinite(columns).all(0)])
