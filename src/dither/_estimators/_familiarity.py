"""Flags rows that are unlike the training data, by split conformal prediction.

A row has three measures of strangeness: its most extreme cell, its Mahalanobis distance, and its distance
to the nearest prototype. One part of the rows gives their geometry, a second puts them on one scale, and
the rest sets the threshold on the largest. If a new row is exchangeable with those m calibration rows, it
exceeds the k-th highest of their scores with probability at most k/(m + 1).

A date after the last one of training is unfamiliar too. None of the measures would notice it: the next day is
as near to the training rows as any of them is to another.
"""

import dataclasses
import math
import warnings
from typing import Any

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from torch import Tensor

_GEOMETRY_PERCENT, _SCALE_PERCENT = 35, 15
_FEWEST_DISTINCT = 10
_SAMPLE_ROWS = 20_000
# For a very low rate, the sample grows until it holds this many alarms.
_SAMPLE_ALARMS = 200
_MOST_GEOMETRY_ROWS = 4000
_MOST_PROTOTYPES, _ROWS_A_PROTOTYPE, _FEWEST_MEMBERS, _LLOYD_STEPS = 256, 6, 3, 3
_MOST_DIRECTIONS = 256
# Added to the variances. A rare category or gap is ordinary, and must not use up all the false alarms.
_NUMBER_RIDGE, _INDICATOR_RIDGE = 1e-3, 0.05
_BATCH_ROWS = 2048
# A copy of a calibration row can score a rounding error higher.
_TIE = 1e-6


@dataclasses.dataclass(frozen=True)
class Geometry:
    """Summaries of the rows: none of them is a row."""

    middle: Tensor
    reach: Tensor
    mean: Tensor
    directions: Tensor
    variances: Tensor
    other_variance: float
    prototypes: Tensor

    @classmethod
    def fit(cls, rows: Tensor, indicators: Tensor, random: np.random.Generator) -> "Geometry":
        """`rows` are distinct, and in random order."""
        low, high = torch.from_numpy(np.quantile(rows.numpy(), [0.01, 0.99], axis=0))
        mean = rows.mean(0)
        directions = _principal_directions(rows - mean, random)
        ridge = torch.where(indicators, _INDICATOR_RIDGE, _NUMBER_RIDGE).double()
        kept = (rows - mean) @ directions
        covariance = kept.T @ kept / len(rows) + directions.T @ (ridge[:, None] * directions)
        variances, rotation = torch.linalg.eigh(covariance)
        left = float((rows - mean).square().sum() / len(rows) + ridge.sum() - variances.sum())
        other_variance = max(left / max(len(mean) - len(variances), 1), _NUMBER_RIDGE)
        reach = ((high - low) / 2).clamp(min=1)
        return cls(
            (low + high) / 2, reach, mean, directions @ rotation, variances, other_variance, _prototypes(rows)
        )

    def measures(self, x: Tensor) -> Tensor:
        """Shape (rows, 3)."""
        result = torch.empty(len(x), 3, dtype=torch.float64)
        for batch, out in zip(x.split(_BATCH_ROWS), result.split(_BATCH_ROWS), strict=True):
            out.copy_(self._measures(batch.double()))
        return result

    def _measures(self, x: Tensor) -> Tensor:
        cell = ((x - self.middle).abs() / self.reach).amax(1)
        centred = x - self.mean
        along = (centred @ self.directions).square()
        other = (centred.square().sum(1) - along.sum(1)).clamp(min=0)
        mahalanobis = along @ (1 / self.variances) + other / self.other_variance
        nearest = torch.cdist(x, self.prototypes).amin(1)
        return torch.stack([cell, mahalanobis.sqrt(), nearest], dim=1)


@dataclasses.dataclass(frozen=True)
class Familiarity:
    """`false_alarm_rate` is what the rows allowed. In `open_ended` columns, new categories are usual.

    `dates` are the inputs that rise with a date, and `latest` their highest values in training.
    """

    geometry: Geometry
    typical: Tensor
    spread: Tensor
    threshold: float
    false_alarm_rate: float
    open_ended: list[str] = dataclasses.field(default_factory=list)
    dates: list[int] = dataclasses.field(default_factory=list)
    latest: list[float] = dataclasses.field(default_factory=list)

    @classmethod
    def fit(cls, x: Tensor, rate: float, random: np.random.Generator) -> "Familiarity":
        size = min(len(x), max(_SAMPLE_ROWS, math.ceil(_SAMPLE_ALARMS / rate)))
        # The copies of a row stay together: one with a twin in the geometry would look too familiar.
        rows, copies = _distinct(x[random.choice(len(x), size, replace=False)], random)
        indicators = ((rows == rows.amin(0)) | (rows == rows.amax(0))).all(0)
        if len(rows) < _FEWEST_DISTINCT:
            return cls._of_few(rows.double(), copies, indicators, random)
        first = min(math.ceil(_GEOMETRY_PERCENT * len(rows) / 100), _MOST_GEOMETRY_ROWS)
        second = first + math.ceil(first * _SCALE_PERCENT / _GEOMETRY_PERCENT)
        geometry = Geometry.fit(rows[:first].double(), indicators, random)
        measures = geometry.measures(rows)
        typical = measures[first:second].mean(0)
        spread = measures[first:second].std(0) + 0.01 * typical + 1e-3
        scores = ((measures - typical) / spread).amax(1)

        ranked = scores[second:].repeat_interleave(copies[second:]).sort(descending=True).values
        alarms = max(math.floor(rate * (len(ranked) + 1)), 1)
        # A row so common that it alone would exceed the rate is familiar, in whichever part it fell.
        common = scores[(copies > 1) & (copies > rate * size)]
        threshold = max([float(ranked[alarms - 1]), *common.tolist()])
        return cls(geometry, typical, spread, threshold, alarms / (len(ranked) + 1))

    @classmethod
    def _of_few(
        cls, rows: Tensor, copies: Tensor, indicators: Tensor, random: np.random.Generator
    ) -> "Familiarity":
        """With none to hold out, every row seen is familiar. Good-Turing bounds the chance of another."""
        geometry = Geometry.fit(rows, indicators, random)
        highest = geometry.measures(rows).amax(0)
        novel = (int((copies == 1).sum()) + 1) / (int(copies.sum()) + 1)
        return cls(geometry, highest, torch.ones_like(highest), 0.0, novel)

    def with_categories(self, open_ended: list[str], chance_of_new: float) -> "Familiarity":
        rate = min(self.false_alarm_rate + chance_of_new, 1.0)
        return dataclasses.replace(self, false_alarm_rate=rate, open_ended=open_ended)

    def with_dates(self, x: Tensor, dates: list[int]) -> "Familiarity":
        """A row that alone has the last date would be flagged had it been held out, which gives the rate."""
        latest = x[:, dates].amax(0)
        last = x[:, dates] == latest
        chance = float((last & (last.sum(0) == 1)).any(1).double().mean())
        rate = min(self.false_alarm_rate + chance, 1.0)
        return dataclasses.replace(self, false_alarm_rate=rate, dates=dates, latest=latest.tolist())

    def unfamiliar(self, x: Tensor) -> np.ndarray:
        scores = ((self.geometry.measures(x) - self.typical) / self.spread).amax(1)
        later = (x[:, self.dates] > x.new_tensor(self.latest)).any(1)
        return ((scores > self.threshold + _TIE) | later).numpy()

    def describe(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_description(cls, tree: dict[str, Any]) -> "Familiarity":
        fields: dict[str, Any] = tree | {"geometry": Geometry(**tree["geometry"])}
        return cls(**fields)


def _distinct(x: Tensor, random: np.random.Generator) -> tuple[Tensor, Tensor]:
    """The distinct rows in random order, and the number of copies of each."""
    values = np.ascontiguousarray(x.numpy())
    as_bytes = values.view(np.dtype((np.void, values.itemsize * values.shape[1])))[:, 0]
    _, first, copies = np.unique(as_bytes, return_index=True, return_counts=True)
    order = random.permutation(len(first))
    return x[first[order]], torch.from_numpy(copies[order])


def _principal_directions(centred: Tensor, random: np.random.Generator) -> Tensor:
    """An orthonormal basis of the widest directions: as many as the rows can estimate."""
    rows, width = centred.shape
    count = min(rows // 2, _MOST_DIRECTIONS)
    if width <= count:
        return torch.eye(width, dtype=torch.float64)
    basis = torch.from_numpy(random.standard_normal((width, count)))
    for _ in range(2):
        basis = torch.linalg.qr(centred.T @ (centred @ basis)).Q
    return basis


def _prototypes(rows: Tensor) -> Tensor:
    """The centres of k-means, less those of so few rows that they would give one away."""
    points = rows.numpy()
    centres = points[: min(max(len(rows) // _ROWS_A_PROTOTYPE, 1), _MOST_PROTOTYPES)]
    for _ in range(_LLOYD_STEPS):
        # SciPy warns of an empty cluster, which is dropped here with the small ones.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            centres, nearest = kmeans2(points, centres, iter=1, minit="matrix")
        centres = centres[np.bincount(nearest, minlength=len(centres)) >= min(_FEWEST_MEMBERS, len(rows))]
    return torch.from_numpy(centres)
