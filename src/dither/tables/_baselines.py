"""What a network has to beat: a constant, and a linear model of the same encoded columns.

A baseline is plain data, so that a model file can hold it. The constant is the one with no `weights`.
"""

import warnings
from typing import Any

import numpy as np
from scipy import special
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, RidgeCV

from dither.tables._codings import center_and_scale

Baseline = dict[str, Any]
_MOST_ROWS, _MOST_CELLS = 50_000, 20_000_000
_PENALTIES = np.logspace(-3, 5, 17)


def constant(y: np.ndarray, classes: int) -> Baseline:
    """`y` has class numbers, or with no `classes` the target's values."""
    if classes:
        return {"intercept": np.log(np.bincount(y, minlength=classes).clip(min=0.5)).tolist()}
    centre, spread = center_and_scale(y)
    return {"intercept": [centre], "noise": spread}


def rows_for_linear(y: np.ndarray, classes: int, width: int) -> np.ndarray:
    """As many rows as a linear model can use, among them one of each class."""
    wanted = min(_MOST_ROWS, _MOST_CELLS // max(width, classes, 1))
    rows = np.random.default_rng(0).permutation(len(y))[:wanted]
    return np.union1d(rows, np.unique(y, return_index=True)[1]) if classes else np.sort(rows)


def linear(x: np.ndarray, y: np.ndarray, classes: int) -> Baseline:
    x = x.astype(np.float64)
    if not classes:
        centre, unit = center_and_scale(y)
        ridge = RidgeCV(_PENALTIES).fit(x, (y - centre) / unit)
        return {
            "weights": [(unit * ridge.coef_).tolist()],
            "intercept": [centre + unit * float(ridge.intercept_)],
            # From leaving out a row at a time, since the residuals of the fit itself are too small.
            "noise": unit * max(float(np.sqrt(-ridge.best_score_)), 1e-6),
        }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        logistic = LogisticRegression(max_iter=200).fit(x, y)
    weights, intercept = logistic.coef_, logistic.intercept_
    if classes == 2:
        weights, intercept = np.vstack([0 * weights, weights]), np.append(0.0, intercept)
    return {"weights": weights.tolist(), "intercept": intercept.tolist()}


def predict(baseline: Baseline, x: np.ndarray) -> np.ndarray:
    """The mean of each row, or its log-probability of each class."""
    outputs = np.tile(baseline["intercept"], (len(x), 1))
    if "weights" in baseline:
        outputs += x @ np.transpose(baseline["weights"])
    return outputs[:, 0] if "noise" in baseline else special.log_softmax(outputs, axis=1)
