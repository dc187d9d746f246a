"""One pass over all of a caller's rows, for work that is only right if the pass was whole."""

import itertools
from collections.abc import Iterator, Sized
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from dither import _random
from dither._model import _streams
from dither._model._arguments import Batch
from dither._model._intake import Data, for_model
from dither.errors import InputError


def one_pass(data: Data, model: nn.Module, batch_size: int) -> Iterator[Batch]:
    """Rows that can be shuffled are, by `_random.current()`. A stream is read only once."""
    if (stream := data.stream(batch_size)) is not None:
        yield from _of_stream(stream, data)
        return
    source = for_model(data.labelled(batch_size), model)
    batch_size = source.own_batch_size or batch_size
    wanted, done = source.num_batches(batch_size), 0
    for batch in itertools.islice(source.batches(batch_size, shuffle=True), wanted):
        done += 1
        yield batch
    if done < wanted:
        raise InputError(f"{data.name} ended after {done} of its {wanted} batches.")


def _of_stream(loader: DataLoader[Any], data: Data) -> Iterator[Batch]:
    stated, name = len(loader.dataset) if isinstance(loader.dataset, Sized) else None, data.name
    with _random.lending():
        stream, rows = map(data.reading.split, loader), 0
    for x, y in stream:
        if (rows := rows + len(y)) > (_streams.MOST_ROWS_WITHOUT_A_LENGTH if stated is None else stated):
            raise InputError(
                f"{name} has given {rows:,} rows without ending, and one pass over it is needed. Take a "
                "finite part of an endless stream, and give a long one a __len__ that counts its rows."
            )
        yield x, y
    if not rows or (stated is not None and rows < stated and not loader.drop_last):
        raise InputError(
            f"{name} ended after {rows:,} of its {stated:,} rows." if rows else f"{name} has no rows."
        )
