"""A module that does only the trained part's work, on frozen features, under the model's own names."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dither._model import ACTIVATION_OPERATORS, Ref
from dither._training._frozen_backbone._head_graph import HeadGraph

_aten = torch.ops.aten


class Route(NamedTuple):
    """A graph, and which of the stored features it takes."""

    graph: HeadGraph
    features: list[int]


class HeadModule(nn.Module):
    def __init__(
        self, parameters: dict[str, nn.Parameter], layers: dict[str, nn.Module], routes: dict[str, Route]
    ) -> None:
        """`layers` own the buffers that the graphs update. They are never called."""
        super().__init__()
        self._routes = routes
        for name, value in (*layers.items(), *parameters.items()):
            *path, last = name.split(".")
            setattr(_descend(self, path, nn.Module), last, value)

    def forward(self, *features: Tensor, held_out: bool = False) -> Tensor:
        """Held-out rows have their own route, since they may be padded to another length."""
        route = self._routes["held_out" if held_out else "training" if self.training else "eval"]
        tensors: dict[str, Tensor] = dict([*self.named_parameters(), *self.named_buffers()])
        return route.graph.run(tensors, [features[index] for index in route.features])


def as_sequential(parameters: dict[str, nn.Parameter], routes: Sequence[Route]) -> nn.Module | None:
    """Ordinary layers, if every route is the same series of them. The compiled loop can train those."""
    found = [_layers(route) for route in routes]
    if not found[0] or any(other != found[0] for other in found):
        return None
    root, path, layers = nn.Sequential(), list[str](), list[nn.Module]()
    for position, (kind, name, settings) in enumerate(found[0]):
        if kind is nn.Linear:
            *path, last = name.split(".")
            outputs, inputs = parameters[f"{name}.weight"].shape
            layer: Any = nn.Linear(inputs, outputs, bias=False, device="meta")
            layer.weight, layer.bias = (
                parameters[f"{name}.weight"],
                parameters[f"{name}.bias"] if settings[0] else None,
            )
        else:
            last, layer = f"activation {position}", kind(*settings)
        _descend(root, path, nn.Sequential).add_module(last, layer)
        layers.append(layer)
    in_order = [part for part in root.modules() if type(part) is not nn.Sequential] == layers
    return root if in_order and dict(root.named_parameters()).keys() == parameters.keys() else None


def _layers(route: Route) -> list[tuple[type[nn.Module], str, list[Any]]]:
    """Each layer's kind, name and settings, for a Linear whether it has a bias. Empty for any other graph."""
    tape = route.graph.tape
    names: dict[Any, str] = {ref: name for name, ref in tape.inputs.items()}
    transposed: dict[Any, str] = {}
    layers: list[tuple[type[nn.Module], str, list[Any]]] = []
    value = route.graph.only_matrix() if route.features == [0] else None
    for step in tape.steps:
        if value is None or step.keywords:
            return []
        kind, numbers = ACTIVATION_OPERATORS.get(step.operator), list(step.arguments[1:])
        # SELU is the operator of ELU with a further number.
        if kind and step.arguments[0] == value and not (kind is nn.ELU and len(numbers) > 1):
            layers.append((kind, "", numbers))
            value = step.results[0]
            continue
        if not all(type(one) is Ref for one in step.arguments):
            return []
        if step.operator is _aten.t.default and names.get(step.arguments[0], "").endswith(".weight"):
            transposed[step.results[0]] = names[step.arguments[0]].removesuffix(".weight")
            continue
        if step.operator in (_aten.addmm.default, _aten.mm.default):
            *bias, rows, weight = step.arguments
            name = transposed.get(weight)
            if name is None or rows != value or any(names.get(one) != f"{name}.bias" for one in bias):
                return []
            layers.append((nn.Linear, name, [bool(bias)]))
        else:
            return []
        value = step.results[0]
    return layers if value == tape.output else []


def _descend(module: nn.Module, path: list[str], kind: type[nn.Module]) -> nn.Module:
    for name in path:
        if name not in module._modules:
            module.add_module(name, kind())
        module = module.get_submodule(name)
    return module
