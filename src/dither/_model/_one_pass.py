"""One pass over all of a caller's rows, for work that is only right if the pass was whole."""

import itertools
from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from dither import _random
from dither._model._arguments import Batch
from dither._model._batches import collate, split
from dither._model._intake import as_data
from dither.errors import InputError

# Nothing tells a long stream from an endless one.
_MOST_ROWS_WITHOUT_A_LENGTH = 1_000_000


def one_pass(given: Any, name: str, batch_size: int) -> Iterator[Batch]:
    """Rows that can be shuffled are, by `_random.current()`. A stream is read only once."""
    if isinstance(given, IterableDataset):
        given = DataLoader(given, batch_size=batch_size, collate_fn=collate)
    if not (isinstance(given, DataLoader) and isinstance(given.dataset, IterableDataset)):
        source = as_data(given, name).labelled(batch_size)
        wanted, done = source.num_batches(batch_size), 0
        for batch in itertools.islice(source.batches(batch_size, shuffle=True), wanted):
            done += 1
            yield batch
        if done < wanted:
            raise InputError(f"{name} ended after {done} of its {wanted} batches.")
    else:
        yield from _of_stream(given, name)


def some_rows(given: Any, name: str, rows: int) -> Batch | None:
    """None of a stream, which may be spent."""
    is_stream = isinstance(given.dataset if isinstance(given, DataLoader) else given, IterableDataset)
    return None if is_stream else as_data(given, name).labelled().head(rows)


def _of_stream(given: DataLoader[Any], name: str) -> Iterator[Batch]:
    stated = len(given.dataset) if isinstance(given.dataset, Sized) else None
    with _random.lending():
        stream, rows = map(split, given), 0
    for x, y in stream:
        if (rows := rows + len(y)) > (_MOST_ROWS_WITHOUT_A_LENGTH if stated is None else stated):
            raise InputError(
                f"{name} has given {rows:,} rows without ending, and one pass over it is needed. Take a "
                "finite part of an endless stream, and give a long one a __len__ that counts its rows."
            )
        yield x, y
    if not rows or (stated is not None and rows < stated and not given.drop_last):
        raise InputError(
            f"{name} ended after {rows:,} of its {stated:,} rows." if rows else f"{name} has no rows."
        )
