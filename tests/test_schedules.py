import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dither.errors import InputError
from dither.schedules import Cosine, Cyclical, GeometricKL, KLWarmup, Polynomial

quick = settings(derandomize=True, deadline=None, max_examples=50)


def test_polynomial_is_the_papers_decay():
    assert [Polynomial(6, offset=4, exponent=0.5)(step) for step in (0, 5, 32)] == pytest.approx([3, 2, 1])


@quick
@given(st.floats(1e-8, 10), st.floats(1e-4, 0.99), st.integers(2, 10**6), st.floats(0.3, 1))
def test_polynomial_between_hits_both_ends(first, ratio, steps, exponent):
    decay = Polynomial.between(first, first * ratio, steps=steps, exponent=exponent)
    assert (decay(0), decay(steps - 1)) == pytest.approx((first, first * ratio), rel=1e-9, abs=0)


def test_cosine_is_torchs_and_then_stays_at_its_end():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    theirs, ours = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10, 0.1), Cosine(0.5, 10, 0.1)
    for step in range(11):
        assert ours(step) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()
    assert ours(15) == ours(10**9) == 0.1


def test_cyclical_restarts_and_explores_first():
    schedule = Cyclical(2.0, period=4, exploration=0.5)
    assert [schedule(step) for step in range(8)] == pytest.approx([2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5] * 2)
    assert [schedule.explores(step) for step in range(8)] == [True, True, False, False] * 2


@quick
@given(st.integers(2, 500))
def test_the_longest_exploration_leaves_one_moving_step_to_sample(period):
    schedule = Cyclical(1.0, period, exploration=1 - 1 / period)
    assert [step for step in range(period) if not schedule.explores(step)] == [period - 1]
    assert schedule(period - 1) > 0


def test_warmup_rises_in_a_line_and_stays():
    assert [KLWarmup(4, final=2)(step) for step in range(6)] == [0.5, 1, 1.5, 2, 2, 2]


@quick
@given(st.integers(1, 3000))
def test_geometric_weights_average_one_and_repeat(batches):
    schedule = GeometricKL(batches)
    assert sum(map(schedule, range(batches))) / batches == pytest.approx(1, rel=1e-12)
    assert schedule(batches) == schedule(0)


def test_geometric_weights_are_the_papers():
    assert [GeometricKL(3)(step) / 3 for step in range(3)] == pytest.approx([4 / 7, 2 / 7, 1 / 7])


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: Polynomial(-1), "scale"),
        (lambda: Polynomial(1, offset=0), "offset"),
        (lambda: Polynomial.between(0.1, 0.2, steps=10), "last"),
        (lambda: Polynomial.between(0.2, 0.1, steps=1), "steps"),
        (lambda: Cosine(1, 2.5), "steps"),
        (lambda: Cyclical(1, 1), "period"),
        (lambda: Cyclical(1, 10, exploration=1), "exploration"),
        (lambda: KLWarmup(0), "steps"),
        (lambda: GeometricKL(True), "batches"),
    ],
)
def test_bad_arguments_are_named(make, name):
    with pytest.raises(InputError, match=f"{name} must be"):
        make()
