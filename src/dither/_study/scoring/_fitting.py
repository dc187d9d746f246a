"""The two fits of a study: a trial that is scored on held-out rows, and the model that is kept."""

import dataclasses
import warnings
from typing import Any

import numpy as np
import pandas as pd

from dither._estimators import BayesianClassifier, BayesianRegressor
from dither._study._study import Study
from dither._study.scoring import _baselines
from dither._study.scoring._evaluation import CONSTANT, LINEAR, Evaluation, evaluate
from dither._study.scoring._truth import Truth
from dither.errors import DitherWarning


def trial(study: Study, settings: dict[str, Any]) -> Evaluation:
    """`settings` are the estimator's. Even the scaling and the categories come from the other rows alone."""
    held_out = study.held_out
    assert held_out is not None
    # Any warning would be about a model that is thrown away.
    with warnings.catch_warnings(action="ignore", category=DitherWarning):
        model = fitted(study, settings, ~held_out)
        return evaluate(model, study.settled[held_out], _target(study, held_out), study.facts.of(held_out))


def fitted(study: Study, settings: dict[str, Any], part: np.ndarray | None = None) -> Any:
    """An estimator with its baselines, which are saved with it."""
    model: Any = BayesianRegressor() if study.classes is None else BayesianClassifier()
    known = {name: value for name, value in settings.items() if name in model.get_params()}
    rows = slice(None) if part is None else part
    settled, y, classes = study.settled.iloc[rows], study.y[rows], 0
    # The model that is kept learns from the cells as written how later files may spell them.
    inputs = study.inputs if part is None else settled
    facts = study.facts.of(rows)
    given = {name: values for name, values in facts._asdict().items() if values is not None}
    with warnings.catch_warnings():
        # The study has said of every column how it was read.
        warnings.filterwarnings("ignore", "The model does not use", DitherWarning)
        model.set_params(na=study.na, **known).fit(inputs, _target(study, rows), **given)
    if study.classes is not None:
        # The earliest rows need not have every class.
        y, classes = np.unique(y, return_inverse=True)[1], len(model.classes_)
    truth = Truth.of(y, facts.sample_weight, facts.groups).per_unit(facts.exposure)
    model._about["roles"] = study.roles
    if study.target_encoder is not None:
        model._about["target"] = dataclasses.asdict(study.target_encoder)
    model._about["conventions"] = study.conventions
    model._about["baselines"] = {
        LINEAR: _baselines.linear(model._encoder, settled, truth, classes),
        CONSTANT: _baselines.constant(truth, classes),
    }
    return model


def _target(study: Study, rows: np.ndarray | slice) -> pd.Series:
    y = study.y[rows]
    return pd.Series(y if study.classes is None else study.classes[y], name=study.target)
