"""Predictions that speak the user's language: y's units, or y's labels."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dither._estimators._ensemble import StackedDraws
from dither._logistic_mixture import WarpedMixture
from dither._prediction import Classification, Regression
from dither.errors import InputError
from dither.likelihoods import NegativeBinomial, _LogisticMixture

_ROUNDING = 1e-14


class Units(NamedTuple):
    """A target is `offset` + `scale` times what the network's likelihood describes. Saved in files."""

    offset: list[float]
    scale: list[float]
    flat: bool  # y had one axis
    low: Sequence[float] = (-math.inf,)
    high: Sequence[float] = (math.inf,)
    decimals: Sequence[int] = (-1,)  # of the values on a grid
    log_rate: Sequence[float] = (0.0,)  # of counts, for one unit of exposure
    words: Sequence[str] = ()


class RescaledRegression(Regression):
    """The mixture stays in standard units, where its squares are safe, and only the answers are rescaled."""

    def __init__(
        self, stack: StackedDraws, outputs: Tensor, units: Units, exposure: np.ndarray | None
    ) -> None:
        outputs = outputs.double()
        times = (
            outputs.new_ones(outputs.shape[1], 1) if exposure is None else torch.from_numpy(exposure)[:, None]
        )
        if isinstance(stack.likelihoods[0], NegativeBinomial):
            outputs, times = (
                outputs + times.log() + outputs.new_tensor(units.log_rate),
                torch.ones_like(times),
            )
        parts = (
            stack.likelihoods[0].distribution(outputs)  # it learns nothing, so all draws share it
            if isinstance(stack.likelihoods[0], _LogisticMixture)
            else [one.distribution(drawn) for one, drawn in zip(stack.likelihoods, outputs, strict=True)]
        )
        super().__init__(
            outputs, stack.shares, stack.likelihoods, parts, () if units.flat else (len(units.scale),)
        )
        self._offset, self._scale, self._low, self._high = (
            (times * times.new_tensor(one)).expand(self._mixture.shape)
            for one in (units.offset, units.scale, units.low, units.high)
        )
        self._decimals = times.new_tensor(units.decimals if exposure is None else -1).expand(
            self._mixture.shape
        )
        self.mean = self._in_units(self.mean)
        scale = self._field(self._scale)
        self.std = scale * self.std
        self.aleatoric_std = scale * self.aleatoric_std
        self.epistemic_std = scale * self.epistemic_std

    @functools.cached_property
    def mean_draws(self) -> Tensor:
        return self._in_units(self._fields(self._mixture.of_each_draw[0]))

    def _in_units(self, standard: Tensor) -> Tensor:
        """A value at a bound comes out as that bound, to the last digit."""
        offset, scale, low, high = map(self._field, (self._offset, self._scale, self._low, self._high))
        inside = torch.where(standard >= (high - offset) / scale - _ROUNDING, high, offset + scale * standard)
        return torch.where(standard <= (low - offset) / scale + _ROUNDING, low, inside)

    def _on_grid(self, standard: Tensor) -> Tensor:
        """0.95 and not 0.9500000000000001, which a target of 0.95 would fall below."""
        values, decimals = self._in_units(standard), self._field(self._decimals)
        return torch.where(decimals < 0, values, (values * 10**decimals).round() / 10**decimals)

    def _cdf(self, t: Tensor) -> Tensor:
        standard = (t.reshape(self._mixture.shape) - self._offset) / self._scale
        return super()._cdf(standard)

    def _sample(self, draws: Tensor, generator: torch.Generator) -> Tensor:
        return self._on_grid(super()._sample(draws, generator))

    def _quantile(self, level: float) -> Tensor:
        return self._on_grid(super()._quantile(level))

    def _targets(self, y: Any) -> Tensor:
        return (super()._targets(y) - self._offset) / self._scale

    def _log_probs(self, y: Tensor) -> Tensor:
        parts, standard = self._mixture.parts, self._targets(y)
        has_unit = ~parts.scale.has_own_probability(standard) if isinstance(parts, WarpedMixture) else True
        return parts.log_prob(standard) - self._scale.log() * has_unit

    def _crps(self, y: Any) -> Tensor:
        return self._field(self._scale) * super()._crps(y)


class LabelledClassification(Classification):
    """`log_prob` takes the user's labels. `classes` names the columns of `probs`, and `label` indexes it."""

    def __init__(self, stack: StackedDraws, outputs: Tensor, classes: np.ndarray) -> None:
        # A lone class was trained against one that never occurs.
        logits = outputs[..., : len(classes)].double()
        super().__init__(logits, stack.shares, stack.likelihoods, logits, binary=False)
        self.classes = classes

    def log_prob(self, y: Any) -> Tensor:
        """The log-probability of each row's label."""
        return super().log_prob(self._class_numbers(y))

    def _log_mixture(self) -> Tensor:
        return torch.logsumexp(self._log_classes + self.draw_weights.log()[:, None, None], dim=0)

    def _class_numbers(self, y: Any) -> Tensor:
        labels = np.asarray(y)
        known = {label: number for number, label in enumerate(_plain(self.classes))}
        places, distinct = pd.factorize(labels.ravel(), use_na_sentinel=False)
        for place, label in enumerate(_plain(distinct)):
            if label not in known:
                raise InputError(
                    f"The label {label!r} in row {(places == place).argmax()} is not one of the classes seen "
                    f"in training: {', '.join(map(repr, list(known)[:10]))}{', ...' * (len(known) > 10)}."
                )
        numbers = torch.tensor([known[label] for label in _plain(distinct)], dtype=torch.int64)
        return numbers[torch.from_numpy(places)].reshape(labels.shape)


def _plain(labels: np.ndarray) -> Sequence[Any]:
    """As Python objects, which compare equal across dtypes."""
    return pd.Series(labels).tolist()
