"""Inputs that cannot be cut along their first axis: graphs, packed or time-first sequences, objects.

The model always gets them as they came. To take some rows is to pick those of its outputs.
"""

import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from dither._model._arguments import Arguments, take_rows
from dither.errors import InputError


@dataclass(frozen=True)
class Whole(Arguments):
    """`positional` has the `Arguments` of one or more calls, whose outputs follow one another."""

    sizes: tuple[int, ...] | None = None  # each call's rows of outputs, if targets have told
    picked: Tensor | None = None

    can_be_cut = False

    @classmethod
    def around(cls, x: Arguments, size: int | None = None) -> "Whole":
        if isinstance(x, Whole):
            return x
        return cls((replace(x, opens_objects=True),), {}, sizes=None if size is None else (size,))

    @staticmethod
    def join(parts: list[Any]) -> "Whole":
        sizes = tuple(size for part in parts for size in part.sizes)
        starts = itertools.accumulate((sum(part.sizes) for part in parts), initial=0)
        picked = torch.cat([start + part._places() for start, part in zip(starts, parts, strict=False)])
        return Whole(
            tuple(call for part in parts for call in part.positional), {}, sizes=sizes, picked=picked
        )

    def tensors(self) -> dict[str, Tensor]:
        calls = enumerate(self.positional)
        return {
            f"{name}{f' of batch {at}' * bool(at)}": v for at, x in calls for name, v in x.tensors().items()
        }

    @property
    def rows(self) -> int:
        if self.picked is not None:
            return len(self.picked)
        return super().rows if self.sizes is None else sum(self.sizes)

    @property
    def calls(self) -> list[Arguments]:
        return [Whole((x,), {}) for x in self.positional]

    def take(self, index: slice | Tensor) -> "Whole":
        """Calls that have none of these rows are left out."""
        if self.sizes is None:
            return self
        places, starts = take_rows(self._places(), index), [0, *itertools.accumulate(self.sizes)]
        owners = torch.bucketize(places, torch.tensor(starts[1:], device="cpu"), right=True)
        used = owners.unique().tolist() or [0]
        kept = [0, *itertools.accumulate(self.sizes[at] for at in used)]
        shifts = [starts[at] - kept[bisect.bisect_left(used, at)] for at in range(len(self.sizes))]
        return Whole(
            tuple(self.positional[at] for at in used),
            {},
            sizes=tuple(self.sizes[at] for at in used),
            picked=places - torch.tensor(shifts, device="cpu")[owners],
        )

    def result(self, model: nn.Module) -> Any:
        return self.positional[0].result(model)

    def call(self, model: nn.Module) -> Tensor:
        if self.sizes is None:
            return self.positional[0].call(model)
        parts = [
            _of_size(x, x.call(model), size) for x, size in zip(self.positional, self.sizes, strict=True)
        ]
        outputs = torch.cat(parts) if parts[1:] else parts[0]
        return outputs if self.picked is None else take_rows(outputs, self.picked)

    def _places(self) -> Tensor:
        return torch.arange(self.rows, device="cpu") if self.picked is None else self.picked

    def _map(self, function: Callable[[Any], Any], applies: Callable[[Any], bool]) -> "Whole":
        return replace(self, positional=tuple(x._map(function, applies) for x in self.positional))


def whole_by_its_form(x: Arguments) -> bool:
    """An edge list is never tried on a cut, since on a GPU an index out of range ends the process."""
    tensors, rows = x.tensors().values(), x.rows
    return x.opens_objects or any(
        one.ndim == 2 and 2 in one.shape and len(one) != rows and one.dtype in (torch.int32, torch.int64)
        for one in tensors
    )


def _of_size(x: Arguments, outputs: Tensor, size: int) -> Tensor:
    if outputs.shape[:1] == (size,):
        return outputs
    if size == 1:  # a model that ends in squeeze()
        return outputs[None]
    raise InputError(
        f"x has {x.rows} rows, but y has {size}, and the model's outputs have shape {tuple(outputs.shape)}. "
        "y needs one row for each row of the outputs."
    )
