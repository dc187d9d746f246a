"""Recognises a dense network: linear layers, and activations that work on each unit alone."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

_aten = torch.ops.aten


class Activation(NamedTuple):
    # Its function in the compiled loop, with that one's constant. None under settings that the loop lacks.
    kernel: Callable[[Any], tuple[str, float] | None]
    calls: tuple[Any, ...]  # in a graph of torch.fx: functions, and the names of Tensor's methods
    operators: tuple[Any, ...] = ()  # on a tape, where they take their input and then the module's settings


ACTIVATIONS: dict[type[nn.Module], Activation] = {
    nn.ReLU: Activation(
        lambda _: ("leaky_relu", 0.0),
        (F.relu, torch.relu, torch.relu_, "relu", "relu_"),
        (_aten.relu.default, _aten.relu_.default),
    ),
    nn.LeakyReLU: Activation(
        lambda part: ("leaky_relu", part.negative_slope), (F.leaky_relu,), (_aten.leaky_relu.default,)
    ),
    nn.ELU: Activation(lambda part: ("elu", part.alpha), (F.elu,), (_aten.elu.default,)),
    nn.Tanh: Activation(lambda _: ("tanh", 0.0), (torch.tanh, "tanh"), (_aten.tanh.default,)),
    nn.Sigmoid: Activation(lambda _: ("sigmoid", 0.0), (torch.sigmoid, "sigmoid"), (_aten.sigmoid.default,)),
    nn.SiLU: Activation(lambda _: ("silu", 0.0), (F.silu,), (_aten.silu.default,)),
    nn.GELU: Activation(
        lambda part: ("gelu", 0.0) if part.approximate == "none" else None, (F.gelu,), (_aten.gelu.default,)
    ),
    nn.Softplus: Activation(
        lambda part: ("softplus", 0.0) if part.beta == 1 and part.threshold >= 20 else None,
        (F.softplus,),
        (_aten.softplus.default,),
    ),
}
ELEMENTWISE_CALLS = {
    *(call for one in ACTIVATIONS.values() for call in one.calls),
    *(torch.sin, torch.abs, torch.square, "sin", "abs", "square", "clone", "contiguous"),
    *(F.relu6, F.selu, F.celu, F.mish, F.softsign, F.logsigmoid, F.hardtanh, F.hardswish, F.hardsigmoid),
}
ACTIVATION_OPERATORS = {operator: kind for kind, one in ACTIVATIONS.items() for operator in one.operators}


class NotDense(Exception):
    """Says what keeps a module, or its fit, out of the compiled loop."""


class DenseLayer(NamedTuple):
    name: str
    linear: nn.Linear
    activation: nn.Module | None = None
    kernel: tuple[str, float] | None = None  # of the activation


def is_linear_layer(module: nn.Module) -> bool:
    """PyTorch Geometric has a class of its own."""
    kind = type(module)
    return isinstance(module, nn.Linear) or (kind.__name__, kind.__module__.split(".")[0]) == (
        "Linear",
        "torch_geometric",
    )


def as_dense(module: nn.Module) -> list[DenseLayer]:
    """Raises `NotDense` unless its classes alone show what it computes. Hooks are the caller's to check."""
    layers: list[DenseLayer] = []
    for name, part in _parts(module, ""):
        if (kind := type(part)) is nn.Linear:
            layers.append(DenseLayer(name, part))
        elif not (kernel := kind in ACTIVATIONS and ACTIVATIONS[kind].kernel(part)):
            raise NotDense(
                f"the model has a {kind.__name__}, which is not a Sequential, a Linear or a known activation"
            )
        elif not layers or layers[-1].activation:
            raise NotDense(f"its {kind.__name__} does not follow a Linear layer")
        else:
            layers[-1] = layers[-1]._replace(activation=part, kernel=kernel)
    if not layers or layers[-1].activation:
        raise NotDense("the model does not end in a Linear layer")
    return layers


def _parts(module: Any, name: str) -> Iterator[tuple[str, Any]]:
    if type(module) is nn.Sequential:
        # Not named_children(), which would list a shared activation only once.
        for own, part in module._modules.items():
            yield from _parts(part, f"{name}.{own}" if name else own)
    elif not (type(module) is nn.Identity or (type(module) is nn.Dropout and module.p == 0)):
        yield name, module
