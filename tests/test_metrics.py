"""Scores of plain arrays. Those of predictions are in posterior/test_predictions.py."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as reference

from dither import metrics
from dither.errors import InputError

CLASSIFICATION = [metrics.nll, metrics.accuracy, metrics.brier, metrics.calibration_error]
scores = st.lists(st.integers(-3, 3), min_size=1, max_size=12)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_multiclass_scores_match_scikit_learn(rng):
    probs, y = rng.dirichlet(np.ones(4), 200), rng.integers(4, size=200)
    assert metrics.nll(probs, y) == pytest.approx(reference.log_loss(y, probs))
    assert metrics.accuracy(probs, y) == pytest.approx(reference.accuracy_score(y, probs.argmax(1)))
    assert metrics.brier(probs, y) == pytest.approx(4 * reference.mean_squared_error(np.eye(4)[y], probs))


@pytest.mark.parametrize("shape", [(200,), (200, 1)])
@pytest.mark.parametrize("y_shape", [(200,), (200, 1)])
def test_binary_scores_match_scikit_learn(rng, shape, y_shape):
    probs, y = rng.random(200), rng.integers(2, size=200)
    given = probs.reshape(shape), y.reshape(y_shape)
    assert metrics.nll(*given) == pytest.approx(reference.log_loss(y, probs))
    assert metrics.accuracy(*given) == pytest.approx(reference.accuracy_score(y, probs > 0.5))
    assert metrics.brier(*given) == pytest.approx(reference.brier_score_loss(y, probs))


@pytest.mark.parametrize("bins", [1, 4, 15])
def test_calibration_error_is_the_weighted_gap_of_each_bin(rng, bins):
    probs, y = rng.dirichlet(np.ones(3), 300), rng.integers(3, size=300)
    confidence, right, expected = probs.max(1), probs.argmax(1) == y, 0.0
    for low in range(bins):
        inside = (low / bins < confidence) & (confidence <= (low + 1) / bins)
        if inside.any():
            expected += inside.mean() * abs(confidence[inside].mean() - right[inside].mean())
    assert metrics.calibration_error(probs, y, bins=bins) == pytest.approx(expected)


def test_certainty_scores_perfectly_or_infinitely_badly():
    assert [score(np.eye(2), [0, 1]) for score in CLASSIFICATION] == [0, 1, 0, 0]
    assert [score(np.eye(2), [1, 0]) for score in CLASSIFICATION] == [np.inf, 0, 2, 1]


def test_a_sequences_nll_is_per_row_and_padding_is_skipped():
    probs, y = torch.tensor([0.75, 0.25]).expand(2, 3, 2), [[0, 0, -100], [1, -100, -100]]
    assert metrics.nll(probs, y) == pytest.approx(-np.log(0.75 * 0.75 * 0.25) / 2)
    assert metrics.accuracy(probs, y) == pytest.approx(2 / 3)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(scores, scores)
def test_auroc_matches_scikit_learn_with_ties(familiar, unfamiliar):
    expected = reference.roc_auc_score([0] * len(familiar) + [1] * len(unfamiliar), familiar + unfamiliar)
    assert metrics.auroc(familiar, unfamiliar) == pytest.approx(expected)


@pytest.mark.parametrize("score", CLASSIFICATION)
@pytest.mark.parametrize(
    ("probs", "y", "words"),
    [
        ([[2.0, -1.0]], [0], "logits"),
        ([[0.2, 0.2]], [0], "add up to 1"),
        ([1.5, 0.5], [0, 1], "logits"),
        ([[np.nan, 0.5]], [0], "NaN"),
        ([[0.5, 0.5]], [2], "Label 2 is out of range"),
        ([[0.5, 0.5]] * 3, [0], "y has shape"),
        ([[[0.5, 0.5]] * 2], [[-100, -100]], "padding"),
        ([], [], "no rows"),
    ],
)
def test_bad_probabilities_and_labels_are_named(score, probs, y, words):
    with pytest.raises(InputError, match=words):
        score(probs, y)


@pytest.mark.parametrize("familiar", [[], [[1, 2], [3, 4]], [np.nan]])
def test_auroc_needs_one_finite_score_for_each_input(familiar):
    with pytest.raises(InputError, match="familiar"):
        metrics.auroc(familiar, [1.0])


@pytest.mark.parametrize("score", [metrics.coverage, metrics.crps])
def test_regression_scores_refuse_a_bare_array(score):
    with pytest.raises(InputError, match="needs a regression prediction"):
        score(np.zeros(3), np.zeros(3))
