"""The regressor's NumPy methods, and samples in y's own terms."""

import numpy as np
import pytest
from estimators.estimators import band, fit, houses

import dither
from dither._estimators import _estimator
from dither.errors import InputError


@pytest.fixture(scope="module", params=["one target", "two targets"])
def model(request):
    frame, price = houses()
    y = price if request.param == "one target" else np.stack([price, -price / 1000], 1)
    return fit(dither.BayesianRegressor, frame, y)


@pytest.fixture
def new(monkeypatch):
    """Enough rows for several batches."""
    monkeypatch.setattr(_estimator, "_MOST_BATCH_ROWS", 4)
    return houses(10, seed=1)[0]


def test_the_methods_agree_with_the_distribution(model, new):
    p = model.predict_distribution(new)
    np.testing.assert_allclose(model.predict_interval(new, 0.8), np.stack(p.interval(0.8), -1))
    np.testing.assert_allclose(model.predict_quantiles(new, [0.1, 0.5])[..., 1], p.quantile(0.5))
    np.testing.assert_allclose(model.predict_cdf(new, model.predict_quantiles(new, 0.3)), 0.3)
    np.testing.assert_allclose(model.predict_cdf(new, 5500), p.cdf(5500))
    np.testing.assert_allclose(np.tensordot(p.draw_weights, p.mean_draws, 1), model.predict(new))
    assert model.sample_y(new[:0], 3).shape == (0, *p.mean.shape[1:], 3)


def test_samples_are_in_the_targets_units(model, new):
    n, limit = 4000, model.predict_quantiles(new, [0.3])
    for sample in (
        model.sample_y(new, n),
        np.moveaxis(model.predict_distribution(new).sample(n).numpy(), 0, -1),
    ):
        assert np.abs((sample <= limit).mean(-1) - 0.3).max() < 5 * (0.3 * 0.7 / n) ** 0.5
    np.testing.assert_array_equal(model.sample_y(new, 2), model.sample_y(new, 2))


def test_each_batch_has_noise_of_its_own(model, new):
    sample = model.sample_y(new.iloc[[0] * 10])
    assert len(np.unique(sample)) == sample.size


def test_bad_arguments_are_refused(model, new):
    with pytest.raises(InputError, match=r"t has shape \(3,\)"):
        model.predict_cdf(new, [1, 2, 3])
    with pytest.raises(InputError, match="q must be a level"):
        model.predict_quantiles(new, [])


def test_a_classifiers_samples_index_its_classes():
    frame, price = houses()
    p, n = fit(dither.BayesianClassifier, frame, band(price)).predict_distribution(frame[:5]), 4000
    shares = (p.sample(n).numpy()[..., None] == np.arange(3)).mean(0)
    assert np.abs(shares - p.probs.numpy()).max() < 5 * 0.5 / n**0.5
