"""Each fused rule against the plain one in float64, on the same noise."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dither.errors import StateError
from dither.kernels import _jobs as jobs
from dither.kernels._run import run

RATES = jobs.AdamRates(1e-2, 0.9, 0.999, 2.0, 1e-8)
NOISE = jobs.Noise(jobs.NORMAL, 12345, 3, 7)
RULES = ["scan", "adam", "sgld", "sghmc", "preconditioned", "change", "draw", "sampled", "exact", "summing"]
PRIORS = ["flat", "normal", "centred", "each", "laplace", "mixture", "given"]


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
    run([draw], fused=False)
    sums = (random(), random()) if rule == "summing" else (None, None)
    moments = random(), positive(), random(), positive()
    exact, draws = rule == "exact" and pull.kind == jobs.NORMAL, 3 if rule == "summing" else 1
    rest = pull, 0.1, exact, 0.5, draws, RATES, NOISE, NOISE._replace(tick=8)
    return jobs.Variational(weights, gradient, draw.mean, draw.rho, *moments, *sums, *rest)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rule", RULES)
@settings(max_examples=30, deadline=None, derandomize=True)
@given(prior=st.sampled_from(PRIORS), size=st.integers(1, 2200), has_gradient=st.booleans())
def test_fused_and_plain_agree(rule, dtype, prior, size, has_gradient):
    fused, plain = (
        make_job(rule, prior, size, kind, has_gradient=has_gradient) for kind in (dtype, torch.float64)
    )
    (reported,), (expected,) = run([fused]), run([plain], fused=False)
    # Some tens of roundings, on values of up to about 10.
    tolerance = 200 * torch.finfo(dtype).eps
    assert reported == pytest.approx(expected, rel=tolerance, abs=tolerance * size**0.5)
    for one, other in zip(fused, plain, strict=True):
        if isinstance(one, torch.Tensor):
            torch.testing.assert_close(one.double(), other, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("rule", RULES)
def test_the_thread_count_changes_no_bit(rule):
    results = []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        batch = [make_job(rule, "mixture", size, torch.float32) for size in (70_001, 5, 0, 33_000)]
        results.append((run(batch), torch.cat([job.weights for job in batch])))
        assert torch.get_num_threads() == threads
    assert all(sums == results[0][0] and torch.equal(weights, results[0][1]) for sums, weights in results)


def test_sums_come_back_in_order_from_a_mixed_batch():
    batch = [
        jobs.Scan(torch.ones(size, dtype=dtype))
        for size, dtype in enumerate([torch.float32, torch.float64] * 2)
    ]
    assert run(batch) == [0, 1, 2, 3]


def test_a_tensor_of_the_wrong_size_never_reaches_a_kernel():
    with pytest.raises(StateError, match="'velocity' tensor"):
        run([make_job("sghmc", "flat", 10, torch.float32)._replace(velocity=torch.zeros(3))])


def test_decaying_state_never_becomes_denormal():
    weights, velocity = torch.full((8,), 1e-28), torch.full((8,), 1e-28)
    job = jobs.Langevin(weights, None, velocity, jobs.Pull(jobs.NORMAL, 1.0), 1.0, 0.5, 0.5, NOISE, 0.0)
    for _ in range(100):
        run([job])
        for values in (weights, velocity):
            assert ((values == 0) | (values.abs() > torch.finfo(torch.float32).tiny)).all()
