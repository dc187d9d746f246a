"""A prediction of classes, with its entropy split into noise and ignorance."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dither import _checks
from dither._prediction._prediction import Sampled
from dither.likelihoods import Categorical

# Probabilities count as at least this under a logarithm, and a ratio of two still fits in a float32.
_LEAST_PROBABILITY = 1e-30


class Classification(Sampled):
    """`probs` and `label`, and in nats `entropy` = `aleatoric` + `epistemic`.

    Under a Bernoulli likelihood `probs` is the probability of a 1, and every field is per label. Otherwise
    `probs` has the classes on the same axis as the model's outputs.
    """

    def __init__(self, *common: Any, logits: Tensor, binary: bool, class_axis: int = -1) -> None:
        """`logits` has the classes last. `class_axis` is where they go in `probs`."""
        super().__init__(*common)
        if binary:
            logits = logits.reshape(len(logits), *self._transform.shape(logits.shape[1:]))
        self._untuned = logits
        if self._calibration:
            logits = self._calibration.tuning.logits(logits, self.draw_weights)
        self._logits, self._binary, self._class_axis = logits, binary, class_axis
        self.classes = self._transform.classes
        fields = class_fields(logits, self.draw_weights, binary=binary, class_axis=class_axis)
        self.probs, self.label, self.entropy, self.aleatoric, self.epistemic = fields

    @functools.cached_property
    def _log_classes(self) -> Tensor:
        return _each_class(self._logits, self._binary).log_softmax(-1)

    def log_prob(self, y: Any) -> Tensor:
        """The log-probability of each row's labels."""
        return super().log_prob(self._transform.standard(y))

    def label_set(self, level: float = 0.9) -> Tensor:
        """For each class, whether it is among the likeliest ones that together have this probability.

        After `Posterior.calibrate` the sets are conformal: at least this share hold the true label. A set
        always has `label`. Under a Bernoulli likelihood a last axis has the classes 0 and 1.
        """
        level = _checks.number("level", level, above=0, below=1)
        logits = self._logits
        if self._calibration:
            logits = self._calibration.set_tuning.logits(self._untuned, self.draw_weights)
        probs = torch.tensordot(self.draw_weights, _each_class(logits, self._binary).softmax(-1), dims=1)
        if self._calibration:
            # Where a probability has underflowed, it may be above any threshold that is as small.
            chosen = probs.clamp(min=_LEAST_PROBABILITY).log() >= self._calibration.least_log_probability(
                level
            )
        else:
            ranked, order = probs.sort(dim=-1, descending=True, stable=True)
            needed = ranked.cumsum(-1) - ranked < level
            chosen = needed.scatter(-1, order, needed)
        return chosen.scatter(-1, self.label[..., None], True).movedim(-1, self._class_axis)

    def _log_mixture(self) -> Tensor:
        log_shares = self.draw_weights.log().view(-1, *[1] * (self._log_classes.ndim - 1))
        return torch.logsumexp(self._log_classes + log_shares, dim=0)

    def _log_probs(self, y: Tensor) -> Tensor:
        labels = Categorical._labels(y, self._log_classes.shape[1:]).to(self.outputs.device)
        index = labels.clamp(min=0).expand(len(self.outputs), *labels.shape)[..., None]
        return torch.where(labels >= 0, self._log_classes.gather(-1, index)[..., 0], 0)

    def _sample(self, draws: Tensor, generator: torch.Generator) -> Tensor:
        levels = torch.rand(len(draws), *self.label.shape, generator=generator, dtype=torch.float64)
        labels = torch.empty_like(levels, dtype=torch.int64)
        # A draw at a time, so that memory does not grow with samples times classes.
        for draw in draws.unique():
            cdfs = self._log_classes[draw].detach().cpu().double().exp().cumsum(-1)
            own = levels[draws == draw].movedim(0, -1).contiguous() * cdfs[..., -1:]
            labels[draws == draw] = torch.searchsorted(cdfs, own, right=True).movedim(-1, 0)
        return labels.to(self.label.device)


class ClassFields(NamedTuple):
    probs: Tensor
    label: Tensor
    entropy: Tensor
    aleatoric: Tensor
    epistemic: Tensor


def class_fields(logits: Tensor, weights: Tensor, *, binary: bool, class_axis: int = -1) -> ClassFields:
    """Written so that small entropies keep their digits in single precision. Exported graphs trace it."""
    per_draw = _each_class(logits, binary).softmax(-1)
    classes = torch.tensordot(weights, per_draw, dims=1).clamp(max=1)
    floored = per_draw.clamp(min=_LEAST_PROBABILITY)

    # A probability near 1 has lost the digits of 1 - p, and so of -p·log(p). Adding Σp - 1, which is 0 but
    # for that same rounding, brings them back from the other classes.
    near_one = (per_draw > 0.75).to(per_draw.dtype)
    rounding = (per_draw - near_one).mul_(near_one.sum(-1, keepdim=True))
    entropies = rounding.sub_(floored.log().mul_(per_draw)).sum(-1)
    aleatoric = torch.tensordot(weights, entropies, dims=1).clamp(min=0)

    # The mean KL divergence from the mixture, as a sum of terms that are never negative. The difference of
    # two entropies would be mostly rounding when the draws nearly agree.
    ratio = floored / classes.clamp(min=_LEAST_PROBABILITY)
    divergences = ratio.log().mul_(ratio).sub_(ratio - 1)
    epistemic = (torch.tensordot(weights, divergences, dims=1) * classes).sum(-1).clamp(min=0)

    probs = classes[..., 1] if binary else classes.movedim(-1, class_axis)
    return ClassFields(probs, classes.argmax(-1), aleatoric + epistemic, aleatoric, epistemic)


def _each_class(logits: Tensor, binary: bool) -> Tensor:
    """Logits with the classes on a last axis. An infinite yes-or-no logit stays usable."""
    if not binary:
        return logits
    # Not clamp(), which at exactly 0 would pass the gradient on to both.
    return torch.stack([torch.where(logits > 0, -logits, 0), torch.where(logits > 0, 0, logits)], -1)
