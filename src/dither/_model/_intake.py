"""The one place that tells apart the forms in which a caller gives data."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any, NamedTuple

import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, Dataset, IterableDataset

from dither._model._arguments import Arguments, Batch, checked_batch
from dither._model._batches import collate, has_targets, inputs_and_targets, split
from dither._model._data import DatasetRows, LoaderRows, Source, Tensors, sampler_of
from dither.errors import InputError

Inputs = Arguments | Iterator[Arguments]
_SHUFFLING = torch_data.RandomSampler, torch_data.SubsetRandomSampler, torch_data.WeightedRandomSampler


class Data(NamedTuple):
    """Only the use can tell whether a pair is two arguments, or inputs and targets. So each has a method."""

    given: Any
    name: str  # for errors
    is_dataset: bool  # by its methods, since Hugging Face's do not inherit from torch's

    def labelled(self, batch_size: int | None = None) -> Source:
        data = self.given
        source: Source
        if isinstance(data, DataLoader):
            source = LoaderRows(data)
        elif isinstance(data, IterableDataset):
            source = LoaderRows(DataLoader(data, batch_size=batch_size or 128, collate_fn=collate))
        elif type(data) is torch_data.TensorDataset and len(data.tensors) > 1:
            source = Tensors(*checked_batch(data.tensors[:-1], data.tensors[-1]))
        elif isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[1], Mapping):
            source = Tensors(*checked_batch(*data))
        elif isinstance(data, Mapping) and has_targets(data):
            source = Tensors(*split(data, whole=True))
        elif self.is_dataset:
            source = DatasetRows(data)
        else:
            raise InputError(
                f"{self.name} must be a pair (x, y), a Dataset or a DataLoader, or a dict with its targets "
                f"under 'labels', got a {type(data).__name__}."
            )
        if not source.rows:
            raise InputError(f"{self.name} has no rows.")
        return source

    def inputs(self, batch_size: int | None, *, ordered: bool = True) -> Inputs:
        """All at once if they are in memory, or else a batch at a time and without any targets."""
        x = self.given
        if isinstance(x, DataLoader):
            if ordered and isinstance(sampler_of(x), _SHUFFLING):
                raise InputError(
                    "This DataLoader shuffles, so the predictions could not be matched to its rows. "
                    "Use shuffle=False."
                )
            return _inputs_of(x)
        if isinstance(x, Dataset) or (self.is_dataset and len(x) and isinstance(x[0], Mapping)):
            size = batch_size or (max(len(x), 1) if isinstance(x, Sized) else 1024)
            return _inputs_of(DataLoader(x, batch_size=size, collate_fn=collate))
        return x if isinstance(x, Arguments) else Arguments.of(x).checked()

    def trial_batch(self, rows: int) -> Batch | None:
        """Some rows, read by all of the caller's code that an epoch runs. None if that cannot be done."""
        data = self.given
        if not isinstance(data, DataLoader):
            return None if isinstance(data, IterableDataset) else self.labelled().head(rows)
        is_torchs = type(sampler_of(data)) in (torch_data.SequentialSampler, *_SHUFFLING)
        if not is_torchs or type(data.batch_sampler) is not torch_data.BatchSampler or data.num_workers:
            return None
        return DatasetRows(data.dataset, data.collate_fn).head(rows)


def as_data(given: Any, name: str = "data") -> Data:
    is_one_value = hasattr(given, "__array__") or isinstance(given, str | tuple | Mapping)
    return Data(given, name, isinstance(given, Sized) and hasattr(given, "__getitem__") and not is_one_value)


def _inputs_of(loader: DataLoader[Any]) -> Iterator[Arguments]:
    # Starting a DataLoader draws a seed, and prediction leaves torch's generator alone.
    with torch.random.fork_rng(devices=[]):
        batches = iter(loader)
    for batch in batches:
        yield Arguments.of(inputs_and_targets(batch)[0]).checked()
