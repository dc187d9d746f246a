"""One draw as a module to trace, and the values that differ from one draw to the next."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from dither._model import Values
from dither._posterior._export._example import Example
from dither._posterior._export._summaries import Summary
from dither.errors import InputError


class OneDraw(nn.Module):
    """Its tensors have the names that a posterior's values have: "model.<name>" and "likelihood.<name>"."""

    def __init__(self, model: nn.Module, likelihood: Any, example: Example, summary: Summary) -> None:
        super().__init__()
        self.model, self.likelihood = model, likelihood
        # Held as functions, so that tracing does not take their tensors for this module's.
        self._arguments, self._terms = example.holding, summary.terms

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        # Copies, for a model that writes to its input, and for a caller whose input has other strides.
        arguments = self._arguments(value.clone(memory_format=torch.contiguous_format) for value in tensors)
        return self._terms(arguments.call(self.model), self.likelihood)


def stack_draws(one_draw: OneDraw, draws: Iterable[Values], count: int, most_bytes: int | None) -> Values:
    """Puts the first draw in the module, and gives the values that vary, with the draws on a first axis."""
    own: Values = dict([*one_draw.named_parameters(), *one_draw.named_buffers()])
    stacks: Values = {}
    for index, draw in enumerate(draws):
        values = {name: value.to("cpu", own[name].dtype) for name, value in draw.items() if name in own}
        if not index:
            for name, tensor in own.items():
                tensor.data = _compact(values[name].clone() if name in values else tensor.data.cpu())
        new = [name for name in values if name not in stacks and not torch.equal(values[name], own[name])]
        if most_bytes is not None and (new or not index):
            _check_size(own, {*stacks, *new}, count, most_bytes)
        stacks |= {name: own[name].expand(count, *own[name].shape).contiguous() for name in new}
        for name, stack in stacks.items():
            stack[index] = values[name]
    # A tracer may know a tied weight by any of its names.
    by_identity = {id(own[name]): stack for name, stack in stacks.items()}
    named = one_draw.named_parameters(remove_duplicate=False), one_draw.named_buffers(remove_duplicate=False)
    return {name: by_identity[id(one)] for part in named for name, one in part if id(one) in by_identity}


def _compact(value: Tensor) -> Tensor:
    """With the strides of a slice of a stack. A view of more memory would take all of it into the file."""
    whole = value.is_contiguous() and value.untyped_storage().nbytes() == value.nbytes
    return value if whole else value.clone(memory_format=torch.contiguous_format)


def _check_size(own: Values, varying: set[str], count: int, most_bytes: int) -> None:
    each = sum(own[name].nbytes for name in varying)
    shared = sum(value.nbytes for value in own.values()) - each
    if shared + count * each > most_bytes:
        fitting = (most_bytes - shared) // each if each else 0
        fewer = f"Use at most {fitting} draws, or export" if fitting > 0 else "Export"
        raise InputError(
            f"The weights take {(shared + count * each) / 1e9:.1f} GB with draws={count}, and an ONNX file "
            f"holds at most 2 GB. {fewer} to .pt2."
        )
