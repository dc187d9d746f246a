"""A model's forward arguments, given as a tensor, a tuple or a dict, and its outputs."""

import copy
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from dither import _checks
from dither.errors import DitherError, InputError

Values = dict[str, Tensor]  # by name


@dataclass(frozen=True)
class Arguments:
    positional: tuple[Any, ...]
    named: dict[str, Any]

    @classmethod
    def of(cls, x: Any) -> "Arguments":
        if isinstance(x, Mapping):
            named = dict(x)
            # Lists are what a tokenizer gives without return_tensors. Beside a tensor, one may be a setting.
            if not any(hasattr(value, "__array__") for value in named.values()):
                named |= {name: _from_lists(name, v) for name, v in named.items() if is_numbers(v)}
            arguments = cls((), named)
        elif isinstance(x, tuple) or (isinstance(x, list) and any(isinstance(v, Tensor) for v in x)):
            arguments = cls(tuple(x), {})
        else:
            arguments = cls((_checks.tensor("x", x),), {})
        arguments = arguments._map(
            lambda value: _checks.tensor("x", value), lambda v: hasattr(v, "__array__")
        )
        if not any(value.ndim for value in arguments.tensors().values()):
            raise InputError(f"x must hold a tensor with one row for each input, got {x!r}.")
        return arguments

    @staticmethod
    def join(parts: list["Arguments"]) -> "Arguments":
        """The rows of arguments that have the same form, one after another."""
        columns, rows = zip(*(part.tensors().values() for part in parts), strict=True), parts[0].rows
        joined = (torch.cat(column) if column[0].shape[:1] == (rows,) else column[0] for column in columns)
        return parts[0]._map(lambda _: next(joined), lambda value: isinstance(value, Tensor))

    def tensors(self) -> dict[str, Tensor]:
        """Under the names that errors call them by."""
        if len(self.positional) == 1 and not self.named:
            return dict(_tensors_in(self.positional[0], "x"))
        return dict([*_tensors_in(self.positional, "x"), *_tensors_in(self.named, "x")])

    @property
    def rows(self) -> int:
        return next(len(value) for value in self.tensors().values() if value.ndim)

    def checked(self) -> "Arguments":
        for name, value in self.tensors().items():
            # An additive attention mask holds -inf on purpose.
            _checks.finite(
                name, value.clamp(min=0) if "mask" in name and value.is_floating_point() else value
            )
        return self

    def take(self, index: slice | Tensor) -> "Arguments":
        """These rows of every tensor that has a row for each input. Other arguments pass whole."""
        rows = self.rows
        return self._map(
            lambda value: take_rows(value, index), lambda v: isinstance(v, Tensor) and v.shape[:1] == (rows,)
        )

    def to(self, like: Tensor) -> "Arguments":
        return self._map(lambda value: cast(value, like), lambda value: isinstance(value, Tensor))

    def copy(self) -> "Arguments":
        """For a model that may write to its input, as ReLU(inplace=True) does."""
        return self._map(Tensor.clone, lambda value: isinstance(value, Tensor))

    def detach(self) -> "Arguments":
        return self._map(Tensor.detach, lambda value: isinstance(value, Tensor) and value.requires_grad)

    def call(self, model: nn.Module) -> Tensor:
        """The model's output tensor. A structured output gives its `logits`."""
        try:
            result = model(*self.positional, **self.named)
        except (RuntimeError, IndexError) as error:
            if isinstance(error, DitherError | torch.OutOfMemoryError):
                raise
            shapes = ", ".join(f"{name} {tuple(v.shape)} {v.dtype}" for name, v in self.tensors().items())
            raise _ForwardError(f"The model failed on inputs of shape {shapes}: {error}") from error
        outputs = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", result)
        # A Hugging Face model with return_dict=False. Given labels, it puts a loss before the logits.
        if type(result) is tuple and hasattr(model, "config"):
            outputs = next(iter(result[self.named.get("labels") is not None :]), None)
        if not isinstance(outputs, Tensor):
            fields = f" of {list(result)}" if isinstance(result, Mapping) else ""
            raise InputError(
                f"The model returned a {type(result).__name__}{fields}. It must return a tensor, or "
                "something with `logits`; wrap it in a module that picks the output."
            )
        return outputs

    def _map(self, function: Callable[[Any], Any], applies: Callable[[Any], bool]) -> "Arguments":
        def visit(value: Any) -> Any:
            if applies(value):
                return function(value)
            if type(value) is dict:
                return {name: visit(item) for name, item in value.items()}
            if isinstance(value, UserDict):  # such as a tokenizer's BatchEncoding
                value = copy.copy(value)
                value.data = visit(value.data)
            return type(value)(map(visit, value)) if type(value) in (tuple, list) else value

        return Arguments(visit(self.positional), visit(self.named))


def _tensors_in(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, UserDict):
        yield from _tensors_in(value.data, name)
    elif type(value) in (dict, tuple, list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_in(item, f"{name}[{key!r}]")


def is_numbers(value: Any) -> bool:
    """A list of numbers, or of such lists."""
    return isinstance(value, list) and bool(value) and (isinstance(value[0], Real) or is_numbers(value[0]))


def _from_lists(name: str, rows: list[Any]) -> Tensor:
    if len(lengths := {len(row) for row in rows if isinstance(row, list)}) > 1:
        raise InputError(
            f"The rows of x[{name!r}] have from {min(lengths)} to {max(lengths)} entries. Pad them to one "
            "length, as a tokenizer does with padding=True."
        )
    return _checks.tensor(f"x[{name!r}]", rows)


class _ForwardError(InputError, RuntimeError):
    """Still a RuntimeError, for callers that catch what their model raises."""


def take_rows(values: Tensor, index: slice | Tensor) -> Tensor:
    return values[index] if isinstance(index, slice) else values.index_select(0, index.to(values.device))


def cast(value: Tensor, like: Tensor) -> Tensor:
    return value.to(like.device, like.dtype if value.is_floating_point() else value.dtype)


Batch = tuple[Arguments, Tensor]


def checked_batch(x: Any, y: Any) -> Batch:
    arguments, targets = Arguments.of(x).checked(), _checks.finite("y", _checks.tensor("y", y)).detach()
    if targets.shape[:1] != (arguments.rows,):
        raise InputError(f"x has {arguments.rows} rows, but y has shape {tuple(targets.shape)}.")
    # Features that still carry a graph would send gradients into the module that made them.
    return arguments.detach(), targets


def spread_rows(rows: int, most: int) -> Tensor:
    """At most so many row numbers, evenly spaced."""
    return torch.linspace(0, rows - 1, min(rows, most), dtype=torch.float64).long()
