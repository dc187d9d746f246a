"""Predictions: the mixture over draws, with its uncertainty split into noise and ignorance."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributions

from dither import _checks, _random
from dither._prediction._mixture import Mixture, PerDraw
from dither.errors import InputError
from dither.likelihoods import Bernoulli, Categorical, Likelihood

# Probabilities count as at least this under a logarithm, and a ratio of two still fits in a float32.
_LEAST_PROBABILITY = 1e-30


class Prediction:
    """What any likelihood gives: `log_prob`, the raw `outputs` of each draw, and the `draw_weights`."""

    def __init__(self, outputs: Tensor, draw_weights: Tensor, likelihoods: Sequence[Any]) -> None:
        self.outputs = outputs
        self.draw_weights = draw_weights.to(outputs)
        self._likelihoods = likelihoods

    def log_prob(self, y: Any) -> Tensor:
        """The log-density of each row's targets under the mixture."""
        terms = self._log_probs(_checks.tensor("y", y))
        rows = terms.flatten(2).sum(2) if terms.ndim > 2 else terms
        return torch.logsumexp(rows + self.draw_weights.to(rows).log()[:, None], dim=0).to(self.outputs)

    def _log_probs(self, y: Tensor) -> Tensor:
        """Shape (draws, rows, ...). `nll` gives only a mean, so it sees the rows one at a time."""
        y = _checks.finite("y", _checks.matched(y, (self.outputs.shape[1], *y.shape[1:])))
        y = y.to(self.outputs) if y.is_floating_point() else y.to(self.outputs.device)
        return torch.stack(
            [
                -torch.stack(
                    [likelihood.nll(*row).mean() for row in zip(outputs[:, None], y[:, None], strict=True)]
                )
                for outputs, likelihood in zip(self.outputs, self._likelihoods, strict=True)
            ]
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rows={self.outputs.shape[1]}, draws={len(self.outputs)})"


class _Distribution(Prediction):
    """A prediction whose likelihood has a distribution, so that it can be sampled."""

    def sample(self, n: int, seed: int = 0) -> Tensor:
        """`n` sets of targets, on a leading axis. Classes come as their indices.

        Each set comes from one draw of the weights, so a sum over its rows has the right spread.
        """
        generator = _random.generator(_checks.count("seed", seed, at_least=0))
        return self._sample(self._pick_draws(n, generator), generator)

    def _pick_draws(self, n: int, generator: torch.Generator) -> Tensor:
        shares = self.draw_weights.detach().cpu().double()
        return shares.multinomial(_checks.count("n", n), replacement=True, generator=generator)

    def _sample(self, draws: Tensor, generator: torch.Generator) -> Tensor:
        raise NotImplementedError


class Classification(_Distribution):
    """`probs` and `label`, and in nats `entropy` = `aleatoric` + `epistemic`.

    Under a Bernoulli likelihood `probs` is the probability of a 1, and every field is per label. Otherwise
    `probs` has the classes on the same axis as the model's outputs.
    """

    def __init__(
        self,
        outputs: Tensor,
        draw_weights: Tensor,
        likelihoods: Sequence[Any],
        logits: Tensor,
        binary: bool,
        class_axis: int = -1,
    ) -> None:
        """`logits` has the classes last. `class_axis` is where they go in `probs`."""
        super().__init__(outputs, draw_weights, likelihoods)
        self._binary, self._class_axis = binary, class_axis
        self._logits = logits
        fields = class_fields(logits, self.draw_weights, binary=binary, class_axis=class_axis)
        self.probs, self.label, self.entropy, self.aleatoric, self.epistemic = fields

    @functools.cached_property
    def _log_classes(self) -> Tensor:
        return _each_class(self._logits, self._binary).log_softmax(-1)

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


class Regression(_Distribution):
    """`mean` and `std`, with `std`² = `aleatoric_std`² + `epistemic_std`²; quantiles, cdf and samples."""

    def __init__(
        self,
        outputs: Tensor,
        draw_weights: Tensor,
        likelihoods: Sequence[Any],
        parts: PerDraw,
        target_shape: Sequence[int] | None,
    ) -> None:
        super().__init__(outputs, draw_weights, likelihoods)
        self._mixture = Mixture(parts, draw_weights)
        self._shape = _as_trained(self._mixture.shape, target_shape)
        mean, noise, ignorance = self._mixture.moments
        self.mean = self._field(mean)
        self.std = self._field(_root(noise + ignorance))
        self.aleatoric_std = self._field(_root(noise))
        self.epistemic_std = self._field(_root(ignorance))

    @functools.cached_property
    def mean_draws(self) -> Tensor:
        """Each draw's mean, on a leading axis. Their average under `draw_weights` is `mean`."""
        return self._fields(self._mixture.of_each_draw[0])

    def cdf(self, t: Any) -> Tensor:
        """The probability that each target is at most `t`: a number, or one for each target of each row."""
        limits = thresholds(t, self._shape)
        # Some of the formulas fail at infinity.
        found = self._cdf(limits.nan_to_num(posinf=0.0, neginf=0.0))
        return torch.where(limits.isinf().to(found.device), (limits > 0).to(found), found.clamp(0, 1))

    def quantile(self, q: float | Sequence[float] | Tensor) -> Tensor:
        """The mixture's quantile for each target. Several levels stack on a leading axis."""
        levels = _checks.tensor("q", q)
        if levels.ndim:
            return torch.stack([self.quantile(level) for level in levels.tolist()])
        return self._quantile(_checks.number("q", q, above=0, below=1))

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The low and high ends of the central interval that holds this much probability."""
        tail = (1 - _checks.number("level", level, above=0, below=1)) / 2
        return self.quantile(tail), self.quantile(1 - tail)

    def _quantile(self, level: float) -> Tensor:
        return self._field(self._mixture.quantile(level))

    def _cdf(self, t: Tensor) -> Tensor:
        return self._field(self._mixture.cdf(t.reshape(self._mixture.shape)))

    def _sample(self, draws: Tensor, generator: torch.Generator) -> Tensor:
        return self._fields(self._mixture.sample(draws, generator))

    def _field(self, values: Tensor) -> Tensor:
        return values.reshape(self._shape).to(self.outputs)

    def _fields(self, values: Tensor) -> Tensor:
        return values.reshape(len(values), *self._shape).to(self.outputs)

    def _targets(self, y: Any) -> Tensor:
        likelihood = self._likelihoods[0] if isinstance(self._likelihoods[0], Likelihood) else Likelihood()
        return likelihood._targets(y, self._mixture.shape).cpu().double()

    def _log_probs(self, y: Tensor) -> Tensor:
        return self._mixture.parts.log_prob(self._targets(y))

    def _crps(self, y: Any) -> Tensor:
        return self._field(self._mixture.crps(self._targets(y)))


def thresholds(t: Any, shape: Sequence[int]) -> Tensor:
    """`t` in the given shape. Only axes that are spelled out broadcast, so rows never pass for targets."""
    limits = _checks.tensor("t", t).cpu().double()
    if limits.isnan().any():
        raise InputError(f"t has {int(limits.isnan().sum())} NaN value(s). Pass numbers.")
    if _checks.spare_axis(limits.shape, shape) is not None:
        return limits.reshape(*shape)
    if limits.ndim in (0, len(shape)) and all(a in (1, b) for a, b in zip(limits.shape, shape, strict=False)):
        return limits.expand(*shape)
    raise InputError(
        f"t has shape {tuple(limits.shape)}. Pass a number, or the predictions' shape {tuple(shape)}, in "
        "which any axis may have length 1."
    )


def predict(
    outputs: Tensor, draw_weights: Tensor, likelihoods: Sequence[Any], target_shape: Sequence[int] | None
) -> Any:
    """`likelihoods` has an entry for each draw, since a noise level is drawn with the weights."""
    outputs = widened(outputs)
    common = outputs, draw_weights, likelihoods
    if getattr(type(likelihoods[0]), "distribution", Likelihood.distribution) is Likelihood.distribution:
        return Prediction(*common)

    def classify(logits: Tensor, *, binary: bool) -> Classification:
        if binary:
            logits = logits.reshape(len(logits), *_as_trained(logits.shape[1:], target_shape))
        return Classification(*common, logits, binary)

    if type(likelihoods[0]) is Categorical:
        likelihoods[0]._check_classes(outputs[0])
        axis = likelihoods[0]._axis(outputs.shape[1:])
        return Classification(*common, outputs.movedim(axis + 1, -1), False, axis)
    if type(likelihoods[0]) is Bernoulli:
        return classify(outputs, binary=True)
    parts = [likelihood.distribution(drawn) for likelihood, drawn in zip(likelihoods, outputs, strict=True)]
    if isinstance(parts[0], distributions.Categorical | distributions.Bernoulli):
        logits = torch.stack([part.logits for part in parts])
        return classify(logits, binary=isinstance(parts[0], distributions.Bernoulli))
    return Regression(*common, parts, target_shape)


def _root(variance: Tensor) -> Tensor:
    """Its gradient is 0 and not NaN where the draws agree, as those of a point estimate do."""
    return torch.where(variance == 0, 0, torch.where(variance == 0, 1, variance).sqrt())


def widened(outputs: Tensor) -> Tensor:
    """Half precision is too coarse to summarise in."""
    return outputs.float() if outputs.dtype in (torch.float16, torch.bfloat16) else outputs


def _as_trained(shape: Sequence[int], target_shape: Sequence[int] | None) -> tuple[int, ...]:
    """Fields take the shape of the training targets, so that `p.mean - y` cannot broadcast."""
    if target_shape is None:
        return tuple(shape)
    trained = (shape[0], *target_shape)
    if _checks.spare_axis(shape, trained) is not None:
        return trained
    # Sequences or images of another size than in training.
    if len(shape) == len(trained) + 1 and 1 in (shape[1], shape[-1]):
        return tuple(shape[:-1]) if shape[-1] == 1 else (shape[0], *shape[2:])
    if len(shape) == len(trained) - 1 and 1 in (trained[1], trained[-1]):
        return (*shape, 1) if trained[-1] == 1 else (shape[0], 1, *shape[1:])
    return tuple(shape)
