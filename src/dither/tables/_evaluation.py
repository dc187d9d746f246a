"""Scores a fitted estimator, and its baselines, on rows whose target is known."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from dither.errors import InputError
from dither.tables import _baselines
from dither.tables._columns import known_labels
from dither.tables._encoding import Encoded
from dither.tables._names import as_text, counted, label_key, listed, quoted
from dither.tables._scores import LEVELS, UNSEEN, Forecast, Labels, Numbers
from dither.tables._task import read_target

MODEL, LINEAR, CONSTANT = "model", "linear", "constant"
_SAMPLE_ROWS = 300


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
        if isinstance(self.own, Numbers):
            result["coverage_by_level"] = {str(level): self.own.coverage(level) for level in LEVELS}
        else:
            result["unseen_classes"] = self.unseen
        return result | {"baselines": scores}


def evaluate(model: Any, inputs: pd.DataFrame, truth: pd.Series) -> Evaluation:
    """`truth` is a column as the file has it. Rows where it is missing are counted and skipped."""
    classes = [as_text(label) for label in model.classes_] if hasattr(model, "classes_") else None
    target = read_target(truth, model._task, model._encoder.na)
    if not target.present.any():
        raise InputError(f"No row has a value for the target {quoted(truth.name)}, so none can be scored.")
    actual, notes = target.values[target.present], []
    unseen: dict[str, int] = {}
    if skipped := len(truth) - len(actual):
        notes.append(f"Skipped {counted(skipped, 'row')} with no {quoted(truth.name)}.")
        inputs = inputs[target.present]
    if classes is not None and target.classes is not None:
        actual, unseen = _renumbered(actual, target.classes, classes)
    if classes is not None and sum(unseen.values()) == len(actual):
        raise InputError(
            f"No row can be scored: {quoted(truth.name)} holds {listed(unseen)}, and the model's classes are "
            f"{listed(classes)}. Spell them as in training."
        )
    if unseen:
        notes.append(
            f"The model never met the class{'es' * (len(unseen) > 1)} {listed(unseen)} "
            f"({counted(sum(unseen.values()), 'row')}). That counts as wrong, and is left out of the NLL."
        )
    baselines = model._about.get("baselines")
    if baselines is None:
        notes.append(
            "The model was saved without baselines, so the constant is the best one for this very table."
        )
        known = actual if classes is None else actual[actual != UNSEEN]
        baselines = {CONSTANT: _baselines.constant(known, len(classes or ()))}

    parts: dict[str, list[Any]] = defaultdict(list)
    flagged = 0
    encoded = model._encode(inputs)
    for rows, distribution, unfamiliar in model._in_batches(encoded):
        flagged += int(unfamiliar.sum())
        parts[MODEL].append((_numbers if classes is None else _labels)(distribution, actual[rows]))
        x = encoded.rows(rows)
        for name, baseline in baselines.items():
            parts[name].append(_baseline_forecast(baseline, x, actual[rows]))
    return Evaluation(
        forecasts={name: type(batches[0]).joined(batches) for name, batches in parts.items()},
        classes=classes,
        unseen=unseen,
        unfamiliar=flagged / len(actual),
        false_alarm_rate=float(model.false_alarm_rate_),
        intervals=_intervals(model, encoded, actual) if classes is None else None,
        skipped=skipped,
        notes=notes,
    )


def _renumbered(actual: np.ndarray, met: np.ndarray, classes: list[str]) -> tuple[np.ndarray, dict[str, int]]:
    """From places among the table's classes to places among the model's."""
    exact = {label: at for at, label in enumerate(classes)}
    loose = {label_key(label): at for at, label in enumerate(classes)}
    nearest = [UNSEEN if key is None else loose[key] for key in known_labels(map(label_key, met), loose)]
    places = np.array([exact.get(as_text(label), at) for label, at in zip(met, nearest, strict=True)])
    counts = np.bincount(actual)
    return places[actual], {as_text(met[at]): int(counts[at]) for at in np.flatnonzero(places == UNSEEN)}


def _numbers(distribution: Any, actual: np.ndarray) -> Numbers:
    """One value of the cdf tells of every interval whether it covers, at a fraction of a quantile's cost."""
    y, mixture = torch.tensor(actual).reshape(distribution.mean.shape), distribution._mixture
    standard = distribution._targets(y)
    up_to = mixture.cdf(standard)
    below = mixture.cdf(standard - 1) if mixture._discrete else up_to
    fields = distribution.mean, -distribution.log_prob(y), below, up_to
    return Numbers(actual, *(field.flatten().numpy() for field in fields))


def _labels(distribution: Any, actual: np.ndarray) -> Labels:
    return Labels.of(actual, distribution._log_mixture().numpy())


def _baseline_forecast(baseline: _baselines.Baseline, x: np.ndarray, actual: np.ndarray) -> Forecast:
    predicted = _baselines.predict(baseline, x)
    if "noise" in baseline:
        return Numbers.normal(actual, predicted, baseline["noise"])
    return Labels.of(actual, predicted)


def _intervals(model: Any, encoded: Encoded, actual: np.ndarray) -> Intervals:
    rows = np.sort(np.random.default_rng(0).permutation(len(actual))[:_SAMPLE_ROWS])
    distribution = model._distribution_of(model._stacks(None), encoded.rows(rows))
    fields = distribution.mean, *distribution.interval(0.9)
    columns = np.stack([actual[rows], *(field.flatten().numpy() for field in fields)])
    return Intervals(*columns[:, np.isfinite(columns).all(0)])
