"""What the network sees of the encoded columns."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from dither._estimators._inputs._features import Features


def standardised(x):
    return ((x - x.mean(0)) / x.std(0)).float()


def test_ordinary_columns_pass_unchanged():
    x = torch.cat([torch.randn(500, 2), torch.rand(500, 1), torch.eye(500)[:, :2], torch.zeros(500, 1)], 1)
    assert torch.equal(Features.fit(x)(x), x)


def test_a_long_tail_is_pulled_in_and_keeps_its_order():
    x = standardised((1.5 * torch.randn(2000, 1)).exp())
    seen = Features.fit(x)(x)[:, 0]
    assert stats.skew(seen) < stats.skew(x[:, 0]) / 3
    assert (seen[x[:, 0].argsort()].diff() >= 0).all()
    assert (float(seen.mean()), float(seen.std(correction=0))) == pytest.approx((0, 1), abs=1e-5)


def test_the_difference_of_near_copies_comes_at_unit_scale():
    common, difference = torch.randn(2, 1000, dtype=torch.float64)
    x = standardised(torch.stack([common, common + 1e-3 * difference, torch.randn(1000)], 1))
    seen = Features.fit(x)(x)
    assert seen.shape == (1000, 4)
    assert abs(np.corrcoef(seen[:, 3], difference)[0, 1]) > 0.98
    assert 0.9 < seen[:, 3].std() <= 1


def test_exact_copies_and_chance_give_no_contrast():
    copies, few_rows = torch.randn(1000, 1).repeat(1, 2), torch.randn(40, 30)
    assert [Features.fit(x).contrasts.shape[1] for x in (copies, few_rows)] == [0, 0]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 200), st.integers(1, 6), st.integers(-8, 0))
def test_any_row_gets_finite_features_of_its_own(rows, columns, exponent):
    torch.manual_seed(rows)
    x = torch.randn(rows, 1) ** 3 + 10.0**exponent * torch.randn(rows, columns)
    features, new = Features.fit(x), 700 * torch.randn(5, columns)
    assert features(new).isfinite().all()
    torch.testing.assert_close(features(new)[2:3], features(new[2:3]), rtol=1e-6, atol=0)
