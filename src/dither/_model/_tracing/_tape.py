"""The part of one forward pass that depends on the draw, as a list of torch operators to run again.

Everything else that the pass computed is a constant here. `_recording.py` makes tapes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


@dataclass(frozen=True, slots=True)
class Ref:
    """Stands for a value: an input, a constant or a step's result."""

    index: int


@dataclass
class Step:
    operator: Any
    arguments: list[Any]
    keywords: dict[str, Any]
    results: list[Ref | None]  # in the order of `tree_leaves`
    # What the model's Python code could see of the results, and so may have acted on.
    seen: list[Any] | None = None
    has_effect: bool = False
    is_random: bool = False
    with_grad: bool = True
    last_uses: list[Ref] = field(default_factory=list)

    def refs(self) -> list[Ref]:
        return [value for value in tree_leaves([self.arguments, self.keywords]) if type(value) is Ref]


class OtherPath(Exception):
    """With these values the model might have taken another path."""


class Tape:
    def __init__(
        self, steps: list[Step], inputs: dict[str, Ref], constants: dict[Ref, Tensor], output: Ref
    ) -> None:
        """Keeps only what the output needs."""
        needed, kept = {output}, []
        for step in reversed(steps):
            if step.has_effect or step.seen is not None or not needed.isdisjoint(step.results):
                step.results = [ref if ref in needed else None for ref in step.results]
                step.last_uses = [ref for ref in dict.fromkeys(step.refs()) if ref not in needed]
                needed.update(step.last_uses)
                kept.append(step)
        self.steps, self.output = kept[::-1], output
        self.inputs = {name: ref for name, ref in inputs.items() if ref in needed}
        self.constants = {ref: value for ref, value in constants.items() if ref in needed}

    def play(self, inputs: Mapping[str, Tensor], given: Mapping[Ref, Any] | None = None) -> Tensor:
        """The output for other inputs. `given` replaces the constants."""
        values: dict[int, Any] = {
            ref.index: value for ref, value in (self.constants if given is None else given).items()
        }
        values.update((ref.index, inputs[name]) for name, ref in self.inputs.items())
        # The casts of autocast are on the tape already.
        with torch._C._DisableAutocast():
            for step in self.steps:
                keywords = {name: _filled(value, values) for name, value in step.keywords.items()}
                results = tree_leaves(step.operator(*_filled(step.arguments, values), **keywords))
                if step.seen is not None and step.seen != visible(results):
                    raise OtherPath
                for ref, result in zip(step.results, results, strict=True):
                    if ref is not None:
                        values[ref.index] = result
                for ref in step.last_uses:
                    del values[ref.index]
        return values[self.output.index]


def _filled(value: Any, values: dict[int, Any]) -> Any:
    if type(value) is Ref:
        return values[value.index]
    return [_filled(item, values) for item in value] if type(value) is list else value


def visible(results: list[Any]) -> list[Any]:
    return [result.shape if isinstance(result, Tensor) else result for result in results]
