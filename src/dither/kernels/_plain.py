"""Every rule in plain torch, for any device. The tests hold the fused kernels to these.

A rule works element by element, and one that reports a sum returns its terms. That lets `_buckets.py` run
it on many tensors at once, with a column in place of any float of the job.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dither.kernels import _jobs as jobs
from dither.kernels._noise import noise_like
from dither.kernels._softplus import log_softplus_slope, softplus


def pull(prior: jobs.Pull, weights: Tensor) -> Tensor:
    """-∇log p(w)."""
    offset = weights if prior.center is None else weights - prior.center
    if prior.kind == jobs.NORMAL:
        return offset * _precision(prior)
    if prior.kind == jobs.LAPLACE:
        return offset.sign() * prior.strength
    if prior.kind == jobs.MIXTURE:
        narrow_share = torch.sigmoid(prior.log_odds - 0.5 * prior.extra * offset**2)
        return offset * (prior.strength + prior.extra * narrow_share)
    return torch.zeros_like(weights) if prior.values is None else prior.values


def drift(job: Any, at: Tensor) -> Tensor:
    """u = g - ∇log p(w)/N."""
    prior_part = job.prior_scale * pull(job.prior, at)
    return prior_part if job.gradient is None else job.gradient + prior_part


def scan(job: jobs.Scan) -> Tensor:
    return job.weights.square()


def adam(job: jobs.Adam) -> None:
    move = _adam_move(job.clip * drift(job, job.weights), job.first, job.second, job.rates)
    job.weights.sub_(move * (1 + job.growth * job.weights.abs()))


def langevin(job: jobs.Langevin) -> Tensor:
    move = -job.lr * drift(job, job.weights) + job.noise_std * noise_like(job.weights, job.noise)
    if job.velocity is not None:
        move = job.velocity.mul_(1 - job.friction).add_(move)
    job.weights.add_(move)
    return move.square()


def step_length(job: Any) -> Tensor:
    if job.prior.kind != jobs.NORMAL:
        return job.length
    return job.length.clamp(max=jobs.LONGEST_STEP * _precision(job.prior) ** -0.5)


def preconditioned(job: jobs.Preconditioned) -> Tensor:
    length = job.stretch * step_length(job)
    kick = -length * drift(job, job.weights) / job.prior_scale
    momentum = kick + job.noise_std * noise_like(job.weights, job.noise)
    if job.momentum is not None:
        momentum = job.momentum.mul_(1 - job.friction).add_(momentum)
    job.weights.add_(length * momentum)
    return momentum.square()


def change(job: jobs.Change) -> Tensor:
    job.next_probe.add_(job.last_product * job.last_change)
    now = drift(job, job.weights)
    job.last_change.copy_(step_length(job) * (now - job.last_drift) / job.prior_scale)
    job.last_drift.copy_(now)
    job.squares.add_(job.last_change**2)
    return job.last_change * job.probe


def draw(job: jobs.Draw) -> None:
    job.weights.copy_(job.mean + softplus(job.rho) * noise_like(job.weights, job.noise))


def variational(job: jobs.Variational) -> None:
    epsilon = noise_like(job.weights, job.noise)
    if job.exact_kl:
        by_mean = drift(job, job.mean)
        by_std = job.prior_scale * _precision(job.prior) * softplus(job.rho)
        if job.gradient is not None:
            by_std += job.gradient * epsilon
    else:
        by_mean = drift(job, job.weights)
        by_std = by_mean * epsilon
    by_rho = by_std * torch.sigmoid(job.rho) - job.prior_scale * log_softplus_slope(job.rho)
    by_mean, by_rho = job.clip * by_mean, job.clip * by_rho

    if job.mean_sum is not None and job.rho_sum is not None:
        by_mean, by_rho = job.mean_sum.add_(by_mean), job.rho_sum.add_(by_rho)
    if job.draws:
        job.mean.sub_(_adam_move(by_mean / job.draws, job.mean_first, job.mean_second, job.rates))
        job.rho.sub_(_adam_move(by_rho / job.draws, job.rho_first, job.rho_second, job.rates))
    if job.next_noise.kind != jobs.FLAT:
        draw(jobs.Draw(job.weights, job.mean, job.rho, job.next_noise))


def _precision(prior: jobs.Pull) -> Tensor | float:
    return prior.strength if prior.values is None else prior.values


def _adam_move(gradient: Tensor, first: Tensor, second: Tensor, rates: jobs.AdamRates) -> Tensor:
    first.lerp_(gradient, 1 - rates.beta1)
    second.lerp_(gradient**2, 1 - rates.beta2)
    return rates.step_size * first / (second.sqrt() * rates.debias + rates.eps)


RULES: dict[type, Callable[[Any], Tensor | None]] = {
    jobs.Scan: scan,
    jobs.Adam: adam,
    jobs.Langevin: langevin,
    jobs.Preconditioned: preconditioned,
    jobs.Change: change,
    jobs.Draw: draw,
    jobs.Variational: variational,
}
