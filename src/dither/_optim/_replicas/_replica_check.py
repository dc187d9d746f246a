"""Compares an optimizer across the ranks that train one model, and makes it rank 0's where that is sound."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dither._distributed import Ranks, differences
from dither._optim._parameter_state import Slot
from dither.errors import InputError, StateError

if TYPE_CHECKING:
    from dither._optim._optimizer import PosteriorOptimizer

# Processors of different kinds round differently. This is as a share of a tensor's largest weight.
_ROUNDING = 1e-5
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Settings that a run works out for itself, and so are subject to rounding.
_LEARNED = ("prior_scales", "clipped_fraction", "friction")
_UNSHOWN = ("parameters", "noise", "gradients")


def digests(tensors: Iterable[Tensor]) -> list[int]:
    """Sums of bit patterns: exact, so the same on any processor, and changed by the smallest error."""
    dense = (tensor.detach().to_dense() for tensor in tensors)
    bits = (tensor.view(_SAME_WIDTH[tensor.element_size()]) for tensor in dense)
    sums = [part.sum(dtype=part.dtype).long() for part in bits]
    return torch.stack([one.to(sums[0].device) for one in sums]).tolist() if sums else []


@torch.no_grad()
def meet(optimizer: "PosteriorOptimizer", ranks: Ranks) -> None:
    """Before replicas train together: as DDP does with the weights, rank 0's seed and state win."""
    optimizer._settle()
    views = ranks.each((_settings(optimizer), optimizer._noise_position(), _states(optimizer._slots)))
    if found := differences([settings for settings, _, _ in views], _UNSHOWN):
        raise InputError(
            f"Every rank must build the same optimizer, but {found}. num_data counts the rows of all ranks "
            "together, and a checkpoint must be loaded on every rank."
        )
    if any(view != views[0] for view in views):
        take_first(_unlike(optimizer._slots, [states for _, _, states in views]), ranks)
        _take_own_state(optimizer, ranks)


@torch.no_grad()
def audit(optimizer: "PosteriorOptimizer", ranks: Ranks) -> None:
    """After a step: raises on every rank if they have drifted apart by more than rounding."""
    slots = [slot for slot in optimizer._slots if not slot.is_shard]
    if slots:
        optimizer._settle()
    gradients = digests(slot.parameter.grad for slot in slots if slot.parameter.grad is not None)
    exact = _settings(optimizer) | {"noise": optimizer._noise_position(), "gradients": gradients}
    views = ranks.each((exact, _states(slots)))
    found = differences([exact for exact, _ in views], _UNSHOWN)
    if not found and (unlike := _unlike(slots, [states for _, states in views])):
        first = ranks.sent_by(0, [_position(slot) for slot in unlike])
        far = [slot.label for slot, theirs in zip(unlike, first, strict=True) if _is_far(slot, theirs)]
        found = "; ".join(
            f"{labels[0]!r} on rank {rank} is not rank 0's"
            for rank, labels in enumerate(ranks.each(far))
            if labels
        )
        if not found:
            take_first(unlike, ranks)
            if optimizer._sharding is None:
                _take_own_state(optimizer, ranks)
    if found:
        raise StateError(
            f"The ranks have drifted apart by step {optimizer.steps}: {found}. Every rank must take every "
            "step, and make the same changes to the weights and to the optimizer. DDP does not average the "
            "gradient of a parameter that was frozen when it wrapped the model."
        )


@torch.no_grad()
def take_first(slots: list[Slot], ranks: Ranks) -> None:
    """Rank 0's weights and state, a tensor at a time to bound the memory."""
    for slot in slots:
        weights, state = ranks.sent_by(0, (slot.parameter.detach().clone(), slot.state))
        if ranks.own:
            slot.parameter.copy_(weights)
            slot.load(state)
            slot.weights()
    torch.clear_autocast_cache()


def _take_own_state(optimizer: "PosteriorOptimizer", ranks: Ranks) -> None:
    own = ranks.sent_by(0, optimizer._own_state())
    if ranks.own:
        optimizer._load_own_state(own)


def _settings(optimizer: "PosteriorOptimizer") -> dict[str, Any]:
    given = {name: value for name, value in optimizer._settings().items() if name not in _LEARNED}
    return given | {
        "lr": [float(group["lr"]) for group in optimizer.param_groups],
        "parameters": [(slot.name, slot.group, tuple(slot.parameter.shape)) for slot in optimizer._slots],
    }


def _states(slots: list[Slot]) -> list[Any]:
    """A digest of each slot's weights and state."""
    tensors = [
        [slot.parameter, *(value for _, value in sorted(slot.state.items()) if isinstance(value, Tensor))]
        for slot in slots
    ]
    sums = iter(digests(tensor for own in tensors for tensor in own))
    return [
        ([next(sums) for _ in own], {k: v for k, v in slot.state.items() if not isinstance(v, Tensor)})
        for slot, own in zip(slots, tensors, strict=True)
    ]


def _unlike(slots: list[Slot], states: list[list[Any]]) -> list[Slot]:
    return [slot for slot, *each in zip(slots, *states, strict=True) if any(one != each[0] for one in each)]


def _position(slot: Slot) -> list[Tensor]:
    return [
        slot.weights().detach(),
        *(slot.state[key] for key in ("rho", "prior_center") if key in slot.state),
    ]


def _is_far(slot: Slot, first: list[Tensor]) -> bool:
    return any(
        ours.numel() and not (ours.cpu() - theirs).abs().max() <= _ROUNDING * theirs.abs().max()
        for ours, theirs in zip(_position(slot), first, strict=True)
    )
