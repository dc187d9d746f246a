"""The estimators' defaults on problems whose best possible score is known."""

import math

import numpy as np
import pytest
from scipy import special, stats
from sklearn.datasets import make_friedman1

from dither import BayesianClassifier, BayesianRegressor, metrics
from dither._estimators._network._effort import run_settings
from dither._estimators._network._training import make_network

NEW = 4000


def rows(count, columns, seed=0):
    random = np.random.default_rng(seed)
    return random, random.normal(size=(count + NEW, columns))


def fitted(x, y, **options):
    model = BayesianRegressor(random_state=0, **options).fit(x[:-NEW], y[:-NEW])
    return model, model.predict_distribution(x[-NEW:])


def test_the_work_grows_more_slowly_than_the_rows():
    network = make_network([10, 32, 2], ["silu"])
    sizes = np.array([100, 1000, 10_000, 100_000, 1_000_000])
    runs = [run_settings("sghmc", size, network, None, 1.0, logits=False) for size in sizes]
    epochs, batch_sizes = (np.array([run[key] for run in runs]) for key in ("epochs", "batch_size"))
    assert (np.diff(epochs * sizes / batch_sizes) >= 0).all()
    assert (np.diff(epochs[1:]) < 0).all()


def test_a_rating_never_gets_a_density_above_that_of_certainty():
    _, x = rows(400, 2)
    y = 10.0 * (x[:, 0] > 0) + 10.0 * (x[:, 1] > 1)
    _, prediction = fitted(x, y, effort=0.2, chains=1)
    assert -math.log(10) - 0.5 < prediction.log_prob(y[-NEW:]).median()
    assert prediction.log_prob(y[-NEW:]).max() <= -math.log(10)


@pytest.mark.slow
@pytest.mark.parametrize("count", [600, 3000], ids=["whole batch", "minibatches"])
@pytest.mark.parametrize("df", [3.5, 1000.0], ids=["heavy tails", "normal"])
def test_noise_that_depends_on_the_input(count, df):
    random, x = rows(count, 4)
    truth = stats.t(df, np.sin(2 * x[:, 0]) + x[:, 1], 0.1 + 0.5 * special.expit(3 * x[:, 2]))
    y = truth.rvs(random_state=random)
    _, prediction = fitted(x, y)
    # It must beat an oracle that knows the true mean, but has one noise level for all rows.
    errors = (y - truth.mean())[-NEW:]
    assert metrics.nll(prediction, y[-NEW:]) < stats.t.nnlf(stats.t.fit(errors), errors) / NEW
    assert 0.85 < metrics.coverage(prediction, y[-NEW:]) < 0.95
    # The tails are heavier than those of 7 degrees of freedom only where the noise's are.
    far, near = prediction.quantile([0.005, 0.995]).diff(dim=0), prediction.quantile([0.25, 0.75]).diff(dim=0)
    assert ((far / near).median() > stats.t.ppf(0.995, 7) / stats.t.ppf(0.75, 7)) == (df < 7)


@pytest.mark.slow
def test_five_inputs_are_found_among_fifty():
    x, y = make_friedman1(500 + NEW, 50, noise=1.0, random_state=1)
    model, prediction = fitted(x, y)
    assert set(np.argsort(model.feature_importances_)[-5:]) == set(range(5))
    # The noise is 1, and the best straight line leaves 2.6.
    assert np.sqrt(np.mean((prediction.mean.numpy() - y[-NEW:]) ** 2)) < 1.5


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The fit is no better than a constant")
def test_pure_noise_is_not_learned():
    random, x = rows(200, 30)
    y = random.normal(size=len(x))
    _, prediction = fitted(x, y)
    # No more than a linear fit to all 30 inputs would lose.
    assert metrics.nll(prediction, y[-NEW:]) < -stats.norm.logpdf(y[-NEW:]).mean() + 30 / 200
    assert 0.85 < metrics.coverage(prediction, y[-NEW:]) < 0.95


@pytest.mark.slow
def test_a_signal_hidden_in_the_difference_of_near_copies():
    random, x = rows(500, 2)
    y = x[:, 1] + 0.1 * random.normal(size=len(x))
    _, prediction = fitted(np.stack([x[:, 0], x[:, 0] + 1e-3 * x[:, 1]], 1), y)
    assert np.sqrt(np.mean((prediction.mean.numpy() - y[-NEW:]) ** 2)) < 0.15


@pytest.mark.slow
def test_many_weak_inputs_are_not_shrunk_away():
    random, x = rows(1000, 40)
    chance = special.expit(x @ random.normal(0, 0.3, 40))
    y = random.random(len(x)) < chance
    found = BayesianClassifier(random_state=0).fit(x[:-NEW], y[:-NEW]).predict_proba(x[-NEW:])[:, 1]
    divergence = special.rel_entr(chance[-NEW:], found) + special.rel_entr(1 - chance[-NEW:], 1 - found)
    # Logistic regression, which knows the form, loses 40/(2·1000).
    assert divergence.mean() < 2 * 0.02
