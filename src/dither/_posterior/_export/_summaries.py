"""What the graph keeps of each draw, and how it turns those terms into a prediction's fields."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, distributions, nn

from dither import _checks
from dither._model import Arguments
from dither._posterior._export._interval import Interval
from dither._posterior._parts import HowMany
from dither._prediction import Calibration, Classification, Mixture, Regression, class_fields, widened
from dither.errors import InputError
from dither.likelihoods import Bernoulli, Categorical

if TYPE_CHECKING:
    from dither._posterior._posterior import Posterior


class Summary(nn.Module):
    """Gives the raw outputs, which is all there is to give without a distribution of the targets."""

    weights: Tensor

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.register_buffer("weights", weights)
        self.count = len(weights)

    def terms(self, outputs: Tensor, likelihood: Any) -> tuple[Tensor, ...]:
        """What one draw contributes. `forward` gets each of these with the draws on a first axis."""
        return (outputs,)

    def forward(self, terms: list[Tensor]) -> dict[str, Tensor]:
        return {"outputs": terms[0], "draw_weights": self.weights.to(widened(terms[0]).dtype, copy=True)}


class _Classes(Summary):
    def __init__(self, weights: Tensor, sample: Classification) -> None:
        super().__init__(weights)
        self._binary, self._class_axis = sample._binary, sample._class_axis
        self._ndim, self._calibration = sample._logits.ndim - 1, sample._calibration
        self._spare = _checks.spare_axis(sample.outputs.shape[1:], sample._logits.shape[1:])

    def terms(self, outputs: Tensor, likelihood: Any) -> tuple[Tensor, ...]:
        plain = type(likelihood) in (Categorical, Bernoulli)
        logits = widened(outputs) if plain else likelihood.distribution(widened(outputs)).logits
        logits = logits.movedim(self._class_axis, -1)
        return (_with_axes(logits, self._ndim, self._spare),)

    def forward(self, terms: list[Tensor]) -> dict[str, Tensor]:
        weights = self.weights.to(terms[0].dtype)
        logits = self._calibration.tuning.logits(terms[0], weights) if self._calibration else terms[0]
        return class_fields(logits, weights, binary=self._binary, class_axis=self._class_axis)._asdict()


class _Numbers(Summary):
    def __init__(
        self, weights: Tensor, sample: Regression, level: float | None, interval: Interval | None
    ) -> None:
        super().__init__(weights)
        self._like, self._names = sample._untuned, list(sample._untuned.arguments)
        self._ndim, self._dtype = sample.mean.ndim, sample.mean.dtype
        self._spare = _checks.spare_axis(sample._mixture.shape, sample.mean.shape)
        self._calibration: Calibration | None = sample._calibration
        self._level, self.interval = level, interval

    def terms(self, outputs: Tensor, likelihood: Any) -> tuple[Tensor, ...]:
        part = likelihood.distribution(widened(outputs))
        return tuple(getattr(part, name) for name in self._names)

    def forward(self, terms: list[Tensor]) -> dict[str, Tensor]:
        # Not every runtime has double precision, so it is kept for formulas that may need it.
        if type(self._like.parts) not in (distributions.Normal, distributions.StudentT):
            terms = [term.double() for term in terms]
        mixture = self._like.like(dict(zip(self._names, terms, strict=True)), self.weights.to(terms[0].dtype))
        calibration = self._calibration
        fields = _moments(calibration.tuning.mixture(mixture) if calibration else mixture)
        if self.interval:
            fields["lower"], fields["upper"] = self.interval(mixture, fields["mean"], fields["std"])
        elif calibration and self._level:
            own = _moments(calibration.set_tuning.mixture(mixture))
            fields["lower"], fields["upper"] = calibration.ends(mixture, own["mean"], own["std"], self._level)
        return {
            name: _with_axes(value, self._ndim, self._spare).to(self._dtype) for name, value in fields.items()
        }


def summary_for(posterior: "Posterior", example: Arguments, draws: HowMany, interval: Any) -> Summary:
    """Runs the example through one draw, so that it meets the errors and warnings of `predict`."""
    level = None if interval is None else _checks.number("interval", interval, above=0, below=1)
    weights = posterior.draw_weights(draws)
    outputs = posterior.outputs(example.named or example.positional, 1, batch_size=None)
    posterior._runner.settle(example, outputs)
    sample = None if posterior._parts.likelihood is None else posterior._runner.predict(outputs, 1)
    if widened(outputs).dtype == torch.float32:
        weights = weights.float()
    if isinstance(sample, Regression):
        if level is not None and sample._calibration:
            sample._calibration.misses(level)  # refuses a level that the held-out rows cannot support
        if level is None or sample._calibration:
            return _Numbers(weights, sample, level, None)
        # One row under every draw's likelihood, for the degrees of freedom of each.
        every = posterior._runner.predict(outputs[:, :1].expand(len(weights), -1, *outputs.shape[2:]), draws)
        return _Numbers(weights, sample, level, Interval(level, every))
    if level is not None:
        raise InputError(f"interval={interval!r} needs a regression likelihood, and this is {posterior!r}.")
    return _Classes(weights, sample) if isinstance(sample, Classification) else Summary(weights)


def _moments(mixture: Mixture) -> dict[str, Tensor]:
    means, variances = _means_and_variances(mixture.parts)
    # Differences from one draw are exact, however far the targets are from zero.
    offsets = means - means[0]
    shift, noise = mixture.average(offsets), mixture.average(variances)
    ignorance = mixture.average((offsets - shift).square())
    mean, std = means[0] + shift, (noise + ignorance).sqrt()
    return {"mean": mean, "std": std, "aleatoric_std": noise.sqrt(), "epistemic_std": ignorance.sqrt()}


def _means_and_variances(parts: distributions.Distribution) -> tuple[Tensor, Tensor]:
    if not isinstance(parts, distributions.StudentT):
        return parts.mean, parts.variance
    # torch's own formulas index by masks, which makes their shapes depend on the data.
    return parts.loc, parts.scale.square() * parts.df / (parts.df - 2).clamp(min=0)


def _with_axes(values: Tensor, ndim: int, spare: int | None) -> Tensor:
    """A prediction's fields gain or lose a `spare` axis of length 1, to match the training targets."""
    if values.ndim == ndim:
        return values
    axis = -1 if spare is None else spare
    return values.select(axis, 0) if values.ndim > ndim else values.unsqueeze(axis)
