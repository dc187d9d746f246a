"""Estimators saved in format version 1 must open for ever. Never rewrite them: add new files instead."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dither

FOLDER = Path(__file__).parent / "format_1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
ROWS = pd.DataFrame(EXPECTED["rows"])
# The networks run in float32, whose rounding differs between processors.
ROUNDING = 1e-5

pytestmark = pytest.mark.filterwarnings("ignore:.*categories not seen in training")


def load(name):
    return dither.load(FOLDER / f"{name}.safetensors")


@pytest.mark.parametrize(("name", "target"), [("regressor", "price"), ("classifier", "band")])
def test_what_was_learned_about_the_columns(name, target):
    estimator, expected = load(name), EXPECTED[name]
    assert estimator.unfamiliar(ROWS).tolist() == expected["unfamiliar"]
    assert estimator.feature_importances_.tolist() == expected["importances"]
    assert estimator.false_alarm_rate_ == expected["false_alarm_rate"]
    assert (estimator.target_names_, estimator.na) == ([target], (-1,))
    assert estimator.posterior_.num_draws == expected["draws"]
    assert "r_hat" in estimator.diagnose().measures


def test_the_regressors_predictions():
    estimator, expected = load("regressor"), EXPECTED["regressor"]
    np.testing.assert_allclose(estimator.predict(ROWS, True), [expected["mean"], expected["std"]], ROUNDING)
    np.testing.assert_allclose(
        estimator.predict_distribution(ROWS).interval(), expected["interval"], ROUNDING
    )


def test_the_classifiers_predictions():
    estimator, expected = load("classifier"), EXPECTED["classifier"]
    assert estimator.predict(ROWS).tolist() == expected["labels"]
    np.testing.assert_allclose(estimator.predict_proba(ROWS), expected["probs"], atol=ROUNDING)
