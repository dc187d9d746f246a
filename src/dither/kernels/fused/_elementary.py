"""exp, log, sine and softplus as branch-free polynomials, which LLVM can vectorise and libm's cannot."""

import math
from typing import Any

from numba import float32 as f32
from numba import int32, types
from numba.extending import overload

from dither.kernels.fused._compile import OPTIONS, helper
from dither.kernels.fused._intrinsics import bits_of, float_of

ZERO, HALF, ONE, TWO = f32(0), f32(0.5), f32(1), f32(2)
_TINY = f32(1e-30)
_ROOT_HALF_BITS = 0x3F3504F3
# ln 2 in two parts, the first short enough to multiply exactly.
_LN2_HEAD, _LN2_TAIL = f32(0.693359375), f32(math.log(2) - 0.693359375)


@helper
def flushed(x: Any) -> Any:
    """Arithmetic on denormals is many times slower, and decaying state ends up there."""
    return ZERO if abs(x) < _TINY else x


@helper
def _atanh_over_z(z: Any) -> Any:
    """For |z| up to 1/3."""
    s = z * z
    tail = f32(1 / 7) + s * (f32(1 / 9) + s * (f32(1 / 11) + s * f32(1 / 13)))
    return ONE + s * (f32(1 / 3) + s * (f32(1 / 5) + s * tail))


@helper
def log32(x: Any) -> Any:
    """For a positive, normal float32."""
    exponent = int32(int32(bits_of(x) - _ROOT_HALF_BITS) >> 23)
    mantissa = float_of(int32(bits_of(x) - (exponent << 23)))
    z = (mantissa - ONE) / (mantissa + ONE)
    s = z * z
    series = TWO + s * (f32(2 / 3) + s * (f32(2 / 5) + s * f32(2 / 7)))
    return f32(exponent) * f32(math.log(2)) + z * series


@helper
def sin_cos32(x: Any) -> Any:
    """For |x| up to π/2."""
    s = x * x
    tail = f32(-1 / 5040) + s * (f32(1 / 362880) + s * f32(-1 / 39916800))
    sine = x * (ONE + s * (f32(-1 / 6) + s * (f32(1 / 120) + s * tail)))
    tail = f32(-1 / 720) + s * (f32(1 / 40320) + s * f32(-1 / 3628800))
    return sine, ONE + s * (f32(-1 / 2) + s * (f32(1 / 24) + s * tail))


def decay(x: Any) -> Any:
    """exp(-x) for x ≥ 0."""
    return math.exp(-x)


@overload(decay, jit_options={**OPTIONS, "forceinline": True})
def _decay_for(x: Any) -> Any:
    def single(x: Any) -> Any:
        bounded = x if x < f32(69) else f32(69)
        halvings = int32(bounded * f32(1 / math.log(2)) + HALF)
        r = (f32(halvings) * _LN2_HEAD - bounded) + f32(halvings) * _LN2_TAIL
        tail = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
        series = ONE + r * (ONE + r * (HALF + r * (f32(1 / 6) + r * tail)))
        return series * float_of(int32((127 - halvings) << 23)) if x < f32(69) else ZERO

    return single if x == types.float32 else decay


def log1p_ratio(x: Any) -> Any:
    """log(1 + x)/x for x from 0 to 1."""
    return math.log1p(x) / x if x > 0 else 1.0


@overload(log1p_ratio, jit_options={**OPTIONS, "forceinline": True})
def _log1p_ratio_for(x: Any) -> Any:
    def single(x: Any) -> Any:
        inverse = ONE / (TWO + x)
        return TWO * inverse * _atanh_over_z(x * inverse)

    return single if x == types.float32 else log1p_ratio


@helper
def sigmoid(x: Any) -> Any:
    small = decay(abs(x))
    return (small if x < ZERO else ONE) / (ONE + small)


@helper
def softplus_parts(rho: Any) -> Any:
    """σ, sigmoid(ρ) and sigmoid(ρ)/σ. The last is one ratio, so it stays right where both underflow."""
    small = decay(abs(rho))
    ratio = log1p_ratio(small)
    negative = rho < ZERO
    std = (ZERO if negative else rho) + small * ratio
    slope = ONE / ((ONE + small) * (ratio if negative else std))
    return std, slope * std, slope
