"""Brings many tensors to the host in a few transfers, since each one makes it wait for the device."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

# Bounds the memory that joining them takes on the device.
_MOST_AT_ONCE = 2**25

Item = TypeVar("Item", Tensor, Tensor | None)


def is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def to_host(tensors: Sequence[Item]) -> list[Item]:
    """For reading only. A tensor that is there already stays itself, as do a sparse one and None."""
    moved = list(tensors)
    alike: dict[object, dict[int, Tensor]] = defaultdict(dict)
    sizes: dict[object, int] = defaultdict(int)
    for index, tensor in enumerate(tensors):
        if tensor is not None and not is_on_host(tensor) and tensor.layout == torch.strided:
            kind = tensor.device, tensor.dtype
            sizes[kind] += tensor.numel()
            alike[kind, sizes[kind] // _MOST_AT_ONCE][index] = tensor.detach()
    for group in alike.values():
        joined = torch.cat([tensor.reshape(-1) for tensor in group.values()]).cpu()
        parts = joined.split([tensor.numel() for tensor in group.values()])
        for (index, tensor), part in zip(group.items(), parts, strict=True):
            moved[index] = part.view(tensor.shape)
    return moved
