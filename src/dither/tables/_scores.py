"""Scores of predictions against the truth, from a few numbers a row so that any table fits in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from scipy import special, stats

from dither.tables._codings import center_and_scale

UNSEEN = -1  # the class number of a class that the model never met
LEVELS = (0.5, 0.8, 0.9, 0.95)
_BINS = 10


@dataclass(frozen=True)
class _PerRow:
    actual: np.ndarray
    guess: np.ndarray
    nll: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, one.name) for part in parts]) for one in fields(cls)))


@dataclass(frozen=True)
class Numbers(_PerRow):
    """`below` and `up_to` are the predicted chances of less than, and of at most, the actual value."""

    below: np.ndarray
    up_to: np.ndarray

    @classmethod
    def normal(cls, actual: np.ndarray, mean: np.ndarray, std: float) -> Self:
        below = special.ndtr((actual - mean) / std)
        return cls(actual, mean, -stats.norm.logpdf(actual, mean, std), below, below)

    @property
    def losses(self) -> list[np.ndarray]:
        """The first decides. The second can show a difference that a few outliers drown in the first."""
        errors = np.abs(self.guess - self.actual) / self._unit
        return [errors**2, errors]

    @property
    def _unit(self) -> float:
        """Errors are squared in this, so that no scale of target overflows."""
        return center_and_scale(self.actual)[1]

    def coverage(self, level: float) -> float:
        tail = (1 - level) / 2
        return float(np.mean((self.up_to >= tail) & (self.below < 1 - tail)))

    def scores(self) -> dict[str, float]:
        squared, absolute = (float(loss.mean()) for loss in self.losses)
        return {
            "rmse": self._unit * math.sqrt(squared),
            "mae": self._unit * absolute,
            "r2": 1 - squared if np.ptp(self.actual) else math.nan,
            "nll": float(self.nll.mean()),
            "coverage": self.coverage(0.9),
        }


@dataclass(frozen=True)
class Labels(_PerRow):
    """`confidence` is the probability of the guess, and `second` that of the second class, if of two."""

    confidence: np.ndarray
    second: np.ndarray

    @classmethod
    def of(cls, actual: np.ndarray, log_probs: np.ndarray) -> Self:
        nll = np.where(actual == UNSEEN, np.nan, -log_probs[np.arange(len(actual)), actual])
        second = np.exp(log_probs[:, 1]) if log_probs.shape[1] == 2 else np.full(len(actual), np.nan)
        return cls(actual, log_probs.argmax(1), nll, np.exp(log_probs.max(1)), second)

    @property
    def right(self) -> np.ndarray:
        return self.guess == self.actual

    @property
    def losses(self) -> list[np.ndarray]:
        return [self.nll[self.actual != UNSEEN]]

    def scores(self) -> dict[str, float]:
        """An unseen class counts as a wrong guess. It has no probability, so the NLL leaves it out."""
        bins = np.minimum(self.confidence * _BINS, _BINS - 1).astype(int)
        gaps = np.bincount(bins, weights=self.confidence - self.right)
        (nll,) = self.losses
        found = {
            "accuracy": float(self.right.mean()),
            "confidence": float(self.confidence.mean()),
            "nll": float(nll.mean()) if len(nll) else math.nan,
            "calibration_error": float(np.abs(gaps).sum() / len(self.actual)),
        }
        return found if np.isnan(self.second).all() else found | {"auroc": self._auroc()}

    def _auroc(self) -> float:
        first, second = self.second[self.actual == 0], self.second[self.actual == 1]
        if not (len(first) and len(second)):
            return math.nan
        ranks = stats.rankdata(np.concatenate([second, first]))[: len(second)]
        return float((ranks.mean() - (len(second) + 1) / 2) / len(first))


Forecast = Numbers | Labels


def compare(ours: Forecast, theirs: Forecast) -> int:
    """1 if ours is better by two standard errors of the row-by-row difference, -1 if worse, otherwise 0."""
    gains = [other - own for own, other in zip(ours.losses, theirs.losses, strict=True)]
    if len(gains[0]) < 2:
        return 0
    sign = int(np.sign(gains[0].mean()))
    return sign * any(sign * gain.mean() > 2 * gain.std(ddof=1) / math.sqrt(len(gain)) for gain in gains)


def margin(chances: np.ndarray) -> float:
    """How far luck can move the share of rows in which something happens, given each row's chance of it.

    It is passed once in a hundred times, so that a calibrated model is seldom accused.
    """
    return 2.58 * math.sqrt((chances * (1 - chances)).sum()) / len(chances)
