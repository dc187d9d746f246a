"""The product of a batch of rows with a sparse float32 matrix, on a CPU.

It keeps a tile of rows in the cache, and on large batches is about twice as fast as torch's own.
"""

from typing import Any

import numpy as np
import torch
from numba import carray
from torch import Tensor

from dither._kernels.fused._compile import helper
from dither._kernels.fused._intrinsics import integers, keep_alive
from dither._kernels.fused._launch import block_kernel, run_blocks
from dither._kernels.fused._philox import BLOCK
from dither._kernels.fused._vectors import add, floats, load16, repeat16, store, times

_TILE = 64  # rows
_FEWEST_FOR_VECTORS = 4
_FIELDS = "count x rows inputs row_step input_step starts columns values bias outputs result result_step"
_RECORD = np.dtype([(name, np.int64) for name in _FIELDS.split()], align=True)


def sparse_linear(x: Tensor, starts: Tensor, columns: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """x·Wᵀ + bias. Unit i has the weights `values[starts[i]:starts[i + 1]]`, from the inputs in `columns`.

    `x` is a matrix with any strides. The others are contiguous, and the indices are int64.
    """
    return torch.ops.dither.sparse_linear.default(x, starts, columns, values, bias)


def _product(x: Tensor, starts: Tensor, columns: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    if any(tensor.dtype is not torch.float32 for tensor in (x, values, bias)):
        raise RuntimeError(f"a sparse product takes float32, got {x.dtype} and {values.dtype}")
    tiles = -(-len(x) // _TILE)
    # A step of a power of two would put a tile's lines in the same few sets of the cache.
    result = torch.empty(len(bias), (tiles | 1) * _TILE, dtype=torch.float32, device="cpu")
    addresses = [tensor.data_ptr() for tensor in (starts, columns, values, bias)]
    # The launcher shares out blocks, so each tile poses as one.
    row = [tiles * BLOCK, x.data_ptr(), *x.shape, *x.stride(), *addresses, len(bias)]
    table = np.array([[*row, result.data_ptr(), result.stride(0)]], np.int64)
    run_blocks(block_kernel(_tile, _RECORD, torch.float32).address, table, (tiles > 1) * tiles * len(values))
    return result[:, : len(x)].T


# As one of torch's operators it can be recorded, so that draws can share the layers that are frozen.
_LIBRARY = torch.library.Library("dither", "FRAGMENT")
_LIBRARY.define(
    "sparse_linear(Tensor x, Tensor starts, Tensor columns, Tensor values, Tensor bias) -> Tensor"
)
_LIBRARY.impl("sparse_linear", _product, "CPU")


def _tile(updates: Any, start: int, count: int, scratch: Any) -> float:
    update = carray(updates, 1)[0]
    first = start // BLOCK * _TILE
    rows = min(_TILE, update.rows - first)
    if rows < _FEWEST_FOR_VECTORS:
        for row in range(first, first + rows):
            _one_row(update, row)
    else:
        _many_rows(update, first, rows)
    return 0.0


@helper
def _one_row(update: Any, row: int) -> None:
    x, values, bias = floats(update.x + 4 * row * update.row_step), floats(update.values), floats(update.bias)
    starts, columns, result = integers(update.starts), integers(update.columns), floats(update.result)
    for unit in range(update.outputs):
        total = bias[unit]
        for at in range(starts[unit], starts[unit + 1]):
            total += values[at] * x[columns[at] * update.input_step]
        result[unit * update.result_step + row] = total


@helper
def _many_rows(update: Any, first: int, rows: int) -> None:
    space = np.zeros((update.inputs + 1) * _TILE, np.float32)
    tile = floats((np.int64(space.ctypes.data) + 63) & -64)  # on a cache line
    x = floats(update.x + 4 * first * update.row_step)
    if update.row_step == 1:
        for column in range(update.inputs):
            for row in range(rows):
                tile[column * _TILE + row] = x[column * update.input_step + row]
    else:
        for low in range(0, update.inputs, 16):
            for row in range(rows):
                for column in range(low, min(low + 16, update.inputs)):
                    tile[column * _TILE + row] = x[row * update.row_step + column * update.input_step]

    values, bias, result = floats(update.values), floats(update.bias), floats(update.result + 4 * first)
    starts, columns = integers(update.starts), integers(update.columns)
    for unit in range(update.outputs):
        a = b = c = d = repeat16(bias[unit])
        for at in range(starts[unit], starts[unit + 1]):
            weight, line = repeat16(values[at]), columns[at] * _TILE
            a = add(a, times(weight, load16(tile, line)))
            b = add(b, times(weight, load16(tile, line + 16)))
            c = add(c, times(weight, load16(tile, line + 32)))
            d = add(d, times(weight, load16(tile, line + 48)))
        line = unit * update.result_step
        store(result, line, a)
        store(result, line + 16, b)
        store(result, line + 32, c)
        store(result, line + 48, d)
    keep_alive(space)
