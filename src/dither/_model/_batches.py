"""Batches of a Dataset or a DataLoader, split into the model's arguments and the targets."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils import data as torch_data

from dither import _checks
from dither._model._arguments import TARGET_KEYS, Arguments, Batch, is_numbers
from dither._model._nesting import is_graph, is_holder
from dither._model._whole import Whole, whole_by_its_form
from dither.errors import InputError

_MASKS = ("train_mask", "val_mask", "test_mask")


def collate(rows: Sequence[Any]) -> Any:
    """As torch's default, but a record's list of numbers, such as token ids, is one vector."""
    try:
        return torch_data.default_collate([_with_vectors(row) for row in rows])
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"The Dataset's rows cannot be stacked into a batch: {error}. Pad them to one length, or pass a "
            "DataLoader whose collate_fn pads or joins each batch, as PyTorch Geometric's does."
        ) from error


def _with_vectors(row: Any) -> Any:
    if isinstance(row, Mapping):
        return {name: _checks.tensor(name, v) if is_numbers(v) else v for name, v in row.items()}
    return tuple(map(_with_vectors, row)) if type(row) is tuple else row


def without_targets(x: Arguments, model: nn.Module) -> Arguments:
    """The dict that `fit` was given also serves for prediction. A key that `forward` can take stays."""
    if isinstance(x, Whole):
        return replace(x, positional=tuple(without_targets(one, model) for one in x.positional))
    if not has_targets(x.named):
        return x
    accepted = inspect.signature(model.forward).parameters
    if any(one.kind is one.VAR_KEYWORD for one in accepted.values()):
        return x
    return replace(x, named={n: v for n, v in x.named.items() if n in accepted or n not in TARGET_KEYS})


def has_targets(record: Mapping[str, Any]) -> bool:
    return any(key in record for key in TARGET_KEYS)


def inputs_and_targets(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        key = next((key for key in TARGET_KEYS if key in batch), None)
        return {name: value for name, value in batch.items() if name != key}, batch.get(key)
    if is_holder(batch):
        return batch, _targets_in(_labelled_part(batch))
    if isinstance(batch, tuple | list) and len(batch) > 1:
        return batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
    return batch[0] if isinstance(batch, tuple | list) and batch else batch, None


def _targets_in(holder: Any) -> Any:
    found = (getattr(holder, key, None) for key in TARGET_KEYS)
    return next((y for y in found if y is not None), None)


def _labelled_part(holder: Any) -> Any:
    """Of a graph with several kinds of node, the kind that has targets."""
    parts = [store for store in holder.stores if _targets_in(store) is not None] if is_graph(holder) else []
    if len(parts) > 1:
        raise InputError(
            "Several kinds of node or edge have targets. Remove those that are not to be predicted."
        )
    return parts[0] if parts else holder


def checked_inputs(x: Any) -> Arguments:
    arguments = Arguments.of(x).checked()
    return Whole.around(arguments) if whole_by_its_form(arguments) else arguments


class Reading(NamedTuple):
    """How the batches of one data set are to be read."""

    mask: str = "train_mask"  # the attribute by which a graph marks the rows of this use
    reader: Any = None  # the likelihood's, which makes one tensor of several outputs' targets
    is_whole: bool = False  # although their form may not show it

    def split(self, batch: Any, *, is_all: bool = False) -> Batch:
        """`is_all` says that the batch is all the data."""
        x, y = inputs_and_targets(batch)
        if y is None:
            raise InputError(
                "A batch must be (x, y), or a dict or an object with its targets under one of "
                f"{', '.join(TARGET_KEYS)}. "
                f"Got a {type(batch).__name__}{f' of {list(batch)}' if isinstance(batch, Mapping) else ''}."
            )
        try:
            return self.checked(x, y, self._marked(batch, y), turns=is_all)
        except InputError as error:
            if is_all:
                raise
            raise InputError(f"In one batch (rows count from its start), {error}") from error

    def checked(self, x: Any, y: Any, marked: Tensor | None = None, *, turns: bool = True) -> Batch:
        """With `turns`, sequences that have time first are cut along their second axis."""
        if isinstance(y, PackedSequence):
            y = y.data
        # Features that still carry a graph would send gradients into the module that made them.
        arguments = Arguments.of(x).checked().detach()._map(Tensor.clone, _is_inference)
        targets = _checks.tensor("y", self.reader.targets(y) if self.reader else y).detach()
        targets = targets.clone() if _is_inference(targets) else targets
        is_whole = self.is_whole or marked is not None or whole_by_its_form(arguments)
        if targets.shape[:1] != (arguments.rows,):
            turned = arguments.turned(len(targets)) if targets.ndim else None
            if not (targets.ndim and (turned or is_whole or len(arguments.tensors()) > 1)):
                raise InputError(f"x has {arguments.rows} rows, but y has shape {tuple(targets.shape)}.")
            if turned and turns and not is_whole:
                arguments = turned
            else:
                is_whole = True
        arguments = Whole.around(arguments, len(targets)) if is_whole else arguments
        if marked is not None:
            if marked.dtype != torch.bool or marked.shape != targets.shape[:1]:
                raise InputError(
                    f"{self.mask} must hold one boolean for each of the {len(targets)} rows of y, got "
                    f"{marked.dtype} of shape {tuple(marked.shape)}."
                )
            arguments, targets = arguments.take(marked.nonzero()[:, 0].cpu()), targets[marked]
        return arguments, _checks.finite("y", targets)

    def _marked(self, batch: Any, y: Any) -> Tensor | None:
        if isinstance(batch, tuple | list):
            return None
        part = batch if isinstance(batch, Mapping) else _labelled_part(batch)

        def own(name: str) -> Any:
            return part.get(name) if isinstance(part, Mapping) else getattr(part, name, None)

        masks = {name: _checks.tensor(name, own(name)) for name in _MASKS if own(name) is not None}
        if masks and self.mask not in masks:
            raise InputError(f"The graph has a {next(iter(masks))}, so it needs a {self.mask} for this use.")
        marked = masks.get(self.mask)
        # A loader that samples neighbours puts the nodes that it was asked for first.
        if not isinstance(batch, Mapping) and own("input_id") is not None and own("batch_size"):
            asked = torch.arange(len(y), device=y.device) < own("batch_size")
            return asked if marked is None else asked & marked
        return marked


def _is_inference(value: Any) -> bool:
    """Autograd cannot keep such a tensor."""
    return isinstance(value, Tensor) and value.is_inference()
