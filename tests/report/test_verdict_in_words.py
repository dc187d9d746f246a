import numpy as np
import pytest

from dither.report._verdict import judge
from dither.tables._evaluation import Evaluation, Intervals
from dither.tables._scores import Labels, Numbers


def evaluation(forecasts, classes=None):
    named = dict(zip(["model", "linear", "constant"], forecasts, strict=True))
    return Evaluation(named, classes, {}, 0.01, 0.01, Intervals(*np.eye(4)), 0, [])


def regression(*, rows=1000, slope=1.0, std=1.0, seed=0):
    """The truth is `signal` with noise of 1, and the linear baseline knows it."""
    signal, noise = np.random.default_rng(seed).standard_normal((2, rows)) * [[3], [1]]
    guesses = [(slope * signal, std), (signal, 1), (0 * signal, 10**0.5)]
    return evaluation([Numbers.normal(signal + noise, *guess) for guess in guesses])


def classification(sharpness):
    random = np.random.default_rng(0)
    logits = 2 * random.standard_normal(2000)
    actual = 1 * (random.logistic(size=2000) < logits)
    both = np.stack([logits, -logits], axis=1)
    return evaluation(
        [Labels.of(actual, -np.logaddexp(0, k * both)) for k in (sharpness, sharpness, 0)], ["a", "b"]
    )


@pytest.mark.parametrize(
    ("scored", "headline"),
    [
        (regression(), "honest uncertainty"),
        (regression(std=0.7), "too sure"),
        (regression(std=1.5), "more doubt than is needed"),
        (regression(slope=0.7, std=1.35), "a linear model does better"),
        (regression(slope=0, std=3.2), "no better than a constant"),
        (regression(slope=0, std=3.2, rows=10), "Not shown"),
        (regression(rows=30), "few rows"),
        (classification(1), "honest uncertainty"),
        (classification(2), "too sure"),
        (classification(0.4), "more doubt than is needed"),
    ],
)
def test_the_headline_follows_the_scores(scored, headline):
    assert headline in judge(scored).headline


def test_a_warning_about_the_table_withholds_the_praise():
    assert judge(regression(), warned=True)[:2] == (
        "Read the warnings before you trust these scores",
        "mixed",
    )


def test_a_calibrated_model_is_seldom_accused():
    accused = [not judge(regression(rows=70, seed=seed)).findings[1].good for seed in range(300)]
    assert np.mean(accused) < 0.03
