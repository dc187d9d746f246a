"""What a network has to beat: a constant, and a linear model of the same columns.

A baseline is plain data, so that a model file can hold it:

    intercept   one for each output
    weights     for each output, one for each encoded input; the constant has none
    levels      for each column of categories, each level's effect on each output
    noise       for regression, the root mean square of the errors
    errors      evenly spaced quantiles of those errors, which are normal if the file has none

They borrow as little as they can from the network, so as not to share its faults. Squared error makes them
predict the mean, their errors keep any skew and ties, and no category is pooled with another.
"""

import warnings
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, special, stats
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge

from dither._reading import Encoded, Encoder, Labels, center_and_scale, find_column, known_labels
from dither._study.scoring._scores import Forecast, LabelForecast, NumberForecast
from dither._study.scoring._truth import Truth

Baseline = dict[str, Any]
_MOST_CELLS, _MOST_EFFECTS = 10_000_000, 200_000
_PENALTIES = np.logspace(5, -3, 9)
_FOLDS, _ENOUGH_CHECKED = 5, 2000
_LEVELS = (np.arange(400) + 0.5) / 400
_BLANK = ""  # No label has this key.


class Inputs(NamedTuple):
    """A table as one baseline sees it. Each column is read whole, and predicted a batch at a time."""

    encoded: Encoded
    effects: list[tuple[np.ndarray, np.ndarray]]  # For each column, the levels' effects and the rows' levels.

    @classmethod
    def read(cls, baseline: Baseline, encoded: Encoded, frame: pd.DataFrame, na: Any) -> "Inputs":
        effects, nothing = [], [0.0] * len(baseline["intercept"])
        for name, known in baseline.get("levels", {}).items():
            keys, codes = _levels(frame[find_column(frame.columns, name)], na, known=known)
            effects.append((np.array([known.get(key, nothing) for key in known_labels(keys, known)]), codes))
        return cls(encoded, effects)


def constant(truth: Truth, classes: int) -> Baseline:
    """With no `classes`, the targets are numbers, and the prediction is their own distribution."""
    if classes:
        counts = np.bincount(truth.values, len(truth) * truth.shares, minlength=classes)
        return {"intercept": np.log(np.where(counts > 0, counts, 0.5)).tolist()}
    centre = truth.mean(truth.values)
    return {"intercept": [centre], **_noise(truth.values - centre, truth, center_and_scale(truth.values)[1])}


def linear(encoder: Encoder, frame: pd.DataFrame, truth: Truth, classes: int) -> Baseline:
    """Ridge or logistic regression, on as many rows as are quick to fit, among them one of each class."""
    categories = [column.name for column in encoder.columns if column.kind == "category"]
    cells = sum(1 if one.name in categories else one.span.stop - one.start for one in encoder.columns)
    rows = np.random.default_rng(0).permutation(len(truth))[
        : _MOST_CELLS // (max(cells, 1) * max(classes, 1))
    ]
    rows = np.union1d(rows, np.unique(truth.values, return_index=True)[1] if classes else rows)
    frame, truth = frame.iloc[rows], truth[rows]

    encoded = encoder.transform(frame)
    most = _MOST_EFFECTS // max(classes * len(categories), len(categories), 1)
    indicators = {name: _indicators(frame[name], encoder.na, most) for name in categories}
    # The column of zeros is for a table that has nothing else.
    dense = np.pad(encoded.dense.astype(np.float64), ((0, 0), (0, 1)))
    x = sparse.hstack([sparse.csr_matrix(dense), *(block for _, block in indicators.values())], format="csr")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        slopes, found = _logistic(x, truth, classes) if classes else _ridge(x, truth)

    weights, start, levels = np.zeros((len(slopes), encoded.width)), dense.shape[1], {}
    weights[:, encoded.places] = slopes[:, : start - 1]
    for name, (keys, _) in indicators.items():
        levels[name] = dict(zip(keys, slopes[:, start : start + len(keys)].T.tolist(), strict=True))
        start += len(keys)
    return found | {"weights": weights.tolist(), "levels": levels}


def forecast(
    baseline: Baseline, inputs: Inputs, rows: slice, truth: Truth, exposure: np.ndarray | None = None
) -> Forecast:
    """`truth` and `exposure` are of those `rows` alone. With an exposure, the baseline is one of rates."""
    outputs = np.tile(baseline["intercept"], (len(truth), 1))
    if "weights" in baseline:
        outputs += inputs.encoded.rows(rows) @ np.transpose(baseline["weights"])
    for effects, codes in inputs.effects:
        outputs += effects[codes[rows]]
    if "noise" not in baseline:
        return LabelForecast.of(truth, special.log_softmax(outputs, axis=1))

    mean, noise = outputs[:, 0], baseline["noise"]
    errors = np.array(baseline.get("errors", noise * special.ndtri(_LEVELS)))
    units = np.ones(len(truth)) if exposure is None else exposure
    missed, count = truth.values / units - mean, len(errors)
    below, up_to = np.searchsorted(errors, missed, "left"), np.searchsorted(errors, missed, "right")
    # E|X - y| - E|X - X'|/2, where X is one of the sorted errors.
    sums = np.append(0, (errors / count).cumsum())
    distance = missed * (2 * below / count - 1) + sums[-1] - 2 * sums[below]
    crps = distance - np.arange(1 - count, count, 2) / count**2 @ errors
    nll = np.log(units) - stats.norm.logpdf(missed, scale=noise)
    return NumberForecast(truth, units * mean, nll, units * noise, units * crps, below / count, up_to / count)


def _levels(column: pd.Series, na: Any, known: Container[str] | None = None) -> tuple[list[str], np.ndarray]:
    """The keys, of which a blank is the last, and each row's place among them."""
    labels = Labels.of(column, na, known=known)
    return [*labels.keys, _BLANK], labels.codes % (len(labels.keys) + 1)


def _indicators(column: pd.Series, na: Any, most: int) -> tuple[list[str], Any]:
    keys, codes = _levels(column, na)
    counts = np.bincount(codes)
    kept = np.argsort(-counts, kind="stable")[: min(most, np.count_nonzero(counts))]
    ones = sparse.csc_matrix((np.ones(len(codes)), (np.arange(len(codes)), codes)))
    return [keys[at] for at in kept], ones[:, kept]


def _logistic(x: Any, truth: Truth, classes: int) -> tuple[np.ndarray, Baseline]:
    logistic = LogisticRegression(max_iter=200).fit(x, truth.values, len(truth) * truth.shares)
    slopes, intercept = logistic.coef_, logistic.intercept_
    if classes == 2:
        slopes, intercept = np.vstack([0 * slopes, slopes]), np.append(0.0, intercept)
    return slopes, {"intercept": intercept.tolist()}


def _ridge(x: Any, truth: Truth) -> tuple[np.ndarray, Baseline]:
    """The errors are those of cross-validation, since the residuals of the fit itself are too small."""
    centre, unit = center_and_scale(truth.values)
    y, weights = (truth.values - centre) / unit, len(truth) * truth.shares

    def fit(penalty: float, rows: np.ndarray | slice) -> Ridge:
        return Ridge(penalty, solver="lsqr", tol=1e-6, max_iter=300).fit(x[rows], y[rows], weights[rows])

    folds = list(_folds(truth))
    checked = truth[np.concatenate([held for _, held in folds])]
    errors = [
        np.concatenate([y[held] - fit(penalty, rest).predict(x[held]) for rest, held in folds])
        for penalty in _PENALTIES
    ]
    best = int(np.argmin([checked.mean(one**2) for one in errors]))
    ridge = fit(_PENALTIES[best], slice(None))
    intercept = centre + unit * float(ridge.intercept_)
    return unit * ridge.coef_[None], {"intercept": [intercept], **_noise(unit * errors[best], checked, unit)}


def _folds(truth: Truth) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows to fit and the rows to check, by whole groups, until enough have been checked."""
    groups = truth.groups if truth.group_count > 1 else np.arange(len(truth))
    distinct, places = np.unique(groups, return_inverse=True)
    folds = np.random.default_rng(0).permutation(len(distinct))[places] % _FOLDS
    for fold in np.unique(folds):
        if (folds < fold).sum() < _ENOUGH_CHECKED:
            yield np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)


def _noise(errors: np.ndarray, truth: Truth, unit: float) -> Baseline:
    order = np.argsort(errors)
    return {
        "noise": unit * max(truth.mean((errors / unit) ** 2) ** 0.5, 1e-6),
        "errors": errors[order[np.searchsorted(truth.shares[order].cumsum(), _LEVELS)]].tolist(),
    }
