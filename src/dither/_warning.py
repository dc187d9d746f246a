"""Warnings that one thread can switch off. `warnings.catch_warnings` would switch them off for all."""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

from dither.errors import DitherWarning

_is_silenced = ContextVar("is_silenced", default=False)


def warn(text: str, stacklevel: int) -> None:
    if not _is_silenced.get():
        warnings.warn(text, DitherWarning, stacklevel=stacklevel + 1)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    token = _is_silenced.set(True)
    try:
        yield
    finally:
        _is_silenced.reset(token)
