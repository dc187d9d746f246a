"""Rebuilds an estimator from the tree in its file. docs/files.md describes the tree."""

import json
from typing import Any

import numpy as np

from dither._estimators._classifier import BayesianClassifier
from dither._estimators._ensemble import Ensemble
from dither._estimators._estimator import Estimator
from dither._estimators._familiarity import Familiarity
from dither._estimators._inputs import Design
from dither._estimators._regressor import BayesianRegressor
from dither._reading import Encoder
from dither.errors import FileError

_BY_TASK: dict[str, type[Estimator]] = {kind._task: kind for kind in (BayesianRegressor, BayesianClassifier)}


def rebuild_estimator(tree: Any, path: Any) -> Estimator:
    try:
        parameters = json.loads(tree["parameters"])
        estimator = _BY_TASK[tree["task"]](
            **{name: tuple(value) if isinstance(value, list) else value for name, value in parameters.items()}
        )
        estimator._adopt(
            Design.from_description(
                Encoder.from_description(json.loads(tree["encoder"])), tree.get("design", {})
            ),
            [Ensemble.from_description(network, path) for network in tree["networks"]],
            Familiarity.from_description(tree["familiarity"]),
            np.array(tree["importances"], dtype=np.float64),
            tree["targets"],
        )
        estimator._adopt_names(tree["named_columns"], tree["target_names"])
        estimator._about = json.loads(tree["about"])
    except FileError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise FileError(
            f"{path} does not have the layout of an estimator ({error!r}). If a newer version of dither "
            "wrote it, upgrade."
        ) from error
    return estimator
