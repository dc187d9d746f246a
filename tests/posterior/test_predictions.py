"""Predictions against scipy's mixture over the same draws."""

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats
from sklearn.metrics import brier_score_loss
from torch import distributions, nn

import dither
from dither import likelihoods as lk
from dither import metrics
from dither.errors import InputError, StateError


class Weibull(lk.Likelihood):
    def distribution(self, outputs):
        return distributions.Weibull(outputs.exp(), 2.0, validate_args=False)


class Poisson(nn.Module):
    """Not derived from dither's base."""

    def distribution(self, outputs):
        return distributions.Poisson(outputs.exp())

    def nll(self, outputs, y):
        return -self.distribution(outputs).log_prob(y).mean()


class OnlyNLL(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros((), dtype=torch.float64))

    def nll(self, outputs, y):
        return -distributions.Laplace(outputs, self.log_scale.exp()).log_prob(y).mean()


# The likelihood, its number of outputs, and scipy's distribution for outputs of shape (draws, rows, outputs).
REGRESSIONS = {
    "gaussian": (lk.Gaussian(0.5), 1, lambda o: stats.norm(o[..., 0], 0.5)),
    "heteroscedastic": (
        lk.Heteroscedastic(0),
        2,
        lambda o: stats.norm(o[..., 0], np.logaddexp(0, o[..., 1])),
    ),
    "student_t": (lk.StudentT(4, 0.5), 1, lambda o: stats.t(4, o[..., 0], 0.5)),
    "own_weibull": (Weibull(), 1, lambda o: stats.weibull_min(2, scale=np.exp(o[..., 0]))),
    "counts": (lk.NegativeBinomial(0.5), 1, lambda o: stats.nbinom(2, 1 / (1 + 0.5 * np.exp(o[..., 0])))),
    "own_poisson": (Poisson(), 1, lambda o: stats.poisson(np.exp(o[..., 0]))),
}
DECAY = dither.schedules.Polynomial(0.02)
SHARES = np.array([DECAY(step) for step in range(6)]) / sum(map(DECAY, range(6)))
X = torch.tensor([[0.5, -1], [-0.3, 0.2], [1, 1]], dtype=torch.float64)
Y = torch.tensor([[1.0], [4], [2]], dtype=torch.float64)


def by_hand(posterior):
    weights = posterior.sample(None)
    return (X @ weights["weight"].mT + weights["bias"][:, None]).numpy()


def is_discrete(parts):
    return hasattr(parts.dist, "pmf")


@pytest.fixture(params=REGRESSIONS)
def regression(request, train):
    """A prediction from six draws of unequal weight, and scipy's distribution for each draw and row."""
    likelihood, width, reference = REGRESSIONS[request.param]
    posterior = train(nn.Linear(2, width).double(), X, Y, likelihood=likelihood, lr=DECAY).posterior()
    return posterior.predict(X), reference(by_hand(posterior))


def test_moments_split_into_noise_and_ignorance(regression):
    p, parts = regression
    mean = SHARES @ parts.mean()
    np.testing.assert_allclose(p.mean[:, 0], mean)
    np.testing.assert_allclose(p.aleatoric_std[:, 0] ** 2, SHARES @ parts.var())
    np.testing.assert_allclose(p.epistemic_std[:, 0] ** 2, SHARES @ (parts.mean() - mean) ** 2)
    np.testing.assert_allclose(p.std[:, 0] ** 2, SHARES @ (parts.var() + parts.mean() ** 2) - mean**2)


def test_log_prob_is_the_mixtures(regression):
    p, parts = regression
    expected = np.log(SHARES @ (parts.pmf if is_discrete(parts) else parts.pdf)(Y[:, 0].numpy()))
    np.testing.assert_allclose(p.log_prob(Y), expected)
    np.testing.assert_allclose(p.log_prob(Y[:, 0].tolist()), expected)
    assert metrics.nll(p, Y) == pytest.approx(-expected.mean())


def test_quantiles_invert_the_mixtures_cdf(regression):
    p, parts = regression
    levels = [0.001, 0.05, 0.5, 0.95, 0.999]
    for level, value in zip(levels, p.quantile(levels)[..., 0].numpy(), strict=True):
        if is_discrete(parts):
            assert (value % 1 == 0).all()
            assert (SHARES @ parts.cdf(value) >= level).all() and (
                SHARES @ parts.cdf(value - 1) < level
            ).all()
        else:
            np.testing.assert_allclose(SHARES @ parts.cdf(value), level, atol=1e-10)
    torch.testing.assert_close(torch.stack(p.interval(0.9)), p.quantile([0.05, 0.95]))


def test_crps_matches_quadrature(regression):
    p, parts = regression
    y = Y[:, 0].numpy()
    if is_discrete(parts):
        counts = np.arange(2000)[:, None]
        expected = ((SHARES @ parts.cdf(counts[:, None]) - (counts >= y)) ** 2).sum(0)
    else:
        expected, _ = integrate.quad_vec(
            lambda t: (SHARES @ parts.cdf(y - t)) ** 2 + (SHARES @ parts.sf(y + t)) ** 2,
            0,
            np.inf,
            epsrel=1e-7,
        )
    assert metrics.crps(p, Y) == pytest.approx(expected.mean(), rel=1e-6)


@pytest.mark.parametrize("y", [torch.ones(1), torch.ones(1, 3), torch.ones(3, 3), [1, np.nan, 1]])
def test_scores_refuse_targets_that_would_broadcast_or_are_missing(regression, y):
    for score in (metrics.nll, metrics.crps, metrics.coverage):
        with pytest.raises(InputError, match=r"y has (shape|NaN)"):
            score(regression[0], y)


def test_crps_of_large_counts_matches_the_sum(train):
    model = nn.Linear(2, 1).double()
    nn.init.constant_(model.bias, 8.0)
    y = torch.tensor([2500.0, 4000, 900])
    p = train(model, X, y, "map", lk.NegativeBinomial(0.1)).posterior().predict(X)
    counts = np.arange(80_000)[:, None]
    cdf = stats.nbinom.cdf(counts, 10, 1 / (1 + 0.1 * p.mean[:, 0].numpy()))
    expected = ((cdf - (counts >= y.numpy())) ** 2).sum(0).mean()
    # Each quantile is a step function, within half a count of a smooth one.
    assert metrics.crps(p, y) == pytest.approx(expected, abs=0.5)


def test_coverage_counts_targets_inside_the_interval(train):
    p = train(nn.Linear(2, 1).double(), X, Y).posterior().predict(X)
    y = p.quantile([0.04, 0.5, 0.94])[..., 0].diagonal()
    assert [metrics.coverage(p, y, level=level) for level in (0.5, 0.9, 0.95)] == [1 / 3, 2 / 3, 1]


def test_a_row_of_several_targets_is_mixed_as_a_whole(train):
    y = torch.randn(3, 2).double()
    posterior = train(nn.Linear(2, 2).double(), X, y, likelihood=lk.Gaussian(0.5), lr=DECAY).posterior()
    expected = np.log(SHARES @ stats.norm.pdf(y, by_hand(posterior), 0.5).prod(-1))
    np.testing.assert_allclose(posterior.predict(X).log_prob(y), expected)


@pytest.mark.parametrize(("make", "reference"), [(lk.Gaussian, stats.norm), (OnlyNLL, stats.laplace)])
def test_each_draw_goes_with_its_own_noise_level(make, reference):
    model, likelihood, levels = nn.Linear(2, 1).double(), make(), []
    optimizer = dither.SGLD(
        model, num_data=3, lr=0.02, burn_in=0, thin=1, prior=dither.priors.Normal(1.0), likelihood=likelihood
    )
    for _ in range(6):
        optimizer.zero_grad()
        likelihood.nll(model(X), Y).backward()
        optimizer.step()
        levels.append([next(likelihood.parameters()).exp().item()])
    posterior = optimizer.posterior()
    expected = np.log(reference.pdf(Y[:, 0], by_hand(posterior)[..., 0], levels).mean(0))
    np.testing.assert_allclose(posterior.predict(X).log_prob(Y), expected)
    assert next(posterior.likelihood.parameters()).item() == pytest.approx(np.log(levels).mean())


def test_categorical_fields_match_scipy(train):
    y = torch.tensor([0, 3, 1])
    posterior = train(nn.Linear(2, 4).double(), X, y, likelihood="categorical", lr=DECAY).posterior()
    p, each = posterior.predict(X), special.softmax(by_hand(posterior), -1)
    probs = np.tensordot(SHARES, each, 1)
    np.testing.assert_allclose(p.probs, probs)
    np.testing.assert_array_equal(p.label, probs.argmax(1))
    np.testing.assert_allclose(p.entropy, stats.entropy(probs, axis=-1))
    np.testing.assert_allclose(p.aleatoric, SHARES @ stats.entropy(each, axis=-1))
    np.testing.assert_allclose(p.epistemic, SHARES @ special.rel_entr(each, probs).sum(-1))
    np.testing.assert_allclose(p.log_prob(y), np.log(probs[range(3), y]))
    for score in (metrics.nll, metrics.accuracy, metrics.brier, metrics.calibration_error):
        assert score(p, y) == pytest.approx(score(probs, y))
    with pytest.raises(InputError, match="Label 4 is out of range"):
        p.log_prob([0, 4, 1])
    with pytest.raises(InputError, match="needs a regression prediction"):
        metrics.crps(p, y)


@pytest.mark.parametrize("labels", [1, 2])
def test_bernoulli_fields_are_per_label_and_match_scipy(train, labels):
    y = torch.tensor([[0, 1], [1, 1], [0, 0]])[:, :labels]
    posterior = train(nn.Linear(2, labels).double(), X, y, likelihood="bernoulli", lr=DECAY).posterior()
    p, each = posterior.predict(X), stats.bernoulli(special.expit(by_hand(posterior)))
    probs = np.tensordot(SHARES, each.mean(), 1)
    np.testing.assert_allclose(p.probs, probs)
    np.testing.assert_array_equal(p.label, probs > 0.5)
    np.testing.assert_allclose(p.entropy, stats.bernoulli(probs).entropy())
    np.testing.assert_allclose(p.aleatoric, np.tensordot(SHARES, each.entropy(), 1))
    np.testing.assert_allclose(p.log_prob(y), np.log(SHARES @ each.pmf(y).prod(-1)))
    assert metrics.brier(p, y) == pytest.approx(brier_score_loss(y.flatten(), probs.flatten()))


def test_extreme_logits_stay_finite_and_a_point_has_no_epistemic_part(train):
    posterior = train(nn.Linear(2, 3), X.float(), torch.arange(3), "map", "categorical").posterior()
    p = posterior.predict(1e6 * X)
    assert p.log_prob((p.label + 1) % 3).isfinite().all()
    assert p.entropy.tolist() == p.epistemic.tolist() == [0, 0, 0]


def test_a_sequences_log_prob_skips_padding(train):
    x, y = torch.tensor([[0, 1, 2], [2, 1, 0]]), torch.tensor([[1, 2, -100], [0, -100, -100]])
    p = train(nn.Embedding(3, 3), x, y, "map", "categorical").posterior().predict(x)
    expected = torch.stack([p.probs[0, 0, 1] * p.probs[0, 1, 2], p.probs[1, 0, 0]]).log()
    torch.testing.assert_close(p.log_prob(y), expected)


def test_bad_requests_are_named(train):
    posterior = train(nn.Linear(2, 1).double(), X, Y).posterior()
    with pytest.raises(InputError, match="level must be below 1, got 90"):
        posterior.predict(X).interval(90)
    with pytest.raises(InputError, match="q must be above 0"):
        posterior.predict(X).quantile([0, 0.5])
    with pytest.raises(InputError, match="needs class probabilities"):
        metrics.accuracy(posterior.predict(X), Y)
    with pytest.raises(StateError, match="needs a likelihood"):
        dither.MAP(nn.Linear(2, 1), num_data=3, prior=dither.priors.Flat()).posterior().predict(X)
