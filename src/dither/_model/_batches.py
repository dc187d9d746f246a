"""Batches of a Dataset or a DataLoader, split into the model's arguments and the targets."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils import data as torch_data

from dither import _checks
from dither._model._arguments import Arguments, Batch, checked_batch, is_numbers
from dither.errors import InputError

_TARGET_KEYS = ("labels", "label", "y", "target")


class Batches:
    """Inputs that come a batch at a time. Any targets among them are left out."""

    def __init__(self, loader: torch_data.DataLoader[Any]) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Arguments]:
        # Starting a DataLoader draws a seed, and prediction leaves torch's generator alone.
        with torch.random.fork_rng(devices=[]):
            batches = iter(self._loader)
        for batch in batches:
            yield Arguments.of(_parts(batch)[0]).checked()


def as_inputs(x: Any, batch_size: int | None, *, ordered: bool = True) -> Arguments | Batches:
    if isinstance(x, torch_data.DataLoader):
        sampler = getattr(x.batch_sampler, "sampler", x.sampler)
        shuffling = (
            torch_data.RandomSampler | torch_data.SubsetRandomSampler | torch_data.WeightedRandomSampler
        )
        if ordered and isinstance(sampler, shuffling):
            raise InputError(
                "This DataLoader shuffles, so the predictions could not be matched to its rows. "
                "Use shuffle=False."
            )
        return Batches(x)
    if isinstance(x, torch_data.Dataset) or _holds_records(x):
        size = batch_size or (max(len(x), 1) if hasattr(x, "__len__") else None)
        return Batches(torch_data.DataLoader(x, batch_size=size or 1024, collate_fn=collate))
    return Arguments.of(x).checked()


def _holds_records(x: Any) -> bool:
    """A list of dicts, or a data set that does not inherit from torch's, as Hugging Face's do not."""
    if isinstance(x, str | tuple | Mapping) or hasattr(x, "__array__") or not hasattr(x, "__getitem__"):
        return False
    return hasattr(x, "__len__") and len(x) > 0 and isinstance(x[0], Mapping)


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
    x, y = _parts(batch)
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


def _parts(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        key = next((key for key in _TARGET_KEYS if key in batch), None)
        return {name: value for name, value in batch.items() if name != key}, batch.get(key)
    if isinstance(batch, tuple | list) and len(batch) > 1:
        return batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
    return batch[0] if isinstance(batch, tuple | list) and batch else batch, None
