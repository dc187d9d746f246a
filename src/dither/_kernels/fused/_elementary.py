"""exp, log, sine and softplus as branch-free polynomials, which LLVM can vectorise and libm's cannot."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32 as f32
from numba import int32, types
from numba.extending import overload
from numpy.polynomial import Chebyshev, Polynomial

from dither._kernels.fused._compile import OPTIONS, helper
from dither._kernels.fused._intrinsics import bits_of, float_of, polynomial

ZERO, HALF, ONE, TINY = f32(0), f32(0.5), f32(1), f32(1e-30)
_LOG2_E = f32(1 / math.log(2))
_ROOT_HALF_BITS = 0x3F3504F3
# Adding this leaves a number's nearest integer in the low bits.
_ROUNDER = f32(1.5 * 2**23)


def _approximation(function: Callable[[Any], Any], degree: int, low: float, high: float) -> Any:
    return polynomial(Chebyshev.interpolate(function, degree, [low, high]).convert(kind=Polynomial).coef)


# What enters a gradient is good to 4e-7. What only shapes the noise is good to 2e-6.
_exp2 = _approximation(np.exp2, 5, -0.5, 0.5)
_log1p_ratio = _approximation(lambda x: np.log1p(x) / x, 7, 0, 1)
_log1p_ratio_near_zero = _approximation(lambda x: np.log1p(x) / x, 6, 0.5**0.5 - 1, 2**0.5 - 1)
_sine_ratio = _approximation(lambda s: np.sin(s**0.5) / s**0.5, 3, 0, math.pi**2 / 4)
_cosine = _approximation(lambda s: np.cos(s**0.5), 4, 0, math.pi**2 / 4)


@helper
def flushed(x: Any) -> Any:
    """Arithmetic on denormals is many times slower, and decaying state ends up there."""
    return ZERO if abs(x) < TINY else x


@helper
def log32(x: Any) -> Any:
    """For a positive, normal float32."""
    exponent = int32(int32(bits_of(x) - _ROOT_HALF_BITS) >> 23)
    fraction = float_of(int32(bits_of(x) - (exponent << 23))) - ONE
    return f32(exponent) * f32(math.log(2)) + fraction * _log1p_ratio_near_zero(fraction)


@helper
def sin_cos32(x: Any) -> Any:
    """For |x| up to π/2."""
    return x * _sine_ratio(x * x), _cosine(x * x)


def exp_of_size(size: Any, sign: Any, shift: Any) -> Any:
    """exp(sign·|size| + shift). In float32 the exponent stops at ±69, so the result is a normal number."""
    return math.exp(min(sign * abs(size) + shift, 600.0))


@overload(exp_of_size, jit_options={**OPTIONS, "forceinline": True})
def _exp_of_size_for(size: Any, sign: Any, shift: Any) -> Any:
    def single(size: Any, sign: Any, shift: Any) -> Any:
        # Positive floats order as their bits do, and an integer minimum is one instruction.
        bits, most = int32(bits_of(size) & 0x7FFFFFFF), bits_of(abs(f32(69) - sign * shift))
        power = float_of(bits if bits < most else most) * (sign * _LOG2_E) + shift * _LOG2_E
        rounded = power + _ROUNDER
        return float_of(int32(bits_of(_exp2(power - (rounded - _ROUNDER))) + (bits_of(rounded) << 23)))

    return single if size == types.float32 else exp_of_size


def log1p_ratio(x: Any) -> Any:
    """log(1 + x)/x for x from 0 to 1."""
    return math.log1p(x) / x if x > 0 else 1.0


@overload(log1p_ratio, jit_options={**OPTIONS, "forceinline": True})
def _log1p_ratio_for(x: Any) -> Any:
    def single(x: Any) -> Any:
        return _log1p_ratio(x)

    return single if x == types.float32 else log1p_ratio


def rho_of(std: Any) -> Any:
    """The inverse of softplus."""
    return std + math.log(-math.expm1(-std))


@overload(rho_of, jit_options={**OPTIONS, "forceinline": True})
def _rho_of_for(std: Any) -> Any:
    def single(std: Any) -> Any:
        # A series where 1 - exp(-σ) would cancel.
        is_small = std < f32(0.25)
        rest = std * (HALF + std * f32(1 / 24)) if is_small else std
        return rest + log32(std if is_small else ONE - exp_of_size(std, -ONE, ZERO))

    return single if std == types.float32 else rho_of


@helper
def softplus_parts(rho: Any) -> Any:
    """σ and sigmoid(ρ)/σ. The second is one ratio, so it stays right where both underflow."""
    small = exp_of_size(rho, -ONE, ZERO)
    ratio = log1p_ratio(small)
    std = (rho if rho > ZERO else ZERO) + small * ratio
    return std, ONE / ((ONE + small) * (std if rho > ZERO else ratio))
