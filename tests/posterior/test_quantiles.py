"""The quick quantiles, against scipy's cdf of the same mixture."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats
from torch import distributions

from dither._prediction._cdfs import NormalCdf, StudentCdf
from dither._prediction._predictive import mixed
from dither._prediction._quantiles import BLOCK_VALUES
from dither.errors import InputError

DRAWS, ROWS, TARGETS = 7, 5, 2
LEVELS = st.sampled_from([1e-12, 1e-6, 0.001, 0.05, 0.3, 0.5, 0.95, 0.999, 1 - 1e-9])
SEEDS = st.integers(0, 2**32)
DF_SHAPES = {
    "shared": (1, 1, 1),
    "by draw": (DRAWS, 1, 1),
    "by draw and target": (DRAWS, 1, TARGETS),
}
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def mixture_of(kind, shares, *arguments):
    stacked = torch.broadcast_tensors(*map(torch.from_numpy, arguments))
    return mixed([kind(*one) for one in zip(*stacked, strict=True)], torch.from_numpy(shares))


def negative_binomial(count, logits):
    return distributions.NegativeBinomial(count, logits=logits)


@pytest.mark.parametrize("df", [2.001, 2.5, 4, 10, 30, 100, 1e3, 1e5, 1e8])
def test_students_cdf_has_twelve_digits_in_both_tails(df):
    z = np.concatenate([np.linspace(0, 36, 2000), np.logspace(1.5, 8, 100)])
    z = np.concatenate([-z, z])
    cdf, density, slope = StudentCdf(torch.tensor([df], dtype=torch.float64)).curves(torch.tensor(z[None]))
    np.testing.assert_allclose(cdf[0], stats.t.cdf(z, df), rtol=1e-12, atol=1e-290)
    np.testing.assert_allclose(density[0], stats.t.pdf(z, df), rtol=1e-10, atol=1e-290)
    np.testing.assert_allclose(slope[0], -density[0].numpy() * z * (df + 1) / (df + z**2), atol=1e-290)


def test_the_normal_curves_match_scipy():
    z = np.linspace(-36, 36, 2001)
    expected = stats.norm.cdf(z), stats.norm.pdf(z), -z * stats.norm.pdf(z)
    np.testing.assert_allclose(torch.stack(NormalCdf().curves(torch.tensor(z))), expected, rtol=1e-12)


@seeded
@given(
    SEEDS, LEVELS, st.sampled_from([None, *DF_SHAPES]), st.sampled_from([0, 1, 50]), st.sampled_from([0, 3])
)
def test_continuous_quantiles_invert_the_cdf(seed, level, df_shape, apart, unequal):
    """`apart` makes separate modes, and `unequal` scales that differ ten-thousandfold."""
    random = np.random.default_rng(seed)
    loc = apart * random.normal(size=(DRAWS, ROWS, TARGETS))
    scale, shares = np.exp(unequal * random.normal(size=loc.shape)), random.dirichlet(np.ones(DRAWS))
    if df_shape:
        df = 2 + np.exp(2 * random.normal(size=DF_SHAPES[df_shape]))
        mixture, parts = mixture_of(distributions.StudentT, shares, df, loc, scale), stats.t(df, loc, scale)
    else:
        mixture, parts = mixture_of(distributions.Normal, shares, loc, scale), stats.norm(loc, scale)
    found = mixture.quantile(level).numpy()
    tail = np.tensordot(shares, parts.cdf(found) if level <= 0.5 else parts.sf(found), 1)
    # A float can be no nearer to the root than its spacing.
    rounding = 4 * np.abs(np.spacing(found)) * np.tensordot(shares, parts.pdf(found), 1)
    wanted = min(level, 1 - level)
    assert (np.abs(tail - wanted) <= 1e-9 * wanted + rounding).all()


def test_a_df_that_varies_by_row_is_still_right():
    random = np.random.default_rng(0)
    df, loc, shares = random.uniform(3, 9, (DRAWS, ROWS)), random.normal(size=(DRAWS, ROWS)), np.ones(7) / 7
    found = mixture_of(distributions.StudentT, shares, df, loc, np.ones(1)).quantile(0.05).numpy()
    np.testing.assert_allclose(shares @ stats.t.cdf(found, df, loc), 0.05, atol=1e-10)


@seeded
@given(SEEDS, LEVELS, st.booleans(), st.sampled_from([-6, 0, 3, 12]), st.sampled_from([0.1, 3]))
def test_count_quantiles_are_the_first_count_to_reach_the_level(seed, level, poisson, log_mean, apart):
    random = np.random.default_rng(seed)
    log_means = log_mean + apart * random.normal(size=(DRAWS, ROWS, TARGETS))
    shares = random.dirichlet(np.ones(DRAWS))
    if poisson:
        mixture = mixture_of(distributions.Poisson, shares, np.exp(log_means))
        parts = stats.poisson(np.exp(log_means))
    else:
        count = np.exp(2 * random.normal(size=(DRAWS, 1, 1)))
        mixture = mixture_of(negative_binomial, shares, count, log_means - np.log(count))
        parts = stats.nbinom(count, count / (count + np.exp(log_means)))
    found = mixture.quantile(level).numpy()
    assert (found % 1 == 0).all()
    # The cdf itself has only so many digits.
    assert (np.tensordot(shares, parts.cdf(found), 1) >= level * (1 - 1e-12)).all()
    assert (np.tensordot(shares, parts.cdf(found - 1), 1) < level * (1 + 1e-12)).all()


class Geometric(distributions.Geometric):
    def cdf(self, value):
        return 1 - (1 - self.probs) ** (value.floor() + 1)


@seeded
@given(SEEDS, st.sampled_from([0.001, 0.05, 0.5, 0.95, 0.999]))
def test_any_distribution_with_a_cdf_has_quantiles(seed, level):
    random = np.random.default_rng(seed)
    chances, shares = random.uniform(0.01, 0.99, (DRAWS, ROWS, TARGETS)), random.dirichlet(np.ones(DRAWS))
    found = mixture_of(distributions.Exponential, shares, chances).quantile(level).numpy()
    np.testing.assert_allclose(np.tensordot(shares, stats.expon.cdf(found * chances), 1), level, atol=1e-11)
    found = mixture_of(Geometric, shares, chances).quantile(level).numpy()
    before, at = (np.tensordot(shares, stats.geom.cdf(found + more, chances), 1) for more in (0, 1))
    assert (found % 1 == 0).all() and (before < level).all() and (at >= level).all()


def test_many_rows_match_a_root_finder_and_take_few_evaluations(monkeypatch):
    random = np.random.default_rng(0)
    draws, rows = 100, 2000
    df, loc = random.uniform(3, 8, (draws, 1)), 0.3 * random.normal(size=(draws, rows))
    scale, shares = np.exp(0.2 * random.normal(size=loc.shape)), np.ones(draws) / draws
    evaluated, curves = [], StudentCdf.curves
    monkeypatch.setattr(StudentCdf, "curves", lambda self, z: evaluated.append(z.numel()) or curves(self, z))
    found = mixture_of(distributions.StudentT, shares, df, loc, scale).quantile(0.95)
    assert loc.size > BLOCK_VALUES and sum(evaluated) <= 3 * loc.size
    for row in range(0, rows, 200):
        parts = stats.t(df[:, 0], loc[:, row], scale[:, row])
        exact = optimize.brentq(lambda y, parts=parts: shares @ parts.cdf(y) - 0.95, -50, 50, xtol=1e-14)
        assert found[row].item() == pytest.approx(exact, abs=1e-11)


def test_a_scale_of_zero_gives_the_point():
    parts = [distributions.Normal(torch.tensor([at]), 0.0, validate_args=False) for at in (1.0, 2.0, 4.0)]
    mixture = mixed(parts, torch.ones(3) / 3)
    assert [mixture.quantile(level).item() for level in (0.1, 0.5, 0.9)] == pytest.approx([1, 2, 4])


def test_an_infinite_variance_is_refused():
    with pytest.raises(InputError, match="finite variance"):
        mixed([distributions.StudentT(1.5, torch.zeros(2), 1.0)], torch.ones(1)).quantile(0.5)


def test_a_count_that_overflows_spares_the_other_rows():
    logits = np.array([[0.0, 400, 800], [0, 401, 801]])
    found = mixture_of(negative_binomial, np.ones(2) / 2, np.array([5.0]), logits).quantile(0.9)
    assert found.tolist() == [stats.nbinom.ppf(0.9, 5, 0.5), np.inf, np.inf]
