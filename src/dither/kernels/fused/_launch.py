"""Runs one rule over every block of every tensor, in one call and on torch's number of threads."""

import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from numba import types

from dither.kernels.fused._compile import OPTIONS, compile_cached, helper
from dither.kernels.fused._intrinsics import call_kernel
from dither.kernels.fused._philox import BLOCK
from dither.kernels.fused._rules import RULES, WORKSPACE_BLOCKS
from dither.kernels.fused._table import pack, record_type

_SUMS = 2
# Below this many weights a thread, waking it costs more than it saves.
_WEIGHTS_PER_THREAD = 16 * BLOCK
_REALS = {torch.float32: types.float32, torch.float64: types.float64}

# Numba's pools abort when two threads enter at once or a forked child enters at all. A caller that cannot
# take this lock runs serially, and a child inherits it held.
_pool = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _pool.acquire(blocking=False))


def launch(jobs: Sequence[Any]) -> list[list[float]]:
    """The jobs are of one type and dtype. Returns the sums that each reports."""
    kernel = _kernel(type(jobs[0]), jobs[0].weights.dtype).address
    table = pack(jobs)
    sizes = [job.weights.numel() for job in jobs]
    arguments = kernel, table.view(np.uint8).reshape(len(jobs), -1), np.array(sizes, np.int64)
    torch_threads = torch.get_num_threads()
    threads = min(torch_threads, numba.config.NUMBA_NUM_THREADS, sum(sizes) // _WEIGHTS_PER_THREAD)
    if threads < 2 or not _pool.acquire(blocking=False):
        return _driver(parallel=False)(*arguments, 1).tolist()
    try:
        numba_threads = numba.get_num_threads()
        numba.set_num_threads(threads)
        sums = _driver(parallel=True)(*arguments, threads)
        numba.set_num_threads(numba_threads)
        return sums.tolist()
    finally:
        _pool.release()
        # Starting Numba's pool resets the OpenMP thread count that it shares with torch.
        if torch.get_num_threads() != torch_threads:
            torch.set_num_threads(torch_threads)


@functools.cache
def _kernel(job_type: type, dtype: torch.dtype) -> Any:
    row = types.CPointer(numba.from_dtype(record_type(job_type)))
    real = _REALS[dtype]
    signature = types.void(row, types.int64, types.int64, types.CPointer(real), types.CPointer(types.float64))
    return compile_cached(functools.partial(numba.cfunc, signature, **OPTIONS), RULES[job_type], str(real))


@functools.cache
def _driver(*, parallel: bool) -> Any:
    signature = types.float64[:, ::1](types.int64, types.uint8[:, ::1], types.int64[::1], types.int64)
    compiler = functools.partial(numba.njit, signature, nogil=True, parallel=parallel)
    return compile_cached(compiler, _drive, "parallel" if parallel else "serial")


def _drive(kernel: int, rows: Any, sizes: Any, threads: int) -> Any:
    first_blocks = _first_blocks(sizes)
    blocks = first_blocks[len(sizes)]
    block_sums = np.empty((blocks, _SUMS))
    for thread in numba.prange(threads):
        first, last = blocks * thread // threads, blocks * (thread + 1) // threads
        _run_blocks(kernel, rows, sizes, first_blocks, block_sums, np.int64(first), np.int64(last))
    return _add_up(block_sums, first_blocks)


@helper
def _first_blocks(sizes: Any) -> Any:
    first_blocks = np.empty(len(sizes) + 1, np.int64)
    first_blocks[0] = 0
    for job in range(len(sizes)):
        first_blocks[job + 1] = first_blocks[job] + (sizes[job] + BLOCK - 1) // BLOCK
    return first_blocks


@helper
def _run_blocks(
    kernel: int, rows: Any, sizes: Any, first_blocks: Any, block_sums: Any, first: int, last: int
) -> None:
    workspace = np.empty((WORKSPACE_BLOCKS, BLOCK))
    for job in range(len(sizes)):
        for block in range(max(first, first_blocks[job]), min(last, first_blocks[job + 1])):
            start = (block - first_blocks[job]) * BLOCK
            for column in range(_SUMS):
                block_sums[block, column] = 0.0
            count = min(BLOCK, sizes[job] - start)
            call_kernel(
                kernel,
                rows[job].ctypes.data,
                start,
                count,
                workspace.ctypes.data,
                block_sums[block].ctypes.data,
            )


@helper
def _add_up(block_sums: Any, first_blocks: Any) -> Any:
    """In block order, so that the rounding does not depend on the number of threads."""
    sums = np.empty((len(first_blocks) - 1, _SUMS))
    for job in range(len(sums)):
        for column in range(_SUMS):
            total = 0.0
            for block in range(first_blocks[job], first_blocks[job + 1]):
                total += block_sums[block, column]
            sums[job, column] = total
    return sums
