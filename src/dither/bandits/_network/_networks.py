"""The agent's own network, and the default prior and temperature.

The constants were chosen by regret. A saved agent is rebuilt from them, so one that changes must be saved.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dither import priors
from dither._distributed import inner_module
from dither._model import copy_sharing_parameters
from dither.errors import InputError

_WIDTH = 64
# A gain is a weight's std times the root of its layer's inputs.
_INIT_GAIN, _FULL_GAIN, _LEAST_GAIN = 0.65, 1.4, 0.8
_BIAS_STD = 0.5
# Nearer to linear, a network cannot tell a rare kind of context from its neighbours.
_MOST_LEAK = 0.2


def _sparseness(num_features: int) -> float:
    """From 0 to 1. With many features each context is far from the others, so a network that is free to
    bend fits their noise. With few, what is left unfitted is more often the reward's own shape."""
    return num_features / (num_features + _WIDTH)


def default_temperature(num_features: int) -> float:
    """A network's own posterior explores far more than pays."""
    return 0.1 + 0.3 * _sparseness(num_features)


def default_leak(num_features: int) -> float:
    """The network bends less where there are many features."""
    return min(_sparseness(num_features), _MOST_LEAK)


def saved_leak(state: dict[str, Any], num_features: int) -> float:
    """Version 0.1.0 saved none, and had an unbounded one."""
    return float(state.get("leak", _sparseness(num_features)))


def default_network(num_features: int, num_actions: int, leak: float, rng: np.random.Generator) -> nn.Module:
    """One hidden layer."""
    hidden, last = (_layer(*shape, rng) for shape in ((num_features, _WIDTH), (_WIDTH, num_actions)))
    return nn.Sequential(hidden, nn.LeakyReLU(leak), last)


def own_copy(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, got a {type(model).__name__}.")
    model = inner_module(model)
    if any(isinstance(part, torch.jit.ScriptModule) for part in model.modules()):
        raise InputError("An agent cannot train a TorchScript module. Pass the one that it was made from.")
    # Not named_parameters() alone: under a Bayes by Backprop optimizer those may hold a draw.
    return copy_sharing_parameters(model, dict(model.named_parameters()) | model.state_dict())


def prior_groups(module: nn.Module, num_features: int, *, centered: bool) -> list[dict[str, Any]]:
    """A normal prior for each trained tensor. `centered` puts it around the present weights."""
    gain = max(_FULL_GAIN - 0.9 * _sparseness(num_features), _LEAST_GAIN)
    return [
        {
            "params": [tensor],
            "prior": priors.Normal(_std(tensor, gain), center="current" if centered else None),
        }
        for tensor in module.parameters()
        if tensor.requires_grad
    ]


def _layer(inputs: int, outputs: int, rng: np.random.Generator) -> nn.Linear:
    # torch's own initialisation would draw on its global generator.
    layer = nn.Linear(inputs, outputs, device="meta")
    for name, like in list(layer.named_parameters()):
        values = rng.normal(0, _INIT_GAIN * _std(like, 1.0), like.shape)
        setattr(layer, name, nn.Parameter(torch.tensor(values, dtype=torch.float32, device="cpu")))
    return layer


def _std(tensor: Tensor, gain: float) -> float:
    return gain / math.sqrt(max(math.prod(tensor.shape[1:]), 1)) if tensor.ndim > 1 else _BIAS_STD
