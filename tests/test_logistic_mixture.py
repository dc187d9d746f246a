"""The estimators' distribution, against sums over a fine grid of its latent variable."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dither import likelihoods
from dither._prediction._predictive import Predictor
from dither._prediction._transforms import Transform
from dither.likelihoods._warped_mixture import Scale

SCALES = {
    "real": Scale(shift=0.3, stretch=0.5),
    "skewed": Scale(0.01, 3.0, 1.2, 6.0, low=0.0),
    "both tails": Scale(0.2, 0.0, 1.5, 3.0),
    "zero-heavy": Scale(0.1, 0.2, 1.5, 3.5, low=0.0),
    "bounded": Scale(shift=0.5, stretch=0.4, low=0.0, high=1.0),
    "counts": Scale(0.5, 0.3, 0.8, 2.0, low=0.0, step=0.5),
    "grades": Scale(low=-2.0, high=2.0, step=1.0, origin=-2.0),
}
each_scale = pytest.mark.parametrize("scale", SCALES.values(), ids=SCALES)


def prediction(scale, seed, draws=3):
    outputs = 0.7 * torch.randn(
        draws, 1, 8, generator=torch.Generator().manual_seed(seed), dtype=torch.float64
    )
    outputs[..., 1] -= seed % 4  # down to spreads far below a step
    mixture = likelihoods._LogisticMixture(0.001, [scale])
    return Predictor(torch.full((draws,), 1 / draws), [mixture] * draws, Transform(()))(outputs)


def on_a_grid(p):
    """Values of y and their chances."""
    parts = p._mixture.parts
    edges = torch.linspace(-5, 5, 200_001, dtype=torch.float64).sinh() / 3
    cdf = p._mixture.average(parts.latent_cdf(edges[:, None, None, None]).movedim(1, 0)).flatten()
    return parts.scale.observed((edges[1:] + edges[:-1]) / 2), cdf.diff()


@each_scale
@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 10_000))
def test_moments_quantiles_and_cdf(scale, seed):
    p = prediction(scale, seed)
    y, chances = on_a_grid(p)
    mean = (y * chances).sum()
    std = ((y - mean).square() * chances).sum().sqrt()
    # Six nodes for each tail, and the steps beyond the nearest five values taken for a slope.
    assert p.mean.item() == pytest.approx(mean.item(), abs=0.01 * std.item() + 1e-6)
    assert p.std.item() == pytest.approx(std.item(), rel=0.05, abs=1e-4)
    for level in 0.01, 0.3, 0.95:
        found = p.quantile(level)
        assert chances[y < found - 1e-9].sum() - 1e-3 <= level <= chances[y <= found + 1e-9].sum() + 1e-3
        assert p.cdf(found).item() == pytest.approx(chances[y <= found + 1e-9].sum().item(), abs=1e-3)


@each_scale
def test_samples_follow_the_cdf(scale):
    p, count = prediction(scale, 1), 20_000
    samples = p.sample(count).flatten()
    assert scale.low <= samples.min() and samples.max() <= scale.high
    for level in 0.1, 0.5, 0.9:
        at = p.quantile(level)
        assert (samples <= at).double().mean() == pytest.approx(p.cdf(at).item(), abs=4 * 0.5 / count**0.5)


@each_scale
def test_log_prob_is_the_rise_of_the_cdf(scale):
    p = prediction(scale, 5)
    for y in (p.quantile(level) for level in (1e-4, 0.2, 0.6, 0.9999)):
        gap = scale.step or 1e-7
        rise = p.cdf(y) - p.cdf(y - gap)
        is_a_bound = not scale.step and y.item() in (scale.low, scale.high)
        torch.testing.assert_close(p.log_prob(y).exp(), rise if is_a_bound else rise / gap, rtol=1e-3, atol=0)
