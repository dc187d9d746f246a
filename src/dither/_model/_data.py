"""The forms that training data comes in, behind one interface."""

import contextlib
import copy
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils import data as torch_data

from dither import _random
from dither._archive import fingerprint
from dither._model._arguments import Arguments, Batch, spread_rows, take_rows
from dither._model._batches import collate, split
from dither.errors import InputError

_PADDING, _FEWEST_TO_TELL = -100, 6
_ROWS_TO_COMPARE, _BATCHES_TO_READ_TWICE = 64, 16
_END = object()

# With a factor for each row's NLL, if the rows have weights.
WeightedBatch = tuple[Arguments, Tensor, Tensor | None]


class Source:
    """Shuffling draws on `_random.current()`, which the chain seeds for each epoch."""

    rows: int
    own_batch_size: int | None = None
    weights: Tensor | None = None  # how often each row counts, in float64
    factors: Tensor | None = None  # the weights over their mean

    @property
    def total_weight(self) -> float:
        return self.rows if self.weights is None else float(self.weights.sum())

    def weighted(self, weights: Tensor | None) -> "Source":
        """The same rows under these positive weights. Only for a source that is its own `by_row`."""
        twin = copy.copy(self)
        twin.weights, twin.factors = weights, None if weights is None else weights / weights.mean()
        return twin

    def num_batches(self, batch_size: int) -> int:
        return math.ceil(self.rows / batch_size)

    def batches(self, batch_size: int, *, shuffle: bool = False, skip: int = 0) -> Iterator[Batch]:
        return map(self._take, self._parts(batch_size, shuffle, skip))

    def weighted_batches(
        self, batch_size: int, *, shuffle: bool = False, skip: int = 0
    ) -> Iterator[WeightedBatch]:
        if (factors := self.factors) is None:
            return ((x, y, None) for x, y in self.batches(batch_size, shuffle=shuffle, skip=skip))
        return ((*self._take(part), factors[part]) for part in self._parts(batch_size, shuffle, skip))

    def _parts(self, batch_size: int, shuffle: bool, skip: int) -> Iterator[slice | Tensor]:
        """Of nearly equal size: a small last batch would give one very noisy step an epoch."""
        count = self.num_batches(batch_size)
        order = (
            torch.randperm(self.rows, generator=_random.current(), device="cpu")
            if shuffle and count > 1
            else None
        )
        for position in range(skip, count):
            part = slice(position * self.rows // count, (position + 1) * self.rows // count)
            yield part if order is None else order[part]

    def head(self, rows: int) -> Batch:
        """About this many rows, spread evenly over the data.

        Rows with weights come in proportion to them, so whatever is measured on these needs no weights.
        """
        if self.weights is None:
            return self._take(spread_rows(self.rows, rows))
        count, ends = min(rows, max(self.rows, round(self.total_weight))), self.weights.cumsum(0)
        places = (torch.arange(count, dtype=torch.float64, device="cpu") + 0.5) / count * ends[-1]
        return self._take(torch.searchsorted(ends, places))

    def identity(self) -> str:
        """What a checkpoint remembers of the data."""
        return f"{self.rows} rows"

    def fingerprints(self) -> tuple[str | None, str | None]:
        """Of the inputs and of the targets. None if they differ between two readings under one seed."""
        source, size = self.by_row() or self, _ROWS_TO_COMPARE

        def read(batches: int | None) -> list[tuple[str, str]]:
            with _random.rewinding():
                _random.current().manual_seed(0)
                some = itertools.islice(source.batches(size), batches)
                return [(fingerprint(x.tensors()), fingerprint({"y": y})) for x, y in some]

        whole, again = read(None), read(_BATCHES_TO_READ_TWICE)
        inputs, targets = (
            hashlib.sha256("".join(first).encode()).hexdigest() if first[: len(second)] == second else None
            for first, second in zip(zip(*whole, strict=True), zip(*again, strict=True), strict=True)
        )
        return inputs, targets

    def by_row(self) -> "Source | None":
        """The rows that an epoch visits, if it visits each once and they can be read in any order."""
        return self

    def numbered(self) -> "tuple[Source, Tensor, int] | None":
        """`by_row`, the number that each of those rows has in the caller's data, and how many that has."""
        return self, torch.arange(self.rows), self.rows

    def subset(self, index: Tensor) -> "Source":
        """Of a source that can be read by row."""
        return self._subset(index).weighted(None if self.weights is None else self.weights[index])

    def _subset(self, index: Tensor) -> "Source":
        return Tensors(*self._take(index))

    def in_memory(self) -> Batch | None:
        """All the rows, if they are plain tensors. Not a copy."""
        return None

    def unchanging(self) -> "Source | None":
        """The same rows in a fixed order, unless they differ from one epoch to the next."""
        return None

    def is_ragged(self, batch_size: int) -> bool:
        """Whether batches are padded to different lengths."""
        first = _layout(self.head(2))
        return any(_layout(batch) != first for batch in self.batches(batch_size))

    def _take(self, index: slice | Tensor) -> Batch:
        raise NotImplementedError


class Tensors(Source):
    def __init__(self, x: Arguments, y: Tensor) -> None:
        self._x, self._y, self.rows = x, y, len(y)

    def unchanging(self) -> Source | None:
        return self

    def identity(self) -> str:
        return fingerprint(self._x.tensors() | {"y": self._y})

    def fingerprints(self) -> tuple[str | None, str | None]:
        return fingerprint(self._x.tensors()), fingerprint({"y": self._y})

    def in_memory(self) -> Batch | None:
        return self._x, self._y

    def _take(self, index: slice | Tensor) -> Batch:
        x = self._x if isinstance(index, slice) and index == slice(0, self.rows) else self._x.take(index)
        # A slice is a view of the caller's data.
        return x.copy() if isinstance(index, slice) else x, take_rows(self._y, index)


class DatasetRows(Source):
    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] = collate) -> None:
        self._dataset, self._collate, self.rows = dataset, collate, len(dataset)

    def unchanging(self) -> Source | None:
        """Augmentation shows as a difference between two readings."""
        for pair in zip(self.batches(_ROWS_TO_COMPARE), self.batches(_ROWS_TO_COMPARE), strict=True):
            if len({fingerprint(x.tensors() | {"y": y}) for x, y in pair}) > 1:
                return None
        return self

    def _subset(self, index: Tensor) -> Source:
        return DatasetRows(torch_data.Subset(self._dataset, index.tolist()), self._collate)

    def _take(self, index: slice | Tensor) -> Batch:
        rows = range(self.rows)[index] if isinstance(index, slice) else index.tolist()
        return split(self._collate([self._dataset[row] for row in rows]))


class LoaderRows(Source):
    def __init__(self, loader: torch_data.DataLoader[Any]) -> None:
        self._loader = loader
        sampler = sampler_of(loader)
        found = (getattr(part, "generator", None) for part in (loader, sampler, loader.batch_sampler))
        self._generators = list(dict.fromkeys(one for one in found if isinstance(one, torch.Generator)))
        if (rows := _stated_rows(loader, sampler)) is not None:
            self.rows, self._count = rows, len(loader)
        else:
            sizes = [len(y) for _, y in self.batches(0)]
            self.rows, self._count = sum(sizes), len(sizes)
            if loader.batch_sampler is not None and isinstance(loader.dataset, Sized):
                self.rows = min(self.rows, len(loader.dataset))
        if self.rows and not self._count:
            raise InputError(f"The DataLoader gives no batch: drop_last=True drops all {self.rows} rows.")
        self.own_batch_size = loader.batch_size or math.ceil(self.rows / max(self._count, 1))

    def num_batches(self, batch_size: int) -> int:
        return self._count

    def batches(self, batch_size: int, *, shuffle: bool = False, skip: int = 0) -> Iterator[Batch]:
        return map(split, itertools.islice(self._one_pass(), skip, None))

    def head(self, rows: int) -> Batch:
        if rows <= (self.own_batch_size or 1):
            x, y = next(self.batches(rows))
            return x.take(slice(0, rows)), y[:rows]
        # From the whole pass, since the first batches of sorted data may all have one label.
        batches = list(itertools.islice(self.batches(rows), 0, None, math.ceil(self.rows / rows)))
        alike = [batch for batch in batches if _layout(batch) == _layout(batches[0])]
        if len(alike) < len(batches) and (by_row := self.by_row()):
            return by_row.head(rows)  # padded together
        return Arguments.join([x for x, _ in alike]), torch.cat([y for _, y in alike])

    def unchanging(self) -> Source | None:
        by_row = self.by_row()
        return by_row and by_row.unchanging()

    def by_row(self) -> Source | None:
        numbered = self.numbered()
        return numbered and numbered[0]

    def numbered(self) -> tuple[Source, Tensor, int] | None:
        loader = self._loader
        if loader.batch_sampler is None or isinstance(loader.dataset, torch_data.IterableDataset):
            return None
        # Its sampler has the rows that drop_last would leave out.
        plain = type(loader.batch_sampler) is torch_data.BatchSampler
        batches: Any = [vars(loader.batch_sampler)["sampler"]] if plain else loader.batch_sampler
        with _lent(self._generators, [one.get_state() for one in self._generators]), _random.lending():
            first, second = ([row for batch in batches for row in batch] for _ in range(2))
        if not all(hasattr(row, "__index__") for row in first):
            return None
        rows = sorted(map(int, first))
        if rows != sorted(map(int, second)) or not len(rows) == len(set(rows)) == self.rows:
            return None
        count = len(loader.dataset) if isinstance(loader.dataset, Sized) else max(rows, default=-1) + 1
        return (
            DatasetRows(torch_data.Subset(loader.dataset, rows), loader.collate_fn),
            torch.tensor(rows),
            count,
        )

    def _one_pass(self) -> Iterator[Any]:
        """The loader's own generators follow the current one, so that the run's seed decides the order."""
        seeds = (
            int(torch.randint(2**53, (), generator=_random.current(), device="cpu")) for _ in self._generators
        )
        states = [_random.generator(next(seeds), one.device).get_state() for one in self._generators]
        # Torch's samplers have drawn all that they need by the first batch.
        with _lent(self._generators, states), _random.lending():
            batch = next(batches := iter(self._loader), _END)
        while batch is not _END:
            yield batch
            with _lent(self._generators, states):
                batch = next(batches, _END)


@contextlib.contextmanager
def _lent(generators: list[torch.Generator], states: list[Tensor]) -> Iterator[None]:
    """Inside, the generators advance `states`. Afterwards they are as the caller left them."""
    originals = [generator.get_state() for generator in generators]
    try:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        yield
        states[:] = [generator.get_state() for generator in generators]
    finally:
        for generator, state in zip(generators, originals, strict=True):
            generator.set_state(state)


def _layout(batch: Batch) -> list[Any]:
    x, y = batch
    return [
        (name, value.shape[1:], value.shape[:1] == y.shape[:1])
        for name, value in (*x.tensors().items(), ("y", y))
    ]


def sampler_of(loader: torch_data.DataLoader[Any]) -> Any:
    return getattr(loader.batch_sampler, "sampler", loader.sampler)


def _stated_rows(loader: torch_data.DataLoader[Any], sampler: Any) -> int | None:
    """How many rows the loader draws from, or None if that takes a pass over it."""
    if not (isinstance(loader.batch_sampler, torch_data.BatchSampler) and isinstance(loader.dataset, Sized)):
        return None
    # These stand for the whole data set, however few rows they give in an epoch.
    if isinstance(loader.dataset, torch_data.IterableDataset) or isinstance(
        sampler, torch_data.WeightedRandomSampler | torch_data.DistributedSampler
    ):
        return len(loader.dataset)
    rows = sampler.data_source if isinstance(sampler, torch_data.RandomSampler) else sampler
    return min(len(rows), len(loader.dataset)) if isinstance(rows, Sized) else None


def check_targets(source: Source) -> None:
    """Hugging Face's causal language models shift `labels` themselves, where `fit` never hands them over."""
    x, y = source.head(2)
    tokens = x.named.get("input_ids")
    if not (isinstance(tokens, Tensor) and tokens.ndim == 2 and tokens.shape == y.shape):
        return
    labelled = y != _PADDING
    if labelled.sum() >= _FEWEST_TO_TELL and torch.equal(
        tokens[labelled].cpu().long(), y[labelled].cpu().long()
    ):
        raise InputError(
            "The labels are the input_ids themselves, so the model would learn to copy its input. For "
            "next-token prediction shift them: labels = F.pad(labels[:, 1:], (0, 1), value=-100)."
        )
