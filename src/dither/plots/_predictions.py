"""Predictions beside the data."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from scipy import special

from dither import _checks, _drawing, metrics
from dither.diagnostics import FAULT_CONFIDENCE
from dither.errors import InputError
from dither.plots._canvas import axes_for, colours, finish, named, numbers

_LEVELS = np.linspace(0.05, 0.95, 19)
_MOST_POINTS = 1000


def regression_band(
    x: Any,
    prediction: Any,
    *,
    data: Any = None,
    level: float = 0.9,
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The predicted mean along `x`, inside the interval for a new target and a darker band for the mean.

    Args:
        x: One number for each row of the prediction, in any order.
        prediction: A regression's prediction, or a dict of them by name.
        data: Points to show too, as a pair (x, y).
        level: The probability that the interval holds. The darker band is as many `epistemic_std` wide as
            a normal distribution needs for that.
        output: Which target to show, if a row has several.
        ax: The axes to draw on.
    """
    level = _checks.number("level", level, above=0, below=1)
    along = _column("x", x)
    order = np.argsort(along, kind="stable")
    series = {}
    for label, one in named("prediction", prediction).items():
        fields = *metrics._regression(one, "regression_band").interval(level), one.mean, one.epistemic_std
        series[label] = [_target("prediction", field, len(along), output)[order] for field in fields]
    if data is not None:
        if not (isinstance(data, tuple | list) and len(data) == 2):
            raise InputError(f"data must be a pair (x, y), got a {type(data).__name__}.")
        seen = _column("data's x", data[0])
        y = numbers("data's y", data[1])
        targets = _target("data's y", y, len(seen), output if y.size > len(seen) else None)

    axes, along, stds = axes_for(ax), along[order], special.ndtri((1 + level) / 2)
    for (label, (lower, upper, mean, ignorance)), colour in zip(series.items(), colours(axes), strict=False):
        _drawing.band(axes, along, mean, lower, upper, colour, label=label or "mean")
        # A skewed mixture's interval is narrower on one side, as it is near a count of zero.
        low, high = ((mean + side * stds * ignorance).clip(lower, upper) for side in (-1, 1))
        inner = axes.fill_between(along, low, high, color=colour, alpha=0.3, lw=0)
        if not label:
            axes.collections[-2].set_label(f"{100 * level:g}% interval")
            inner.set_label("epistemic part")
    if data is not None:
        # Under the mean's line, and fainter the more there are.
        style: dict[str, Any] = {"s": 10, "lw": 0, "alpha": float(np.clip(15 / np.sqrt(len(seen)), 0.1, 0.7))}
        axes.scatter(seen, targets, color="#333333", label="data", zorder=1.5, **style)
    axes.margins(x=0)
    return finish(axes, "x", "y")


def reliability(prediction: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """Stated probabilities against how often they came true. A calibrated model is on the diagonal.

    A classifier's rows are grouped by the probability of their likeliest class, or of a 1 for yes-or-no
    labels. For a regression it is the share of targets inside the central interval of each level.

    Args:
        prediction: A prediction, an array of class probabilities, or a dict of those by name.
        y: The true targets.
        ax: The axes to draw on.
    """
    series = named("prediction", prediction)
    kinds = {hasattr(one, "interval") for one in series.values()}
    if len(kinds) > 1:
        raise InputError("prediction holds both regressions and classifiers. Plot them on axes of their own.")
    if kinds == {True}:
        draw: Any = _drawing.coverage_curve
        found = {label or "this model": _coverage(one, y) for label, one in series.items()}
    else:
        draw = _drawing.reliability
        found = {label or "a group of rows": _events(one, y) for label, one in series.items()}
    axes = axes_for(ax)
    for (label, arrays), colour in zip(found.items(), colours(axes), strict=False):
        draw(axes, *arrays, colour, label)
    return axes


def risk_coverage(prediction: Any, y: Any, *, score: Any = None, ax: Axes | None = None) -> Axes:
    """The error on the targets that are answered, against their share, when the most doubtful are set aside.

    Args:
        prediction: A prediction, an array of class probabilities, or a dict of those by name.
        y: The true targets.
        score: As in `metrics.risk_coverage`, or a dict of those by name.
        ax: The axes to draw on.
    """
    series = named("prediction", prediction)
    kinds = {hasattr(one, "interval") for one in series.values()}
    if len(kinds) > 1:
        raise InputError("prediction holds both regressions and classifiers. Plot them on axes of their own.")
    curves = {
        ", ".join(filter(None, (label, by))): metrics.risk_coverage(one, y, score=own)
        for label, one in series.items()
        for by, own in named("score", score).items()
    }
    axes = axes_for(ax)
    for (label, curve), colour in zip(curves.items(), colours(axes), strict=False):
        shown = np.unique(np.linspace(0, len(curve[0]) - 1, _MOST_POINTS).round().astype(int))
        axes.plot(*(one[shown] for one in curve), color=colour, lw=2, label=label)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    if kinds == {False}:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlim(0, 1)
    return finish(axes, "share answered", "mean squared error" if kinds == {True} else "error", "upper left")


def _coverage(prediction: Any, y: Any) -> tuple[Any, ...]:
    covered = [metrics.coverage(prediction, y, level=level) for level in _LEVELS]
    return _LEVELS, np.array(covered), prediction.mean.numel(), FAULT_CONFIDENCE


def _events(prediction: Any, y: Any) -> tuple[Any, ...]:
    """The probability of an event in each row, and whether it happened."""
    probs, labels = (values.numpy() for values in metrics._classes(prediction, y))
    return (probs[:, 1], labels == 1) if probs.shape[1] == 2 else (probs.max(1), probs.argmax(1) == labels)


def _column(name: str, values: Any) -> np.ndarray:
    array = np.atleast_1d(numbers(name, values))
    if array.size != len(array):
        raise InputError(
            f"{name} must hold one number for each row, got shape {array.shape}. Pass a single column."
        )
    return array.ravel()


def _target(name: str, values: Any, rows: int, output: int | None) -> np.ndarray:
    array = np.atleast_1d(numbers(name, values))
    if len(array) != rows:
        raise InputError(f"{name} has {len(array)} rows, but its x has {rows}.")
    columns = array.reshape(rows, -1)
    if output is None and columns.shape[1] > 1:
        raise InputError(f"{name} has {columns.shape[1]} targets a row. Choose one with output=.")
    index = _checks.count("output", 0 if output is None else output, at_least=0)
    if index >= columns.shape[1]:
        raise InputError(f"There is no output {index}: those of {name} run from 0 to {columns.shape[1] - 1}.")
    return columns[:, index]
