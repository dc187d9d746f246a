"""The matrix products of a layer, for matrices so small that a BLAS call would cost more than they do.

A layer's values lie unit by unit, each with its `rows` rows side by side, and `rows` is a multiple of 16.
Arguments named for tensors are addresses. Where the units do not fill a block, the last one is repeated.
"""

from typing import Any

from dither.kernels.dense._vectors import add, floats, load8, load16, repeat8, repeat16, store, times, totals
from dither.kernels.fused._compile import helper
from dither.kernels.fused._elementary import ZERO

ROW_GROUP = 16


@helper
def _four_units(units: tuple[int, ...], source: int, weight: int, terms: int, skip: int, rows: int) -> Any:
    """For 16 rows. `units` has each unit's first weight, and the later ones are `skip` apart."""
    values, weights = floats(source), floats(weight)
    a = b = c = d = repeat16(ZERO)
    for term in range(terms):
        x, at = load16(values, term * rows), term * skip
        a = add(a, times(x, repeat16(weights[units[0] + at])))
        b = add(b, times(x, repeat16(weights[units[1] + at])))
        c = add(c, times(x, repeat16(weights[units[2] + at])))
        d = add(d, times(x, repeat16(weights[units[3] + at])))
    return a, b, c, d


@helper
def _block(first: int, size: int) -> tuple[int, int, int, int]:
    return first, min(first + 1, size - 1), min(first + 2, size - 1), min(first + 3, size - 1)


@helper
def forward(source: int, weight: int, bias: int, target: int, inputs: int, outputs: int, rows: int) -> None:
    """target = weight·source + bias"""
    out, biases = floats(target), floats(bias)
    for first in range(0, outputs, 4):
        i, j, k, m = _block(first, outputs)
        starts = i * inputs, j * inputs, k * inputs, m * inputs
        for row in range(0, rows, ROW_GROUP):
            a, b, c, d = _four_units(starts, source + 4 * row, weight, inputs, 1, rows)
            store(out, i * rows + row, add(a, repeat16(biases[i])))
            store(out, j * rows + row, add(b, repeat16(biases[j])))
            store(out, k * rows + row, add(c, repeat16(biases[k])))
            store(out, m * rows + row, add(d, repeat16(biases[m])))


@helper
def backward(errors: int, weight: int, slopes: int, inputs: int, outputs: int, rows: int) -> None:
    """slopes *= weightᵀ·errors, which turns them into the errors of the layer below."""
    out = floats(slopes)
    for first in range(0, inputs, 4):
        units = i, j, k, m = _block(first, inputs)
        for row in range(0, rows, ROW_GROUP):
            a, b, c, d = _four_units(units, errors + 4 * row, weight, outputs, inputs, rows)
            # All loads before any store, or a repeated unit would be multiplied twice.
            a, b = times(a, load16(out, i * rows + row)), times(b, load16(out, j * rows + row))
            c, d = times(c, load16(out, k * rows + row)), times(d, load16(out, m * rows + row))
            store(out, i * rows + row, a)
            store(out, j * rows + row, b)
            store(out, k * rows + row, c)
            store(out, m * rows + row, d)


def blocked_size(inputs: int, outputs: int) -> int:
    """The floats that `add_outer` needs."""
    return 8 * -(-inputs // 4) * -(-outputs // 2)


@helper
def add_outer(errors: int, source: int, blocks: int, inputs: int, outputs: int, rows: int) -> None:
    """Adds errors·sourceᵀ to `blocks`, in which 2 outputs by 4 inputs lie together."""
    error, values, out, at = floats(errors), floats(source), floats(blocks), 0
    for upper in range(0, outputs, 2):
        lower = min(upper + 1, outputs - 1)
        for first in range(0, inputs, 4):
            i, j, k, m = _block(first, inputs)
            a = b = c = d = e = f = g = h = repeat8(ZERO)
            for row in range(0, rows, 8):
                above, below = load8(error, upper * rows + row), load8(error, lower * rows + row)
                x = load8(values, i * rows + row)
                a, e = add(a, times(above, x)), add(e, times(below, x))
                x = load8(values, j * rows + row)
                b, f = add(b, times(above, x)), add(f, times(below, x))
                x = load8(values, k * rows + row)
                c, g = add(c, times(above, x)), add(g, times(below, x))
                x = load8(values, m * rows + row)
                d, h = add(d, times(above, x)), add(h, times(below, x))
            store(out, at, add(load8(out, at), totals((a, b, c, d, e, f, g, h))))
            at += 8


@helper
def take_blocks(blocks: int, gradient: int, inputs: int, outputs: int) -> None:
    """Moves what `add_outer` gathered into a matrix, and leaves zeros."""
    gathered, out, across = floats(blocks), floats(gradient), (inputs + 3) // 4 * 8
    for unit in range(outputs):
        start = (unit >> 1) * across + (unit & 1) * 4
        for group in range(inputs >> 2):
            for i in range(4):
                out[unit * inputs + 4 * group + i] = gathered[start + 8 * group + i]
        for i in range(inputs & ~3, inputs):
            out[unit * inputs + i] = gathered[start + across - 8 + (i & 3)]
    for i in range((outputs + 1) // 2 * across):
        gathered[i] = ZERO


@helper
def add_row_sums(errors: int, sums: int, outputs: int, rows: int) -> None:
    """`sums` has room for a whole number of eights."""
    error, out, last = floats(errors), floats(sums), outputs - 1
    for first in range(0, outputs, 8):
        i, j, k, m = _block(first, outputs)
        n, o, p, q = _block(min(first + 4, last), outputs)
        a = b = c = d = e = f = g = h = repeat8(ZERO)
        for row in range(0, rows, 8):
            a, b = add(a, load8(error, i * rows + row)), add(b, load8(error, j * rows + row))
            c, d = add(c, load8(error, k * rows + row)), add(d, load8(error, m * rows + row))
            e, f = add(e, load8(error, n * rows + row)), add(f, load8(error, o * rows + row))
            g, h = add(g, load8(error, p * rows + row)), add(h, load8(error, q * rows + row))
        store(out, first, add(load8(out, first), totals((a, b, c, d, e, f, g, h))))
