"""Scores for predictions. Each returns a float; lower is better except for `accuracy` and `auroc`.

`prediction` is what `Posterior.predict` returns. The classification scores also take an array of
probabilities: the classes on axis 1 or the last, or shape (rows,) for the probability of a 1.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dither import _checks, likelihoods
from dither.errors import InputError

__all__ = ["accuracy", "auroc", "brier", "calibration_error", "coverage", "crps", "nll"]

_BINS = 15


def nll(prediction: Any, y: Any) -> float:
    """The mean negative log-likelihood of a row, in nats."""
    if hasattr(prediction, "log_prob"):
        return _mean(-prediction.log_prob(y))
    probs, labels = _classes(prediction, y)
    rows = len(torch.atleast_1d(_checks.tensor("y", y)))
    return -probs.gather(1, labels[:, None]).log().sum().item() / rows


def accuracy(prediction: Any, y: Any) -> float:
    """The share of labels that got the highest probability."""
    probs, labels = _classes(prediction, y)
    return _mean(probs.argmax(1) == labels)


def brier(prediction: Any, y: Any) -> float:
    """The squared error of the probabilities: summed over classes, or of the one probability of a 1."""
    probs, labels = _classes(prediction, y)
    error = (probs - torch.nn.functional.one_hot(labels, probs.shape[1])).square()
    return _mean(error[:, 1] if _is_binary(prediction) else error.sum(1))


def calibration_error(prediction: Any, y: Any, *, bins: int = _BINS) -> float:
    """The expected gap between confidence and accuracy, over `bins` equal ranges of confidence."""
    bins = _checks.count("bins", bins)
    probs, labels = _classes(prediction, y)
    confidence, guess = probs.max(1)
    return _binned_gap(confidence.numpy(), (guess == labels).numpy(), np.ones(len(labels)), bins)


def _binned_gap(confidence: np.ndarray, right: np.ndarray, weights: np.ndarray, bins: int = _BINS) -> float:
    which = (np.ceil(confidence * bins).astype(int) - 1).clip(0, bins - 1)
    return float(np.abs(np.bincount(which, weights * (confidence - right))).sum() / weights.sum())


def coverage(prediction: Any, y: Any, *, level: float = 0.9) -> float:
    """The share of targets inside their central interval, which should be near `level`."""
    low, high = _regression(prediction, "coverage").interval(level)
    y = _checks.finite("y", _checks.matched(y, low.shape, "the predictions")).to(low.device)
    return _mean((low <= y) & (y <= high))


def crps(prediction: Any, y: Any) -> float:
    """The mean continuous ranked probability score, in the units of `y`."""
    return _mean(_regression(prediction, "crps")._crps(y))


def auroc(familiar: Any, unfamiliar: Any) -> float:
    """The chance that an unfamiliar input scores above a familiar one; ties count half.

    Each argument holds a score for each input, such as a prediction's `entropy` or `epistemic`.
    """
    from sklearn.metrics import roc_auc_score

    below, above = _scores("familiar", familiar), _scores("unfamiliar", unfamiliar)
    return float(roc_auc_score(np.repeat([0, 1], [len(below), len(above)]), np.append(below, above)))


def _scores(name: str, values: Any) -> np.ndarray:
    scores = _checks.finite(name, _checks.tensor(name, values)).detach().cpu().double()
    if not scores.numel() or scores.numel() != len(torch.atleast_1d(scores)):
        raise InputError(f"{name} must hold one score for each input, got shape {tuple(scores.shape)}.")
    return scores.flatten().numpy()


def _mean(values: Tensor) -> float:
    if not values.numel():
        raise InputError("There are no rows to score.")
    return values.detach().cpu().double().mean().item()


def _regression(prediction: Any, score: str) -> Any:
    if not hasattr(prediction, "interval"):
        raise InputError(f"{score} needs a regression prediction, got a {type(prediction).__name__}.")
    return prediction


def _is_binary(prediction: Any) -> bool:
    if hasattr(prediction, "probs"):
        return bool(getattr(prediction, "_binary", False))
    return _checks.tensor("prediction", prediction).shape[1:] in ((), (1,))


def _class_axis(probs: Tensor, y: Tensor) -> int:
    """Axis 1 or the last: the one that the labels lack, and then the one along which they add up to 1."""

    def misfit(axis: int) -> tuple[bool, float]:
        totals = probs.sum(axis)
        return not likelihoods._fits(y.shape, tuple(totals.shape)), float((totals - 1).abs().max())

    return min(-1, 1, key=misfit)


def _classes(prediction: Any, y: Any) -> tuple[Tensor, Tensor]:
    """Probabilities of shape (labels, classes), and the labels."""
    if hasattr(prediction, "log_prob") and not hasattr(prediction, "probs"):
        raise InputError(f"This score needs class probabilities, got a {type(prediction).__name__}.")
    probs = _checks.tensor("prediction", getattr(prediction, "probs", prediction)).detach().cpu().double()
    if not probs.numel():
        raise InputError("There are no rows to score.")
    if _is_binary(prediction):
        probs = torch.stack([1 - probs, probs], dim=-1)
    elif hasattr(prediction, "probs"):
        probs = probs.movedim(getattr(prediction, "_class_axis", -1), -1)
    elif probs.ndim > 2:
        probs = probs.movedim(_class_axis(probs, _checks.tensor("y", y)), -1)
    # Loose enough for probabilities worked out in half precision.
    if _checks.finite("prediction", probs).min() < 0 or (probs.sum(-1) - 1).abs().max() > 0.02:
        raise InputError("prediction must hold probabilities that add up to 1. Are these logits?")
    # An estimator's prediction takes the user's own labels.
    numbers = prediction._transform.standard(y) if hasattr(prediction, "_transform") else y
    labels = likelihoods.Categorical._labels(numbers, probs.shape).cpu()
    if not (labels >= 0).any():
        raise InputError("There are no labels to score: all of them are padding.")
    return probs[labels >= 0], labels[labels >= 0]
