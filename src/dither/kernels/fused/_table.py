"""Packs jobs into the table of records that the kernels read."""

import functools
import typing
from collections.abc import Sequence
from typing import Any

import numpy as np

from dither.errors import StateError


@functools.cache
def record_type(job_type: type) -> np.dtype[Any]:
    columns = [(name, np.float64 if kind is float else np.int64) for name, kind in _columns(job_type)]
    return np.dtype(columns, align=True)


def pack(jobs: Sequence[Any]) -> np.ndarray:
    """Addresses are read afresh each time, since `.to()` and `share_memory()` move a tensor."""
    nested, tensors = _positions(type(jobs[0]))
    rows = []
    for job in jobs:
        row = list(job)
        for position in nested:
            row[position : position + 1] = row[position]
        size, dtype = job.weights.numel(), job.weights.dtype
        for position in tensors:
            tensor = row[position]
            if tensor is None:
                row[position] = 0
            elif tensor.numel() == size and tensor.dtype is dtype and tensor.is_cpu:
                row[position] = tensor.data_ptr()
            else:
                # The kernel would read or write past the end of it.
                raise StateError(
                    f"The optimizer's {record_type(type(job)).names[position]!r} tensor "  # type: ignore[index]
                    f"({tensor.numel()} {tensor.dtype} on {tensor.device}) no longer matches its "
                    f"parameter ({size} {dtype} on the CPU). Build a new optimizer."
                )
        rows.append(tuple(row))
    return np.array(rows, dtype=record_type(type(jobs[0])))


def _columns(job_type: type) -> list[tuple[str, Any]]:
    columns = []
    for name, kind in typing.get_type_hints(job_type).items():
        if hasattr(kind, "_fields"):
            columns += [(f"{name}_{inner}", inner_kind) for inner, inner_kind in _columns(kind)]
        else:
            columns.append((name, kind))
    return columns


@functools.cache
def _positions(job_type: type) -> tuple[list[int], list[int]]:
    """Of the nested records, last first, and of the tensors once those are spliced in."""
    kinds = typing.get_type_hints(job_type).values()
    nested = [position for position, kind in enumerate(kinds) if hasattr(kind, "_fields")]
    tensors = [position for position, (_, kind) in enumerate(_columns(job_type)) if kind not in (int, float)]
    return nested[::-1], tensors
