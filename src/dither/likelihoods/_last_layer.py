"""Reads from autograd's graph which axis of a network's outputs holds the units of its last layer.

Only the graph shows that for modules and function calls alike, and through whatever rearranges the result.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor

_PRODUCTS = ("Addmm", "Mm", "Bmm", "Embedding")
_RESHAPES = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze")


class UnitAxis(NamedTuple):
    axis: int | None = None
    are_channels: bool = False  # of a convolution
    squeezed: bool = False  # there was one unit, and its axis is gone


def units_of(outputs: Tensor) -> UnitAxis:
    """There is no axis without a graph, or if a reshape has split the units or merged them with others."""
    node, shape, path = outputs.grad_fn, tuple(outputs.shape), []
    while node is not None and (units := _made_by(node, shape)) is None:
        parent, before = _main_input(node)
        path.append((node, before, shape))
        node, shape = parent, before
    if node is None or units is None:
        return UnitAxis()
    for step in reversed(path):
        units = _carried(units, *step)
    return units if units.axis != 0 else UnitAxis()


def _made_by(node: Any, shape: tuple[int, ...]) -> UnitAxis | None:
    name = node.name()
    if name.startswith("Convolution"):
        return UnitAxis(1, are_channels=True)
    if name.startswith("LogSoftmaxBackward"):
        return UnitAxis(_axis(node._saved_dim, shape))
    return UnitAxis(len(shape) - 1) if name.startswith(_PRODUCTS) else None


def _main_input(node: Any) -> tuple[Any, tuple[int, ...]]:
    """The largest, as against a bias or a temperature, and of those the latest."""
    inputs = [
        (parent, tuple(parent._input_metadata[index].shape))
        for parent, index in node.next_functions
        if parent is not None and parent.next_functions and not parent._input_metadata[index].is_nested_tensor
    ]
    return max(inputs, key=lambda one: (math.prod(one[1]), one[0]._sequence_nr()), default=(None, ()))


def _carried(units: UnitAxis, node: Any, before: tuple[int, ...], after: tuple[int, ...]) -> UnitAxis:
    name, axis = node.name(), units.axis
    if axis is None:
        return units if len(before) == len(after) else UnitAxis()
    if name.startswith("PermuteBackward"):
        return units._replace(axis=[_axis(dim, after) for dim in node._saved_dims].index(axis))
    if name.startswith(("TransposeBackward", "TBackward")):
        one, other = (_axis(getattr(node, f"_saved_dim{end}", -end), after) for end in (0, 1))
        return units._replace(axis={one: other, other: one}.get(axis, axis))
    if before[axis] == 1 and after == before[:axis] + before[axis + 1 :]:
        return units._replace(axis=None, squeezed=True)
    if before != after and name.startswith(_RESHAPES):
        place = before[axis], math.prod(before[axis + 1 :])
        kept = (at for at in range(1, len(after)) if (after[at], math.prod(after[at + 1 :])) == place)
        return units._replace(axis=next(kept, None))
    stacked_last = name.startswith("Stack") and _axis(node._saved_dim, after) == len(before)
    if axis == len(before) - 1 and after[-1:] == before[-1:] and not stacked_last:
        return units._replace(axis=len(after) - 1)
    # Several heads that are stacked make a new axis, which may as well be that of the classes.
    stacked = len(before) != len(after) or any(
        old == 1 < new and at != axis for at, (old, new) in enumerate(zip(before, after, strict=True))
    )
    return UnitAxis() if stacked else units


def _axis(saved: int, shape: tuple[int, ...]) -> int:
    """Autograd gives a negative axis as an unsigned number."""
    return (saved - 2**64 if saved >= 2**63 else saved) % max(len(shape), 1)
