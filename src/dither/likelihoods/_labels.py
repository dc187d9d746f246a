"""Likelihoods of classes and of yes-or-no labels."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, distributions

from dither import _checks
from dither.errors import InputError
from dither.likelihoods._axes import _OverAxis
from dither.likelihoods._base import Likelihood

_PADDING = -100


class Categorical(_OverAxis):
    """One class out of several. The outputs are logits, with the classes on axis `dim`.

    Without `dim`, that is axis 1 or the last, as the targets or the model's last layer show. Where a row has
    several labels (the tokens of a sequence, the pixels of an image), -100 marks padding.
    """

    _holds = "the classes"

    def __init__(self, *, dim: int | None = None) -> None:
        super().__init__(dim)

    def distribution(self, outputs: Tensor) -> distributions.Categorical:
        return distributions.Categorical(logits=self._classes_last(outputs), validate_args=False)

    def _total_nll(self, outputs: Tensor, y: Tensor) -> Tensor:
        return self._cross_entropy(outputs, y, "sum")

    def _log_probs(self, outputs: Tensor, y: Tensor) -> Tensor:
        return -self._cross_entropy(outputs, y, "none")

    def _comparable(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return super()._comparable(outputs - outputs.mean(-1, keepdim=True))  # a shift predicts nothing

    def _cross_entropy(self, outputs: Tensor, y: Tensor, reduction: str) -> Tensor:
        logits = self._classes_last(outputs)
        y = self._labels(y, outputs.shape, self._axis_of(outputs)).to(outputs.device)
        return F.cross_entropy(logits.flatten(0, -2), y.flatten(), reduction=reduction, ignore_index=_PADDING)

    def _classes_last(self, outputs: Tensor) -> Tensor:
        self._check_classes(outputs)
        axis = self._axis_of(outputs)
        return outputs if axis == outputs.ndim - 1 else outputs.movedim(axis, -1)

    def _target_shape(self, shape: Sequence[int], axis: int) -> tuple[int, ...] | None:
        return (*shape[:axis], *shape[axis + 1 :]) if shape[axis] > 1 else None

    @staticmethod
    def _labels(y: Tensor, logits_shape: tuple[int, ...], axis: int = -1) -> Tensor:
        shape = list(logits_shape)
        classes = shape.pop(axis)
        y = _checks.matched(y, tuple(shape), f"logits of shape {tuple(logits_shape)}")
        return _checks.labels(y, classes, padding=_PADDING if y.ndim > 1 else None)

    def _check_classes(self, outputs: Tensor) -> None:
        if outputs.ndim < 2 or outputs.shape[self._axis_of(outputs)] < 2:
            raise InputError(
                "A categorical likelihood needs a logit for each of two or more classes, but the outputs "
                f'have shape {tuple(outputs.shape)}. For a single logit use likelihood="bernoulli".'
            )


class Bernoulli(Likelihood):
    """Yes or no, with one logit for each label."""

    def distribution(self, outputs: Tensor) -> distributions.Bernoulli:
        return distributions.Bernoulli(logits=outputs, validate_args=False)

    def _total_nll(self, outputs: Tensor, y: Tensor) -> Tensor:
        y = self._targets(y, outputs.shape).to(outputs)
        return F.binary_cross_entropy_with_logits(outputs, y, reduction="sum")

    def _targets(self, y: Tensor, shape: tuple[int, ...]) -> Tensor:
        y = super()._targets(y, shape)
        wrong = (y != 0) & (y != 1)
        if wrong.any():
            raise InputError(f"Label {y[wrong][0].item():g} is out of range: Bernoulli labels are 0 or 1.")
        return y
