"""Sees through the wrappers of torch.compile and DDP, and finds the DDP wrapper above a module.

Lightning and the Trainer give an optimizer the inner module, which does not know that it is wrapped. They
also differ in which they make first.
"""

import functools
import gc
import weakref
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dither._distributed._ranks import in_a_job
from dither.errors import InputError


class Follower(Protocol):
    def notice(self, wrapper: DistributedDataParallel, module: nn.Module, *, built: bool) -> None:
        """A wrapper of any module exists, or is about to broadcast its weights."""

    def before_forward(self, wrapper: DistributedDataParallel) -> None: ...


# In the order in which they were built, so that every rank meets their collectives in the same order.
_followers: "weakref.WeakKeyDictionary[Follower, None]" = weakref.WeakKeyDictionary()


def inner_module(model: nn.Module) -> nn.Module:
    while True:
        if isinstance(model, DistributedDataParallel):
            model = model.module
        elif (compiled := dict(model.named_children()).get("_orig_mod")) is not None:
            model = compiled
        else:
            return model


def check_no_wrapper_inside(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, DistributedDataParallel):
            raise InputError(
                f"The model's part {name!r} is wrapped in DistributedDataParallel, which a posterior cannot "
                "hold. Wrap the whole model instead."
            )


def follow(follower: Follower) -> None:
    """Tells it of every DDP wrapper in this process, now and from now on. No other rank takes part."""
    for wrapper in list(_wrappers()):
        if hasattr(wrapper, "reducer"):
            follower.notice(wrapper, wrapper.module, built=True)
    _followers[follower] = None


def announce_forwards(wrapper: DistributedDataParallel) -> None:
    if _before_forward not in wrapper._forward_pre_hooks.values():
        wrapper.register_forward_pre_hook(_before_forward)


def leave_out(wrapper: DistributedDataParallel, names: set[str], *, built: bool) -> None:
    """Has DDP neither broadcast these parameters nor average their gradients."""
    if names <= wrapper.parameters_to_ignore:
        return
    wrapper.parameters_to_ignore |= names
    if built:
        hooks, wrapper._comm_hooks = wrapper._comm_hooks, []
        wrapper._remove_autograd_hooks()
        # This is how an unpickled wrapper lays out its buckets again.
        wrapper.__setstate__(dict(vars(wrapper)))
        for hook, state in hooks:
            wrapper.register_comm_hook(state, hook)


@functools.cache
def _wrappers() -> "weakref.WeakSet[DistributedDataParallel]":
    nn.modules.module.register_module_module_registration_hook(_on_new_submodule)
    # Those made before the hook was there can only be found by a search, made once.
    objects = gc.get_objects() if in_a_job() else []
    return weakref.WeakSet(one for one in objects if issubclass(type(one), DistributedDataParallel))


def _all_followers() -> list[Follower]:
    # keyrefs() is a snapshot, so another thread may build an optimizer meanwhile.
    return [follower for reference in _followers.keyrefs() if (follower := reference()) is not None]


def _on_new_submodule(parent: nn.Module, name: str, module: nn.Module) -> None:
    if name == "module" and isinstance(parent, DistributedDataParallel) and not hasattr(parent, "reducer"):
        _wrappers().add(parent)
        for follower in _all_followers():
            follower.notice(parent, module, built=False)


def _before_forward(wrapper: DistributedDataParallel, _arguments: Any) -> None:
    if torch.is_grad_enabled():
        (torch.compiler.disable(_tell) if torch.compiler.is_compiling() else _tell)(wrapper)


def _tell(wrapper: DistributedDataParallel) -> None:
    for follower in _all_followers():
        follower.before_forward(wrapper)
