"""dither works on copies of the caller's module, which is left as it was."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dither.errors import InputError


@torch.inference_mode(False)
def copy_sharing_parameters(module: nn.Module, own: Mapping[str, Tensor] | None = None) -> nn.Module:
    """A copy with its own buffers and Parameter objects, which share their memory with the original's.

    Those named in `own` get a copy of that value instead, and so a version counter of their own. So do
    those that were made in inference mode, which autograd cannot keep.
    """
    memo: dict[int, Any] = {}
    for name, parameter in module.named_parameters():
        if isinstance(parameter, nn.parameter.UninitializedParameter):
            raise InputError(
                f"The lazy parameter {name!r} has no shape yet. Run one batch through the model."
            )
        value = parameter.detach()
        if own and name in own:
            value = torch.empty_like(value).copy_(own[name].detach())
        elif value.is_inference():
            value = value.clone()
        memo[id(parameter)] = nn.Parameter(value, parameter.requires_grad)
    for part in module.modules():
        # deepcopy fails on activations that are kept with their graph, and on compressed sparse tensors.
        for value in (*vars(part).values(), *part.buffers(recurse=False)):
            if isinstance(value, Tensor) and (not value.is_leaf or is_compressed(value)):
                memo[id(value)] = value.detach().clone()
    try:
        copied = copy.deepcopy(module, memo)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"dither works on a copy of the model, but copy.deepcopy failed on it: {error}"
        ) from error
    for part in copied.modules():
        # accelerate's mixed precision wraps forward on the instance, and may call the original module.
        if "_original_forward" in vars(part):
            vars(part)["forward"] = vars(part).pop("_original_forward")
        if type(part) is nn.Embedding and part.max_norm is not None:
            part.register_forward_hook(
                functools.partial(_within, part.max_norm, part.norm_type), prepend=True
            )
            part.max_norm = None
    return copied


def materialised(module: nn.Module, shape: Callable[[nn.Module], Any]) -> nn.Module:
    """The module itself unless it is lazy, and otherwise a copy that `shape` has given its shapes."""
    if not any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        return module
    # deepcopy fails on a lazy buffer.
    kind: Any = nn.UninitializedBuffer
    lazy = filter(nn.parameter.is_lazy, module.buffers())
    copied = copy.deepcopy(module, {id(one): kind(False, one.device, one.dtype) for one in lazy})
    modes = {part: part.training for part in copied.modules()}
    with torch.no_grad():
        shape(copied.eval())
    for part, mode in modes.items():
        part.training = mode
    return copied


def is_compressed(value: Tensor) -> bool:
    return value.layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def _within(max_norm: float, norm_type: float, _layer: nn.Module, _inputs: Any, vectors: Tensor) -> Tensor:
    """What an Embedding gives under `max_norm`, without writing to weights that others share."""
    return vectors * (max_norm / vectors.norm(norm_type, dim=-1, keepdim=True).clamp(min=max_norm))
