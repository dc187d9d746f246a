"""The one place that tells apart the forms in which a caller gives data."""

import copy
from collections.abc import Iterator, Mapping, Sized
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, Dataset, IterableDataset

from dither._model._arguments import Arguments, Batch
from dither._model._batches import Reading, checked_inputs, collate, has_targets, inputs_and_targets
from dither._model._cutting import can_be_cut
from dither._model._data import DatasetRows, Source, Tensors
from dither._model._loaders import LoaderRows, sampler_of
from dither._model._nesting import is_graph, is_holder
from dither._model._streams import Stream
from dither.errors import InputError
from dither.likelihoods import _reader_of

Inputs = Arguments | Iterator[Arguments]
_SHUFFLING = torch_data.RandomSampler, torch_data.SubsetRandomSampler, torch_data.WeightedRandomSampler


class Data(NamedTuple):
    """Only the use can tell whether a pair is two arguments, or inputs and targets. So each has a method."""

    given: Any
    name: str  # for errors
    is_dataset: bool  # by its methods, since Hugging Face's do not inherit from torch's
    reading: Reading

    def stream(self, batch_size: int | None) -> DataLoader[Any] | None:
        """Its loader, if it is one."""
        data = self.given
        if isinstance(data, IterableDataset):
            return DataLoader(data, batch_size=batch_size or 128, collate_fn=collate)
        return data if isinstance(data, DataLoader) and isinstance(data.dataset, IterableDataset) else None

    def labelled(self, batch_size: int | None = None, *, num_data: float | None = None) -> Source:
        """Pass the result through `for_model`. `num_data` is the length of an endless stream's epoch."""
        data, reading = self.given, self.reading
        source: Source
        if isinstance(data, Source):
            source = data
        elif (stream := self.stream(batch_size)) is not None:
            source = Stream(stream, reading, self.name, num_data)
        elif isinstance(data, DataLoader):
            source = LoaderRows(data, reading)
        elif type(data) is torch_data.TensorDataset and len(data.tensors) > 1:
            source = Tensors(*reading.checked(data.tensors[:-1], data.tensors[-1]))
        elif isinstance(data, tuple | list) and len(data) == 2 and not self._is_record(data[1]):
            source = Tensors(*reading.checked(*data))
        elif has_targets(data) if isinstance(data, Mapping) else not self.is_dataset and is_holder(data):
            source = Tensors(*reading.split(data, is_all=True))
        elif self.is_dataset:
            source = DatasetRows(data, reading)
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
        is_rows = self.is_dataset and len(x) and (isinstance(x[0], Mapping) or is_graph(x[0]))
        if isinstance(x, Dataset) or is_rows:
            size = batch_size or (max(len(x), 1) if isinstance(x, Sized) else 1024)
            return _inputs_of(DataLoader(x, batch_size=size, collate_fn=collate))
        return x if isinstance(x, Arguments) else checked_inputs(x)

    def trial_batch(self, rows: int) -> Batch | None:
        """Some rows, read by all of the caller's code that an epoch runs. None if that cannot be done."""
        data = self.given
        if not isinstance(data, DataLoader):
            return None if isinstance(data, IterableDataset) else self.labelled().head(rows)
        is_torchs = type(sampler_of(data)) in (torch_data.SequentialSampler, *_SHUFFLING)
        if not is_torchs or type(data.batch_sampler) is not torch_data.BatchSampler or data.num_workers:
            return None
        return DatasetRows(data.dataset, self.reading, data.collate_fn).head(rows)

    def _is_record(self, second: Any) -> bool:
        """Whether the second of two is a data set's row, and not targets."""
        return is_graph(second) or (isinstance(second, Mapping) and not self.reading.reader)


def as_data(given: Any, name: str = "data", likelihood: Any = None) -> Data:
    """Under any other name than "data" it is held out."""
    is_one_value = hasattr(given, "__array__") or isinstance(given, str | tuple | Mapping) or is_graph(given)
    is_dataset = isinstance(given, Sized) and hasattr(given, "__getitem__") and not is_one_value
    reading = Reading("train_mask" if name == "data" else "val_mask", _reader_of(likelihood))
    return Data(given, name, is_dataset, reading)


def for_model(source: Source, model: nn.Module, batch_size: int | None = None) -> Source:
    """Its batches stay whole unless the model can take them apart. All rows in memory are then one batch."""
    if (trial := source.trial()) and not can_be_cut(model, trial[0], batch_size or source.own_batch_size):
        source = source.uncut()
    if not source.can_be_cut and source.own_batch_size is None:
        source = copy.copy(source)
        source.own_batch_size = batch_size or source.rows
    return source


def _inputs_of(loader: DataLoader[Any]) -> Iterator[Arguments]:
    # Starting a DataLoader draws a seed, and prediction leaves torch's generator alone.
    with torch.random.fork_rng(devices=[]):
        batches = iter(loader)
    for batch in batches:
        yield checked_inputs(inputs_and_targets(batch)[0])
