"""Jobs with random contents for every rule, and the reference that each path is held to."""

import contextlib

import pytest
import torch

from dither.kernels import _jobs as jobs
from dither.kernels import _plain, _transfer

RATES = jobs.AdamRates(1e-2, 0.9, 0.999, 2.0, 1e-8)
NOISE = jobs.Noise(jobs.NORMAL, 12345, 3, 7)
RULES = [
    "scan",
    "adam",
    "sgld",
    "sghmc",
    "preconditioned",
    "change",
    "draw",
    "sampled",
    "exact",
    "summing",
    "last",
]
PRIORS = ["flat", "normal", "centred", "each", "laplace", "mixture", "given"]


@contextlib.contextmanager
def as_on_a_gpu(wanted=True):
    """The CPU then runs just what a GPU would, its noise and its transfers included."""
    with pytest.MonkeyPatch.context() as patch:
        if wanted:
            patch.setattr(_transfer, "is_on_host", lambda tensor: False)
        yield


def make_job(rule, prior, size, dtype, *, has_gradient=True):
    generator = torch.Generator().manual_seed(size)

    def random(scale=1.0, shift=0.0):
        return (torch.randn(size, generator=generator) * scale + shift).to(dtype)

    def positive():
        return random().abs() + 0.5

    pull = {
        "flat": jobs.Pull(),
        "normal": jobs.Pull(jobs.NORMAL, 4.0),
        "centred": jobs.Pull(jobs.NORMAL, 4.0, center=random()),
        "each": jobs.Pull(jobs.NORMAL, values=positive()),
        "laplace": jobs.Pull(jobs.LAPLACE, 2.0),
        "mixture": jobs.Pull(jobs.MIXTURE, 1.0, 24.0, 1.6),
        "given": jobs.Pull(jobs.GIVEN, values=random()),
    }[prior]
    weights, gradient = random(), random() if has_gradient else None
    if rule == "scan":
        return jobs.Scan(weights)
    if rule == "adam":
        return jobs.Adam(weights, gradient, random(), positive(), pull, 0.1, 0.5, RATES, 0.3)
    if rule in ("sgld", "sghmc"):
        return jobs.Langevin(
            weights, gradient, random() if rule == "sghmc" else None, pull, 0.1, 0.2, 0.3, NOISE, 0.4
        )
    if rule == "preconditioned":
        return jobs.Preconditioned(
            weights, gradient, random(), positive() / 5, pull, 0.5, 0.7, 0.3, NOISE, 0.4
        )
    if rule == "change":
        return jobs.Change(weights, gradient, positive() / 5, pull, 0.5, *(random() for _ in range(5)), 0.3)
    draw = jobs.Draw(weights, random(), random(3.0, -2.0), NOISE)
    if rule == "draw":
        return draw
    _plain.draw(draw)
    sums = (random(), random()) if rule == "summing" else (None, None)
    moments = random(), positive(), random(), positive()
    exact, draws = rule == "exact" and pull.kind == jobs.NORMAL, 3 if rule == "summing" else 1
    rest = (
        pull,
        0.1,
        exact,
        0.5,
        draws,
        RATES,
        NOISE,
        jobs.NO_NOISE if rule == "last" else NOISE._replace(tick=8),
    )
    return jobs.Variational(weights, gradient, draw.mean, draw.rho, *moments, *sums, *rest)


def assert_follows_the_plain_rule(done, reported, job):
    """`job` is in float64 on the CPU, and still to be run. `done` is its twin, which reported that sum."""
    terms = _plain.RULES[type(job)](job)
    # Some tens of roundings, on values of up to about 10. Off the CPU the noise has a float32's.
    tolerance = 200 * torch.finfo(done.weights.dtype if done.weights.is_cpu else torch.float32).eps
    expected = 0 if terms is None else float(terms.sum())
    assert reported == pytest.approx(expected, rel=tolerance, abs=tolerance * job.weights.numel() ** 0.5)
    for one, other in zip(done, job, strict=True):
        if isinstance(one, torch.Tensor):
            torch.testing.assert_close(one.cpu().double(), other, rtol=tolerance, atol=tolerance)
