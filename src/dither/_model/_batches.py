"""Batches of a Dataset or a DataLoader, split into the model's arguments and the targets."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.utils import data as torch_data

from dither import _checks
from dither._model._arguments import Arguments, Batch, checked_batch, is_numbers
from dither.errors import InputError

_TARGET_KEYS = ("labels", "label", "y", "target")


def collate(rows: Sequence[Any]) -> Any:
    """As torch's default, but a record's list of numbers, such as token ids, is one vector."""
    try:
        return torch_data.default_collate([_with_vectors(row) for row in rows])
    except RuntimeError as error:
        raise InputError(
            f"The Dataset's rows cannot be stacked into a batch: {error}. Pad them to one length, or pass a "
            "DataLoader whose collate_fn pads each batch."
        ) from error


def _with_vectors(row: Any) -> Any:
    if isinstance(row, Mapping):
        return {name: _checks.tensor(name, v) if is_numbers(v) else v for name, v in row.items()}
    return tuple(map(_with_vectors, row)) if type(row) is tuple else row


def without_targets(x: Arguments, model: nn.Module) -> Arguments:
    """The dict that `fit` was given also serves for prediction. A key that `forward` can take stays."""
    if not has_targets(x.named):
        return x
    accepted = inspect.signature(model.forward).parameters
    if any(one.kind is one.VAR_KEYWORD for one in accepted.values()):
        return x
    return Arguments(
        x.positional, {n: v for n, v in x.named.items() if n in accepted or n not in _TARGET_KEYS}
    )


def has_targets(record: Mapping[str, Any]) -> bool:
    return any(key in record for key in _TARGET_KEYS)


def split(batch: Any, *, whole: bool = False) -> Batch:
    """`whole` says that the batch is all the data."""
    x, y = inputs_and_targets(batch)
    if y is None:
        raise InputError(
            f"A batch must be (x, y), or a dict with its targets under one of {', '.join(_TARGET_KEYS)}. "
            f"Got a {type(batch).__name__}{f' of {list(batch)}' if isinstance(batch, Mapping) else ''}."
        )
    try:
        return checked_batch(x, y)
    except InputError as error:
        if whole:
            raise
        raise InputError(f"In one batch (rows count from its start), {error}") from error


def inputs_and_targets(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        key = next((key for key in _TARGET_KEYS if key in batch), None)
        return {name: value for name, value in batch.items() if name != key}, batch.get(key)
    if isinstance(batch, tuple | list) and len(batch) > 1:
        return batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
    return batch[0] if isinstance(batch, tuple | list) and batch else batch, None
