"""What an optimizer trains: its parameter groups, with a slot and a prior for each tensor."""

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
from dither._optim._parameter_state import Slot, publish
from dither._optim._replicas import take_first
from dither._optim._scales import Scales
from dither._optim._start import Start, held_at_zero
from dither._optim._swap import release_holders
from dither.errors import InputError, StateError

Schedule = Callable[[int], float]


class GroupedOptimizer(torch.optim.Optimizer):
    def __init__(
        self,
        model: nn.Module,
        *,
        prior: Any,
        likelihood: Any,
        params: Any,
        start: Any,
        defaults: dict[str, Any],
    ) -> None:
        check_no_wrapper_inside(model)
        self._model, self._sharding = model, sharding_of(model)
        self.likelihood = None if likelihood is None else likelihoods._resolve(likelihood)
        self._steps = 0
        self._slots: list[Slot] = []
        self._priors: list[BoundPrior] = []
        self._schedules: dict[int, Schedule] = {}
        self._first_padding: dict[Slot, Tensor] = {}

        groups = [
            group | {"params": select(group.get("params", []), model)} for group in as_groups(params, model)
        ]
        if not any(group["params"] for group in groups):
            raise InputError(
                "There is nothing to train: the model, or params=, has no parameter that requires grad."
            )
        self._start = start if isinstance(start, Start) else Start.of(start)
        if start is not None:
            if self._sharding is not None:
                values = self._sharding.distributed(self._start.values, self._named_parameters())
                self._start = self._start._replace(values=values)
            self._start.put_into(model, self.likelihood)
        chosen = {id(tensor) for group in groups for tensor in group["params"]}
        if own := [tensor for tensor in _learned(self.likelihood) if id(tensor) not in chosen]:
            groups.append({"params": own, "prior": getattr(self.likelihood, "prior", priors.Flat())})
        prior = self._default_prior() if prior is None else prior
        super().__init__(groups, {"prior": prior, "point": False, **defaults})
        # A group that is added later needs only to stay pruned.
        self._start = Start({}, {}, self._start.kept, None)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch. `params` may also hold names and modules."""
        self._reshard()
        known = {"params", "name", "initial_lr", *self.defaults} - {"differentiable"}
        for key in param_group.keys() - known:
            hint = " Weight decay is a Normal prior." if key == "weight_decay" else ""
            raise InputError(f"A parameter group takes {', '.join(sorted(known))}; got {key!r}.{hint}")
        group: dict[str, Any] = self.defaults | param_group
        group["params"] = select(param_group.get("params", []), self._model)
        group["prior"] = self.defaults["prior"] if group["prior"] is None else group["prior"]
        check_prior(group["prior"])
        if "betas" in group:
            group |= adam_defaults(group["betas"], group["eps"])
        position, schedule = len(self.param_groups), group["lr"]
        group["lr"] = _checks.number(
            "lr", schedule(self._steps) if callable(schedule) else schedule, at_least=0
        )

        names = {
            id(tensor): (name, index) for index, (name, tensor) in enumerate(self._named_parameters().items())
        }
        slots = []
        for tensor in group["params"]:
            if id(tensor) not in names:
                raise InputError(
                    f"params holds a tensor of shape {tuple(tensor.shape)} that is not the model's."
                )
            slot = Slot(*names[id(tensor)], position, tensor, {}, self._sharding)
            if tensor in self.state:
                raise InputError(f"{slot.label!r} is in more than one parameter group.")
            if isinstance(tensor, nn.parameter.UninitializedParameter):
                raise InputError(
                    f"The lazy parameter {slot.label!r} has no shape yet. Run one batch through the model."
                )
            slots.append(slot)
        release_holders(slot.parameter for slot in slots)
        padded = padding_places(self._model)
        self._prune(slots, group["prior"], padded)
        for slot in slots:
            slot.hold_padding(padded.get(id(slot.parameter), []))
            if slot.padding is not None:
                self._first_padding[slot] = slot.padding.take(slot.read())
        bound = [self._bind(group["prior"], slot, slot.read()) for slot in slots]

        super().add_param_group(group)
        self.state.update({slot.parameter: slot.state for slot in slots})
        self._slots += slots
        self._priors += bound
        if callable(schedule):
            self._schedules[position] = schedule
        self._admit(slots)
        self._restore_zeros(slots)
        if self._sharding is not None:
            whole = [slot for slot in slots if not slot.is_shard and slot.parameter.numel()]
            take_first(whole, self._sharding.ranks)

    def _default_prior(self) -> Any:
        return priors.Normal()

    def _bind(self, prior: Any, slot: Slot, current: Tensor) -> BoundPrior:
        chosen = prior.per_input if isinstance(prior, priors.Hierarchical) else False
        if chosen:
            matrices = [name for name, tensor in self._model.named_parameters() if tensor.ndim > 1]
            if not matrices:
                raise InputError("per_input needs a weight matrix, and the model has none.")
            chosen = matrices[0] if chosen is True else _checks.one_of("per_input", chosen, matrices)
        return BoundPrior(prior, slot, current, per_input=chosen == slot.label)

    def _prune(self, slots: list[Slot], prior: Any, padded: dict[int, list[Place]]) -> None:
        padding = {
            name: padding_mask(tensor.shape, padded[id(tensor)])
            for name, tensor in self._named_parameters().items()
            if id(tensor) in padded
        }
        zeros = held_at_zero(prior, padding)
        for slot in slots:
            masks = [self._start.kept[slot.name].mask] if slot.name in self._start.kept else []
            if slot.name in zeros and zeros[slot.name].shape == slot.parameter.shape:
                masks.append(~zeros[slot.name])
            if masks:
                slot.keep_only(torch.stack([mask.cpu() for mask in masks]).all(0))

    @torch.no_grad()
    def _restore_zeros(self, slots: list[Slot]) -> None:
        """After whole tensors have been written to: pruned weights, and padding rows as they first were."""
        held = [slot for slot in slots if slot.kept is not None or slot.padding is not None]
        for slot in held:
            weights = slot.read()
            if slot.padding is not None:
                slot.padding.put(weights, self._first_padding[slot])
        publish(held)

    def _learned_scales(self) -> list[Scales]:
        return [
            prior.scales
            for slot, prior in zip(self._slots, self._priors, strict=True)
            if prior.scales is not None and slot.parameter.requires_grad and not self._is_point(slot)
        ]

    def _admit(self, slots: list[Slot]) -> None:
        """After a group has been added."""

    def _reshard(self) -> None:
        """After this the model's parameters are the ones that the slots have."""
        if self._sharding is not None:
            self._sharding.reshard()

    def _named_parameters(self) -> Values:
        """Each tensor once, under the model's name for it if the likelihood is part of the model."""
        named = prefixed(MODEL, self._model.named_parameters())
        if isinstance(self.likelihood, nn.Module):
            seen = {id(tensor) for tensor in named.values()}
            named |= prefixed(
                LIKELIHOOD, (pair for pair in self.likelihood.named_parameters() if id(pair[1]) not in seen)
            )
        return named

    def _values(self, slots: list[Slot]) -> Values:
        """Not copies. A likelihood's parameter that is also the model's appears under both names."""
        values = {slot.name: slot.read().detach() for slot in slots}
        if isinstance(self.likelihood, nn.Module):
            by_identity = {id(slot.parameter): values[slot.name] for slot in slots}
            shared = self.likelihood.named_parameters()
            values |= prefixed(
                LIKELIHOOD, ((name, by_identity[id(p)]) for name, p in shared if id(p) in by_identity)
            )
        return values

    def _buffers(self) -> Values:
        buffers = prefixed(MODEL, persistent_buffers(self._model))
        if isinstance(self.likelihood, nn.Module):
            buffers |= prefixed(LIKELIHOOD, persistent_buffers(self.likelihood))
        return {name: value.detach() for name, value in buffers.items()}

    def _is_point(self, slot: Slot) -> bool:
        return bool(self.param_groups[slot.group]["point"])

    def _trained_likelihood(self, given: Any) -> Any:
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
                self.state.get(p, {}).get("had_gradient") for p in learned
            )
            if not trained:
                raise StateError(
                    f"The {name} likelihood has parameters that were never trained. Pass it to the optimizer "
                    "as likelihood= and take the loss from optimizer.likelihood.nll(outputs, y), or fix "
                    "them, as in Gaussian(std=0.1)."
                )
        return likelihood


def _learned(likelihood: Any) -> list[Tensor]:
    return (
        [p for p in likelihood.parameters() if p.requires_grad] if isinstance(likelihood, nn.Module) else []
    )
