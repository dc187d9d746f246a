"""What an optimizer trains: its parameter groups, with a state and a prior for each tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dither import _checks, likelihoods, priors
from dither._distributed import check_no_wrapper_inside, sharding_of
from dither._model import LIKELIHOOD, MODEL, Values, as_groups, persistent_buffers, prefixed, select
from dither._optim._adam import adam_defaults
from dither._optim._bound_prior import BoundPrior, check_prior
from dither._optim._padding import Place, padding_mask, padding_places
from dither._optim._parameter_state import ParameterState, publish
from dither._optim._scales import Scales
from dither._optim._start import Start, held_at_zero
from dither._optim._swap import release_holders
from dither._traits import Traits
from dither.errors import InputError, StateError

Schedule = Callable[[int], float]


class TrainedParameters:
    def __init__(
        self, traits: Traits, model: nn.Module, likelihood: Any, start: Any, learns_scales: bool
    ) -> None:
        check_no_wrapper_inside(model)
        self._learns_scales = learns_scales
        self.traits, self.model, self.sharding = traits, model, sharding_of(model)
        self.likelihood = None if likelihood is None else likelihoods._resolve(likelihood)
        self.start = start if isinstance(start, Start) else Start.of(start)
        self.groups: list[dict[str, Any]] = []  # the optimizer's `param_groups`
        self.params: list[ParameterState] = []
        self._first_padding: dict[ParameterState, Tensor] = {}

    @property
    def takes_readings(self) -> bool:
        """`diagnose` follows a few weights of each tensor. Only rank 0's shard is sure to have any."""
        return self.sharding is None or self.sharding.ranks.own == 0

    def first_groups(self, params: Any) -> list[dict[str, Any]]:
        """Those of `params=`, and one for the likelihood. It puts the start's weights into the model."""
        groups = [
            group | {"params": select(group.get("params", []), self.model)}
            for group in as_groups(params, self.model)
        ]
        if not any(group["params"] for group in groups):
            raise InputError(
                "There is nothing to train: the model, or params=, has no parameter that requires grad."
            )
        if self.start.values:
            if self.sharding is not None:
                values = self.sharding.distributed(self.start.values, self._named())
                self.start = self.start._replace(values=values)
            self.start.put_into(self.model, self.likelihood)
        chosen = {id(tensor) for group in groups for tensor in group["params"]}
        if own := [tensor for tensor in _learned(self.likelihood) if id(tensor) not in chosen]:
            groups.append({"params": own, "prior": getattr(self.likelihood, "prior", priors.Flat())})
        return groups

    def checked_group(self, given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
        known = {"params", "name", "initial_lr", *defaults} - {"differentiable", "momentum"}
        for key in given.keys() - known:
            hint = " Weight decay is a Normal prior." if key == "weight_decay" else ""
            raise InputError(f"A parameter group takes {', '.join(sorted(known))}; got {key!r}.{hint}")
        group: dict[str, Any] = defaults | given | {"params": select(given.get("params", []), self.model)}
        group["prior"] = defaults["prior"] if group["prior"] is None else group["prior"]
        check_prior(group["prior"])
        return group | adam_defaults(group["betas"], group["eps"]) if "betas" in group else group

    def new_states(self, group: dict[str, Any]) -> list[ParameterState]:
        """For the group that is about to be added."""
        names = {id(tensor): (name, index) for index, (name, tensor) in enumerate(self._named().items())}
        params, taken = [], {id(param.tensor) for param in self.params}
        for tensor in group["params"]:
            if id(tensor) not in names:
                raise InputError(
                    f"params holds a tensor of shape {tuple(tensor.shape)} that is not the model's."
                )
            param = ParameterState(*names[id(tensor)], len(self.groups), tensor, self.sharding)
            if id(tensor) in taken:
                raise InputError(f"{param.label!r} is in more than one parameter group.")
            if isinstance(tensor, nn.parameter.UninitializedParameter):
                raise InputError(
                    f"The lazy parameter {param.label!r} has no shape yet. Run one batch through the model."
                )
            params.append(param)
        release_holders(param.tensor for param in params)
        padded = padding_places(self.model)
        self._prune(params, group["prior"], padded)
        for param in params:
            param.hold_padding(padded.get(id(param.tensor), []))
            if param.padding is not None:
                self._first_padding[param] = param.padding.take(param.read())
            self.bind(group["prior"], param, param.read())
        return params

    def bind(self, prior: Any, param: ParameterState, current: Tensor) -> None:
        is_learned = isinstance(prior, priors.Hierarchical)
        if is_learned and self.traits.is_point:
            raise InputError(
                f"{self.traits.title} cannot use a Hierarchical prior: the joint mode has a scale of 0 and "
                "every weight at the centre. Use Normal(std), or another method."
            )
        if is_learned and not self._learns_scales:
            raise InputError(f"{self.traits.title} does not learn a Hierarchical prior. Use Normal(std).")
        if chosen := is_learned and prior.per_input:
            matrices = [name for name, tensor in self.model.named_parameters() if tensor.ndim > 1]
            if not matrices:
                raise InputError("per_input needs a weight matrix, and the model has none.")
            chosen = matrices[0] if chosen is True else _checks.one_of("per_input", chosen, matrices)
        param.prior = BoundPrior(prior, param, current, per_input=chosen == param.label)

    def is_point(self, param: ParameterState) -> bool:
        """A density is over the model's weights alone."""
        if self.groups[param.group]["point"]:
            return True
        own = self.likelihood.parameters() if isinstance(self.likelihood, nn.Module) else ()
        return self.traits.is_density and any(one is param.tensor for one in own)

    def learned_scales(self) -> list[Scales]:
        return [
            param.prior.scales
            for param in self.params
            if param.prior.scales is not None and param.tensor.requires_grad and not self.is_point(param)
        ]

    def reshard(self) -> None:
        """After this the model's parameters are the ones that are trained."""
        if self.sharding is not None:
            self.sharding.reshard()

    @torch.no_grad()
    def restore_zeros(self, params: list[ParameterState]) -> None:
        """After whole tensors have been written to: pruned weights, and padding rows as they first were."""
        held = [param for param in params if param.kept is not None or param.padding is not None]
        for param in held:
            weights = param.read()
            if param.padding is not None:
                param.padding.put(weights, self._first_padding[param])
        publish(held)

    def values(self, params: list[ParameterState]) -> Values:
        """Not copies. A likelihood's parameter that is also the model's appears under both names."""
        values = {param.name: param.read().detach() for param in params}
        if isinstance(self.likelihood, nn.Module):
            by_identity = {id(param.tensor): values[param.name] for param in params}
            shared = self.likelihood.named_parameters()
            values |= prefixed(
                LIKELIHOOD, ((name, by_identity[id(p)]) for name, p in shared if id(p) in by_identity)
            )
        return values

    def buffers(self) -> Values:
        buffers = prefixed(MODEL, persistent_buffers(self.model))
        if isinstance(self.likelihood, nn.Module):
            buffers |= prefixed(LIKELIHOOD, persistent_buffers(self.likelihood))
        return {name: value.detach() for name, value in buffers.items()}

    def checked_likelihood(self, given: Any) -> Any:
        likelihood = self.likelihood if given is None else likelihoods._resolve(given)
        if isinstance(given, str) and type(likelihood) is type(self.likelihood):
            likelihood = self.likelihood
        name = type(likelihood).__name__
        if likelihood is not self.likelihood and _learned(self.likelihood):
            raise InputError(
                f"This optimizer trained its own {type(self.likelihood).__name__} likelihood. "
                "Call posterior() without one."
            )
        if learned := _learned(likelihood):
            trained = likelihood is self.likelihood and any(
                param.state.get("had_gradient")
                for param in self.params
                for one in learned
                if one is param.tensor
            )
            if not trained:
                raise StateError(
                    f"The {name} likelihood has parameters that were never trained. Pass it to the optimizer "
                    "as likelihood= and take the loss from optimizer.likelihood.nll(outputs, y), or fix "
                    "them, as in Gaussian(std=0.1)."
                )
        return likelihood

    def _prune(self, params: list[ParameterState], prior: Any, padded: dict[int, list[Place]]) -> None:
        padding = {
            name: padding_mask(tensor.shape, padded[id(tensor)])
            for name, tensor in self._named().items()
            if id(tensor) in padded
        }
        zeros = held_at_zero(prior, padding)
        for param in params:
            masks = [self.start.kept[param.name].mask] if param.name in self.start.kept else []
            if param.name in zeros and zeros[param.name].shape == param.tensor.shape:
                masks.append(~zeros[param.name])
            if masks:
                param.keep_only(torch.stack([mask.cpu() for mask in masks]).all(0))

    def _named(self) -> Values:
        """Each tensor once, under the model's name for it if the likelihood is part of the model."""
        named = prefixed(MODEL, self.model.named_parameters())
        if isinstance(self.likelihood, nn.Module):
            seen = {id(tensor) for tensor in named.values()}
            named |= prefixed(
                LIKELIHOOD, (pair for pair in self.likelihood.named_parameters() if id(pair[1]) not in seen)
            )
        return named


def _learned(likelihood: Any) -> list[Tensor]:
    return (
        [p for p in likelihood.parameters() if p.requires_grad] if isinstance(likelihood, nn.Module) else []
    )
