"""The report's figures. They are SVG with real text, so the browser's fonts draw names in any script."""

import base64
import io
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dither import _drawing
from dither._posterior import parts_of
from dither._reading import as_text, quoted, tidy
from dither._study._study import Study
from dither._study.scoring import (
    UNSEEN,
    Effect,
    Evaluation,
    LabelForecast,
    NumberForecast,
    partial_dependence,
    traces,
)
from dither.diagnostics import FAULT_CONFIDENCE

_MOST_EFFECTS, _MOST_CURVES, _MOST_CLASSES = 6, 4, 10
_NEGLIGIBLE_SHARE = 0.002
_LARGE, _SMALL = (4.4, 3.5), (3.5, 2.6)
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "dither",
    "font.size": 9.5,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999999",
    "axes.labelcolor": "#333333",
    "axes.formatter.limits": (-4, 7),
    "xtick.color": "#555555",
    "ytick.color": "#555555",
}


class Picture(NamedTuple):
    title: str
    caption: str
    address: str  # A data: address that holds the image.


def checks(evaluation: Evaluation) -> list[Picture]:
    own = evaluation.own
    return (
        _number_checks(own, evaluation) if isinstance(own, NumberForecast) else _label_checks(own, evaluation)
    )


def effects(study: Study, model: Any) -> list[Picture]:
    ranked = sorted(zip(model.feature_importances_, model._encoder.columns, strict=True), key=lambda p: -p[0])
    main = {column.name: share for share, column in ranked[:_MOST_EFFECTS] if share >= _NEGLIGIBLE_SHARE}
    columns = [column for _, column in ranked if column.name in main and column.used]
    found = partial_dependence(model, study.settled, columns, _shown_classes(study))
    # One scale for all, so that a small effect looks small.
    low = min((effect.lower.min() for effect in found), default=0)
    high = max((effect.upper.max() for effect in found), default=0)

    def picture(effect: Effect) -> Picture:
        def draw(axes: Axes) -> None:
            bands = effect.mean, effect.lower, effect.upper
            if effect.grid.dtype == object:
                _drawing.effect_points(axes, [tidy(name) for name in effect.grid], *bands)
            else:
                _drawing.effect_curves(axes, effect.grid, *bands)
            if high > low:
                axes.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))
            if study.classes is not None:
                axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0 if high - low > 0.1 else None))
            axes.set_xlabel("hour of the day" if effect.column.kind == "time" else "")
            axes.grid(axis="y", color="#EEEEEE")
            axes.set_axisbelow(True)

        name = effect.column.name
        return Picture(name, f"importance {main[name]:.1%}", _render(draw, _SMALL))

    return [picture(effect) for effect in found]


def class_legend(study: Study) -> list[tuple[str, str]]:
    """The name and colour of each class whose probability the effects show."""
    if study.classes is None:
        return []
    names = study.classes[_shown_classes(study)]
    return [(as_text(name), colour) for name, colour in zip(names, _drawing.COLOURS, strict=False)]


def chains(study: Study, model: Any) -> list[Picture]:
    if not parts_of(model.posterior_).traits.is_sampler:
        return []
    found = traces(model, study.settled, study.y, study.facts.exposure)
    row = f"{'line' if study.inputs.index.name == 'line' else 'row'} {found.row}"

    def picture(title: str, caption: str, series: list[np.ndarray], ylabel: str) -> Picture:
        def draw(axes: Axes) -> None:
            _drawing.traces(axes, series)
            axes.set(xlabel="draw", ylabel=ylabel)

        return Picture(title, caption, _render(draw, (_LARGE[0], _SMALL[1])))

    return [
        picture(
            "Fit to the training rows",
            "A line for each chain. Lines that still fall mean that the run was too short.",
            found.nll,
            "NLL",
        ),
        picture(
            "One row's prediction",
            f"For {row}, a typical row. Lines that keep apart are chains that disagree.",
            found.prediction,
            "predicted mean" if study.classes is None else "probability of its class",
        ),
    ]


def _shown_classes(study: Study) -> list[int]:
    if study.classes is None:
        return []
    if len(study.classes) == 2:
        return [int(study.y.mean() <= 0.5)]
    return sorted(np.argsort(-np.bincount(study.y), kind="stable")[:_MOST_CURVES].tolist())


def _number_checks(own: NumberForecast, evaluation: Evaluation) -> list[Picture]:
    levels, intervals = np.linspace(0.025, 0.975, 39), evaluation.intervals
    covered = np.array([1 - own.truth.mean(own.shared_misses(level).sum(0)) for level in levels])
    assert intervals is not None
    some = f" A sample of {len(intervals.actual)} rows." if len(intervals.actual) < evaluation.rows else ""
    ties = " A value on an interval's end counts in part." if (own.up_to - own.below > 0.01).any() else ""
    return [
        Picture(
            "Predicted against actual",
            "Predicted means, with their 90% intervals, of which up to one in ten should miss the diagonal. "
            f"Where the target has a long tail, a mean lies above most values.{some}",
            _render(lambda axes: _drawing.predicted_against_actual(axes, *intervals), _LARGE),
        ),
        Picture(
            "Calibration",
            f"Below the diagonal the intervals are too narrow, and above it too wide.{ties}",
            _render(
                lambda axes: _drawing.coverage_curve(
                    axes, levels, covered, own.truth.group_count, FAULT_CONFIDENCE
                ),
                _LARGE,
            ),
        ),
    ]


def _label_checks(own: LabelForecast, evaluation: Evaluation) -> list[Picture]:
    names, ranking = evaluation.classes or [], own.ranking
    if ranking is None:
        event, probability, happened = "the predicted class", own.confidence, own.right
    else:
        event, probability, happened = quoted(names[ranking.rarer]), ranking.probability, ranking.happened
    rare = ranking is not None and ranking.is_rare

    def draw_reliability(axes: Axes) -> None:
        _drawing.reliability(axes, probability, happened, weights=own.truth.weights)
        if rare:
            top = min(1.1 * max(axes.collections[0].get_datalim(axes.transData).max), 1)
            axes.set(xlim=(0, top), ylim=(0, top))
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_formatter(PercentFormatter(1, decimals=0 if top > 0.2 else None))

    calibration = Picture(
        "Calibration",
        f"The probability of {event}, against how often it was the actual one. The bars show the range "
        "of chance, and should reach the diagonal.",
        _render(draw_reliability, _LARGE),
    )
    # A rare class is seldom the likeliest one, so a table of right and wrong answers would show nothing.
    if ranking is not None and rare:
        caption = f"How much of {event} is found by taking the rows where it is likeliest first."
        address = _render(lambda axes: _drawing.gains(axes, *ranking.gains, ranking.share), _LARGE)
        return [Picture("Finding the rare class", caption, address), calibration]
    counts, shown = _confusion(own, names)
    caption = "The number of rows of each kind. Those on the diagonal are right."
    address = _render(lambda axes: _drawing.confusion(axes, counts, shown), _LARGE)
    return [Picture("Predicted against actual", caption, address), calibration]


def _confusion(own: LabelForecast, names: list[str]) -> tuple[np.ndarray, list[str]]:
    """The rarest classes and the unseen ones share a last row and column."""
    sizes = np.bincount(own.actual[own.actual != UNSEEN], minlength=len(names))
    kept = np.sort(np.argsort(-sizes, kind="stable")[:_MOST_CLASSES])
    places = np.full(len(names) + 1, len(kept))
    places[kept] = np.arange(len(kept))
    counts = np.zeros((len(kept) + 1, len(kept) + 1), dtype=int)
    np.add.at(counts, (places[own.actual], places[own.guess]), 1)
    shown = [tidy(names[at]) for at in kept]
    if counts[-1].any() or counts[:, -1].any():
        return counts, [*shown, "(others)"]
    return counts[:-1, :-1], shown


def _render(draw: Callable[[Axes], None], size: tuple[float, float]) -> str:
    text = io.StringIO()
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        # Matplotlib only measures the text, so it does not matter that its own font lacks a letter.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=size, layout="constrained")
        draw(figure.subplots())
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return "data:image/svg+xml;base64," + base64.b64encode(text.getvalue().encode(errors="replace")).decode()
