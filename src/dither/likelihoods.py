"""Likelihoods: how a network's outputs explain the targets.

A likelihood is a module with `nll(outputs, y)`: the mean over rows (the first axis) of each row's
negative log-likelihood. A row's targets add up, so `num_data` is always the number of rows.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, distributions, nn

from dither import _checks, priors
from dither._last_layer import units_of
from dither._logistic_mixture import Scale, WarpedMixture
from dither.errors import InputError

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gaussian",
    "Heteroscedastic",
    "HeteroscedasticT",
    "Likelihood",
    "NegativeBinomial",
    "StudentT",
]

_PADDING = -100
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_LEAST_DISPERSION = 1e-8
# A learned df is _DF_FLOOR + _DF_SPAN·exp(log_df_ratio). The floor keeps the std within twice the scale.
_DF_FLOOR, _DF_SPAN = 3.0, 7.0


class Likelihood(nn.Module):
    """An optional base for your own: write `distribution`, and `nll` and predictions follow from it.

    `prior` is the prior over the likelihood's own parameters.
    """

    prior: priors._Prior = priors.Flat()
    _takes_all_draws = False  # it learns nothing, and `distribution` allows a leading axis of draws
    _reads_log_means = False  # so an exposure's log is added to the outputs
    _has_plain_targets = True  # y holds nothing but what is predicted

    def distribution(self, outputs: Tensor) -> distributions.Distribution:
        """The distribution of the targets, given the network's outputs."""
        raise NotImplementedError(f"{type(self).__name__} must define distribution() or nll().")

    def nll(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The mean over rows of the negative log-likelihood."""
        outputs = self._checked_outputs(outputs, y)
        return self._total_nll(outputs, y) / (len(outputs) if outputs.ndim else 1)

    def forward(self, outputs: Tensor, y: Tensor) -> Tensor:
        return self.nll(outputs, y)

    def _checked_outputs(self, outputs: Tensor, y: Tensor) -> Tensor:
        """In at least single precision."""
        if not isinstance(outputs, Tensor):
            raise InputError(f"outputs must be a tensor, got a {type(outputs).__name__}.")
        return outputs.float() if outputs.dtype in (torch.float16, torch.bfloat16) else outputs

    def _total_nll(self, outputs: Tensor, y: Tensor) -> Tensor:
        """A subclass may have a quicker way to this sum."""
        return -self._log_probs(outputs, y).sum()

    def _row_nlls(self, outputs: Tensor, y: Tensor) -> Tensor:
        outputs = self._checked_outputs(outputs, y)
        return -self._log_probs(outputs, y).reshape(len(y), -1).sum(1).to(outputs.dtype)

    def _log_probs(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Of each target, with the rows on the first axis."""
        distribution = self.distribution(outputs)
        y = self._targets(y, distribution.batch_shape + distribution.event_shape)
        return distribution.log_prob(y.to(outputs))

    def _targets(self, y: Tensor, shape: tuple[int, ...]) -> Tensor:
        """`y`, checked and in the given shape."""
        return _checks.finite("y", _checks.matched(y, shape))

    def _rough_mean(self, outputs: Tensor) -> Tensor:
        """Quick, and enough to tell how a prediction moves."""
        return self.distribution(outputs).mean

    def _comparable(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Values that mean the same in every chain, and those of them that locate the targets."""
        return outputs, outputs

    def _on_latent_scale(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor] | None:
        """The predictions' middles and the targets, if it warps them."""
        return None

    def _arguments(self) -> dict[str, Any]:
        """What the constructor needs to make this likelihood again."""
        return {}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._arguments().items() if value is not None)


class _OverAxis(Likelihood):
    """Reads several outputs for each target, along one axis: `dim`, or else the one that it finds."""

    _holds: str
    _found_dim: int | None = None

    def __init__(self, dim: int | None) -> None:
        super().__init__()
        self.dim = _checked_dim(dim)

    def _axis(self, shape: Sequence[int]) -> int:
        found = self._found_dim if len(shape) > 2 else None
        return _axis_in(shape, self.dim or found or -1)

    def _axis_of(self, outputs: Tensor) -> int:
        """`distribution` may come before any target or prediction. Then only the last layer can tell."""
        if outputs.ndim > 2 and not (self.dim or self._found_dim) and units_of(outputs).axis == 1:
            return 1
        return self._axis(outputs.shape)

    def _target_shape(self, shape: Sequence[int], axis: int) -> tuple[int, ...] | None:
        """None if outputs of this shape cannot be read along this axis."""
        raise NotImplementedError

    def _find_axis(self, outputs: Tensor, targets: Sequence[int] | None = None) -> None:
        """By the targets' shape. If that leaves a choice, by an earlier batch, or else by the last layer."""
        if self.dim is not None or outputs.ndim <= 2:
            return
        shape = tuple(outputs.shape)
        fitting = {dim: wanted for dim in (1, -1) if (wanted := self._target_shape(shape, dim % len(shape)))}
        dims = [dim for dim, wanted in fitting.items() if targets is None or _fits(targets, wanted)]
        if not dims or self._found_dim in dims:  # with none, the check of the shapes will say what is wrong
            return
        if targets is None or len(dims) > 1:
            axis = units_of(outputs).axis
            dims = [dim for dim in dims if dim % len(shape) == axis]
        if not dims:
            name = type(self).__name__
            raise InputError(
                f"Nothing tells which axis of outputs of shape {shape} holds {self._holds}. Pass "
                f"likelihood=dither.likelihoods.{name}(dim=1) for axis 1, as after a convolution, or "
                f"{name}(dim=-1) for the last axis."
            )
        self._found_dim = dims[0]

    def _checked_outputs(self, outputs: Tensor, y: Tensor) -> Tensor:
        if isinstance(outputs, Tensor) and outputs.ndim > 2:
            self._find_axis(outputs, _checks.tensor("y", y).shape)
        return super()._checked_outputs(outputs, y)

    def _arguments(self) -> dict[str, Any]:
        return {} if self.dim is None else {"dim": self.dim}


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


class _WithSpread(Likelihood):
    """Has a positive number for each output, fixed or learned on a log scale.

    The number of outputs is only known from the first batch, which also gives the starting value. Positions
    in a sequence or an image share it, so its shape is one that broadcasts: (channels, 1, 1) for images.
    """

    # Proper, so that the posterior exists, yet flat over the orders of magnitude that data comes in.
    prior = priors.Normal(10.0)

    def __init__(self, name: str, fixed: float | None, dim: int | None) -> None:
        super().__init__()
        self.dim = _checked_dim(dim)
        self._name = name
        self._fixed = None if fixed is None else _checks.number(name, fixed, above=0)
        if fixed is None:
            self.register_parameter(f"log_{name}", nn.Parameter(torch.empty(0)))

    def _spread(self) -> Tensor:
        if self._fixed is not None:
            return torch.tensor(self._fixed, dtype=torch.float64)
        return getattr(self, f"log_{self._name}").exp()

    def _spread_for(self, outputs: Tensor) -> Tensor:
        spread = self._spread().to(outputs)
        if spread.ndim and (
            spread.ndim > max(outputs.ndim - 1, 1) or len(spread) != _width(outputs, spread.ndim)
        ):
            raise InputError(
                f"This {type(self).__name__} likelihood has learned its {self._name} for {len(spread)} "
                f"outputs, but the outputs have shape {tuple(outputs.shape)}."
            )
        return spread

    def _start(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Gives a learned spread its first value, if it has none. Returns the checked targets."""
        y = self._targets(y, outputs.shape).to(outputs)
        if self._fixed is None and not (learned := getattr(self, f"log_{self._name}")).numel():
            errors, shape = outputs.detach() - y, self._spread_shape(outputs)
            if shape and errors.ndim > 1:
                errors = errors.movedim(-len(shape), -1)
            guess = self._guess(errors.reshape(-1, math.prod(shape))).nan_to_num(1.0, posinf=1.0)
            learned.data = torch.where(guess > 0, guess, 1.0).log().reshape(shape)
        return y

    def _spread_shape(self, outputs: Tensor) -> tuple[int, ...]:
        shape, last = outputs.shape, outputs.ndim - 1
        if last < 1:
            return (1,)
        units = units_of(outputs)
        if self.dim is not None:
            axis = _axis_in(shape, self.dim)
        elif units.are_channels and units.squeezed:
            return ()
        elif units.axis is not None and (units.are_channels or units.axis == last):
            axis = units.axis
        elif units.axis is None and last <= 2:
            axis = last
        else:
            # A linear layer may run over time as well as over channels, and there are fewer of those.
            axis = min(last, 1, key=lambda one: shape[one])
        return (shape[axis], *[1] * (last - axis))

    def _guess(self, errors: Tensor) -> Tensor:
        return errors.square().mean(0).sqrt()

    def _total_nll(self, outputs: Tensor, y: Tensor) -> Tensor:
        return super()._total_nll(outputs, y).to(outputs.dtype)

    def _log_probs(self, outputs: Tensor, y: Tensor) -> Tensor:
        y = self._start(outputs, y)
        return self.distribution(outputs).log_prob(y)

    def _arguments(self) -> dict[str, Any]:
        return {self._name: self._fixed} | ({} if self.dim is None else {"dim": self.dim})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        for name, learned in self.named_parameters(recurse=False):
            if prefix + name in state_dict and not learned.numel():
                learned.data = state_dict[prefix + name].to(learned.device, copy=True)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class Gaussian(_WithSpread):
    """Normal noise around the outputs. Without `std`, one level is learned for each output along `dim`."""

    def __init__(self, std: float | None = None, *, dim: int | None = None) -> None:
        super().__init__("std", std, dim)

    @property
    def std(self) -> Tensor:
        """The noise level."""
        return self._spread().detach()

    def distribution(self, outputs: Tensor) -> distributions.Normal:
        return distributions.Normal(outputs, self._spread_for(outputs), validate_args=False)

    def _total_nll(self, outputs: Tensor, y: Tensor) -> Tensor:
        y = self._start(outputs, y)
        std = self._spread_for(outputs)
        constant = (std.log().mean() + _LOG_ROOT_TWO_PI) * y.numel()
        return 0.5 * ((outputs - y) / std).square().sum() + constant


class StudentT(_WithSpread):
    """Heavy-tailed noise, for targets with outliers. Without `scale`, one is learned for each output."""

    def __init__(self, df: float = 4.0, scale: float | None = None, *, dim: int | None = None) -> None:
        super().__init__("scale", scale, dim)
        # At 2 or below the variance, and so a prediction's std, is infinite.
        self.df = _checks.number("df", df, above=2)

    def distribution(self, outputs: Tensor) -> distributions.StudentT:
        return distributions.StudentT(self.df, outputs, self._spread_for(outputs), validate_args=False)

    def _arguments(self) -> dict[str, Any]:
        return {"df": self.df, **super()._arguments()}


class NegativeBinomial(_WithSpread):
    """Counts. The outputs are log-means, and the variance is mean + `dispersion`·mean².

    Without `dispersion`, one is learned for each output.
    """

    _reads_log_means = True

    def __init__(self, dispersion: float | None = None, *, dim: int | None = None) -> None:
        super().__init__("dispersion", dispersion, dim)

    def distribution(self, outputs: Tensor) -> distributions.NegativeBinomial:
        # Near the Poisson limit the density is a difference of huge log-gammas. The floor and the
        # double precision keep its digits.
        outputs = outputs.to(torch.float32 if outputs.is_mps else torch.float64)
        dispersion = self._spread_for(outputs).clamp(min=_LEAST_DISPERSION)
        logits = outputs + dispersion.log()
        return distributions.NegativeBinomial(1 / dispersion, logits=logits, validate_args=False)

    def _log_probs(self, outputs: Tensor, y: Tensor) -> Tensor:
        y = self._start(outputs, y)
        distribution = self.distribution(outputs)
        # In single precision log(y!) alone is off by a whole nat at a million.
        return distribution.log_prob(y.to(distribution.logits))

    def _guess(self, errors: Tensor) -> Tensor:
        return errors.new_ones(errors.shape[1])

    def _targets(self, y: Tensor, shape: tuple[int, ...]) -> Tensor:
        y = super()._targets(y, shape)
        wrong = (y < 0) | (y != y.long())
        if wrong.any():
            raise InputError(f"Counts must be whole numbers from 0 up, got {y[wrong][0].item():g}.")
        return y


class _ExposedCounts(NegativeBinomial):
    """In training each count comes with the log of its exposure, which is added to its log-mean.

    Those logs are the second half of y. Predictions are for an exposure of 1.
    """

    _has_plain_targets = False

    def _log_probs(self, outputs: Tensor, y: Tensor) -> Tensor:
        counts, logs = y.chunk(2, -1)
        return super()._log_probs(outputs + logs, counts)


class _WithPredictedSpread(_OverAxis):
    """The network gives a center and a spread for each target."""

    _holds = "the means and noise levels"

    def __init__(self, unit: float | Sequence[float], dim: int | None) -> None:
        super().__init__(dim)
        self.unit = unit

    @property
    def unit(self) -> float | list[float]:
        """What the softplus is multiplied by: one number, or one for each target."""
        return self._unit

    @unit.setter
    def unit(self, value: Any) -> None:
        value = value.tolist() if hasattr(value, "tolist") else value
        self._unit = (
            [_checks.number("unit", one, above=0) for one in value]
            if isinstance(value, list | tuple)
            else _checks.number("unit", value, above=0)
        )

    def _comparable(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return outputs, self._rough_mean(outputs)

    def _center_and_spread(self, outputs: Tensor, floor: float) -> tuple[Tensor, Tensor]:
        if outputs.ndim < 2 or outputs.shape[axis := self._axis_of(outputs)] % 2:
            raise InputError(
                "A heteroscedastic likelihood needs two outputs for each target, a mean and a noise level, "
                f"but the outputs have shape {tuple(outputs.shape)}."
            )
        center, level = outputs.chunk(2, dim=axis)
        if not isinstance(self._unit, list):
            return center, F.softplus(level) * self._unit + floor
        if len(self._unit) != level.shape[axis]:
            raise InputError(
                f"unit has {len(self._unit)} numbers, but outputs of shape {tuple(outputs.shape)} are for "
                f"{level.shape[axis]} targets. Give one number, or one for each target."
            )
        unit = level.new_tensor(self._unit).reshape(-1, *[1] * (level.ndim - 1 - axis))
        return center, F.softplus(level) * unit + floor

    def _target_shape(self, shape: Sequence[int], axis: int) -> tuple[int, ...] | None:
        return None if shape[axis] % 2 else (*shape[:axis], shape[axis] // 2, *shape[axis + 1 :])

    def _arguments(self) -> dict[str, Any]:
        return ({} if self._unit == 1 else {"unit": self._unit}) | super()._arguments()


class Heteroscedastic(_WithPredictedSpread):
    """Normal noise that depends on the input.

    For K targets the network has 2K outputs: the means, then K values that each give a std of
    `unit`·softplus(value) + `min_std`. They lie along axis `dim`, which is found as in `Categorical`.
    """

    def __init__(
        self, min_std: float = 1e-6, *, unit: float | Sequence[float] = 1.0, dim: int | None = None
    ) -> None:
        super().__init__(unit, dim)
        self.min_std = _checks.number("min_std", min_std, at_least=0)

    def distribution(self, outputs: Tensor) -> distributions.Normal:
        return distributions.Normal(*self._center_and_spread(outputs, self.min_std), validate_args=False)

    def _arguments(self) -> dict[str, Any]:
        return {"min_std": self.min_std, **super()._arguments()}


class HeteroscedasticT(_WithPredictedSpread):
    """Heavy-tailed noise that depends on the input. The outputs are those of `Heteroscedastic`.

    Without `df`, one is learned for all targets: from 3, for heavy tails, up to the normal's infinity.
    """

    prior = priors.Normal(1.5)

    def __init__(
        self,
        df: float | None = None,
        min_scale: float = 1e-6,
        *,
        unit: float | Sequence[float] = 1.0,
        dim: int | None = None,
    ) -> None:
        super().__init__(unit, dim)
        self._fixed = None if df is None else _checks.number("df", df, above=2)
        self.min_scale = _checks.number("min_scale", min_scale, at_least=0)
        if df is None:
            self.log_df_ratio = nn.Parameter(torch.zeros(1))

    @property
    def df(self) -> float:
        """The degrees of freedom."""
        return float(self._df().detach())

    def distribution(self, outputs: Tensor) -> distributions.StudentT:
        center, scale = self._center_and_spread(outputs, self.min_scale)
        return distributions.StudentT(self._df().to(outputs), center, scale, validate_args=False)

    def _df(self) -> Tensor:
        if self._fixed is not None:
            return torch.tensor(self._fixed, dtype=torch.float64)
        return _DF_FLOOR + _DF_SPAN * self.log_df_ratio[0].exp()

    def _arguments(self) -> dict[str, Any]:
        return {"df": self._fixed, "min_scale": self.min_scale, **super()._arguments()}


class _LogisticMixture(Likelihood):
    """The estimators' own: three logistics on a latent scale. `scales` has a `Scale` for each target.

    The outputs are a center and a level, then an offset, a change of level and a logit for the second and the
    third logistic; each of these for all the targets in turn.
    """

    # What each output is multiplied by. A logit or a second hump must travel far under the same prior.
    GAINS = 1.0, 1.0, 4.0, 1.0, 3.0, 4.0, 1.0, 3.0
    # A little over the targets' own spread. A wider logistic could hide behind a bound, and own the mean.
    WIDEST = 0.75
    _takes_all_draws = True

    def __init__(self, min_spread: float, scales: Sequence[Sequence[float]]) -> None:
        super().__init__()
        self.min_spread, self.scales = min_spread, tuple(Scale(*one) for one in scales)

    def distribution(self, outputs: Tensor) -> WarpedMixture:
        outputs = outputs.unflatten(-1, (len(self.GAINS), -1)) * outputs.new_tensor(self.GAINS)[:, None]
        center, level = outputs[..., :1, :], outputs[..., 1:2, :]
        others = torch.cat([torch.zeros_like(outputs[..., :3, :]), outputs[..., 2:, :]], -2)
        offsets, levels, logits = others.unflatten(-2, (3, 3)).unbind(-2)
        spreads = self.WIDEST * (level + levels).sigmoid() + self.min_spread
        centers = center + level.sigmoid() * offsets
        if not self.training:
            # Nothing holds a center where there was no data, and a log scale would magnify its drift.
            scale = Scale.of_targets(self.scales)
            centers = centers.maximum(scale.lowest_center.to(centers)).minimum(
                scale.highest_center.to(centers)
            )
        return WarpedMixture(centers, spreads, logits.log_softmax(-2), scales=self.scales)

    def _rough_mean(self, outputs: Tensor) -> Tensor:
        return self.distribution(outputs).rough_mean

    def _comparable(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return super()._comparable(self._rough_mean(outputs))  # chains give the logistics different roles

    def _on_latent_scale(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        mixture = self.distribution(outputs)
        return mixture.rough_latent(), mixture.scale.latent(y.to(outputs).reshape(len(y), -1))[0]

    def _arguments(self) -> dict[str, Any]:
        return {"min_spread": self.min_spread, "scales": [list(one) for one in self.scales]}


_BY_NAME: dict[str, type[Likelihood]] = {
    "categorical": Categorical,
    "bernoulli": Bernoulli,
    "gaussian": Gaussian,
    "heteroscedastic": Heteroscedastic,
    "heteroscedastic_t": HeteroscedasticT,
    "student_t": StudentT,
    "negative_binomial": NegativeBinomial,
}
# Those that files and the compiled loop know.
_BUILT_IN: dict[str, type[Likelihood]] = _BY_NAME | {
    "logistic_mixture": _LogisticMixture,
    "exposed_counts": _ExposedCounts,
}


def _resolve(likelihood: Any) -> Any:
    """The object for a name, or the object itself once it is known to be a likelihood."""
    if isinstance(likelihood, str):
        return _BY_NAME[_checks.one_of("likelihood", likelihood, _BY_NAME)]()
    if isinstance(likelihood, type):
        raise InputError(f"likelihood is the class {likelihood.__name__}; pass {likelihood.__name__}().")
    if not callable(getattr(likelihood, "nll", None)):
        raise InputError(
            f"likelihood must be a name ({', '.join(_BY_NAME)}) or a module with nll(outputs, y), "
            f"got {likelihood!r}."
        )
    return likelihood


def _or_base(likelihood: Any) -> Likelihood:
    """For the private methods, which a user's own module lacks."""
    return likelihood if isinstance(likelihood, Likelihood) else Likelihood()


def _width(outputs: Tensor, from_end: int) -> int:
    return outputs.shape[-from_end] if outputs.ndim > 1 else 1


def _fits(targets: Sequence[int], wanted: tuple[int, ...]) -> bool:
    """But for the number of rows, which says nothing about an axis."""
    shape = (wanted[0], *targets[1:])
    return shape == wanted or _checks.spare_axis(shape, wanted) is not None


def _checked_dim(dim: Any) -> int | None:
    if dim is not None and (isinstance(dim, bool) or not hasattr(dim, "__index__") or dim == 0):
        raise InputError(f"dim must be an axis other than 0, which is that of the rows, got {dim!r}.")
    return None if dim is None else int(dim)


def _axis_in(shape: Sequence[int], dim: int) -> int:
    if abs(dim) >= len(shape):
        raise InputError(f"dim={dim} is no axis of a row, in outputs of shape {tuple(shape)}.")
    return dim % len(shape)
