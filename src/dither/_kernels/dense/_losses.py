"""The likelihoods of `dither.likelihoods`, with their derivatives.

Each has the signature of a fused rule, and `row` is a `LOSS`. It sees `count` rows, in arrays that have
`stride` places for each output. It writes the derivatives of the batch's mean NLL by the outputs, adds to
those by its own parameter, and returns the rows' total NLL. `scratch` has room for three outputs.

If the rows have weights, the loop scales the derivatives by the outputs. Every sum over rows must go through
`_row_sums.py`.
"""

import math
from typing import Any

from numba import carray
from numba import float32 as f32

from dither._kernels.dense._activations import keeping_nan
from dither._kernels.dense._row_sums import row_count, row_sum, row_weight
from dither._kernels.fused import (
    HALF,
    ONE,
    ZERO,
    exp_of_size,
    floats,
    flushed,
    helper,
    interleave_loops_above,
    log32,
    softplus_parts,
)
from dither.likelihoods import _DF_FLOOR, _DF_SPAN, _LEAST_DISPERSION, _LOG_ROOT_TWO_PI


@helper
def _column(loss: Any, index: int, stride: int) -> Any:
    """One output, its target and its errors."""
    offset = 4 * index * stride
    return floats(loss.outputs + offset), floats(loss.targets + offset), floats(loss.errors + offset)


@helper
def _log_spread(loss: Any, index: int) -> float:
    return float(floats(loss.parameter)[index]) if loss.parameter else math.log(loss.spread)


@helper
def _add_to_gradient(loss: Any, index: int, total: float) -> None:
    if loss.parameter:
        floats(loss.gradient)[index] += f32(loss.share * total)


@helper
def _digamma(x: float) -> float:
    shift = 0.0
    while x < 8:
        shift, x = shift + 1 / x, x + 1
    s = 1 / (x * x)
    return math.log(x) - 0.5 / x - s * (1 / 12 - s * (1 / 120 - s * (1 / 252 - s / 240))) - shift


@helper
def _student_constant(df: float) -> float:
    return math.lgamma(df / 2) - math.lgamma((df + 1) / 2) + 0.5 * math.log(df * math.pi)


def categorical(row: Any, stride: int, count: int, scratch: Any) -> float:
    loss = carray(row, 1)[0]
    labels, share = floats(loss.targets), f32(loss.share)
    for i in range(count):
        scratch[i], scratch[stride + i], scratch[2 * stride + i] = floats(loss.outputs)[i], ZERO, ZERO
    for index in range(1, loss.width):
        logits = _column(loss, index, stride)[0]
        for i in range(count):
            scratch[i] = logits[i] if logits[i] > scratch[i] else scratch[i]
    for index in range(loss.width):
        logits, _, errors = _column(loss, index, stride)
        for i in range(count):
            below = scratch[i] - logits[i]
            errors[i] = exp_of_size(below, -ONE, ZERO)
            scratch[stride + i] += errors[i]
            scratch[2 * stride + i] += below if labels[i] == f32(index) else keeping_nan(ZERO, below)
    for i in range(count):
        scratch[i] = share / scratch[stride + i]
        scratch[2 * stride + i] += log32(scratch[stride + i])
    for index in range(loss.width):
        errors = _column(loss, index, stride)[2]
        for i in range(count):
            errors[i] = flushed(errors[i] * scratch[i] - (share if labels[i] == f32(index) else ZERO))
    return row_sum(loss, scratch, 2 * stride, count)


def bernoulli(row: Any, stride: int, count: int, scratch: Any) -> float:
    loss = carray(row, 1)[0]
    share, total = f32(loss.share), 0.0
    for index in range(loss.width):
        logits, labels, errors = _column(loss, index, stride)
        for i in range(count):
            sign = ONE - labels[i] - labels[i]
            nll, ratio = softplus_parts(sign * logits[i])
            scratch[i], errors[i] = keeping_nan(nll, logits[i]), flushed(share * sign * nll * ratio)
        total += row_sum(loss, scratch, 0, count)
    interleave_loops_above()
    return total


def gaussian(row: Any, stride: int, count: int, scratch: Any) -> float:
    loss = carray(row, 1)[0]
    rows, total = row_count(loss, count), 0.0
    for index in range(loss.width):
        means, targets, errors = _column(loss, index, stride)
        log_std = _log_spread(loss, index)
        inverse = f32(math.exp(-log_std))
        factor = f32(loss.share) * inverse
        for i in range(count):
            z = (means[i] - targets[i]) * inverse
            scratch[i], errors[i] = z * z, factor * z
        squares = row_sum(loss, scratch, 0, count)
        _add_to_gradient(loss, index, rows - squares)
        total += 0.5 * squares + rows * (log_std + _LOG_ROOT_TWO_PI)
    return total


def chosen_gaussian(row: Any, stride: int, count: int, scratch: Any) -> float:
    """A bandit's: the targets are the index of one output, and its value. The noise levels are only read."""
    loss = carray(row, 1)[0]
    chosen, targets, total = floats(loss.targets), floats(loss.targets + 4 * stride), 0.0
    for index in range(loss.width):
        means, _, errors = _column(loss, index, stride)
        log_std = _log_spread(loss, index)
        inverse, constant = f32(math.exp(-log_std)), f32(log_std + _LOG_ROOT_TWO_PI)
        factor = f32(loss.share) * inverse
        for i in range(count):
            z, counts = (means[i] - targets[i]) * inverse, chosen[i] == f32(index)
            scratch[i], errors[i] = (
                HALF * z * z + constant if counts else ZERO,
                factor * z if counts else ZERO,
            )
        total += row_sum(loss, scratch, 0, count)
    return total


def student_t(row: Any, stride: int, count: int, scratch: Any) -> float:
    loss = carray(row, 1)[0]
    df, rows, total = f32(loss.df), row_count(loss, count), 0.0
    for index in range(loss.width):
        centers, targets, errors = _column(loss, index, stride)
        log_scale = _log_spread(loss, index)
        inverse = f32(math.exp(-log_scale))
        factor = f32(loss.share) * inverse
        for i in range(count):
            z = (centers[i] - targets[i]) * inverse
            pull = (df + ONE) * z / (df + z * z)
            scratch[i], scratch[stride + i], errors[i] = _log1p(z * z / df), pull * z, factor * pull
        _add_to_gradient(loss, index, rows - row_sum(loss, scratch, stride, count))
        total += (df + 1) / 2 * row_sum(loss, scratch, 0, count) + rows * (
            log_scale + _student_constant(loss.df)
        )
    return total


def negative_binomial(row: Any, stride: int, count: int, scratch: Any) -> float:
    return _counts(carray(row, 1)[0], stride, count)


def exposed_counts(row: Any, stride: int, count: int, scratch: Any) -> float:
    loss = carray(row, 1)[0]
    for place in range(loss.width * stride):
        floats(loss.outputs)[place] += floats(loss.targets)[loss.width * stride + place]
    return _counts(loss, stride, count)


@helper
def _counts(loss: Any, stride: int, count: int) -> float:
    """In float64, as the likelihood itself is."""
    total = 0.0
    for index in range(loss.width):
        log_means, targets, errors = _column(loss, index, stride)
        log_dispersion = max(_log_spread(loss, index), math.log(_LEAST_DISPERSION))
        size, by_dispersion = math.exp(-log_dispersion), 0.0
        log_gamma, digamma = math.lgamma(size), _digamma(size)
        for i in range(count):
            y, logit = float(targets[i]), log_means[i] + log_dispersion
            log_odds_sum = max(logit, 0.0) + math.log1p(math.exp(-abs(logit)))
            by_logit = (size + y) * math.exp(logit - log_odds_sum) - y
            errors[i] = f32(loss.share * by_logit)
            weight = row_weight(loss, i)
            by_dispersion += weight * (by_logit - size * (log_odds_sum + digamma - _digamma(size + y)))
            total += weight * (
                (size + y) * log_odds_sum - y * logit + log_gamma + math.lgamma(y + 1) - math.lgamma(size + y)
            )
        if log_dispersion > math.log(_LEAST_DISPERSION):
            _add_to_gradient(loss, index, by_dispersion)
    return total


def heteroscedastic(row: Any, stride: int, count: int, scratch: Any) -> float:
    loss = carray(row, 1)[0]
    share, floor, rows, total = f32(loss.share), f32(loss.spread), row_count(loss, count), 0.0
    for index in range(loss.width // 2):
        means, targets, errors = _column(loss, index, stride)
        levels, _, level_errors = _column(loss, loss.width // 2 + index, stride)
        unit = floats(loss.units)[index]
        for i in range(count):
            soft, ratio = softplus_parts(levels[i])
            soft *= unit
            inverse = ONE / keeping_nan(soft + floor, levels[i])
            z = (means[i] - targets[i]) * inverse
            errors[i], level_errors[i] = share * inverse * z, share * (soft * inverse) * ratio * (ONE - z * z)
            scratch[i] = HALF * z * z + log32(soft + floor)
        total += row_sum(loss, scratch, 0, count) + rows * _LOG_ROOT_TWO_PI
    interleave_loops_above()
    return total


def heteroscedastic_t(row: Any, stride: int, count: int, scratch: Any) -> float:
    loss = carray(row, 1)[0]
    exact_df = _DF_FLOOR + _DF_SPAN * math.exp(floats(loss.parameter)[0]) if loss.parameter else loss.df
    share, floor, df = f32(loss.share), f32(loss.spread), f32(exact_df)
    log_scales = log_tails = pulls = 0.0
    for index in range(loss.width // 2):
        centers, targets, errors = _column(loss, index, stride)
        levels, _, level_errors = _column(loss, loss.width // 2 + index, stride)
        unit = floats(loss.units)[index]
        for i in range(count):
            soft, ratio = softplus_parts(levels[i])
            soft *= unit
            scratch[i], level_errors[i] = keeping_nan(soft + floor, levels[i]), soft * ratio
        for i in range(count):
            inverse = ONE / scratch[i]
            z = (centers[i] - targets[i]) * inverse
            pull = (df + ONE) * z / (df + z * z)
            errors[i] = share * inverse * pull
            level_errors[i] *= share * inverse * (ONE - pull * z)
            scratch[stride + i], scratch[2 * stride + i] = z * z / df, pull * z
        for i in range(count):
            scratch[i], scratch[stride + i] = log32(scratch[i]), _log1p(scratch[stride + i])
        log_scales += row_sum(loss, scratch, 0, count)
        log_tails += row_sum(loss, scratch, stride, count)
        pulls += row_sum(loss, scratch, 2 * stride, count)
    terms = row_count(loss, count) * (loss.width // 2)
    by_constant = _digamma(exact_df / 2) - _digamma((exact_df + 1) / 2) + 1 / exact_df
    _add_to_gradient(
        loss, 0, (exact_df - _DF_FLOOR) / 2 * (terms * by_constant + log_tails - pulls / exact_df)
    )
    return log_scales + (exact_df + 1) / 2 * log_tails + terms * _student_constant(exact_df)


@helper
def _log1p(x: Any) -> Any:
    """The second term restores what the sum rounded away, which a large df would magnify."""
    total = ONE + x
    return log32(total) + (x - (total - ONE)) / total
