"""Each fused rule against the plain one in float64, on the same noise."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from rule_cases import NOISE, PRIORS, RULES, assert_follows_the_plain_rule, make_update

from dither import _updates
from dither._kernels._run import run
from dither.errors import StateError


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rule", RULES)
@settings(max_examples=30, deadline=None, derandomize=True)
@given(prior=st.sampled_from(PRIORS), size=st.integers(1, 2200), has_gradient=st.booleans())
def test_fused_and_plain_agree(rule, dtype, prior, size, has_gradient):
    fused, plain = (
        make_update(rule, prior, size, kind, has_gradient=has_gradient) for kind in (dtype, torch.float64)
    )
    assert_follows_the_plain_rule(fused, *run([fused]), plain)


@pytest.mark.parametrize("rule", RULES)
def test_the_thread_count_changes_no_bit(rule):
    results = []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        batch = [make_update(rule, "mixture", size, torch.float32) for size in (70_001, 5, 0, 33_000)]
        results.append((run(batch), torch.cat([update.weights for update in batch])))
        assert torch.get_num_threads() == threads
    assert all(sums == results[0][0] and torch.equal(weights, results[0][1]) for sums, weights in results)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_weight_without_spread_is_drawn_as_exactly_its_mean(dtype, fused):
    mean = torch.tensor([0.0, 1e-30, -2.5], dtype=dtype).repeat(20)
    update = _updates.Draw(torch.ones_like(mean), mean, torch.full_like(mean, -torch.inf), NOISE)
    run([update], fused=fused)
    assert torch.equal(update.weights, mean)


def test_sums_come_back_in_order_from_a_mixed_batch():
    batch = [
        _updates.SumOfSquares(torch.ones(size, dtype=dtype))
        for size, dtype in enumerate([torch.float32, torch.float64] * 2)
    ]
    assert run(batch) == [0, 1, 2, 3]


def test_a_tensor_of_the_wrong_size_never_reaches_a_kernel():
    with pytest.raises(StateError, match="'velocity' tensor"):
        run([make_update("sghmc", "flat", 10, torch.float32)._replace(velocity=torch.zeros(3))])


def test_decaying_state_never_becomes_denormal():
    weights, velocity = torch.full((8,), 1e-28), torch.full((8,), 1e-28)
    update = _updates.Langevin(
        weights, None, velocity, _updates.PriorGradient(_updates.NORMAL, 1.0), 1.0, 0.5, 0.5, NOISE, 0.0
    )
    for _ in range(100):
        run([update])
        for values in (weights, velocity):
            assert ((values == 0) | (values.abs() > torch.finfo(torch.float32).tiny)).all()
