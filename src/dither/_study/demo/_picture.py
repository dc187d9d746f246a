"""The picture of `dither demo`: a column for each kind of image, a colour for each method."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dither._drawing import COLOURS
from dither._study.demo._data import SIDE
from dither._study.demo._experiment import DIGITS, MethodScores, Results

_COLOURS = [COLOURS[1], COLOURS[0], COLOURS[2]]
_GREY = "#555555"
_EXAMPLES = 4
_BINS = np.linspace(0.1, 1, 19)


def demo_figure(results: Results) -> Figure:
    figure = Figure(figsize=(13, 8), dpi=110, facecolor="white")
    methods = list(zip(results.methods, _COLOURS, strict=True))
    columns: dict[str, Any] = {"ncols": len(results.images), "left": 0.14, "right": 0.975, "wspace": 0.14}
    above: Any = figure.add_gridspec(1, top=0.765, bottom=0.555, **columns).subplots()
    below: Any = figure.add_gridspec(len(methods), top=0.49, bottom=0.165, hspace=0.15, **columns).subplots()

    for column, kind in enumerate(results.images):
        _examples(above[column], results, kind)
        for axes, (method, colour) in zip(below[:, column], methods, strict=True):
            _histogram(axes, method, kind, colour)
        below[-1, column].tick_params(bottom=True, labelbottom=True)
        below[-1, column].set_xlabel("confidence in the top guess", fontsize=9, color=_GREY)
    for row, (method, colour) in enumerate(methods):
        style = {"color": colour, "weight": "bold", "ha": "right", "va": "center"}
        above[0].text(-0.15, _answer_height(row), method.name, **style)
        below[row, 0].set_ylabel(method.name, rotation=0, labelpad=8, **style)

    count = len(results.images[DIGITS])
    figure.text(
        0.02, 0.95, "How sure is a digit reader when it is shown something else?", size=19, weight="bold"
    )
    figure.text(
        0.02, 0.93, "\n".join([results.setup, *results.findings()[1:]]), size=11, va="top", linespacing=1.5
    )
    figure.text(0.02, 0.8, f"The first {_EXAMPLES} images of each kind: guess and confidence", weight="bold")
    figure.text(0.02, 0.515, f"All {count} of each kind: histograms of confidence", weight="bold")
    figure.text(
        0.975,
        0.515,
        "AUROC: how well the entropy tells these images from digits (0.5 is chance, 1 is perfect)",
        size=9,
        color=_GREY,
        ha="right",
    )
    for row, (method, colour) in enumerate(methods):
        height = 0.075 - 0.026 * row
        scores = (
            f"on digits: accuracy {method.accuracy:.1%}, NLL {method.nll:.3f}, "
            f"calibration error {method.calibration_error:.3f}"
        )
        figure.text(0.132, height, method.name, size=9, color=colour, weight="bold", ha="right")
        figure.text(0.14, height, scores, size=9)
        figure.text(0.5, height, method.settings, size=9, color=_GREY)
    return figure


def _answer_height(row: int) -> float:
    return -0.3 - 0.4 * row


def _examples(axes: Axes, results: Results, kind: str) -> None:
    for index, image in enumerate(results.images[kind][:_EXAMPLES].numpy()):
        box = (index + 0.05, index + 0.95, 0, 0.9)
        axes.imshow(image.reshape(SIDE, SIDE), cmap="Greys", vmin=-0.1, vmax=1, extent=box)
        for row, (method, colour) in enumerate(zip(results.methods, _COLOURS, strict=True)):
            height, confidence = _answer_height(row), method.confidence[kind][index].item()
            axes.barh(height, 0.9 * confidence, 0.32, left=box[0], color=colour, alpha=0.3)
            axes.barh(height, 0.9, 0.32, left=box[0], fill=False, edgecolor="#CCCCCC", linewidth=0.5)
            axes.text(index + 0.1, height, f"{method.guess[kind][index]}", size=9, weight="bold", va="center")
            axes.text(index + 0.91, height, f"{confidence:.0%}", size=8, ha="right", va="center")
    axes.set(xlim=(0, _EXAMPLES), ylim=(_answer_height(len(results.methods)) + 0.2, 0.9))
    axes.set_title(kind.capitalize(), fontsize=12)
    axes.set_axis_off()


def _histogram(axes: Axes, method: MethodScores, kind: str, colour: str) -> None:
    # Rounding can put a confidence just outside the range, where it would not be counted.
    counts, _ = np.histogram(method.confidence[kind].double().numpy().clip(_BINS[0], _BINS[-1]), _BINS)
    axes.bar(_BINS[:-1], counts / counts.max(), 0.9 * np.diff(_BINS), align="edge", color=colour)
    label = f"mean {method.mean_confidence(kind):.0%}"
    if kind in method.auroc:
        label += f",  AUROC {method.auroc[kind]:.3f}"
    axes.text(0.01, 0.95, label, size=9, va="top", transform=axes.transAxes)
    axes.set(xlim=(_BINS[0], _BINS[-1]), ylim=(0, 1.4), yticks=[], xticks=[0.25, 0.5, 0.75, 1])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.tick_params(bottom=False, labelbottom=False, labelsize=8, colors=_GREY)
    axes.spines[["left", "right", "top"]].set_visible(False)
    axes.spines["bottom"].set_color("#AAAAAA")
