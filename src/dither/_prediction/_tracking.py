"""Tells tensors that autograd or a torch.func transform follows from plain ones.

Inside a transform every new tensor is a wrapper, with no memory of its own, that must not outlive it. So
draws, and whatever else a posterior keeps, are made outside.
"""

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch import pyfunctorch
from torch.autograd import forward_ad

outside_transforms = pyfunctorch.temporarily_clear_interpreter_stack


def is_tracked(value: Tensor) -> bool:
    if _functorch.is_functorch_wrapped_tensor(value) or (value.requires_grad and torch.is_grad_enabled()):
        return True
    return forward_ad.unpack_dual(value).tangent is not None


def is_mapped(value: Tensor) -> bool:
    """Whether it stands for several tensors, under vmap."""
    return torch.func.debug_unwrap(value).ndim != value.ndim


def plain(value: Tensor) -> Tensor:
    """Its values alone. Under vmap, those of the first tensor that it stands for."""
    with outside_transforms():
        axes = []
        while _functorch.is_functorch_wrapped_tensor(value):
            if _functorch.is_batchedtensor(value):
                axes.append(_functorch.maybe_get_bdim(value))
            value = _functorch.get_unwrapped(value)
        for axis in reversed(axes):
            value = value.select(axis, 0)
        return value.detach()
