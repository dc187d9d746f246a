"""`cdf` against scipy, and samples against `cdf` and `probs`."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions

import dither
from dither import likelihoods as lk
from dither._prediction._predictive import Predictor
from dither._prediction._transforms import Transform
from dither.errors import InputError

SAMPLES = 20_000
# Five standard errors of a share, at its widest.
SHARE_ERROR = 5 * 0.5 / math.sqrt(SAMPLES)
SHARES = torch.tensor([0.6, 0.3, 0.1], dtype=torch.float64)


class Gamma(lk.Likelihood):
    def distribution(self, outputs):
        return distributions.Gamma(2.0, (-outputs).exp())


CASES = {
    "gaussian": (lk.Gaussian(0.5), lambda out: stats.norm(out, 0.5)),
    "student_t": (lk.StudentT(3, 0.5), lambda out: stats.t(3, out, 0.5)),
    "counts": (lk.NegativeBinomial(0.5), lambda out: stats.nbinom(2, 2 / (2 + np.exp(out)))),
    "own": (Gamma(), lambda out: stats.gamma(2, scale=np.exp(out))),
}


def outputs(*shape):
    return torch.randn(3, *shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def prediction(likelihood, drawn, target_shape=None):
    return Predictor(SHARES, [likelihood] * 3, Transform(target_shape))(drawn)


@pytest.mark.parametrize("case", CASES)
def test_cdf_and_mean_draws_match_scipy(case):
    likelihood, exact = CASES[case]
    p, parts = prediction(likelihood, outputs(4, 2)), exact(outputs(4, 2).numpy())
    assert isinstance(p, dither.Regression)
    for t in (-1.5, 0, 1.5, math.inf, -math.inf, np.arange(8.0).reshape(4, 2) / 3, np.array([[0.5, 2]])):
        np.testing.assert_allclose(p.cdf(t), np.tensordot(SHARES, parts.cdf(t), 1), atol=1e-9)
    np.testing.assert_allclose(p.mean_draws, parts.mean())


@pytest.mark.parametrize("case", CASES)
def test_samples_follow_the_cdf_and_repeat_without_the_global_generator(case):
    p, state = prediction(CASES[case][0], outputs(4, 1), ()), torch.get_rng_state()
    sample = p.sample(SAMPLES)
    assert sample.shape == (SAMPLES, 4) and p.mean_draws.shape == (3, 4)
    for t in (0, 1, 3):
        assert ((sample <= t).double().mean(0) - p.cdf(t)).abs().max() < SHARE_ERROR
    assert torch.equal(p.sample(9, seed=1), p.sample(9, seed=1))
    assert not torch.equal(p.sample(9, seed=1), p.sample(9, seed=2))
    assert torch.equal(torch.get_rng_state(), state)


def test_the_rows_of_a_sample_share_one_draw():
    p = prediction(lk.Gaussian(1e-9), outputs(4, 1), ())
    assert torch.cdist(p.sample(20), p.mean_draws).amin(1).max() < 1e-7


@pytest.mark.parametrize(
    ("likelihood", "shape"), [(lk.Categorical(dim=1), (4, 3, 2)), (lk.Bernoulli(), (4, 2))]
)
def test_sampled_labels_follow_the_probabilities(likelihood, shape):
    p, state = prediction(likelihood, outputs(*shape)), torch.get_rng_state()
    sample = p.sample(SAMPLES)
    assert isinstance(p, dither.Classification) and sample.shape == (SAMPLES, 4, 2)
    shares = torch.nn.functional.one_hot(sample).double().mean(0)
    assert ((shares.mT if len(shape) == 3 else shares[..., 1]) - p.probs).abs().max() < SHARE_ERROR
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("case", ["gaussian", "student_t"])
def test_the_cdf_has_gradients(case):
    t = torch.linspace(-1, 1, 4, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda drawn, t: prediction(CASES[case][0], drawn, ()).cdf(t), (outputs(4, 1).requires_grad_(), t)
    )


def test_bad_arguments_are_refused():
    p = prediction(lk.Gaussian(1.0), outputs(2, 2))
    for call, message in (
        (lambda: p.cdf([0.0, 1.0]), r"t has shape \(2,\)"),
        (lambda: p.cdf(math.nan), "NaN"),
        (lambda: p.sample(0), "n must be at least 1"),
        (lambda: p.sample(1, seed=0.5), "seed must be a whole number"),
    ):
        with pytest.raises(InputError, match=message):
            call()
