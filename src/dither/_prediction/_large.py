"""Predictions whose draws would not fit in memory together.

Their fields are added up draw by draw. Whatever else needs the draws goes through them again, a batch at a
time, which runs the model again for a batch that kept only its inputs.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dither import _checks
from dither._model import joined
from dither._prediction._calibration import Tuning
from dither._prediction._classification import (
    ClassFields,
    Classification,
    Running,
    as_angles,
    each_class,
    sampled_labels,
)
from dither._prediction._predictive import Predictor, widened
from dither._prediction._regression import Regression, thresholds

MOST_OUTPUTS = 2**22  # of all draws at once. Summarising them takes about eight times their memory
_CACHED_VALUES = 2**17
_MOMENTS = ("mean", "std", "aleatoric_std", "epistemic_std")


class Part(NamedTuple):
    """Of one batch."""

    draws: Iterable[Tensor]  # the outputs of each, as often as they are wanted
    fields: Sequence[Tensor]

    @classmethod
    def of(cls, prediction: Any, draws: Iterable[Tensor]) -> "Part":
        names = ClassFields._fields if isinstance(prediction, Classification) else _MOMENTS
        return cls(draws, [getattr(prediction, name) for name in names])


def summarised(predictor: Predictor, example: Any, first: Iterator[Tensor], again: Iterable[Tensor]) -> Part:
    """`example` is a prediction of the same kind. `first` is a pass over the draws that is under way."""
    if isinstance(example, Classification):
        tuning = predictor.calibration and predictor.calibration.tuning
        return Part(again, _class_fields(predictor, example, tuning, first, again))
    if predictor.calibration is None:
        return Part(again, _moments(predictor, first))
    parts = (Part.of(one, again).fields for one in _by_rows(predictor, first))
    return Part(again, [torch.cat(field) for field in zip(*parts, strict=True)])


def in_parts(predictor: Predictor, example: Any, parts: list[Part]) -> Any:
    kind = _LargeClassification if isinstance(example, Classification) else _LargeRegression
    return kind(predictor, example, parts)


class _InParts:
    def __init__(self, predictor: Predictor, example: Any, parts: list[Part], names: Sequence[str]) -> None:
        self._predictor, self._draws = predictor, [part.draws for part in parts]
        self._sizes = [len(part.fields[0]) for part in parts]
        for name in ("draw_weights", "_likelihoods", "_transform", "_calibration"):
            setattr(self, name, getattr(example, name))
        for name, field in zip(names, zip(*(part.fields for part in parts), strict=True), strict=True):
            setattr(self, name, joined(list(field), 0))

    @functools.cached_property
    def outputs(self) -> Tensor:
        return joined([widened(torch.stack(list(draws))) for draws in self._draws])

    def __repr__(self) -> str:
        name = type(self).__name__.removeprefix("_Large")
        return f"{name}(rows={sum(self._sizes)}, draws={len(self._predictor.shares)})"


class _LargeClassification(_InParts, Classification):  # type: ignore[override]
    def __init__(self, predictor: Predictor, example: Classification, parts: list[Part]) -> None:
        super().__init__(predictor, example, parts, ClassFields._fields)
        self._binary, self._class_axis, self.classes = example._binary, example._class_axis, example.classes

    def _log_probs(self, labels: Tensor) -> Tensor:
        found = []
        for draws, own in zip(self._draws, labels.split(self._sizes), strict=True):
            flat, terms = own.reshape(-1, 1), self.draw_weights.new_zeros(len(self.draw_weights), len(own))
            rows = torch.arange(len(own), device=own.device).repeat_interleave(own[0].numel())
            for draw, places, logits in self._tuned(draws):
                term = logits.log_softmax(-1).gather(1, flat[places].clamp(min=0))
                terms[draw].index_add_(0, rows[places], torch.where(flat[places] >= 0, term, 0)[:, 0])
            found.append(terms)
        return torch.cat(found, 1)

    def _answers(self) -> Tensor:
        found = []
        for draws, own in zip(self._draws, self._likeliest_two().split(self._sizes), strict=True):
            pairs = own.flatten(0, -2)
            angles = self.draw_weights.new_empty(len(self.draw_weights), len(pairs))
            for draw, places, logits in self._tuned(draws):
                angles[draw, places] = as_angles(logits.gather(1, pairs[places]))
            found.append(angles.view(len(angles), len(own), -1))
        return torch.cat(found, 1)

    def _log_mixture(self) -> Tensor:
        return self._class_probs().log()

    def _set_probs(self) -> Tensor:
        if not self._calibration:
            return self._class_probs()
        tuning = self._calibration.set_tuning
        probs = [_class_fields(self._predictor, self, tuning, iter(one), one).probs for one in self._draws]
        return self._class_probs(torch.cat(probs))

    def _sample(self, draws: Tensor, generator: torch.Generator) -> Tensor:
        levels = torch.rand(len(draws), *self.label.shape, generator=generator, dtype=torch.float64)
        found = []
        for outputs, own in zip(self._draws, levels.split(self._sizes, 1), strict=True):
            flat = own.flatten(1)
            found.append(labels := torch.empty_like(flat, dtype=torch.int64))
            for draw, places, logits in self._tuned(outputs):
                if (chosen := draws == draw).any():
                    labels[chosen, places] = sampled_labels(logits.log_softmax(-1), flat[chosen, places])
        return torch.cat(found, 1).view(levels.shape).to(self.label.device)

    def _tuned(self, draws: Iterable[Tensor]) -> Iterator[tuple[int, slice, Tensor]]:
        tuning = self._calibration and self._calibration.tuning
        return _Pieces(self._predictor, self._binary).tuned(tuning, iter(draws), draws)


class _Pieces:
    """Each draw's logits as a matrix of places by classes, in pieces that stay in the processor's cache."""

    def __init__(self, predictor: Predictor, binary: bool) -> None:
        self._predictor, self._binary = predictor, binary
        self.shape = torch.Size()  # of the labels

    def tuned(
        self, tuning: Tuning | None, first: Iterator[Tensor], again: Iterable[Tensor]
    ) -> Iterator[tuple[int, slice, Tensor]]:
        """A tuning spreads the draws around their mean, which takes a pass of its own."""
        means: dict[int, Tensor] = {}
        for draw, places, logits in self._plain(first) if tuning else ():
            share = float(self._predictor.shares[draw])
            means[places.start] = share * logits.nan_to_num(0.0, 0.0, 0.0) + means.get(places.start, 0)
        for draw, places, logits in self._plain(iter(again) if tuning else first):
            if tuning:
                logits = tuning.logits(torch.stack([means[places.start], logits]), torch.tensor([1.0, 0.0]))[
                    1
                ]
            yield draw, places, each_class(logits, self._binary)

    def _plain(self, draws: Iterator[Tensor]) -> Iterator[tuple[int, slice, Tensor]]:
        for draw in range(len(self._predictor.shares)):
            logits = self._predictor.of_draw(draw).logits(next(draws)[None])[0]
            self.shape = logits.shape if self._binary else logits.shape[:-1]
            logits = logits.reshape(self.shape.numel(), *logits.shape[len(self.shape) :])
            step = max(_CACHED_VALUES // logits[0].numel(), 1)
            for start in range(0, len(logits), step):
                # A copy, so that nothing holds this draw's outputs while the next are made.
                yield draw, slice(start, start + step), logits[start : start + step].clone()
            del logits


def _class_fields(
    predictor: Predictor,
    like: Classification,
    tuning: Tuning | None,
    first: Iterator[Tensor],
    again: Iterable[Tensor],
) -> ClassFields:
    pieces, shares, running = _Pieces(predictor, like._binary), predictor.shares, None
    parts = (shares / shares.cumsum(0)).nan_to_num(1.0).tolist()
    for draw, places, logits in pieces.tuned(tuning, first, again):
        running = running or Running.of_nothing(pieces.shape, logits)
        running.add(places, logits, parts[draw])
    assert running is not None
    return running.fields(pieces.shape, binary=like._binary, class_axis=like._class_axis)


class _LargeRegression(_InParts, Regression):  # type: ignore[override]
    def __init__(self, predictor: Predictor, example: Regression, parts: list[Part]) -> None:
        super().__init__(predictor, example, parts, _MOMENTS)

    @functools.cached_property
    def mean_draws(self) -> Tensor:
        return self._joined(lambda one, _: one.mean_draws, 1)

    def log_prob(self, y: Any) -> Tensor:
        return self._on_targets(Regression.log_prob, y)

    def cdf(self, t: Any) -> Tensor:
        return self._on_targets(Regression.cdf, thresholds(t, self.mean.shape))

    def quantile(self, q: float | Sequence[float] | Tensor) -> Tensor:
        return self._joined(lambda one, _: one.quantile(q), _checks.tensor("q", q).ndim)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        low, high = self._joined(lambda one, _: torch.stack(one.interval(level)), 1)
        return low, high

    def _sample(self, draws: Tensor, generator: torch.Generator) -> Tensor:
        return self._joined(lambda one, _: one._sample(draws, generator), 1)

    def _answers(self) -> Tensor:
        return self._joined(lambda one, _: one._answers(), 1)

    def _crps(self, y: Any) -> Tensor:
        return self._on_targets(Regression._crps, y)

    def _on_targets(self, method: Callable[[Regression, Tensor], Tensor], y: Any) -> Tensor:
        y = _checks.matched(y, self.mean.shape)
        return self._joined(lambda one, rows: method(one, y[rows]), 0)

    def _joined(self, answer: Callable[[Regression, slice], Tensor], axis: int) -> Tensor:
        found, start = [], 0
        for one in itertools.chain.from_iterable(_by_rows(self._predictor, draws) for draws in self._draws):
            found.append(answer(one, slice(start, start := start + len(one.mean))))
        return torch.cat(found, axis)


def _by_rows(predictor: Predictor, draws: Iterable[Tensor]) -> Iterator[Regression]:
    outputs = torch.stack(list(draws))
    return (predictor(rows) for rows in outputs.split(max(MOST_OUTPUTS // outputs[:, 0].numel(), 1), 1))


def _moments(predictor: Predictor, draws: Iterator[Tensor]) -> list[Tensor]:
    """By Welford's updates."""
    shares = predictor.shares
    mean = noise = ignorance = torch.zeros((), dtype=torch.float64)
    for draw, part in enumerate((shares / shares.cumsum(0)).nan_to_num(1.0).tolist()):
        one = predictor.of_draw(draw)(next(draws)[None])
        own_mean, own_noise = (values[0] for values in one._mixture.of_each_draw)
        offset = own_mean - mean
        mean, noise = mean + part * offset, noise + part * (own_noise - noise)
        ignorance = (1 - part) * (ignorance + part * offset.square())
    return one._fields(mean, noise, ignorance)
