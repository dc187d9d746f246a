"""Counter-based noise: Philox-4x32 (Salmon et al. 2011), then Box-Muller.

The counter is (lane, tensor, tick), so a value depends on neither the thread that makes it nor the order.
Lane j of a block gives elements j, j + 256, j + 512 and j + 768, which keeps every store contiguous.
"""

import math
from typing import Any

from numba import float32 as f32
from numba import int32, uint32, uint64

from dither._kernels.fused._compile import helper
from dither._kernels.fused._elementary import HALF, log32, sin_cos32
from dither._kernels.fused._intrinsics import interleave_loops_above, use_widest_vectors
from dither._updates import NORMAL

BLOCK = 1024  # a block's noise and workings stay in the L1 cache
LANES = BLOCK // 4
_VECTOR = 16

_ROUNDS = 7  # the fewest that pass BigCrush; 10 would add a sixth to a sampler's update
_MULTIPLIERS = uint64(0xD2511F53), uint64(0xCD9E8D57)
_KEY_STEPS = uint64(0x9E3779B9), uint64(0xBB67AE85)
_LOW, _32 = uint64(0xFFFFFFFF), uint64(32)


@helper
def philox(c0: Any, c1: Any, c2: Any, c3: Any, key0: Any, key1: Any) -> Any:
    """Each word is the low half of a uint64, the form that vector multiplies take."""
    for _ in range(_ROUNDS):
        first, second = _MULTIPLIERS[0] * (c0 & _LOW), _MULTIPLIERS[1] * (c2 & _LOW)
        c0, c1, c2, c3 = (second >> _32) ^ c1 ^ key0, second, (first >> _32) ^ c3 ^ key1, first
        key0, key1 = key0 + _KEY_STEPS[0], key1 + _KEY_STEPS[1]
    return uint32(c0), uint32(c1), uint32(c2), uint32(c3)


@helper
def _exponential(word: Any) -> Any:
    """From the top 31 bits, so at most 22.2; a normal value made from it is at most 6.66."""
    return -log32((f32(int32(word >> 1)) + HALF) * f32(2.0**-31))


@helper
def _signed(word: Any, value: Any) -> Any:
    return -value if int32(word & 1) else value


@helper
def fill_noise(
    out: Any, words: Any, kind: int, key: int, tensor: int, tick: int, start: int, count: int
) -> None:
    """Writes the block that begins at element `start`. Both arrays have room for a whole block."""
    use_widest_vectors()
    # A few spare values cost less than finishing a loop one at a time.
    count = (count + _VECTOR - 1) // _VECTOR * _VECTOR
    lanes = min(count, LANES)
    key0, key1 = uint64(key), uint64(key) >> _32
    tick0, tick1 = uint64(tick), uint64(tick) >> _32
    for j in range(lanes):
        words[j], words[j + LANES], words[j + 2 * LANES], words[j + 3 * LANES] = philox(
            uint64(start // 4 + j), uint64(tensor), tick0, tick1, key0, key1
        )
    if kind == NORMAL:
        _normal(out, words, min(count, 2 * LANES))
    else:
        _laplace(out, words, count)


@helper
def _normal(out: Any, words: Any, pairs: int) -> None:
    # With up to LANES elements, only the first `pairs` words of each half are filled, or needed.
    use_widest_vectors()
    for j in range(pairs):
        out[j] = math.sqrt(f32(2) * _exponential(words[j]))
    for j in range(pairs):
        # The angle covers half the circle, and the radius's spare bit picks which half.
        sine, cosine = sin_cos32(f32(int32(words[j + 2 * LANES])) * f32(math.pi * 2.0**-32))
        out[j], out[j + 2 * LANES] = out[j] * sine, _signed(words[j], out[j] * cosine)
    interleave_loops_above()


@helper
def _laplace(out: Any, words: Any, count: int) -> None:
    for i in range(count):
        out[i] = _signed(words[i], _exponential(words[i]) * f32(math.sqrt(0.5)))
    interleave_loops_above()
