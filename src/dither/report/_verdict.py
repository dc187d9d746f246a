"""What the scores mean, in words and as a small table, for the terminal and the page alike."""

import math
from typing import NamedTuple

import numpy as np

from dither.tables._evaluation import CONSTANT, LINEAR, MODEL, Evaluation
from dither.tables._names import counted
from dither.tables._scores import Labels, Numbers, compare, margin

# A miss smaller than this does not matter, however many rows show it.
_TOLERANCE = 0.05
_FEW_ROWS = 50
_MANY_UNFAMILIAR = 0.05
_HEADINGS = {
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "accuracy": "accuracy",
    "auroc": "AUROC",
    "nll": "NLL",
    "coverage": "90% coverage",
    "calibration_error": "calibration error",
}


class Finding(NamedTuple):
    topic: str
    good: bool
    text: str


class Verdict(NamedTuple):
    headline: str
    tone: str  # "good", "mixed" or "poor"
    findings: list[Finding]


def judge(evaluation: Evaluation, *, warned: bool = False) -> Verdict:
    """`warned` says that the table itself is in doubt, as it is when a column may leak the target."""
    own, baselines = evaluation.own, evaluation.forecasts
    over_constant = compare(own, baselines[CONSTANT])
    over_linear = compare(own, baselines[LINEAR]) if LINEAR in baselines else 0
    doubt, calibration = _coverage(own, evaluation) if isinstance(own, Numbers) else _confidence(own)
    few = evaluation.rows < _FEW_ROWS
    findings = [
        Finding(
            "Skill", over_constant > 0 and over_linear >= 0, _skill(evaluation, over_constant, over_linear)
        ),
        Finding("Calibration", doubt == 0, calibration),
        _familiarity(evaluation),
    ]
    if few:
        text = f"With only {counted(evaluation.rows, 'row')} scored, every figure here is rough."
        findings.append(Finding("Few rows", False, text))
    headlines = [
        (over_constant <= 0 and few, "Not shown to beat a constant guess", "poor"),
        (over_constant <= 0, "Do not rely on it: no better than a constant guess", "poor"),
        (warned, "Read the warnings before you trust these scores", "mixed"),
        (doubt < 0, "Useful predictions, but too sure of themselves", "mixed"),
        (over_linear < 0, "Useful predictions, but a linear model does better", "mixed"),
        (few, "Promising, but checked on few rows", "mixed"),
        (doubt > 0, "Useful predictions, with more doubt than is needed", "mixed"),
        (True, "Useful predictions, with honest uncertainty", "good"),
    ]
    _, headline, tone = next(entry for entry in headlines if entry[0])
    return Verdict(headline, tone, findings)


def unchecked(reason: str) -> Verdict:
    text = f"There are no scores: {reason}. Once you have new rows, score them with dither evaluate."
    return Verdict("Not checked on held-out rows", "poor", [Finding("Skill", False, text)])


def score_table(evaluation: Evaluation) -> list[list[str]]:
    """A row of headings, then one for the model and one for each baseline."""
    names = {MODEL: "this model", LINEAR: _linear_name(evaluation), CONSTANT: "constant guess"}
    scores = {names[name]: forecast.scores() for name, forecast in evaluation.forecasts.items()}
    keys = [key for key in _HEADINGS if key in scores[names[MODEL]]]
    rows = [[name, *(_cell(key, row[key]) for key in keys)] for name, row in scores.items()]
    return [["", *(_HEADINGS[key] for key in keys)], *rows]


def amount(value: float) -> str:
    """About four digits, without an exponent where people would write none."""
    return f"{value:,.0f}" if 999.95 <= abs(value) < 1e9 else f"{value:#.4g}"


def _cell(key: str, value: float) -> str:
    if not math.isfinite(value):
        return "n/a"
    if key in ("rmse", "mae") or abs(value) >= 1000:
        return amount(value)
    return f"{value:.1%}" if key in ("accuracy", "coverage", "calibration_error") else f"{value:z.3f}"


def _linear_name(evaluation: Evaluation) -> str:
    return "linear regression" if evaluation.classes is None else "logistic regression"


def _skill(evaluation: Evaluation, over_constant: int, over_linear: int) -> str:
    scores = {name: forecast.scores() for name, forecast in evaluation.forecasts.items()}
    own, constant = scores[MODEL], scores[CONSTANT]
    if evaluation.classes is None:
        key, subject = "rmse", "That is"
        text = f"Its typical error (RMSE) is {amount(own[key])}."
    else:
        key, subject = "nll", f"Its probabilities (NLL {_cell('nll', own['nll'])}) are"
        text = (
            f"It gets {own['accuracy']:.1%} of the rows right; always naming the commonest class gets "
            f"{constant['accuracy']:.1%}."
        )
    words = {1: "better than", 0: "not clearly different from", -1: "worse than"}
    text += f" {subject} {words[over_constant]} a constant guess ({_cell(key, constant[key])})"
    if LINEAR in scores:
        joint = "but" if over_constant > 0 > over_linear else "and"
        text += (
            f", {joint} {words[over_linear]} {_linear_name(evaluation)} ({_cell(key, scores[LINEAR][key])})"
        )
    return text + "."


def _direction(gap: float, chance: float) -> int:
    return int(np.sign(gap)) if abs(gap) > max(chance, _TOLERANCE) else 0


def _coverage(own: Numbers, evaluation: Evaluation) -> tuple[int, str]:
    """First, the sign of the model's doubt: -1 for too little and 1 for too much."""
    covered, chance = own.coverage(0.9), margin(np.full(evaluation.rows, 0.9))
    doubt = _direction(covered - 0.9, chance)
    meaning = {
        -1: "so they are too narrow: expect more surprises than they promise",
        0: "as they should" if abs(covered - 0.9) <= _TOLERANCE else "a gap that chance can explain",
        1: "so they are wider than they need to be",
    }[doubt]
    if doubt > 0 and (own.below < own.up_to).any():
        doubt, meaning = 0, "which is usual for counts, whose intervals end on whole numbers"
    assert evaluation.intervals is not None
    width = amount(float(np.median(evaluation.intervals.upper - evaluation.intervals.lower)))
    return (
        doubt,
        f"Its 90% intervals hold {covered:.1%} of the actual values, {meaning}. "
        f"A typical one is {width} wide.",
    )


def _confidence(own: Labels) -> tuple[int, str]:
    confidence, accuracy = float(own.confidence.mean()), float(own.right.mean())
    doubt = _direction(accuracy - confidence, margin(own.confidence))
    meaning = {
        -1: "so it is overconfident",
        0: "so its confidence can be taken at face value"
        if abs(accuracy - confidence) <= _TOLERANCE
        else "a gap that chance can explain",
        1: "so it is more cautious than it needs to be",
    }[doubt]
    return (
        doubt,
        f"On average it is {confidence:.1%} sure of its answer and right {accuracy:.1%} of the time, "
        f"{meaning}.",
    )


def _familiarity(evaluation: Evaluation) -> Finding:
    share, rate = evaluation.unfamiliar, evaluation.false_alarm_rate
    text = f"{share:.1%} of the rows are flagged as unlike the training rows"
    if share <= rate + max(margin(np.full(evaluation.rows, rate)), _MANY_UNFAMILIAR):
        return Finding("Unfamiliar rows", True, f"{text}; about {rate:.1%} would be by chance.")
    return Finding(
        "Unfamiliar rows",
        False,
        f"{text}, where chance would flag {rate:.1%}. They have new categories, or values that training "
        "did not cover, so the model is extrapolating.",
    )
