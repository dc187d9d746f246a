"""A tape made general: it takes any number of rows, and their frozen features as its input.

It is found from two recordings with different numbers of rows, and then held to every further one.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from dither._model import Ref, Tape

# Features of the same row in two batches differ by rounding, which on a GPU may be TF32's.
_ROUNDING = 2e-3
_MIXES_ROWS = "its frozen part does not treat each row on its own"
_CHANGES = "what follows its frozen part changes from batch to batch"


class Inseparable(Exception):
    """Says why a model's frozen part must run at every step."""


class Probe(NamedTuple):
    tape: Tape
    rows: Tensor  # their numbers among the larger probe's


class _PerRow(NamedTuple):
    """A constant whose `axis` runs over the rows, with `shape[0]` entries for each."""

    axis: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def by_row(self, value: Tensor, rows: int) -> Tensor:
        moved = value.movedim(self.axis, 0) if value.ndim == len(self.shape) else None
        if moved is None or moved.shape != (rows * self.shape[0], *self.shape[1:]):
            raise Inseparable("its features have another shape in each batch")
        return moved if self.shape[0] == 1 else moved.unflatten(0, (rows, -1))

    def as_recorded(self, features: Tensor) -> Tensor:
        flat = features if self.shape[0] == 1 else features.flatten(0, 1)
        return (flat.movedim(0, self.axis).contiguous() if self.axis else flat).to(self.dtype)


class HeadGraph:
    def __init__(self, large: Probe, small: Probe) -> None:
        tape, many, few = large.tape, len(large.rows), len(small.rows)
        if any(step.seen is not None for step in tape.steps):
            raise Inseparable("its Python code reads values that depend on the trained weights")
        if not all(step.with_grad for step in tape.steps):
            raise Inseparable("its trained part has a backward pass of its own, or turns gradients off")
        (self._form, refs), (other_form, other_refs) = _form(tape), _form(small.tape)
        if len(self._form) != len(other_form):
            raise Inseparable(_CHANGES)

        # Whole numbers that differ are sizes, such as those of a view: position -> (per row, besides).
        self._sizes: dict[int, tuple[int, int]] = {}
        for position, (one, other) in enumerate(zip(self._form, other_form, strict=True)):
            if type(one) is type(other) is int and one != other:
                slope = (one - other) // (many - few)
                self._sizes[position] = slope, one - slope * many
        self._refs, self._per_row = refs, dict[Ref, _PerRow]()
        self._shared, self._counting = dict[Ref, Tensor](), dict[Ref, Tensor]()
        for ref, other_ref in zip(refs, other_refs, strict=False):
            self._classify(ref, tape.constants[ref], small.tape.constants[other_ref], many, few)
        for one, other in zip(self.features(tape, many), self.features(small.tape, few), strict=True):
            if not is_close(one[small.rows], other):
                raise Inseparable(_MIXES_ROWS)
        self.tape = self._with_sizes_as_refs(tape)

    def features(self, tape: Tape, rows: int) -> list[Tensor]:
        """Those of another batch, with its rows first, if the rest of its tape is this graph's."""
        form, refs = _form(tape)
        expected = list(self._form)
        for position, (slope, offset) in self._sizes.items():
            expected[position] = slope * rows + offset
        if form != expected:
            raise Inseparable(_CHANGES)
        found = {own: tape.constants[ref] for own, ref in zip(self._refs, refs, strict=True)}
        if not all(is_close(found[ref], value) for ref, value in self._derived(rows).items()):
            raise Inseparable(_MIXES_ROWS)
        return [layout.by_row(found[ref], rows) for ref, layout in self._per_row.items()]

    def run(self, inputs: Mapping[str, Tensor], features: Sequence[Tensor]) -> Tensor:
        rows = len(features[0])
        given: dict[Ref, Any] = self._derived(rows)
        for (ref, layout), values in zip(self._per_row.items(), features, strict=True):
            given[ref] = layout.as_recorded(values)
        given |= {Ref(-1 - at): slope * rows + offset for at, (slope, offset) in self._sizes.items()}
        return self.tape.play(inputs, given)

    def only_matrix(self) -> Ref | None:
        """The features' Ref, if they are one matrix that the steps take as it is stored."""
        layouts = [(one.axis, one.shape[0], len(one.shape)) for one in self._per_row.values()]
        return next(iter(self._per_row)) if layouts == [(0, 1, 2)] else None

    def __deepcopy__(self, memo: dict[int, Any]) -> "HeadGraph":
        return self  # it never changes, and it may hold frozen weights

    def _derived(self, rows: int) -> dict[Ref, Tensor]:
        return self._shared | {ref: torch.arange(rows).to(like) for ref, like in self._counting.items()}

    def _classify(self, ref: Ref, one: Tensor, other: Tensor, many: int, few: int) -> None:
        if one.shape == other.shape:
            self._shared[ref] = one
            return
        axes = [
            axis
            for axis, sizes in enumerate(zip(one.shape, other.shape, strict=False))
            if len(set(sizes)) > 1
        ]
        if len(axes) != 1 or one.layout != torch.strided:
            raise Inseparable(_MIXES_ROWS)
        if one.ndim == 1 and one.tolist() == list(range(many)):
            self._counting[ref] = one  # as in logits[torch.arange(rows), last_token]
        else:
            first, *rest = one.movedim(axes[0], 0).shape
            self._per_row[ref] = _PerRow(axes[0], (first // many, *rest), one.dtype)

    def _with_sizes_as_refs(self, tape: Tape) -> Tape:
        positions = itertools.count()

        def general(value: Any) -> Any:
            position = next(positions)
            return Ref(-1 - position) if position in self._sizes else value

        steps = []
        for step in tape.steps:
            next(positions)  # the operator's
            arguments, keywords = tree_map(general, [step.arguments, step.keywords])
            steps.append(replace(step, arguments=arguments, keywords=keywords))
        return Tape(steps, tape.inputs, {}, tape.output)


def _form(tape: Tape) -> tuple[list[Any], list[Ref]]:
    """Each step's operator and arguments, in terms that another recording shares; the constants in order."""
    names: dict[Ref, Any] = {ref: ("input", name) for name, ref in tape.inputs.items()}
    form: list[Any] = []
    constants: list[Ref] = []
    for position, step in enumerate(tape.steps):
        form.append((step.operator, *step.keywords))
        for value in tree_leaves([step.arguments, step.keywords]):
            if type(value) is Ref and value not in names:
                names[value] = "constant", len(constants)
                constants.append(value)
            form.append(names[value] if type(value) is Ref else value)
        names |= {ref: ("result", position, at) for at, ref in enumerate(step.results) if ref is not None}
    return [*form, names[tape.output]], constants


def is_close(one: Tensor, other: Tensor) -> bool:
    if one is other:
        return True
    if one.shape != other.shape or one.dtype != other.dtype or one.layout != torch.strided:
        return False
    if not one.numel() or one.is_set_to(other):
        return True
    if not one.is_floating_point():
        return torch.equal(one, other)
    tolerance = max(_ROUNDING, 4 * torch.finfo(one.dtype).eps)
    largest = float(one.detach().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(one, other, rtol=0, atol=tolerance * largest, equal_nan=True)
