"""Predictions that speak the user's language: y's units, or y's labels."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dither.errors import InputError
from dither.posterior._prediction import Classification, Regression
from dither.tables._ensemble import Stack


class RescaledRegression(Regression):
    """The mixture stays in standard units, where its squares are safe, and only the answers are rescaled."""

    def __init__(self, stack: Stack, outputs: Tensor, offset: Tensor, scale: Tensor, *, flat: bool) -> None:
        outputs = outputs.double()
        parts = [one.distribution(drawn) for one, drawn in zip(stack.likelihoods, outputs, strict=True)]
        super().__init__(outputs, stack.shares, stack.likelihoods, parts, () if flat else offset.shape)
        self._offset, self._scale = offset, scale
        self.mean = offset + scale * self.mean
        self.std = scale * self.std
        self.aleatoric_std = scale * self.aleatoric_std
        self.epistemic_std = scale * self.epistemic_std

    @functools.cached_property
    def mean_draws(self) -> Tensor:
        return self._offset + self._scale * self._fields(self._mixture.parts.mean)

    def _cdf(self, t: Tensor) -> Tensor:
        return super()._cdf((t - self._offset) / self._scale)

    def _sample(self, draws: Tensor, generator: torch.Generator) -> Tensor:
        return self._offset + self._scale * super()._sample(draws, generator)

    def _quantile(self, level: float) -> Tensor:
        return self._offset + self._scale * super()._quantile(level)

    def _targets(self, y: Any) -> Tensor:
        return (super()._targets(y) - self._offset) / self._scale

    def _log_probs(self, y: Tensor) -> Tensor:
        return super()._log_probs(y) - self._scale.log()

    def _crps(self, y: Any) -> Tensor:
        return self._scale * super()._crps(y)


class LabelledClassification(Classification):
    """`log_prob` takes the user's labels. `classes` names the columns of `probs`, and `label` indexes it."""

    def __init__(self, stack: Stack, outputs: Tensor, classes: np.ndarray) -> None:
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
