"""Scores of predictions against the truth, from a few numbers a row so that any table fits in memory."""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import numpy as np
from scipy import special
from sklearn.metrics import auc, roc_curve

from dither._reading import center_and_scale
from dither._study.scoring._truth import Truth
from dither.diagnostics import CLEARLY_MORE_LOSS, COMPARISON_CONFIDENCE
from dither.metrics import _binned_gap

UNSEEN = -1  # the class number of a class that the model never met
LEVELS = (0.5, 0.8, 0.9, 0.95)
TOP_SHARE = 0.1  # of the rows, for precision and lift
_RARE_SHARE = 0.2


@dataclass(frozen=True)
class _PerRow:
    truth: Truth
    guess: np.ndarray
    nll: np.ndarray

    @property
    def actual(self) -> np.ndarray:
        return self.truth.values

    @classmethod
    def joined(cls, truth: Truth, parts: Sequence[Self]) -> Self:
        columns = (np.concatenate([getattr(part, one.name) for part in parts]) for one in fields(cls)[1:])
        return cls(truth, *columns)


@dataclass(frozen=True)
class NumberForecast(_PerRow):
    """`below` and `up_to` are the predicted chances of less than, and of at most, the actual value.

    They differ where the value has a probability of its own, as a count or a zero can.
    """

    std: np.ndarray
    crps: np.ndarray
    below: np.ndarray
    up_to: np.ndarray

    @property
    def scored(self) -> Truth:
        return self.truth

    @property
    def losses(self) -> dict[str, np.ndarray]:
        """The CRPS can show a difference that a long tail drowns in the squared errors."""
        return {"rmse": self.errors**2, "crps": self.crps / self.unit}

    @property
    def errors(self) -> np.ndarray:
        return (self.guess - self.actual) / self.unit

    @functools.cached_property
    def unit(self) -> float:
        """Errors are squared in this, so that no scale of target overflows."""
        return center_and_scale(self.actual)[1]

    def misses(self, level: float) -> np.ndarray:
        """Whether each value is under its interval, and whether it is over. One on a bound is inside."""
        tail = (1 - level) / 2
        return np.stack([self.up_to < tail, self.below >= 1 - tail])

    def shared_misses(self, level: float) -> np.ndarray:
        """The same, but a value on a bound misses by the part of its probability that lies in the tail.

        An interval that ends on a tie must hold more than its level. These average to the tails' size all the
        same, if the predictions are calibrated (Czado, Gneiting and Held, 2009).
        """
        tail, tied = (1 - level) / 2, np.maximum(self.up_to - self.below, 1e-12)
        return (np.stack([tail - self.below, self.up_to - (1 - tail)]) / tied).clip(0, 1)

    def coverage(self, level: float) -> float:
        return self.truth.mean(self.misses(level).sum(0) == 0)

    def scores(self) -> dict[str, float]:
        mean, standard = self.truth.mean, self.actual / self.unit
        squared, variance = mean(self.errors**2), mean((standard - mean(standard)) ** 2)
        under, over = self.misses(0.9)
        # Where gains and losses largely cancel, a share of their total means nothing.
        has_total = abs(mean(self.actual)) > mean(np.abs(self.actual)) / 2
        return {
            "rmse": self.unit * math.sqrt(squared),
            "mae": self.unit * mean(np.abs(self.errors)),
            "r2": 1 - squared / variance if np.ptp(self.actual) else math.nan,
            "crps": mean(self.crps),
            "nll": mean(self.nll),
            "total_ratio": mean(self.guess) / mean(self.actual) if has_total else math.nan,
            "coverage": self.coverage(0.9),
            "below_interval": mean(under),
            "above_interval": mean(over),
        }


@dataclass(frozen=True)
class LabelForecast(_PerRow):
    """`confidence` is the probability of the guess, and `log_odds` those of the second class, if of two."""

    confidence: np.ndarray
    log_odds: np.ndarray

    @classmethod
    def of(cls, truth: Truth, log_probs: np.ndarray) -> Self:
        rows = len(truth)
        nll = np.where(truth.values == UNSEEN, np.nan, -log_probs[np.arange(rows), truth.values])
        log_odds = log_probs[:, 1] - log_probs[:, 0] if log_probs.shape[1] == 2 else np.full(rows, np.nan)
        return cls(truth, log_probs.argmax(1), nll, np.exp(log_probs.max(1)), log_odds)

    @property
    def right(self) -> np.ndarray:
        return self.guess == self.actual

    @property
    def scored(self) -> Truth:
        """An unseen class has no probability, so the losses leave its rows out."""
        return self.truth[self.actual != UNSEEN]

    @functools.cached_property
    def ranking(self) -> "Ranking | None":
        """If the model has two classes and the rows have both."""
        if np.isnan(self.log_odds).all() or not np.ptp(self.scored.values):
            return None
        rarer, log_odds = (
            int(self.scored.mean(self.scored.values) <= 0.5),
            self.log_odds[self.actual != UNSEEN],
        )
        return Ranking(self.scored, rarer, log_odds if rarer else -log_odds)

    @property
    def losses(self) -> dict[str, np.ndarray]:
        """A rare class's few rows can prove that the ranking is good long before they do so for the NLL."""
        found = {"nll": self.nll[self.actual != UNSEEN]}
        return found if self.ranking is None else found | {"auroc": self.ranking.losses}

    def scores(self) -> dict[str, float]:
        """An unseen class counts as a wrong guess."""
        found = {
            "accuracy": self.truth.mean(self.right),
            "confidence": self.truth.mean(self.confidence),
            "nll": self.scored.mean(self.nll[self.actual != UNSEEN]),
            "calibration_error": _binned_gap(self.confidence, self.right, self.truth.weights),
        }
        if np.isnan(self.log_odds).all():
            return found
        if (ranking := self.ranking) is None:
            return found | dict.fromkeys(["auroc", "precision", "lift"], math.nan)
        lift = float(np.interp(TOP_SHARE, *ranking.gains)) / TOP_SHARE
        return found | {"auroc": ranking.auroc, "precision": lift * ranking.share, "lift": lift}


@dataclass(frozen=True)
class Ranking:
    """How well `log_odds` put the rows of the rarer of two classes first."""

    truth: Truth
    rarer: int
    log_odds: np.ndarray

    @property
    def happened(self) -> np.ndarray:
        return self.truth.values == self.rarer

    @property
    def probability(self) -> np.ndarray:
        return special.expit(self.log_odds)

    @property
    def share(self) -> float:
        return self.truth.mean(self.happened)

    @property
    def is_rare(self) -> bool:
        return self.share < _RARE_SHARE

    @functools.cached_property
    def _roc(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's step, the likeliest first; and the share of each class that the steps have taken."""
        step = np.unique(-self.log_odds, return_inverse=True)[1]  # scikit-learn refuses infinite odds
        others, hits, _ = roc_curve(
            self.happened, -step, sample_weight=self.truth.weights, drop_intermediate=False
        )
        return step, others, hits

    @property
    def auroc(self) -> float:
        return float(auc(*self._roc[1:]))

    @property
    def gains(self) -> tuple[np.ndarray, np.ndarray]:
        """The share of all rows taken, the likeliest first, and the share of the rarer class among them."""
        _, others, hits = self._roc
        return self.share * hits + (1 - self.share) * others, hits

    @property
    def losses(self) -> np.ndarray:
        """Each row's part in 1 - AUROC, from the share of the other class that it is on the wrong side of.

        Their spread gives the standard error of a difference in AUROC, much as in DeLong's test.
        """
        step, others, hits = self._roc
        ahead, behind = (np.interp(step + 0.5, np.arange(len(one)), one) for one in (others, 1 - hits))
        parts = np.where(self.happened, ahead / self.share, behind / (1 - self.share))
        return parts - self.truth.mean(parts) / 2


Forecast = NumberForecast | LabelForecast


def sample_crps(samples: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """E|X - y| - E|X - X'|/2 without bias, from independent samples on a leading axis."""
    count = len(samples)
    errors = np.sort(samples - actual, axis=0)
    return np.abs(errors).mean(0) - np.arange(1 - count, count, 2) / (count * (count - 1)) @ errors


class Comparison(NamedTuple):
    sign: int  # 1 for better, -1 for worse, and 0 if chance can explain the difference.
    score: str  # The one that decided.


def compare(ours: Forecast, theirs: Forecast, *, without: Collection[str] = ()) -> Comparison:
    """The first score whose row-by-row difference is beyond chance decides.

    It cannot overrule an earlier one that is far the other way. A few wild predictions make for a huge
    difference in squared error, and for a standard error that is just as huge.
    """
    truth, other_losses, ruled_out = ours.scored, theirs.losses, set()
    losses = {name: loss for name, loss in ours.losses.items() if name not in without}
    for name, loss in losses.items():
        own, other = truth.mean(loss), truth.mean(other_losses[name])
        sign = 1 if own < other else -1
        chance = truth.margin(other_losses[name] - loss, confidence=COMPARISON_CONFIDENCE)
        if sign not in ruled_out and abs(other - own) > chance:
            return Comparison(sign, name)
        if max(own, other) > CLEARLY_MORE_LOSS * min(own, other):
            ruled_out.add(-sign)
    return Comparison(0, next(iter(losses)))
