"""Keeps an embedding's `padding_idx` row as it is. It gets no gradient, so the rules would give it noise.

During a step a free row takes its place, and moves like any weight that the data says nothing about.
Such a weight integrates out of the posterior, so learned scales, tuning and readings need no special case.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

FREE_ROW = "stand_in"  # its key in the tensor's state

# An axis of a parameter, and a position along it.
Place = tuple[int, int]


def padding_places(model: nn.Module) -> dict[int, list[Place]]:
    """By the id of the parameter."""
    places = defaultdict(list)
    for module in model.modules():
        for parameter, place in _places(module):
            places[id(parameter)].append(place)
    return dict(places)


def padding_mask(shape: torch.Size, places: list[Place]) -> Tensor:
    mask = torch.zeros(shape, dtype=torch.bool, device="cpu")
    for axis, position in places:
        mask.select(axis, position).fill_(True)
    return mask


class Padding:
    def __init__(self, mask: Tensor, state: dict[str, Any]) -> None:
        """`mask` has the form of the parameter's `weights()`, and `state` is the parameter's."""
        self._index, self._state = mask.nonzero(as_tuple=True), state
        self._freed: tuple[Tensor, Tensor] | None = None  # the weights, and the row's own values
        self._drawn: Tensor | None = None  # the free row's part of Bayes by Backprop's draw

    def take(self, values: Tensor) -> Tensor:
        return values.data[self._index_on(values)]

    def put(self, values: Tensor, row: Tensor | float) -> None:
        """Unseen by autograd."""
        values.data[self._index_on(values)] = row.to(values) if isinstance(row, Tensor) else row

    def free(self, weights: Tensor) -> None:
        """Until `pin`. Where the state has a mean, `weights` are a draw around it."""
        if self._freed is not None:
            return
        center = self._state.get("mean", weights)
        self._freed = weights, self.take(center)
        if FREE_ROW in self._state:
            self.put(center, self._state[FREE_ROW])
        if self._drawn is not None:
            self.put(weights, self._drawn)

    def pin(self) -> None:
        if self._freed is None:
            return
        (weights, own), self._freed = self._freed, None
        center = self._state.get("mean", weights)
        self._state[FREE_ROW] = self.take(center)
        self.put(center, own)
        if center is not weights:
            self._drawn = self.take(weights)
            self.put(weights, own)

    def _index_on(self, values: Tensor) -> tuple[Tensor, ...]:
        if self._index[0].device != values.device:
            self._index = tuple(part.to(values.device) for part in self._index)
        return self._index


def _places(module: nn.Module) -> Iterator[tuple[Tensor, Place]]:
    """By attributes and not by class, since many embeddings call `F.embedding` from a module of their own."""
    # peft's adapter looks its tokens up in the transpose of a matrix, with the base layer's padding_idx.
    adapters = getattr(module, "lora_embedding_A", None)
    base = getattr(module, "base_layer", module) if adapters else module
    position: Any = getattr(base, "padding_idx", None)
    if not hasattr(position, "__index__"):
        return
    tables = adapters.values() if adapters else [module._parameters.get("weight")]
    axis, position = int(bool(adapters)), int(position)
    for table in tables:
        if table is not None and table.ndim == 2 and -table.shape[axis] <= position < table.shape[axis]:
            yield table, (axis, position)
