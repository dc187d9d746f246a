"""The fused rules. Each updates one block of one tensor, and `_launch` calls it for every block.

A rule gets its job as a record, in which a tensor is an address (0 for None) and `a.b` is `a_b`.
`scratch` points to the thread's workspace and has the tensors' element type. Loops run over 1-D
arrays with scalars of that type, which is what lets LLVM vectorise them.
"""

import math
from typing import Any

from numba import carray, uint32

from dither.kernels import _jobs as jobs
from dither.kernels._jobs import FLAT, GIVEN, LAPLACE, MIXTURE, NORMAL
from dither.kernels.fused._compile import helper, reduction
from dither.kernels.fused._elementary import HALF, ONE, ZERO, flushed, sigmoid, softplus_parts
from dither.kernels.fused._intrinsics import interleave_loops_above, pointer_like
from dither.kernels.fused._philox import BLOCK, fill_noise

WORKSPACE_BLOCKS = 6


@helper
def _block(address: int, start: int, count: int, scratch: Any) -> Any:
    return carray(pointer_like(address + start * carray(scratch, 1).itemsize, scratch), count)


@helper
def _workspace(scratch: Any, index: int) -> Any:
    return _block(carray(scratch, 1).ctypes.data, index * BLOCK, BLOCK, scratch)


@reduction
def _sum_of_squares(values: Any, count: int) -> Any:
    total = values.dtype.type(0)
    for i in range(count):
        total += values[i] * values[i]
    return total


@helper
def _noise(name: Any, start: int, count: int, scratch: Any) -> Any:
    """Uses workspace blocks 0 and 1."""
    kind, key, tensor, tick, values = name
    if kind == GIVEN:
        return _block(values, start, count, scratch)
    out = _workspace(scratch, 0)
    fill_noise(out, _workspace(scratch, 1).view(uint32), kind, key, tensor, tick, start, count)
    return out


@helper
def _noise_name(job: Any) -> Any:
    return job.noise_kind, job.noise_key, job.noise_tensor, job.noise_tick, job.noise_values


@helper
def _gradient(address: int, start: int, count: int, scratch: Any) -> Any:
    """Uses workspace block 2."""
    if address:
        return _block(address, start, count, scratch)
    zeros = _workspace(scratch, 2)
    for i in range(count):
        zeros[i] = ZERO
    return zeros


@helper
def _drift(job: Any, at: Any, gradient: Any, start: int, count: int, scratch: Any) -> Any:
    """u = g - ∇log p(w)/N. Uses workspace blocks 3 and 4."""
    real = at.dtype.type
    out, offset = _workspace(scratch, 3), at
    if job.prior_center:
        offset, center = _workspace(scratch, 4), _block(job.prior_center, start, count, scratch)
        for i in range(count):
            offset[i] = at[i] - center[i]

    scale, strength = real(job.prior_scale), real(job.prior_scale * job.prior_strength)
    values = _block(job.prior_values, start, count, scratch)
    if job.prior_kind == FLAT:
        for i in range(count):
            out[i] = gradient[i]
    elif job.prior_kind == NORMAL and not job.prior_values:
        for i in range(count):
            out[i] = gradient[i] + strength * offset[i]
    elif job.prior_kind == NORMAL:
        for i in range(count):
            out[i] = gradient[i] + scale * values[i] * offset[i]
    elif job.prior_kind == LAPLACE:
        for i in range(count):
            out[i] = gradient[i] + (math.copysign(strength, offset[i]) if offset[i] != ZERO else ZERO)
    elif job.prior_kind == MIXTURE:
        extra, log_odds = real(job.prior_extra), real(job.prior_log_odds)
        for i in range(count):
            narrow_share = sigmoid(log_odds - HALF * extra * offset[i] * offset[i])
            out[i] = gradient[i] + offset[i] * (strength + scale * extra * narrow_share)
    else:
        for i in range(count):
            out[i] = gradient[i] + scale * values[i]
    interleave_loops_above()
    return out


@helper
def _adam(
    job: Any, weights: Any, gradient: Any, scale: float, first: Any, second: Any, growth: float
) -> None:
    real = weights.dtype.type
    gain1, gain2 = real(1 - job.rates_beta1), real(1 - job.rates_beta2)
    step_size, debias, eps = real(job.rates_step_size), real(job.rates_debias), real(job.rates_eps)
    factor, lengthening = real(scale), real(growth)
    for i in range(len(weights)):
        g = factor * gradient[i]
        m = flushed(first[i] + gain1 * (g - first[i]))
        v = flushed(second[i] + gain2 * (g * g - second[i]))
        move = step_size * m / (math.sqrt(v) * debias + eps)
        first[i], second[i] = m, v
        weights[i] = flushed(weights[i] - move * (ONE + lengthening * abs(weights[i])))
    interleave_loops_above()


@helper
def _draw(weights: Any, mean: Any, rho: Any, epsilon: Any) -> None:
    for i in range(len(weights)):
        weights[i] = mean[i] + softplus_parts(rho[i])[0] * epsilon[i]
    interleave_loops_above()


def scan(row: Any, start: int, count: int, scratch: Any, sums: Any) -> None:
    job = carray(row, 1)[0]
    sums[0] = _sum_of_squares(_block(job.weights, start, count, scratch), count)
    sums[1] = _sum_of_squares(_gradient(job.gradient, start, count, scratch), count)


def fill(row: Any, start: int, count: int, scratch: Any, sums: Any) -> None:
    job = carray(row, 1)[0]
    out, noise = _block(job.weights, start, count, scratch), _noise(_noise_name(job), start, count, scratch)
    for i in range(count):
        out[i] = noise[i]


def adam(row: Any, start: int, count: int, scratch: Any, sums: Any) -> None:
    job = carray(row, 1)[0]
    weights = _block(job.weights, start, count, scratch)
    first, second = _block(job.first, start, count, scratch), _block(job.second, start, count, scratch)
    drift = _drift(job, weights, _gradient(job.gradient, start, count, scratch), start, count, scratch)
    _adam(job, weights, drift, job.clip, first, second, job.growth)


def langevin(row: Any, start: int, count: int, scratch: Any, sums: Any) -> None:
    job = carray(row, 1)[0]
    weights = _block(job.weights, start, count, scratch)
    real = weights.dtype.type
    lr, kept, noise_std = real(job.lr), real(1 - job.friction), real(job.noise_std)
    noise = _noise(_noise_name(job), start, count, scratch)
    move = _drift(job, weights, _gradient(job.gradient, start, count, scratch), start, count, scratch)
    for i in range(count):
        move[i] = noise_std * noise[i] - lr * move[i]
    if job.velocity:
        velocity = _block(job.velocity, start, count, scratch)
        for i in range(count):
            velocity[i] = flushed(kept * velocity[i] + move[i])
        move = velocity
    for i in range(count):
        weights[i] = flushed(weights[i] + move[i])
    sums[0] = _sum_of_squares(move, count)


def draw(row: Any, start: int, count: int, scratch: Any, sums: Any) -> None:
    job = carray(row, 1)[0]
    mean, rho = _block(job.mean, start, count, scratch), _block(job.rho, start, count, scratch)
    epsilon = _noise(_noise_name(job), start, count, scratch)
    _draw(_block(job.weights, start, count, scratch), mean, rho, epsilon)


def variational(row: Any, start: int, count: int, scratch: Any, sums: Any) -> None:
    job = carray(row, 1)[0]
    weights = _block(job.weights, start, count, scratch)
    mean, rho = _block(job.mean, start, count, scratch), _block(job.rho, start, count, scratch)
    real = weights.dtype.type
    scale, clip = real(job.prior_scale), real(job.clip)

    # ε comes from its counter again, since (w - μ)/σ loses it when σ is small.
    epsilon = _noise(_noise_name(job), start, count, scratch)
    gradient = _gradient(job.gradient, start, count, scratch)
    by_mean = _drift(job, mean if job.exact_kl else weights, gradient, start, count, scratch)
    by_rho = _workspace(scratch, 5)
    if job.exact_kl:
        precision = _block(job.prior_values, start, count, scratch)
        if not job.prior_values:
            precision = _workspace(scratch, 4)
            for i in range(count):
                precision[i] = job.prior_strength
        for i in range(count):
            std, gate, slope = softplus_parts(rho[i])
            by_rho[i] = (gradient[i] * epsilon[i] + scale * precision[i] * std) * gate - scale * slope
    else:
        for i in range(count):
            _, gate, slope = softplus_parts(rho[i])
            by_rho[i] = by_mean[i] * epsilon[i] * gate - scale * slope
    interleave_loops_above()

    if job.mean_sum:
        mean_sum = _block(job.mean_sum, start, count, scratch)
        rho_sum = _block(job.rho_sum, start, count, scratch)
        for i in range(count):
            mean_sum[i] += clip * by_mean[i]
            rho_sum[i] += clip * by_rho[i]
        by_mean, by_rho, clip = mean_sum, rho_sum, real(1)
    if job.draws:
        first = _block(job.mean_first, start, count, scratch)
        second = _block(job.mean_second, start, count, scratch)
        _adam(job, mean, by_mean, clip / job.draws, first, second, 0.0)
        first = _block(job.rho_first, start, count, scratch)
        second = _block(job.rho_second, start, count, scratch)
        _adam(job, rho, by_rho, clip / job.draws, first, second, 0.0)

    name = job.next_noise_kind, job.next_noise_key, job.next_noise_tensor, job.next_noise_tick
    _draw(weights, mean, rho, _noise((*name, job.next_noise_values), start, count, scratch))


RULES: dict[type, Any] = {
    jobs.Scan: scan,
    jobs.Fill: fill,
    jobs.Adam: adam,
    jobs.Langevin: langevin,
    jobs.Draw: draw,
    jobs.Variational: variational,
}
