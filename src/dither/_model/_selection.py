"""Turns `params=` into parameter groups of tensors."""

import fnmatch
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from dither import _checks
from dither.errors import InputError

# What DDP and torch.compile put before a name. An optimizer works on the module inside them.
_WRAPPERS = ("module.", "_orig_mod.")


def as_groups(params: Any, model: nn.Module) -> list[dict[str, Any]]:
    if params is None:
        return [{"params": model}]
    entries = _listed(params)
    groups = [dict(entry) for entry in entries if isinstance(entry, Mapping)]
    for group in groups:
        if "params" not in group:
            raise InputError(f'A parameter group needs "params", but this one has only {list(group)}.')
    loose = [entry for entry in entries if not isinstance(entry, Mapping)]
    return ([{"params": loose}] if loose else []) + groups


def select(params: Any, model: nn.Module, *, frozen: bool = False) -> list[Tensor]:
    """The trainable tensors meant by names, submodule names, glob patterns, tensors or modules.

    With `frozen`, the others too.
    """
    chosen: dict[Tensor, None] = {}
    for entry in _listed(params):
        if isinstance(entry, tuple) and [isinstance(part, str) for part in entry] == [True, False]:
            entry = entry[1]  # from named_parameters()
        if isinstance(entry, str):
            found = _named(entry, model)
        elif isinstance(entry, nn.Module):
            found = list(entry.parameters())
        elif isinstance(entry, Tensor):
            found = [entry]
        else:
            raise InputError(f"params takes names, tensors, modules or groups of them, got {entry!r}.")
        chosen.update(dict.fromkeys(tensor for tensor in found if frozen or tensor.requires_grad))
    return list(chosen)


def _listed(params: Any) -> list[Any]:
    if isinstance(params, set | frozenset):
        # A checkpoint matches its state to the parameters by position.
        raise InputError("params is a set, whose order changes from run to run. Pass a list.")
    single = isinstance(params, str | Tensor | nn.Module | Mapping) or not isinstance(params, Iterable)
    return [params] if single else list(params)


def _named(pattern: str, model: nn.Module) -> list[Tensor]:
    # A tied tensor answers to each of its names.
    named: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    found = [
        tensor
        for name, tensor in named.items()
        if name.startswith(f"{pattern}.") or fnmatch.fnmatchcase(name, pattern)
    ]
    if not found and pattern.startswith(_WRAPPERS):
        return _named(pattern.partition(".")[2], model)
    if not found:
        known = [*named, *(name for name, _ in model.named_modules())]
        raise InputError(
            f"params names {pattern!r}, which the model does not have.{_checks.suggestion(pattern, known)}"
        )
    return found
