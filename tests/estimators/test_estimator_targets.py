"""Answers come in y's own terms: its units for the regressor, its labels for the classifier."""

import numpy as np
import pandas as pd
import pytest
import torch
from estimators.estimators import NOISE, QUICK, band, classifier, fit, houses, regressor
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

from dither import BayesianClassifier, BayesianRegressor, metrics
from dither._estimators._targets._numeric_targets import LIKELIHOODS
from dither._estimators._targets._targets import units_of
from dither._reading._limits import MOST_CLASSES
from dither.errors import DitherWarning, InputError

X, PRICE = houses()
NEW, NEW_PRICE = houses(500, seed=1)
CONTINUOUS = [name for name in LIKELIHOODS if name != "negative_binomial"]


def test_the_regressor_learns_in_the_targets_units():
    mean, std = regressor().predict(NEW, return_std=True)
    p = regressor().predict_distribution(NEW)
    np.testing.assert_allclose([mean, std], [p.mean, p.std], rtol=1e-12)
    torch.testing.assert_close(p.std, torch.hypot(p.aleatoric_std, p.epistemic_std))
    assert p.mean.dtype == torch.float64 and regressor().target_names_ == ["price"]
    # Without `town`, the weaker of the two causes, the error could be no less than this.
    assert np.sqrt(np.mean((mean - NEW_PRICE) ** 2)) < np.hypot(NOISE, 100 * np.sqrt(2 / 9))


@pytest.mark.parametrize("likelihood", CONTINUOUS)
def test_the_density_agrees_with_the_quantiles_and_the_crps(likelihood):
    estimator = fit(BayesianRegressor, X, PRICE, likelihood=likelihood)
    one = estimator.predict_distribution(NEW[:1], draws=4)
    grid = np.linspace(*(end.item() for end in one.interval(0.9)), 2001)
    density = estimator.predict_distribution(NEW.iloc[[0] * len(grid)], draws=4).log_prob(grid).exp()
    assert integrate.simpson(density, x=grid) == pytest.approx(0.9, abs=1e-6)

    y = one.quantile(0.5).item()

    def loss(level):
        return (level - (level > 0.5)) * (y - one.quantile(level).item())

    pinball, _ = integrate.quad(loss, 0, 1, points=[0.5], epsrel=1e-5)
    assert metrics.crps(one, [y]) == pytest.approx(2 * pinball, rel=1e-4)
    assert metrics.coverage(one, [grid[1]]) == 1 and metrics.coverage(one, [2 * grid[0] - grid[1]]) == 0


@pytest.mark.parametrize(
    ("scale", "offset"), [(2.0**-40, 0), (2.0**40, 0), (2.0**-700, 0), (2.0**700, 0), (1, 1e12)]
)
def test_rescaling_y_rescales_every_answer(scale, offset):
    """Whole numbers, 256 rows and powers of two standardise exactly, so both fits see the same bits."""
    x, y, new_y = X[:256], PRICE[:256].round(), NEW_PRICE.round()
    plain = fit(BayesianRegressor, x, y).predict_distribution(NEW, draws=8)
    moved = fit(BayesianRegressor, x, y * scale + offset).predict_distribution(NEW, draws=8)
    close = {"rtol": 1e-12, "atol": np.spacing(float(offset))}
    np.testing.assert_allclose((moved.mean - offset) / scale, plain.mean, **close)
    np.testing.assert_allclose((moved.quantile(0.1) - offset) / scale, plain.quantile(0.1), **close)
    np.testing.assert_allclose(moved.std / scale, plain.std, rtol=1e-12)
    expected = metrics.nll(plain, new_y) + np.log(scale)
    assert metrics.nll(moved, new_y * scale + offset) == pytest.approx(expected, rel=1e-9)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(-1e300, 1e300).filter(lambda v: not 0 < abs(v) < 1e-290), min_size=2, max_size=20))
def test_any_finite_target_standardises(values):
    column = np.array(values)[:, None]
    offset, scale = units_of(column)
    assert 0 < scale[0] < np.inf
    scores = np.abs((column - offset) / scale)
    # Most rows are near 0, and a wild one still has a square in float32.
    assert np.median(scores) <= 1.5 and scores.max() < 1e12


def test_a_wild_target_does_not_squeeze_the_others():
    frame, price = houses()
    price[7] = 1e9
    estimator = BayesianRegressor(**QUICK).fit(frame, price)
    new, actual = houses(seed=1)
    assert np.sqrt(np.mean((estimator.predict(new) - actual) ** 2)) < 1.5 * NOISE


@pytest.mark.parametrize("value", [0.0, 0.1, -3e15])
def test_a_constant_target_is_predicted_with_a_warning(value):
    with pytest.warns(DitherWarning, match="in every row"):
        estimator = BayesianRegressor(**QUICK).fit(X, np.full(len(X), value))
    mean, std = estimator.predict(NEW, return_std=True)
    assert mean == pytest.approx(np.full(len(NEW), value), rel=1e-10, abs=1e-10)
    assert (std > 0).all() and (std < 1e-10 * (abs(value) or 1)).all()


def test_several_targets_keep_their_own_units():
    y, new_y = (pd.DataFrame({"a": p * 1e6, "b": x.area * -1e-6}) for x, p in ((X, PRICE), (NEW, NEW_PRICE)))
    estimator = BayesianRegressor(**QUICK).fit(X, y)
    p = estimator.predict_distribution(NEW)
    assert estimator.target_names_ == ["a", "b"] and p.log_prob(new_y).shape == (len(NEW),)
    assert p.quantile([0.1, 0.5, 0.9]).shape == (3, len(NEW), 2)
    assert (np.sqrt(((estimator.predict(NEW) - new_y) ** 2).mean()) < new_y.std() / 2).all()


def test_predictions_have_the_shape_of_y():
    assert fit(BayesianRegressor, X, PRICE.to_frame()).predict(NEW).shape == (len(NEW), 1)
    assert fit(BayesianClassifier, X, band(PRICE).to_frame()).predict(NEW).shape == (len(NEW),)


def test_counts_stay_counts():
    random = np.random.default_rng(0)
    rate, new_rate = (np.exp(1.5 + (x.area - 100) / 30) for x in (X, NEW))
    estimator = fit(BayesianRegressor, X, random.poisson(rate), likelihood="negative_binomial", effort=1)
    p, y = estimator.predict_distribution(NEW), random.poisson(new_rate)
    assert (p.quantile([0.05, 0.95]) % 1 == 0).all()
    # Nearer to the truth than to the best constant.
    truth, constant = (-stats.poisson.logpmf(y, mean).mean() for mean in (new_rate, y.mean()))
    assert metrics.nll(p, y) < (truth + constant) / 2


@pytest.mark.parametrize(
    ("likelihood", "y", "words"),
    [
        ("auto", [1, "2", "many"], "'many', which is not a number, in row 2.*BayesianClassifier"),
        ("auto", X.sold[:3], "'sold' holds dates"),
        ("negative_binomial", [1, -2, 3], "y is -2 in row 1.*Counts are whole numbers"),
        ("negative_binomial", [1, 2, 3.5], "y is 3.5 in row 2"),
        ("studentt", [1, 2, 3], "Did you mean 'student_t'"),
    ],
)
def test_targets_that_the_regressor_cannot_use_are_named(likelihood, y, words):
    with pytest.raises(InputError, match=words):
        BayesianRegressor(likelihood=likelihood).fit(X[:3], y)


def test_the_classifier_answers_in_the_users_labels():
    estimator, y = classifier(), band(NEW_PRICE)
    probs, p = estimator.predict_proba(NEW), estimator.predict_distribution(NEW)
    assert estimator.classes_.tolist() == p.classes.tolist() == ["high", "low", "mid"]
    np.testing.assert_allclose(probs.sum(1), 1)
    np.testing.assert_allclose(estimator.predict_log_proba(NEW), np.log(probs), atol=1e-12)
    np.testing.assert_array_equal(estimator.predict(NEW), estimator.classes_[probs.argmax(1)])
    chosen = probs[range(len(y)), np.searchsorted(estimator.classes_, y)]
    np.testing.assert_allclose(p.log_prob(y), np.log(chosen), atol=1e-12)
    assert metrics.nll(p, y) < stats.entropy(y.value_counts()) * 0.75
    with pytest.raises(InputError, match="label 'huge' in row 3 is not one of the classes"):
        p.log_prob(y.where(y.index != 3, "huge"))


def test_whole_number_labels_are_not_taken_for_positions():
    estimator = fit(BayesianClassifier, X, np.where(X.garden, 1, 2))
    p = estimator.predict_distribution(NEW[:2])
    torch.testing.assert_close(p.log_prob(torch.tensor([1.0, 2.0])), p.probs.diagonal().log())


def test_one_class_is_predicted_with_a_warning():
    with pytest.warns(DitherWarning, match="y is yes in every row"):
        estimator = BayesianClassifier(**QUICK).fit(X, ["yes"] * len(X))
    assert set(estimator.predict(NEW)) == {"yes"}
    np.testing.assert_allclose(estimator.predict_proba(NEW), np.ones((len(NEW), 1)))


def test_several_columns_of_labels_get_a_network_each():
    estimator = BayesianClassifier(**QUICK).fit(X, X[["town", "garden"]])
    assert [classes.tolist() for classes in estimator.classes_] == [["Ayr", "Bath", "Cork"], [False, True]]
    assert [probs.shape[1] for probs in estimator.predict_proba(NEW)] == [3, 2]
    assert estimator.predict(NEW).tolist() == NEW[["town", "garden"]].to_numpy().tolist()
    assert len(estimator.predict_distribution(NEW)) == len(estimator.diagnose()) == 2


@pytest.mark.parametrize(
    ("y", "words"),
    [
        ([0.0, 1.0, 0.25], "continuous. y is 0.25 in row 2.*BayesianRegressor"),
        (pd.Series(["a", 1, "b"]), "all text or all numbers"),
        (np.arange(MOST_CLASSES + 1), "1,001 classes, and the limit is 1,000"),
    ],
)
def test_labels_that_the_classifier_cannot_use_are_named(y, words):
    with pytest.raises(InputError, match=words):
        BayesianClassifier().fit(np.ones((len(y), 2)), y)
