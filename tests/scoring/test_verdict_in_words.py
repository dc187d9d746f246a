import dataclasses

import numpy as np
import pytest
from scipy import special, stats

from dither._study.scoring._evaluation import Evaluation, Intervals
from dither._study.scoring._score_table import score_table
from dither._study.scoring._scores import LabelForecast, NumberForecast, sample_crps
from dither._study.scoring._truth import Truth
from dither._study.scoring._verdict import judge


def evaluation(forecasts, classes=None):
    named = dict(zip(["model", "linear", "constant"], forecasts, strict=True))
    return Evaluation(named, classes, {}, 0.01, 0.01, Intervals(*np.eye(4)), 0, [])


def numbers(y, *distributions, groups=None):
    """Scores SciPy's distributions, which stand for the model, the linear baseline and the constant."""

    def forecast(p):
        crps = sample_crps(p.rvs((200, len(y)), random_state=0), y)
        mean, std = p.mean() + 0 * y, p.std() + 0 * y
        return NumberForecast(Truth.of(y, groups=groups), mean, 0 * y, std, crps, p.cdf(y - 1e-9), p.cdf(y))

    return evaluation([forecast(p) for p in distributions])


def regression(*, rows=1000, slope=1.0, std=1.0, seed=0):
    """The truth is `signal` with noise of 1, and the linear baseline knows it."""
    signal, noise = np.random.default_rng(seed).standard_normal((2, rows)) * [[3], [1]]
    return numbers(
        signal + noise, stats.norm(slope * signal, std), stats.norm(signal), stats.norm(0, 10**0.5)
    )


def classification(sharpness, *, rows=2000, spread=2.0, usual=0.0, shift=0.0, seed=0):
    random = np.random.default_rng(seed)
    logits = spread * random.standard_normal(rows)
    truth = Truth.of(1 * (random.logistic(size=rows) < usual + logits))
    own, constant = usual + shift + sharpness * logits, np.full(rows, special.logit(truth.values.mean()))
    each = [special.log_expit(np.stack([-odds, odds], axis=1)) for odds in (own, own, constant)]
    return evaluation([LabelForecast.of(truth, log_probs) for log_probs in each], ["a", "b"])


def said(scored, topic):
    return next(finding for finding in judge(scored).findings if finding.topic == topic)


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
    verdicts = [judge(regression(rows=70, seed=seed)) for seed in range(300)]
    assert np.mean([not (one.findings[1].good and one.findings[2].good) for one in verdicts]) < 0.03


def test_a_wrong_total_is_named_though_the_intervals_are_right():
    random = np.random.default_rng(0)
    median = np.exp(random.standard_normal(3000))
    right = stats.lognorm(1.2, scale=median)
    scored = numbers(right.rvs(random_state=random), right, right, stats.lognorm(1.56))
    assert judge(scored).tone == "good"
    scored.forecasts["model"] = dataclasses.replace(scored.own, guess=median)
    assert judge(scored).headline == "Useful predictions, but too low in total"
    assert said(scored, "Calibration").good


def test_misses_that_all_fall_on_one_side_are_named():
    random = np.random.default_rng(0)
    signal = 10 * random.standard_normal(3000)
    # A tenth of the values are outside, as promised, but all of them are above.
    lopsided = stats.norm(signal + 1.15 - 0.822, 1.2)
    scored = numbers(signal + random.exponential(size=3000), lopsided, lopsided, stats.norm(0, 10))
    assert scored.own.coverage(0.9) == pytest.approx(0.9, abs=0.02)
    assert "too narrow at the upper end" in said(scored, "Calibration").text


def test_ties_over_cover_without_being_too_wide():
    random = np.random.default_rng(0)
    rate = random.uniform(0, 1.5, 3000)
    y, right, wide = 1.0 * random.poisson(rate), stats.poisson(rate), stats.nbinom(0.2, 0.2 / (0.2 + rate))
    scored = numbers(y, right, right, stats.poisson(0.75))
    assert scored.own.coverage(0.9) > 0.96
    assert judge(scored).tone == "good"
    assert "lie on an end" in said(scored, "Calibration").text
    assert "wider than they need" in said(numbers(y, wide, right, stats.poisson(0.75)), "Calibration").text


@pytest.mark.parametrize("change", [{"roles": {"time": "day"}}, {"unfamiliar": 1.0}])
def test_one_period_can_show_too_little_doubt_but_not_too_much(change):
    for scored in regression(std=1.5), classification(0.4):
        assert said(dataclasses.replace(scored, **change), "Calibration").good
    assert "too sure" in judge(dataclasses.replace(regression(std=0.7), **change)).headline


def test_the_rows_of_a_group_are_not_separate_evidence():
    def accused(seed, groups):
        random = np.random.default_rng(seed)
        signal = 3 * random.standard_normal(360)
        right, y = stats.norm(signal), signal + np.repeat(random.standard_normal(12), 30)
        return not said(numbers(y, right, right, right, groups=groups), "Total").good

    assert np.mean([accused(seed, None) for seed in range(30)]) > 0.3
    assert np.mean([accused(seed, np.arange(360) // 30) for seed in range(30)]) < 0.1


def test_poor_coverage_is_not_praised_for_want_of_groups():
    signal, groups = 10 * np.random.default_rng(0).standard_normal(120), np.arange(120) // 12
    y = signal + np.array([-3, 3, 2, 1, -1, -1, 0, 0, 0, 0])[groups]
    scored = numbers(y, stats.norm(signal), stats.norm(signal), stats.norm(0, 10), groups=groups)
    assert scored.own.coverage(0.9) == pytest.approx(0.7)
    assert "perhaps too sure" in judge(scored).headline


def test_a_few_wild_predictions_are_not_excused_by_the_crps():
    scored = regression()
    scored.own.guess[0] = 1e4
    assert "Do not rely on it" in judge(scored).headline


def test_a_rare_class_that_is_ranked_well_is_useful():
    for seed in range(10):
        scored = classification(1, rows=1000, spread=0.9, usual=-3.3, seed=seed)
        assert judge(scored).headline.startswith("Useful")
    assert "a lift of" in said(scored, "Skill").text
    assert {"AUROC", "precision", "lift"} <= set(score_table(scored)[0])
    assert "lift" not in score_table(classification(1))[0]


def test_a_rare_class_that_is_ranked_by_chance_is_seldom_praised():
    def praised(seed):
        scored = classification(1, rows=300, spread=0, usual=-3.5, seed=seed)
        noise = np.random.default_rng([seed, 1]).normal(-3.5, 0.1, 300)
        scored.forecasts["model"] = LabelForecast.of(
            scored.own.truth, special.log_expit(np.c_[-noise, noise])
        )
        return judge(scored).tone != "poor"

    assert np.mean([praised(seed) for seed in range(200)]) < 0.06


@pytest.mark.parametrize(
    ("shift", "headline"), [(-0.6, "too low in total"), (2, "its probabilities are off")]
)
def test_a_rare_class_at_the_wrong_rate_is_named(shift, headline):
    assert headline in judge(classification(1, rows=5000, spread=1.2, usual=-3.5, shift=shift)).headline


def test_a_handful_of_a_rare_class_is_too_few_to_dismiss_a_model():
    for seed in range(10):
        scored = classification(1, rows=300, spread=0.9, usual=-4.8, seed=seed)
        if scored.own.ranking:
            assert "Do not rely" not in judge(scored).headline
            assert "of the rarer class" in said(scored, "Few rows").text
