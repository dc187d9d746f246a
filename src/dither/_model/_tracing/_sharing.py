"""Runs many draws on a batch, and only once whatever is the same for all of them."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dither._model._arguments import Arguments, Values
from dither._model._tracing._recording import record
from dither._model._tracing._tape import OtherPath, Tape


def varying_names(tensors: Values, draws: Iterable[Values]) -> set[str]:
    """The module's tensors that change from draw to draw, or none if there is nothing worth sharing."""
    if isinstance(draws, Iterator):
        return set()
    # From two passes over the draws, since a draw may overwrite the one before it.
    first, second = next(iter(draws)), next(itertools.islice(draws, 1, None), None)
    if second is None:
        return set()
    varying = {
        name
        for name, tensor in tensors.items()
        if first.get(name) is not second.get(name)
        and (isinstance(tensor, nn.Parameter) or not _same(first.get(name), second.get(name)))
    }
    steady = [tensor for name, tensor in tensors.items() if name not in varying]
    has_frozen_part = any(isinstance(tensor, nn.Parameter) for tensor in steady) or sum(
        tensor.numel() for tensor in steady
    ) > sum(tensors[name].numel() for name in varying)
    dense = all(tensors[name].layout == torch.strided for name in varying)
    return varying if has_frozen_part and dense else set()


class SharedPasses:
    """The first draw is an ordinary pass that leaves a tape. The others replay it where that is exact."""

    def __init__(
        self, module: nn.Module, tensors: Values, varying: set[str], load: Callable[[Values], None]
    ) -> None:
        """`load` puts a draw into the module's `tensors`."""
        self._module, self._tensors, self._varying, self._load = module, tensors, varying, load
        self._checked = False

    def outputs(self, draws: Iterable[Values], batch: Arguments) -> Iterator[Tensor]:
        tape, steady, needs_checking = None, Values(), False
        output: Any
        for values in draws:
            if self._varying and (tape is None or not self._agrees(values, steady)):
                tape = None  # frees the last one's constants
                steady = {name: value for name, value in values.items() if self._is_steady(name)}
                output, tape, needs_checking = self._record(values, batch)
            elif tape is None or (replayed := self._replay(tape, values)) is None:
                output = self._plain(values, batch)
            elif needs_checking and not self._checked:
                output, self._checked = self._plain(values, batch), True
                if not torch.equal(output, replayed):
                    tape, self._varying = None, set()
            else:
                output = replayed
            yield output
            output = replayed = None  # they may be large

    def _is_steady(self, name: str) -> bool:
        return name in self._tensors and name not in self._varying

    def _agrees(self, values: Values, steady: Values) -> bool:
        """Another chain may have other point estimates, or its own copies of the same buffers."""
        for name, value in values.items():
            if value is not steady.get(name) and self._is_steady(name):
                if not _same(value, steady.get(name)):
                    return False
                steady[name] = value
        return self._varying <= values.keys()

    def _plain(self, values: Values, batch: Arguments) -> Tensor:
        self._load(values)
        return batch.copy().call(self._module).clone()

    def _record(self, values: Values, batch: Arguments) -> tuple[Tensor, Tape | None, bool]:
        self._load(values)
        varying = {name: self._tensors[name] for name in self._varying}
        for tensor in varying.values():
            tensor.data = tensor.clone()
        try:
            output, tape, _, needs_checking = record(self._module, batch.copy(), varying)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # A fault of the model's own is raised again by the plain pass.
            self._varying = set()
            return self._plain(values, batch), None, False
        if tape is None:
            self._varying = set()
        return output.clone(), tape, needs_checking

    def _replay(self, tape: Tape, values: Values) -> Tensor | None:
        try:
            inputs = {name: _laid_out_as(self._tensors[name], values[name]) for name in tape.inputs}
            return tape.play(inputs).clone()  # it may be a view of a draw that the next one overwrites
        except (OtherPath, RuntimeError, IndexError):
            return None


def _laid_out_as(tensor: Tensor, value: Tensor) -> Tensor:
    """A buffer is always copied, since a tape may write to it."""
    layouts = {(one.dtype, one.device, one.stride(), one.storage_offset()) for one in (tensor, value)}
    if isinstance(tensor, nn.Parameter) and len(layouts) == 1:
        return value
    return torch.empty_like(tensor).copy_(value)


def _same(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None or one.layout != torch.strided:
        return one is other
    return one.device == other.device and torch.equal(one, other)
