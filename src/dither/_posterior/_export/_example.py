"""The graph's inputs, as an example shows them: their names, and the axes that may vary."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from dither import _checks
from dither._model import Arguments, Network, without_targets
from dither.errors import InputError

VariableAxes = Sequence[int] | Mapping[str, Sequence[int]]


class Example:
    """`names`, `tensors` and `axes` have an entry for each tensor among the `arguments`."""

    def __init__(self, example: Any, variable_axes: VariableAxes, network: Network) -> None:
        if isinstance(example, DataLoader | Dataset):
            raise InputError(
                f"example must be some rows of input, got a {type(example).__name__}. Give a batch."
            )
        arguments = without_targets(Arguments.of(example), network.module).checked().detach()
        if any(value.layout is not torch.strided for value in arguments.tensors().values()):
            raise InputError("A graph cannot take sparse inputs. Give an example made with to_dense().")
        rows = arguments.rows
        if not rows:
            raise InputError("example has no rows. Give at least one.")
        self.names = [_input_name(label) for label in arguments.tensors()]
        self.has_rows = [value.shape[:1] == (rows,) for value in arguments.tensors().values()]
        if rows == 1:  # torch would take a length of 1 for a constant
            arguments = arguments.take(torch.zeros(2, dtype=torch.int64))
        self.arguments = arguments.to(network.like.new_empty(0, device="cpu"))
        # One tensor given twice would be traced as one input, so each gets an identity of its own.
        self.tensors = [value.contiguous().detach() for value in self.arguments.tensors().values()]
        chosen = self._chosen(variable_axes)
        self.axes = [
            sorted({*chosen.get(name, ()), *([0] if has_rows else [])})
            for name, has_rows in zip(self.names, self.has_rows, strict=True)
        ]

    def holding(self, tensors: Iterable[Tensor]) -> Arguments:
        """Arguments of the example's form, with these tensors in place of its own."""
        supply = iter(tensors)
        return self.arguments._map(lambda _: next(supply), lambda value: isinstance(value, Tensor))

    def _chosen(self, variable_axes: Any) -> dict[str, list[int]]:
        shapes = {name: tuple(value.shape) for name, value in zip(self.names, self.tensors, strict=True)}
        if isinstance(variable_axes, Mapping):
            chosen = {
                _checks.one_of("An input in variable_axes", name, shapes): _axes(axes)
                for name, axes in variable_axes.items()
            }
        else:
            # The inputs with the most axes get them all, so that an axis which none has is refused below.
            most = max(map(len, shapes.values()))
            chosen = {
                name: [axis for axis in _axes(variable_axes) if axis < len(shape) or len(shape) == most]
                for name, shape in shapes.items()
            }
        for name, axes in chosen.items():
            for axis in axes:
                if axis >= len(shapes[name]) or shapes[name][axis] < 2:
                    raise InputError(
                        f"Axis {axis} of {name} can vary only if it has a length of 2 or more in the "
                        f"example, where {name} has shape {shapes[name]}."
                    )
        return chosen


def _axes(axes: Any) -> list[int]:
    listed = axes if isinstance(axes, Iterable) and not isinstance(axes, str) else [axes]
    return [_checks.count("An axis in variable_axes", axis, at_least=0) for axis in listed]


def _input_name(label: str) -> str:
    """x stays x, x[0] becomes x0, x['mask'] becomes mask, and x[0]['mask'] becomes x0_mask."""
    keys = re.findall(r"\['?(.*?)'?\]", label)
    return ("x" if not label.startswith("x['") else "") + "_".join(keys)
