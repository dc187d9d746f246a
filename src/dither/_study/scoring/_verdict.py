"""What the scores mean, in words, for the terminal and the page alike."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from dither._reading import counted, quoted
from dither._study.scoring._evaluation import CONSTANT, LINEAR, MODEL, Evaluation
from dither._study.scoring._score_table import HEADINGS, amount, cell, linear_name
from dither._study.scoring._scores import (
    TOP_SHARE,
    Comparison,
    Forecast,
    LabelForecast,
    NumberForecast,
    Ranking,
    compare,
)
from dither._study.scoring._truth import Truth
from dither.diagnostics import (
    BEARABLE_MISS,
    BEARABLE_TAIL_MISS,
    FAULT_CONFIDENCE,
    FEW_CASES,
    FEW_GROUPS,
    FEW_ROWS,
    WORRYING_MISS,
)


class Finding(NamedTuple):
    topic: str
    good: bool
    text: str


class Verdict(NamedTuple):
    headline: str
    tone: str  # "good", "mixed" or "poor"
    findings: list[Finding]


def judge(evaluation: Evaluation, *, warned: bool = False, caveats: Sequence[str] = ()) -> Verdict:
    """`warned` says that the table itself is in doubt, as it is when a column may leak the target.

    `caveats` say what the choice of rows leaves untested.
    """
    own, baselines = evaluation.own, evaluation.forecasts
    # A baseline of rates has the wrong spread at most exposures, so beating its CRPS proves nothing.
    unfair = ["crps"] if "exposure" in evaluation.roles else []
    versus = {name: compare(own, other, without=unfair) for name, other in baselines.items() if name != MODEL}
    useless = versus[CONSTANT].sign <= 0
    familiarity, few = _familiarity(evaluation), _few(own)
    # Doubt about a new period is one doubt for all its rows, and a calm period does not refute it.
    one_period = "time" in evaluation.roles or not familiarity.good
    findings, bias, ranks = [_skill(evaluation, versus)], 0, False
    if isinstance(own, NumberForecast):
        doubt, calibration = _coverage(own, evaluation, one_period)
        bias, total = _total(own)
        findings += [calibration, total]
    else:
        doubt, calibration = _confidence(own, one_period)
        findings += [calibration]
        ranks = own.ranking is not None and compare(own, baselines[CONSTANT], without=["nll"]).sign > 0
        if evaluation.classes and own.ranking and own.ranking.is_rare:
            bias, total = _rare_total(own.ranking, evaluation.classes[own.ranking.rarer])
            findings += [total]
    findings += [familiarity, *few, *(Finding("Question", False, text) for text in caveats)]
    linear = versus.get(LINEAR, Comparison(0, ""))
    doubt_explains = doubt > 0 and linear.score == "crps"
    headlines = [
        (useless and ranks, "It ranks the rows usefully, but its probabilities are off", "mixed"),
        (useless and few, "Not shown to beat a constant guess", "poor"),
        (useless, "Do not rely on it: no better than a constant guess", "poor"),
        (warned, "Read the warnings before you trust these scores", "mixed"),
        (doubt < 0, "Useful predictions, but too sure of themselves", "mixed"),
        (bias, f"Useful predictions, but too {'high' if bias > 0 else 'low'} in total", "mixed"),
        (
            linear.sign < 0 and not doubt_explains,
            "Useful predictions, but a linear model does better",
            "mixed",
        ),
        (few, "Promising, but checked on few rows", "mixed"),
        (doubt > 0, "Useful predictions, with more doubt than is needed", "mixed"),
        (not calibration.good, "Useful predictions, but perhaps too sure of themselves", "mixed"),
        (True, "Useful predictions, with honest uncertainty", "good"),
    ]
    _, headline, tone = next(entry for entry in headlines if entry[0])
    return Verdict(headline, tone, findings)


def unchecked(reason: str) -> Verdict:
    text = f"There are no scores: {reason}. Once you have new rows, score them with dither evaluate."
    return Verdict("Not checked on held-out rows", "poor", [Finding("Skill", False, text)])


def _skill(evaluation: Evaluation, versus: dict[str, Comparison]) -> Finding:
    scores = {name: forecast.scores() for name, forecast in evaluation.forecasts.items()}
    own = scores[MODEL]
    if isinstance(evaluation.own, NumberForecast):
        text = f"Its typical error (RMSE) is {amount(own['rmse'])}."
    elif evaluation.classes and (ranking := evaluation.own.ranking) and ranking.is_rare:
        text = (
            f"{quoted(evaluation.classes[ranking.rarer])} is {ranking.share:.1%} of the rows, so accuracy "
            f"says little. Of the {TOP_SHARE:.0%} of rows that the model ranks highest it is "
            f"{own['precision']:.1%} (the precision): a lift of {own['lift']:.1f}, which finds "
            f"{TOP_SHARE * own['lift']:.0%} of the class. The model's AUROC is {own['auroc']:.2f}."
        )
    else:
        text = (
            f"It gets {own['accuracy']:.1%} of the rows right; always naming the commonest class gets "
            f"{scores[CONSTANT]['accuracy']:.1%}."
        )

    def beside(name: str, called: str) -> str:
        sign, key = versus[name]
        words = {1: "better than", 0: "not clearly different from", -1: "worse than"}[sign]
        return (
            f"{words} {called} ({HEADINGS[key]} {cell(key, own[key])} against {cell(key, scores[name][key])})"
        )

    good = versus[CONSTANT].sign > 0
    text += f" It is {beside(CONSTANT, 'a constant guess')}"
    if LINEAR in versus:
        beaten = versus[LINEAR].sign < 0
        text += f", {'but' if good and beaten else 'and'} {beside(LINEAR, linear_name(evaluation))}"
        good &= not beaten
    return Finding("Skill", good, text + ".")


def _direction(truth: Truth, gaps: np.ndarray, variances: np.ndarray | float, tolerance: float) -> int:
    """The sign of the mean gap, if it matters and chance cannot explain it."""
    gap, chance = truth.mean(gaps), truth.margin(gaps, confidence=FAULT_CONFIDENCE, variances=variances)
    return int(np.sign(gap)) if abs(gap) > max(chance, tolerance) else 0


def _coverage(own: NumberForecast, evaluation: Evaluation, one_period: bool) -> tuple[int, Finding]:
    """First, the sign of the model's doubt: -1 for too little and 1 for too much."""

    def excess(misses: np.ndarray) -> list[int]:
        """Under the intervals, over them, and on both sides together."""
        sides = [(one, 0.05, BEARABLE_TAIL_MISS) for one in misses] + [(misses.sum(0), 0.1, BEARABLE_MISS)]
        return [_direction(own.truth, one - due, due * (1 - due), limit) for one, due, limit in sides]

    def ends(signs: list[int], sign: int) -> str:
        return {(True, False): " at the lower end", (False, True): " at the upper end"}.get(
            (signs[0] == sign, signs[1] == sign), ""
        )

    misses, shared = own.misses(0.9), own.shared_misses(0.9)
    strict, fair = excess(misses), excess(shared)
    below, above = map(own.truth.mean, misses)
    doubt, worrying = 0, below + above > 0.1 + WORRYING_MISS
    if 1 in strict:
        doubt, meaning = -1, f"They are too narrow{ends(strict, 1)}: expect more surprises than they promise."
    elif worrying:
        meaning = "They look too narrow, though it would take more rows or groups to be sure."
    elif -1 in fair and one_period:
        meaning = "One calm period, or one kind of new row, does not show that they could be narrower."
    elif -1 in fair:
        doubt, meaning = 1, f"They are wider than they need to be{ends(fair, -1)}."
    elif own.truth.mean((shared - misses).sum(0)) > 0.01:
        meaning = "That is in order, since many values lie on an end and count as inside."
    elif max(abs(below - 0.05), abs(above - 0.05)) <= BEARABLE_TAIL_MISS:
        meaning = "That is as it should be."
    else:
        meaning = "Chance can explain the gap from 5% on each side."
    assert evaluation.intervals is not None
    width = amount(float(np.median(evaluation.intervals.upper - evaluation.intervals.lower)))
    text = (
        f"Its 90% intervals hold {own.coverage(0.9):.1%} of the actual values, with {below:.1%} below and "
        f"{above:.1%} above. {meaning} A typical one is {width} wide."
    )
    return doubt, Finding("Calibration", doubt == 0 and not worrying, text)


def _confidence(own: LabelForecast, one_period: bool) -> tuple[int, Finding]:
    confidence, accuracy = own.truth.mean(own.confidence), own.truth.mean(own.right)
    doubt = _direction(
        own.truth, own.right - own.confidence, own.confidence * (1 - own.confidence), BEARABLE_MISS
    )
    worrying = confidence - accuracy > WORRYING_MISS
    meaning = {
        -1: "so it is overconfident",
        0: "so its confidence can be taken at face value"
        if abs(accuracy - confidence) <= BEARABLE_MISS
        else "a gap that chance can explain",
        1: "so it is more cautious than it needs to be",
    }[doubt]
    if doubt > 0 and one_period:
        doubt, meaning = 0, "but one period, or one kind of new row, does not show that it could be surer"
    elif doubt == 0 and worrying:
        meaning = "which looks overconfident, though it would take more rows or groups to be sure"
    text = f"On average it is {confidence:.1%} sure of its answer and right {accuracy:.1%} of the time"
    return doubt, Finding("Calibration", doubt == 0 and not worrying, f"{text}, {meaning}.")


def _total(own: NumberForecast) -> tuple[int, Finding]:
    if math.isfinite(ratio := own.scores()["total_ratio"]):
        text = f"Its predictions add up to {cell('total_ratio', ratio)} of the actual total"
    else:
        predicted, actual = (amount(own.truth.mean(values)) for values in (own.guess, own.actual))
        text = f"Its predictions average {predicted} and the actual values {actual}"
    return _bias(own.truth, own.guess / own.unit, own.actual / own.unit, (own.std / own.unit) ** 2, text)


def _rare_total(ranking: Ranking, name: str) -> tuple[int, Finding]:
    """Confidence and accuracy would hardly differ if a rare class were predicted at half its rate."""
    chances = ranking.probability
    expected = ranking.truth.mean(chances)
    text = f"It expects {quoted(name)} in {expected:.1%} of the rows, against {ranking.share:.1%} in fact"
    return _bias(ranking.truth, chances, ranking.happened, chances * (1 - chances), text)


def _bias(
    truth: Truth, predicted: np.ndarray, actual: np.ndarray, variances: np.ndarray, text: str
) -> tuple[int, Finding]:
    tolerance = BEARABLE_MISS * truth.mean(np.abs(actual))
    if bias := _direction(truth, predicted - actual, variances, tolerance):
        text += f", which is too {'high' if bias > 0 else 'low'} for chance to explain"
    elif abs(truth.mean(predicted - actual)) > tolerance:
        text += ", a gap that chance can explain"
    return bias, Finding("Total", bias == 0, text + ".")


def _familiarity(evaluation: Evaluation) -> Finding:
    share, rate = evaluation.unfamiliar, evaluation.false_alarm_rate
    text = f"{share:.1%} of the rows are flagged as unlike the training rows"
    if share <= max(
        stats.binom.ppf(FAULT_CONFIDENCE, evaluation.rows, rate) / evaluation.rows, rate + BEARABLE_MISS
    ):
        return Finding("Unfamiliar rows", True, f"{text}; about {rate:.1%} would be by chance.")
    return Finding(
        "Unfamiliar rows",
        False,
        f"{text}, where chance would flag {rate:.1%}. They have later dates, new categories or values that "
        "training did not cover, so these are scores for extrapolating.",
    )


def _few(own: Forecast) -> list[Finding]:
    counts = [(len(own.truth), FEW_ROWS, "row", ""), (own.truth.group_count, FEW_GROUPS, "group", "")]
    if isinstance(own, LabelForecast) and own.ranking:
        counts.append((int(own.ranking.happened.sum()), FEW_CASES, "row", " of the rarer class"))
    return [
        Finding(
            "Few rows", False, f"With only {counted(count, unit)}{which} scored, every figure here is rough."
        )
        for count, fewest, unit, which in counts
        if count < fewest
    ][:1]
