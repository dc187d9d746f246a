"""An IterableDataset as a source of rows. It may be endless, or give its rows only once."""

import itertools
import math
from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader

from dither import _random
from dither._model._batches import Reading
from dither._model._loaders import LoaderRows
from dither.errors import InputError

# Nothing tells a long stream from an endless one.
MOST_ROWS_WITHOUT_A_LENGTH = 1_000_000
_MOST_BYTES = 2**30


class Stream(LoaderRows):
    """The first pass is kept until a second one has shown that there is no need.

    If it goes on beyond `num_data` rows, an epoch is the next that many.
    """

    def __init__(self, loader: DataLoader[Any], reading: Reading, name: str, num_data: float | None) -> None:
        self._name, self._num_data, self._count = name, num_data, 0
        self._kept: list[Any] | None = None
        self._rest: Iterator[Any] | None = None
        super().__init__(loader, reading)

    def _measure(self) -> None:
        if not self._count:
            with _random.rewinding():
                self._read_first_pass()
        self._set_batch_size()

    def _read_first_pass(self) -> None:
        dataset = self._loader.dataset
        stated = len(dataset) if isinstance(dataset, Sized) and self._loader.batch_size else None
        wanted = stated or self._num_data
        stream, kept, size, rows, count = super()._one_pass(), [], 0, 0, 0
        for batch in stream:
            x, y = self._reading.split(batch)
            rows, count = rows + len(y), count + 1
            size += sum(one.numel() * one.element_size() for one in (y, *x.tensors().values()))
            if size <= _MOST_BYTES:
                kept.append(batch)
            if stated:
                if rows >= stated or size > _MOST_BYTES:
                    self.rows, self._count = stated, count if rows == stated else len(self._loader)
                    break
            elif rows > min(wanted or math.inf, MOST_ROWS_WITHOUT_A_LENGTH):
                if not wanted:
                    raise InputError(
                        f"{self._name} has given {rows:,} rows without ending. Give a long stream a __len__ "
                        "that counts its rows. Take a finite part of an endless one, or pass num_data to fit."
                    )
                self.rows, self._count = math.ceil(wanted), math.ceil(wanted * count / rows)
                self._rest = itertools.chain(kept, stream)
                return
        else:
            self.rows, self._count = rows, count
        if count and next(super()._one_pass(), None) is None:
            if size > _MOST_BYTES:
                raise InputError(self._is_spent())
            self._kept = kept

    def _one_pass(self) -> Iterator[Any]:
        if self._kept is not None:
            return iter(self._kept)
        return itertools.islice(super()._one_pass() if self._rest is None else self._going_on(), self._count)

    def _going_on(self) -> Iterator[Any]:
        while True:
            if (batch := next(self._rest or iter(()), None)) is None:
                self._rest = super()._one_pass()
                if (batch := next(self._rest, None)) is None:
                    raise InputError(self._is_spent())
            yield batch

    def _is_spent(self) -> str:
        return (
            f"{self._name} can be read only once, and it is longer than num_data or too large to keep in "
            "memory. Have its __iter__ start again from the first row, or use an optimizer in your own loop."
        )
