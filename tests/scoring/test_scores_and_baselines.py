import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special
from sklearn import metrics

from dither import likelihoods
from dither._prediction._predictive import Predictor
from dither._prediction._transforms import Transform
from dither._reading._encoder import Encoder
from dither._study.scoring import _baselines
from dither._study.scoring._evaluation import _numbers
from dither._study.scoring._scores import LabelForecast
from dither._study.scoring._truth import Truth
from dither.likelihoods._warped_mixture import Scale
from dither.metrics import calibration_error, coverage


def forecast(baseline, encoder, frame, truth):
    baseline = json.loads(json.dumps(baseline))
    inputs = _baselines.Inputs.read(baseline, encoder.transform(frame), frame, ())
    return _baselines.forecast(baseline, inputs, slice(None), truth)


@pytest.mark.parametrize(
    "scale",
    [Scale(), Scale(0.1, 0.2, 1.5, 3.5, low=0.0), Scale(low=-2.0, high=2.0, step=1.0, origin=-2.0)],
    ids=["real", "zero-heavy", "grades that are nearly certain"],
)
def test_the_coverage_from_the_cdf_is_that_of_the_intervals(scale):
    outputs = 0.7 * torch.randn(1, 500, 8, dtype=torch.float64) - 2 * torch.eye(8)[1]
    p = Predictor(torch.ones(1), [likelihoods._LogisticMixture(0.001, [scale])], Transform(()))(outputs)
    (y,) = p.sample(1)
    assert _numbers(p, Truth.of(y.numpy()), 4, seed=0).coverage(0.9) == pytest.approx(coverage(p, y))


def spending(rows, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"age": random.uniform(1, 3, rows)})
    return frame, Truth.of(frame.age.to_numpy() * random.lognormal(size=rows) * (random.random(rows) < 0.6))


def test_the_constant_is_the_targets_own_distribution():
    frame, truth = spending(400, 0)
    found = forecast(_baselines.constant(truth, 0), Encoder.fit(frame), frame, truth)
    y = truth.values
    exact = np.abs(y - y[:, None]).mean(1) - np.abs(y - y[:, None]).mean() / 2
    np.testing.assert_allclose(found.crps, exact)
    np.testing.assert_allclose(found.up_to[y == 0], (y == 0).mean())
    assert (found.scores()["below_interval"], found.scores()["total_ratio"]) == (0, pytest.approx(1))


def test_the_linear_model_has_the_total_and_both_tails_of_a_skewed_target():
    (frame, truth), new = spending(4000, 0), spending(4000, 1)
    encoder = Encoder.fit(frame)
    scores = forecast(_baselines.linear(encoder, frame, truth, 0), encoder, *new).scores()
    assert scores["total_ratio"] == pytest.approx(1, abs=0.15)
    assert [scores["below_interval"], scores["above_interval"]] == pytest.approx([0.05, 0.05], abs=0.02)


@pytest.mark.parametrize("classes", [0, 2])
def test_the_linear_model_gives_every_level_its_effect(classes):
    random = np.random.default_rng(0)
    shops, effects = random.integers(500, size=6000), random.standard_normal(500)
    frame, y = (
        pd.DataFrame({"shop": [f"s{shop}" for shop in shops]}),
        effects[shops] + random.normal(0, 0.2, 6000),
    )
    truth, encoder = Truth.of(1 * (y > 0) if classes else y), Encoder.fit(frame[:5000])
    baseline = _baselines.linear(encoder, frame[:5000], truth[:5000], classes)
    scores = forecast(baseline, encoder, frame[5000:].map(str.upper), truth[5000:]).scores()
    assert scores["accuracy"] > 0.88 if classes else scores["rmse"] < 0.25
    if not classes:
        new = forecast(baseline, encoder, pd.DataFrame({"shop": ["new", None]}), truth[:2])
        np.testing.assert_allclose(new.guess, effects.mean(), atol=0.05)


def test_the_calibration_error_is_that_of_metrics_and_a_weight_repeats_a_row():
    random = np.random.default_rng(0)
    probs, y, weights = (
        random.dirichlet(np.ones(3), 300),
        random.integers(3, size=300),
        random.integers(1, 4, 300),
    )
    found = LabelForecast.of(Truth.of(y, weights), np.log(probs)).scores()["calibration_error"]
    assert found == pytest.approx(calibration_error(probs.repeat(weights, 0), y.repeat(weights)))


def test_auroc_precision_and_lift_are_of_the_rarer_class_and_share_ties():
    random = np.random.default_rng(0)
    odds = random.normal(2, 1, 1000)
    truth = Truth.of(1 * (random.logistic(size=1000) < odds))

    def scores(odds):
        return LabelForecast.of(truth, special.log_expit(np.c_[-odds, odds])).scores()

    precision = np.mean(truth.values[np.argsort(odds)[:100]] == 0)
    assert scores(odds)["precision"] == pytest.approx(precision)
    assert scores(odds)["lift"] == pytest.approx(precision / np.mean(truth.values == 0))
    assert scores(odds.round())["auroc"] == pytest.approx(metrics.roc_auc_score(truth.values, odds.round()))
    assert [scores(0 * odds)[key] for key in ("auroc", "lift")] == pytest.approx([0.5, 1])
