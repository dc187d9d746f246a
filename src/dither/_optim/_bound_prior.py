"""A prior, applied to one tensor. What it must remember goes in the tensor's state, and so in checkpoints."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dither import _checks, _updates, priors
from dither._optim._parameter_state import ParameterState
from dither._optim._scales import Scales
from dither.errors import InputError

_BUILT_IN = (priors.Flat, priors.Normal, priors.Laplace, priors.ScaleMixture, priors.Hierarchical)


def check_prior(prior: Any) -> None:
    if isinstance(prior, type):
        raise InputError(
            f"prior is the class {prior.__name__}; pass an instance, such as {prior.__name__}()."
        )
    if not (isinstance(prior, _BUILT_IN) or callable(prior) or hasattr(prior, "log_prob")):
        raise InputError(
            "prior must come from dither.priors or torch.distributions, or be a function that returns a "
            f"log-density, got {prior!r}."
        )


def is_built_in(prior: Any) -> bool:
    """Whether the kernels know it. A subclass may have changed the density."""
    return type(prior) in _BUILT_IN or isinstance(prior, priors.Hierarchical)


class BoundPrior:
    def __init__(
        self, source: Any, param: ParameterState, current: Tensor, *, per_input: bool = False
    ) -> None:
        check_prior(source)
        self.source, self._param = source, param
        self._built_in = is_built_in(source)
        self._constants = _constants(source) if self._built_in else _updates.PriorGradient(_updates.GIVEN)
        state = param.state
        state.pop("prior_center", None)
        state.pop("prior_precision", None)
        state.pop("prior_variance", None)
        self.scales = (
            Scales(source, param, per_input=per_input) if isinstance(source, priors.Hierarchical) else None
        )

        center = source.center if isinstance(source, priors._Centered) else None
        if isinstance(center, Mapping):
            state["prior_center"] = self._entry("center", center)
        elif isinstance(center, str):
            state["prior_center"] = current.detach().clone()
        elif center:
            state["prior_center"] = torch.full_like(current, center)
        if isinstance(source, priors.Normal) and isinstance(source.std, Mapping):
            std = self._entry("std", source.std)
            if param.padding is not None:
                param.padding.put(std, 1.0)  # `as_prior()` gives the row none, and any suits its free row
            if param.total(float(not (std > 0).all())):
                raise InputError(f"The prior's std for {param.label!r} must be positive throughout.")
            state["prior_precision"] = std.clamp_(min=1e-12).pow_(-2)

    @property
    def center(self) -> Tensor | None:
        return self._param.state.get("prior_center")

    @property
    def is_normal(self) -> bool:
        return self._constants.kind == _updates.NORMAL

    @property
    def is_flat(self) -> bool:
        return self._constants.kind == _updates.FLAT

    def pull(self, weights: Tensor) -> _updates.PriorGradient:
        state = self._param.state
        if not self._built_in:
            return _updates.PriorGradient(_updates.GIVEN, values=self._pull_by_autograd(weights))
        center, precision = state.get("prior_center"), state.get("prior_precision")
        if self.scales is not None:
            return _updates.PriorGradient(
                _updates.NORMAL, 1 / state["prior_variance"][0], 0.0, 0.0, center, precision
            )
        if center is None and precision is None:
            return self._constants
        return _updates.PriorGradient(*self._constants[:4], center, precision)

    def log_prob(self, weights: Tensor) -> Tensor:
        """Summed over the tensor. Of a sharded one, this rank's share."""
        param, state = self._param, self._param.state
        if not self._built_in:
            shares = param.sharding.ranks.count if param.sharding and param.is_shard else 1
            return self._given_log_prob(param.whole(weights)) / shares
        offset = weights - state["prior_center"] if "prior_center" in state else weights
        if self.is_normal:
            precision = self.precision()
            return (0.5 * (precision.log() - math.log(2 * math.pi) - precision * offset**2)).sum()
        return self.source.log_prob(offset).sum()

    def precision(self) -> Tensor:
        """Of a normal prior."""
        pull, weights = self.pull(self._param.weights()), self._param.weights()
        return weights.new_tensor(pull.strength) if pull.values is None else pull.values

    def _given_log_prob(self, weights: Tensor) -> Tensor:
        """A user's prior may depend on the tensor's shape, so it sees all of it."""
        center = self._param.state.get("prior_center")
        offset = weights if center is None else weights - self._param.whole(center)
        return getattr(self.source, "log_prob", self.source)(self._param.spread(offset)).sum()

    def _pull_by_autograd(self, weights: Tensor) -> Tensor:
        leaf = self._param.whole(weights).detach().requires_grad_()
        with torch.enable_grad():
            log_prob = self._given_log_prob(leaf)
        if not log_prob.requires_grad:
            return torch.zeros_like(weights)
        (gradient,) = torch.autograd.grad(log_prob, leaf, materialize_grads=True)
        return self._param.like_weights(-(self._param.take(gradient) if self._param.is_shard else gradient))

    def _entry(self, what: str, values: Mapping[str, Tensor]) -> Tensor:
        label, weights = self._param.label, self._param.weights()
        if label not in values:
            raise InputError(
                f"The prior's {what} has no entry for {label!r}.{_checks.suggestion(label, values)}"
            )
        entry = _checks.finite(f"The prior's {what} for {label!r}", _checks.tensor(what, values[label]))
        shape = self._param.tensor.shape
        if entry.ndim and entry.shape != shape:
            raise InputError(
                f"The prior's {what} for {label!r} has shape {tuple(entry.shape)}, but the parameter has "
                f"shape {tuple(shape)}."
            )
        return torch.empty_like(weights).copy_(self._param.take(entry.detach().expand(shape)))


def _constants(prior: Any) -> _updates.PriorGradient:
    if isinstance(prior, priors.Normal):
        return _updates.PriorGradient(
            _updates.NORMAL, 0.0 if isinstance(prior.std, Mapping) else float(prior.std) ** -2
        )
    if isinstance(prior, priors.Hierarchical):
        return _updates.PriorGradient(_updates.NORMAL)
    if isinstance(prior, priors.Laplace):
        return _updates.PriorGradient(_updates.LAPLACE, 1 / float(prior.scale))
    if isinstance(prior, priors.ScaleMixture):
        wide, narrow = float(prior.wide_std) ** -2, float(prior.narrow_std) ** -2
        log_odds = math.log((1 - prior.pi) / prior.pi * prior.wide_std / prior.narrow_std)
        return _updates.PriorGradient(_updates.MIXTURE, wide, narrow - wide, log_odds)
    return _updates.PriorGradient()
