"""The fused rules. Each updates one block of one tensor, and `_launch` calls it for every block.

A rule gets its update as a record, in which a tensor is an address (0 for None) and `a.b` is `a_b`.
It returns its part of the sum that the update reports, or 0.
`scratch` points to the thread's workspace and has the tensors' element type. Loops run over 1-D
arrays with scalars of that type, which is what lets LLVM vectorise them.
"""

import math
from typing import Any

from numba import carray, float32, int32, uint32

from dither import _updates
from dither._kernels.fused._compile import helper, reduction
from dither._kernels.fused._elementary import (
    HALF,
    ONE,
    TINY,
    ZERO,
    exp_of_size,
    flushed,
    rho_of,
    softplus_parts,
)
from dither._kernels.fused._intrinsics import interleave_loops_above, pointer_like, use_widest_vectors
from dither._kernels.fused._philox import BLOCK, fill_noise
from dither._updates import FLAT, GIVEN, LAPLACE, LEAST_SHARE_OF_DECAY, LONGEST_STEP, MIXTURE, NORMAL

WORKSPACE_BLOCKS = 7
# While σ/|μ| is above this, w - μ gives ε to within 2e-5 even in float32.
_RESOLVED = float32(1 / 256)
_NO_SPREAD = float32(-math.inf)


@helper
def _block(address: int, start: int, count: int, scratch: Any) -> Any:
    return carray(pointer_like(address + start * carray(scratch, 1).itemsize, scratch), count)


@helper
def _workspace(scratch: Any, index: int) -> Any:
    return _block(carray(scratch, 1).ctypes.data, index * BLOCK, BLOCK, scratch)


@reduction
def sum_of_products(values: Any, others: Any, count: int) -> Any:
    use_widest_vectors()
    total = values.dtype.type(0)
    for i in range(count):
        total += values[i] * others[i]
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
def _noise_name(update: Any) -> Any:
    return update.noise_kind, update.noise_key, update.noise_tensor, update.noise_tick, update.noise_values


@helper
def _next_noise_name(update: Any) -> Any:
    name = update.next_noise_kind, update.next_noise_key, update.next_noise_tensor, update.next_noise_tick
    return (*name, update.next_noise_values)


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
def _prior(update: Any) -> Any:
    """As a tuple it has one type for all the rules, so `_drift` is compiled once."""
    pull = update.prior_kind, update.prior_strength, update.prior_extra, update.prior_log_odds
    return (*pull, update.prior_center, update.prior_values, update.prior_scale)


@helper
def _drift(prior: Any, at: Any, gradient: Any, start: int, count: int, scratch: Any) -> Any:
    """u = g - ∇log p(w)/N. Uses workspace blocks 3 and 4."""
    use_widest_vectors()
    kind, prior_strength, prior_extra, prior_log_odds, prior_center, prior_values, prior_scale = prior
    real = at.dtype.type
    out, offset = _workspace(scratch, 3), at
    if prior_center:
        offset, center = _workspace(scratch, 4), _block(prior_center, start, count, scratch)
        for i in range(count):
            offset[i] = at[i] - center[i]

    scale, strength = real(prior_scale), real(prior_scale * prior_strength)
    values = _block(prior_values, start, count, scratch)
    if kind == FLAT:
        for i in range(count):
            out[i] = gradient[i]
    elif kind == NORMAL and not prior_values:
        for i in range(count):
            out[i] = gradient[i] + strength * offset[i]
    elif kind == NORMAL:
        for i in range(count):
            out[i] = gradient[i] + scale * values[i] * offset[i]
    elif kind == LAPLACE:
        for i in range(count):
            out[i] = gradient[i] + (math.copysign(strength, offset[i]) if offset[i] != ZERO else ZERO)
    elif kind == MIXTURE:
        extra, log_odds = real(prior_extra), real(min(max(prior_log_odds, -69.0), 69.0))
        for i in range(count):
            wide_odds = exp_of_size(HALF * extra * offset[i] * offset[i], ONE, -log_odds)
            out[i] = gradient[i] + offset[i] * (strength + scale * extra / (ONE + wide_odds))
    else:
        for i in range(count):
            out[i] = gradient[i] + scale * values[i]
    interleave_loops_above()
    return out


@helper
def _rates(update: Any) -> Any:
    betas = update.rates_beta1, update.rates_beta2
    return (update.rates_step_size, *betas, update.rates_debias, update.rates_eps)


@helper
def _rho_rates(update: Any) -> Any:
    betas = update.rho_rates_beta1, update.rho_rates_beta2
    return (update.rho_rates_step_size, *betas, update.rho_rates_debias, update.rho_rates_eps)


@helper
def _adam_constants(rates: Any, scale: float, like: Any) -> Any:
    """For a gradient that is still to be multiplied by `scale`."""
    step_size, beta1, beta2, debias, eps = rates
    real = like.dtype.type
    gains = real(scale * (1 - beta1)), real(scale * scale * (1 - beta2))
    return (real(beta1), real(beta2), *gains, real(step_size / debias), real(eps / debias))


@helper
def _adam(constants: Any, gradient: Any, first: Any, second: Any, floor: Any) -> Any:
    """One weight's move, and its new moments. A tiny `floor` keeps the first from denormals at no cost."""
    beta1, beta2, gain1, gain2, step_size, eps = constants
    first = beta1 * first + (gain1 * gradient + floor)
    second = beta2 * second + (gain2 * gradient * gradient + TINY)
    return step_size * (first / (math.sqrt(second) + eps)), first, second


@helper
def _summed(address: int, values: Any, scale: float, start: int, count: int, scratch: Any) -> Any:
    """The running sum at the address with `scale` times the values added, or the values if there is none."""
    if not address:
        return values
    total, factor = _block(address, start, count, scratch), values.dtype.type(scale)
    for i in range(count):
        total[i] += factor * values[i]
    return total


@helper
def _step_length(update: Any, start: int, count: int, scratch: Any) -> Any:
    """Uses workspace block 5."""
    length = _block(update.length, start, count, scratch)
    if update.prior_kind != NORMAL:
        return length
    out, real = _workspace(scratch, 5), length.dtype.type
    if update.prior_values:
        precision = _block(update.prior_values, start, count, scratch)
        for i in range(count):
            longest = real(LONGEST_STEP) / math.sqrt(precision[i])
            out[i] = length[i] if length[i] < longest else longest
    else:
        longest = real(LONGEST_STEP / math.sqrt(update.prior_strength))
        for i in range(count):
            out[i] = length[i] if length[i] < longest else longest
    return out


def scan(row: Any, start: int, count: int, scratch: Any) -> float:
    update = carray(row, 1)[0]
    values = _block(update.weights, start, count, scratch)
    return sum_of_products(values, values, count)


def fill(row: Any, start: int, count: int, scratch: Any) -> float:
    update = carray(row, 1)[0]
    out, noise = (
        _block(update.weights, start, count, scratch),
        _noise(_noise_name(update), start, count, scratch),
    )
    for i in range(count):
        out[i] = noise[i]
    return 0.0


def adam(row: Any, start: int, count: int, scratch: Any) -> float:
    update = carray(row, 1)[0]
    weights = _block(update.weights, start, count, scratch)
    first, second = _block(update.first, start, count, scratch), _block(update.second, start, count, scratch)
    drift = _drift(
        _prior(update), weights, _gradient(update.gradient, start, count, scratch), start, count, scratch
    )
    constants, growth = (
        _adam_constants(_rates(update), update.clip, weights),
        weights.dtype.type(update.growth),
    )
    for i in range(count):
        # No floor here, so that a weight with no gradient stays exactly where it is.
        move, moment, second[i] = _adam(constants, drift[i], first[i], second[i], ZERO)
        first[i] = flushed(moment)
        weights[i] -= move * (ONE + growth * abs(weights[i]))
    return 0.0


def langevin(row: Any, start: int, count: int, scratch: Any) -> float:
    use_widest_vectors()
    update = carray(row, 1)[0]
    weights = _block(update.weights, start, count, scratch)
    real = weights.dtype.type
    lr, kept, noise_std = real(update.lr), real(1 - update.friction), real(update.noise_std)
    noise = _noise(_noise_name(update), start, count, scratch)
    move = _drift(
        _prior(update), weights, _gradient(update.gradient, start, count, scratch), start, count, scratch
    )
    for i in range(count):
        move[i] = noise_std * noise[i] - lr * move[i]
    if update.velocity:
        velocity = _block(update.velocity, start, count, scratch)
        for i in range(count):
            velocity[i] = flushed(kept * velocity[i] + move[i])
        move = velocity
    for i in range(count):
        weights[i] = flushed(weights[i] + move[i])
    return sum_of_products(move, move, count)


def preconditioned(row: Any, start: int, count: int, scratch: Any) -> float:
    use_widest_vectors()
    update = carray(row, 1)[0]
    weights = _block(update.weights, start, count, scratch)
    real = weights.dtype.type
    stretch, kept, noise_std = real(update.stretch), real(1 - update.friction), real(update.noise_std)
    force = real(update.stretch / update.prior_scale)
    noise = _noise(_noise_name(update), start, count, scratch)
    kick = _drift(
        _prior(update), weights, _gradient(update.gradient, start, count, scratch), start, count, scratch
    )
    length = _step_length(update, start, count, scratch)
    momentum = (
        _block(update.momentum, start, count, scratch)
        if update.momentum
        else _gradient(0, start, count, scratch)
    )
    for i in range(count):
        moving = kept * momentum[i] + (noise_std * noise[i] - force * length[i] * kick[i])
        momentum[i] = moving
        weights[i] += stretch * length[i] * moving
    return sum_of_products(momentum, momentum, count)


def change(row: Any, start: int, count: int, scratch: Any) -> float:
    use_widest_vectors()
    update = carray(row, 1)[0]
    weights = _block(update.weights, start, count, scratch)
    product, num_data = weights.dtype.type(update.last_product), weights.dtype.type(1 / update.prior_scale)
    drift = _drift(
        _prior(update), weights, _gradient(update.gradient, start, count, scratch), start, count, scratch
    )
    length = _step_length(update, start, count, scratch)
    last, moved = (
        _block(update.last_drift, start, count, scratch),
        _block(update.last_change, start, count, scratch),
    )
    squares, next_probe = (
        _block(update.squares, start, count, scratch),
        _block(update.next_probe, start, count, scratch),
    )
    for i in range(count):
        next_probe[i] += product * moved[i]
        z = flushed(length[i] * num_data * (drift[i] - last[i]))
        moved[i], last[i] = z, drift[i]
        squares[i] += z * z
    return sum_of_products(moved, _block(update.probe, start, count, scratch), count)


def draw(row: Any, start: int, count: int, scratch: Any) -> float:
    use_widest_vectors()
    update = carray(row, 1)[0]
    mean, rho = _block(update.mean, start, count, scratch), _block(update.rho, start, count, scratch)
    epsilon = _noise(_noise_name(update), start, count, scratch)
    weights = _block(update.weights, start, count, scratch)
    for i in range(count):
        center, drawn = mean[i], mean[i] + softplus_parts(rho[i])[0] * epsilon[i]
        weights[i] = center if rho[i] == _NO_SPREAD else drawn
    interleave_loops_above()
    return 0.0


def variational(row: Any, start: int, count: int, scratch: Any) -> float:
    # Each Adam update shares a loop with a softplus: the divider and the multipliers then work at once.
    use_widest_vectors()
    update = carray(row, 1)[0]
    weights = _block(update.weights, start, count, scratch)
    mean, rho = _block(update.mean, start, count, scratch), _block(update.rho, start, count, scratch)
    share = 1 / max(update.draws, 1) if update.mean_sum else update.clip
    constants, real = _adam_constants(_rates(update), share, weights), weights.dtype.type
    step_size, eps = constants[4:]
    kept, behind, ahead = real(update.kept), real(1 - update.ahead), real(share * update.ahead)

    gradient = _gradient(update.gradient, start, count, scratch)
    drift = _drift(_prior(update), mean if update.exact_kl else weights, gradient, start, count, scratch)
    direction = _block(update.direction, start, count, scratch) if update.direction else drift
    by_mean = _summed(update.mean_sum, direction, update.clip, start, count, scratch)
    first, second = (
        _block(update.mean_first, start, count, scratch),
        _block(update.mean_second, start, count, scratch),
    )
    std, slope, offset = _workspace(scratch, 5), _workspace(scratch, 6), _workspace(scratch, 0)
    unresolved = int32(0)
    for i in range(count):
        center, (sigma, slope[i]) = mean[i], softplus_parts(rho[i])
        std[i], offset[i] = sigma, weights[i] - center
        unresolved = int32(unresolved | (sigma < _RESOLVED * abs(center)))
        _, moment, square = _adam(constants, by_mean[i], first[i], second[i], TINY)
        first[i], second[i] = moment, square
        move = step_size * ((behind * moment + ahead * by_mean[i]) / (math.sqrt(square) + eps))
        mean[i] = kept * center - move
    if unresolved:
        # w - μ has lost σ·ε to rounding, so ε comes from its counter again.
        epsilon = _noise(_noise_name(update), start, count, scratch)
        for i in range(count):
            offset[i] = std[i] * epsilon[i]

    # ∂ρ = (h·σ·ε - k/N)·sigmoid(ρ)/σ
    scale, strength = (
        weights.dtype.type(update.prior_scale),
        weights.dtype.type(update.prior_scale * update.prior_strength),
    )
    if not update.exact_kl:
        for i in range(count):
            slope[i] *= drift[i] * offset[i] - scale
    elif update.prior_values:
        precision = _block(update.prior_values, start, count, scratch)
        for i in range(count):
            slope[i] *= gradient[i] * offset[i] + scale * (precision[i] * std[i] * std[i] - ONE)
    else:
        for i in range(count):
            slope[i] *= gradient[i] * offset[i] + strength * std[i] * std[i] - scale
    by_rho = _summed(update.rho_sum, slope, update.clip, start, count, scratch)

    first, second = (
        _block(update.rho_first, start, count, scratch),
        _block(update.rho_second, start, count, scratch),
    )
    constants, most = _adam_constants(_rho_rates(update), share, weights), weights.dtype.type(update.most_rho)
    if update.next_noise_kind == FLAT:
        for i in range(count):
            move, first[i], second[i] = _adam(constants, by_rho[i], first[i], second[i], TINY)
            moved = rho[i] - move
            rho[i] = most if moved > most else moved
        return 0.0
    epsilon = _noise(_next_noise_name(update), start, count, scratch)
    for i in range(count):
        move, first[i], second[i] = _adam(constants, by_rho[i], first[i], second[i], TINY)
        moved = rho[i] - move
        moved = most if moved > most else moved
        rho[i], weights[i] = moved, mean[i] + softplus_parts(moved)[0] * epsilon[i]
    interleave_loops_above()
    return 0.0


def online_newton(row: Any, start: int, count: int, scratch: Any) -> float:
    use_widest_vectors()
    update = carray(row, 1)[0]
    weights = _block(update.weights, start, count, scratch)
    mean, rho = _block(update.mean, start, count, scratch), _block(update.rho, start, count, scratch)
    curvature, real = _block(update.curvature, start, count, scratch), weights.dtype.type
    gradient = _gradient(update.gradient, start, count, scratch)
    drift = _drift(_prior(update), mean if update.exact_kl else weights, gradient, start, count, scratch)
    scale, clip = real(update.prior_scale), real(update.clip)

    # The drift is parted into ĝ, which stays in its place, and a normal prior's δ·m.
    prior_part, decay, surprise = _workspace(scratch, 4), _workspace(scratch, 5), _workspace(scratch, 6)
    for i in range(count):
        prior_part[i], decay[i] = ZERO, ZERO
    if update.exact_kl:
        if update.prior_values:
            precision = _block(update.prior_values, start, count, scratch)
            for i in range(count):
                decay[i] = scale * precision[i]
        else:
            for i in range(count):
                decay[i] = scale * real(update.prior_strength)
        for i in range(count):
            prior_part[i], drift[i] = clip * (drift[i] - gradient[i]), gradient[i]
    epsilon = _noise(_noise_name(update), start, count, scratch)
    for i in range(count):
        surprise[i] = drift[i] * epsilon[i] / softplus_parts(rho[i])[0] - curvature[i]
    gradients = _summed(update.mean_sum, drift, update.clip, start, count, scratch)
    surprises = _summed(update.curvature_sum, surprise, update.clip, start, count, scratch)

    if update.draws:
        first, second = (
            _block(update.first, start, count, scratch),
            _block(update.second, start, count, scratch),
        )
        share = real(1 / update.draws if update.mean_sum else update.clip)
        rate, caution = (
            real(update.curvature_rate),
            real(update.curvature_rate * update.caution / update.prior_scale),
        )
        floor, radius = real(update.least_precision * update.prior_scale), real(update.clip_radius)
        gain, square_rate = real(1 - update.beta1), real(update.square_rate)
        lr, debias = real(update.lr), real(update.debias)
        for i in range(count):
            least = max(real(LEAST_SHARE_OF_DECAY) * decay[i], floor) + TINY
            total = max(curvature[i] + decay[i], least)
            relative = rate * share * surprises[i] / (total + caution * second[i])
            total = max(total * (ONE + relative * (ONE + HALF * relative)), least)
            curvature[i], rho[i] = total - decay[i], rho_of(math.sqrt(scale / total))
            own = share * gradients[i]
            first[i] += gain * (own - first[i]) + TINY
            second[i] += square_rate * (own * own - second[i]) + TINY
            mean[i] -= lr * min(max((first[i] * debias + prior_part[i]) / total, -radius), radius)
    if update.next_noise_kind != FLAT:
        epsilon = _noise(_next_noise_name(update), start, count, scratch)
        for i in range(count):
            weights[i] = mean[i] + softplus_parts(rho[i])[0] * epsilon[i]
    return 0.0


RULES: dict[type, Any] = {
    _updates.SumOfSquares: scan,
    _updates.Fill: fill,
    _updates.Adam: adam,
    _updates.Langevin: langevin,
    _updates.Preconditioned: preconditioned,
    _updates.TunerProbe: change,
    _updates.Draw: draw,
    _updates.Variational: variational,
    _updates.OnlineNewton: online_newton,
}
