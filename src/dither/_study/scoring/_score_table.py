"""The scores as a small table, for the terminal and the page alike."""

import math

from dither._study.scoring._evaluation import CONSTANT, LINEAR, MODEL, Evaluation
from dither._study.scoring._scores import LabelForecast

HEADINGS = {
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "crps": "CRPS",
    "total_ratio": "total",
    "coverage": "90% coverage",
    "below_interval": "below",
    "above_interval": "above",
    "accuracy": "accuracy",
    "auroc": "AUROC",
    "precision": "precision",
    "lift": "lift",
    "nll": "NLL",
    "calibration_error": "calibration error",
}


def score_table(evaluation: Evaluation) -> list[list[str]]:
    """A row of headings, then one for the model and one for each baseline."""
    names = {MODEL: "this model", LINEAR: linear_name(evaluation), CONSTANT: "constant guess"}
    scores = {names[name]: forecast.scores() for name, forecast in evaluation.forecasts.items()}
    own = scores[names[MODEL]]
    if isinstance(evaluation.own, LabelForecast):
        ranking = evaluation.own.ranking
        hidden = [] if ranking and ranking.is_rare else ["precision", "lift"]
    else:
        # The model's NLL may be of probabilities where a baseline's is of densities.
        hidden = ["nll"] if math.isfinite(own["total_ratio"]) else ["nll", "total_ratio"]
    keys = [key for key in HEADINGS if key in own and key not in hidden]
    rows = [[name, *(cell(key, row[key]) for key in keys)] for name, row in scores.items()]
    return [["", *(HEADINGS[key] for key in keys)], *rows]


def linear_name(evaluation: Evaluation) -> str:
    return "linear regression" if evaluation.classes is None else "logistic regression"


def amount(value: float) -> str:
    """About four digits, without an exponent where people would write none."""
    return f"{value:,.0f}" if 999.95 <= abs(value) < 1e9 else f"{value:#.4g}"


def cell(key: str, value: float) -> str:
    if not math.isfinite(value):
        return "n/a"
    if key in ("rmse", "mae", "crps") or abs(value) >= 1000:
        return amount(value)
    if key == "lift":
        return f"{value:.1f}"
    return f"{value:z.3f}" if key in ("r2", "auroc", "nll") else f"{value:z.1%}"
