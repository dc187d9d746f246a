"""What held-out rows have said of a posterior's predictions, and how that changes them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributions

from dither._prediction._mixture import NARROWEST, Mixture
from dither.errors import InputError

# A row that ties with a held-out one must not fall out of its set by rounding.
_SLACK = 1e-4


class Tuning(NamedTuple):
    """Each is one number, or one for each column of the targets."""

    spread: Tensor  # multiplies each draw's distance from their mean
    scale: Tensor  # the temperature of logits, or a factor for the noise

    def logits(self, logits: Tensor, shares: Tensor) -> Tensor:
        is_finite = logits.abs() < math.inf  # -inf rules a class out
        tuned = self._spread_out(torch.where(is_finite, logits, 0), shares) / self.scale.to(logits)
        return torch.where(is_finite, tuned, logits)

    def mixture(self, mixture: Mixture) -> Mixture:
        """A distribution with other parameters than these stays as it is."""
        own, shares = dict(mixture.arguments), mixture._weights
        if len(self.scale) > 1 and mixture.shape[1:] != self.scale.shape:
            raise InputError(
                f"This posterior was calibrated on {len(self.scale)} targets a row, but now a row's have "
                f"shape {tuple(mixture.shape[1:])}."
            )
        scale = self.scale.to(shares)
        if {"loc", "scale"} <= own.keys():
            own |= {"loc": self._spread_out(own["loc"], shares), "scale": own["scale"] * scale}
        elif isinstance(mixture.parts, distributions.NegativeBinomial):
            count = own["total_count"] / scale
            log_means = self._log_means(mixture.parts.logits + own["total_count"].log(), shares)
            own = {"total_count": count, "logits": log_means - count.log()}
        elif isinstance(mixture.parts, distributions.Poisson):
            own = {"rate": self._log_means(own["rate"].clamp(min=NARROWEST).log(), shares).exp()}
        return mixture.like(own, shares)

    def _log_means(self, draws: Tensor, shares: Tensor) -> Tensor:
        """Spreading logarithms would raise the mean count."""
        spread = self._spread_out(draws, shares)
        after, before = (
            torch.tensordot(shares, (one - one.amax(0)).exp(), dims=1).log() + one.amax(0)
            for one in (spread, draws)
        )
        return spread - (after - before).clamp(min=0)

    def _spread_out(self, draws: Tensor, shares: Tensor) -> Tensor:
        mean = torch.tensordot(shares.to(draws), draws, dims=1)
        return draws + (self.spread.to(draws) - 1) * (draws - mean)


class Calibration(NamedTuple):
    """The conformal guarantee needs scores from rows that tuned nothing, so sets have a tuning of their own.

    A class's score is its log-probability, and a number's is its distance from the mean in stds.
    """

    tuning: Tuning  # from all the rows
    set_tuning: Tuning  # from some
    scores: Tensor  # of the others, sorted down each column

    def to_tree(self) -> dict[str, Any]:
        return {"tuning": list(self.tuning), "set_tuning": list(self.set_tuning), "scores": self.scores}

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Calibration | None":
        tree = record.get("calibration")
        return tree and cls(Tuning(*tree["tuning"]), Tuning(*tree["set_tuning"]), tree["scores"])

    def least_log_probability(self, level: float) -> float:
        return float(self.scores[self.misses(level) - 1]) - _SLACK

    def interval(self, mixture: Mixture, level: float) -> tuple[Tensor, Tensor]:
        """`mixture` is not yet tuned."""
        tuned = self.set_tuning.mixture(mixture)
        mean, noise, ignorance = tuned.moments
        return self.ends(tuned, mean, (noise + ignorance).sqrt(), level)

    def ends(self, mixture: Mixture, mean: Tensor, std: Tensor, level: float) -> tuple[Tensor, Tensor]:
        misses = self.misses(level)
        if misses == 1:  # the two tails must share it
            reach = self.scores.abs().amax(0)
            below, above = -reach, reach
        else:
            below, above = self.scores[misses // 2 - 1], self.scores[misses // 2 - misses]
        low, high = mean + (below - _SLACK).to(std) * std, mean + (above + _SLACK).to(std) * std
        if mixture._discrete:
            low, high = low.ceil(), high.floor().maximum(low.ceil())
        least, most = (_bound(mixture, *side) for side in (("lower_bound", -1), ("upper_bound", 1)))
        return low.clamp(least, most), high.clamp(least, most)

    def misses(self, level: float) -> int:
        """A new score is as likely to take any of n + 1 places among n. This many may be left out."""
        places = len(self.scores) + 1
        if (misses := min(math.floor(round((1 - level) * places, 9)), places - 1)) < 1:
            needed = math.ceil(round(1 / (1 - level), 9)) - 1
            raise InputError(
                f"A level of {level:g} needs {needed + (needed - 1) // (TUNING_STRIDE - 1):,} held-out "
                f"targets, and those given to calibrate() support at most {1 - 1 / places:.4g}. Calibrate on "
                "more rows, or lower the level."
            )
        return misses


TUNING_STRIDE = 4  # one held-out row in this many goes to `set_tuning`


def _bound(mixture: Mixture, name: str, sign: int) -> float:
    bound = getattr(mixture.parts.support, name, None)
    return float(bound) if isinstance(bound, int | float) else sign * math.inf
