"""Tells trained weights from an initialiser's, without any data."""

import math

import torch
from torch import Tensor

from dither._model._arguments import Values

_CORNER = 256


def up_to_last_learned(tensors: Values) -> list[str]:
    """Their names, up to the last layer that no initialiser would have made, as under a new head."""
    layers = [name.rpartition(".")[0] for name in tensors]
    for name in reversed(tensors):
        if has_structure(tensors[name]) or _is_a_moved_bias(name, tensors):
            return list(tensors)[: len(layers) - layers[::-1].index(name.rpartition(".")[0])]
    return []


def has_structure(weight: Tensor) -> bool:
    """Independent entries give a largest singular value of about std·(√rows + √columns)."""
    if weight.ndim < 2 or weight.numel() < 2:
        return False
    corner = weight.detach().flatten(1)[:_CORNER, :_CORNER].cpu().double().nan_to_num()
    edge = corner.std() * (sum(map(math.sqrt, corner.shape)) + 2)
    return bool(torch.linalg.matrix_norm(corner - corner.mean(), 2) > 1.1 * edge > 0)


def _is_a_moved_bias(name: str, tensors: Values) -> bool:
    """Initialisers leave a bias constant or as torch drew it, within ±1/√(fan-in)."""
    weight, bias = tensors.get(name.removesuffix("bias") + "weight"), tensors[name]
    if weight is None or weight.ndim < 2 or bias.shape != weight.shape[:1]:
        return False
    return len(bias.unique()) > 2 and bool(bias.abs().max() * math.sqrt(weight[0].numel()) > 1.01)
