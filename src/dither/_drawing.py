"""Plots of predictions. Each draws arrays on the Matplotlib axes it is given."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter
from scipy import stats

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
_MAIN, _MISS, GUIDE = COLOURS[0], COLOURS[1], "#777777"
_ROUND_STEPS = [1, 2, 5, 10]
_SLANTED: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
_LONG_TAIL = 20  # times the median


def band(
    axes: Axes,
    x: np.ndarray,
    middle: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    colour: str,
    **line: Any,
) -> None:
    axes.fill_between(x, lower, upper, color=colour, alpha=0.2, lw=0)
    axes.plot(x, middle, color=colour, lw=2, **line)


def coverage_curve(
    axes: Axes,
    levels: np.ndarray,
    covered: np.ndarray,
    rows: int,
    confidence: float,
    colour: str = _MAIN,
    label: str = "this model",
) -> None:
    """The share of targets inside the central interval of each level, and the range due to chance."""
    if not _shows(axes, "range of chance"):
        low, high = stats.binom.interval(confidence, rows, levels)
        axes.fill_between(
            levels, low / rows, high / rows, color=GUIDE, alpha=0.18, lw=0, label="range of chance"
        )
    axes.plot(levels, covered, color=colour, lw=2, label=label)
    _diagonal(axes, "stated probability of the interval", "actual values inside")


def reliability(
    axes: Axes,
    probability: np.ndarray,
    happened: np.ndarray,
    colour: str = _MAIN,
    label: str = "a group of rows",
    weights: np.ndarray | None = None,
) -> None:
    """How often an event happened, in groups of rows given about the same probability of it."""
    groups = int(np.clip(len(probability) // 25, 3, 10))
    # Half by rank and half by value, so that neither the crowded end nor the sparse middle gets one point.
    place = (stats.rankdata(probability) / len(probability) + probability) / 2
    which = np.minimum(place * groups, groups - 1).astype(int)
    which = np.unique(which, return_inverse=True)[1]
    weights = np.ones(len(which)) if weights is None else weights
    totals = np.bincount(which, weights)
    stated, seen = (np.bincount(which, weights * values) / totals for values in (probability, happened))
    counts = totals**2 / np.bincount(which, weights**2)  # As many equal rows would tell as much.
    low, high = stats.beta.ppf([[0.025], [0.975]], seen * counts + 0.5, (1 - seen) * counts + 0.5)
    axes.vlines(stated, np.minimum(low, seen), np.maximum(high, seen), color=colour, alpha=0.45, lw=2)
    axes.plot(stated, seen, "o", color=colour, label=label, clip_on=False)
    _diagonal(axes, "stated probability", "how often it was so")


def gains(axes: Axes, taken: np.ndarray, found: np.ndarray, share: float) -> None:
    """How much of a class, which is a `share` of all rows, is found as more of the rows are taken."""
    axes.plot(taken, found, color=_MAIN, lw=2, label="this model", clip_on=False)
    axes.plot([0, 1], [0, 1], color=GUIDE, lw=1, ls=":", label="in random order")
    axes.plot([0, share, 1], [0, 1, 1], color=GUIDE, lw=1, ls="--", label="perfect", clip_on=False)
    _diagonal(axes, "rows taken", "share of the class found")
    axes.legend(loc="lower right", frameon=False)


def predicted_against_actual(
    axes: Axes, actual: np.ndarray, mean: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> None:
    inside = (lower <= actual) & (actual <= upper)
    for rows, colour, label in ((inside, _MAIN, "interval holds it"), (~inside, _MISS, "interval misses")):
        axes.vlines(actual[rows], lower[rows], upper[rows], color=colour, alpha=0.3, lw=1)
        axes.plot(actual[rows], mean[rows], "o", color=colour, ms=3, mew=0, label=label)
    low, high = min(actual.min(), mean.min()), max(actual.max(), mean.max())
    axes.plot([low, high], [low, high], color=GUIDE, lw=1, ls="--")
    sizes = np.abs(actual[actual != 0])
    if len(sizes) and sizes.max() / _LONG_TAIL > np.median(sizes):
        # Logarithmic, but linear near zero, which such a target often is.
        linear = 10 ** np.round(np.log10(np.quantile(sizes, 0.1)))
        axes.set_xscale("symlog", linthresh=linear, linscale=0.5)
        axes.set_yscale("symlog", linthresh=linear, linscale=0.5)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(StrMethodFormatter("{x:,.7g}"))
        axes.autoscale()
        axes.set(xlabel="actual (log scale)", ylabel="predicted (log scale)")
    else:
        # A few very wide intervals must not squeeze the rest into a line.
        room = 0.15 * (high - low) or 1.0
        axes.set_ylim(max(min(lower.min(), low), low - room), min(max(upper.max(), high), high + room))
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=_ROUND_STEPS))
        axes.set(xlabel="actual", ylabel="predicted")
    axes.legend(loc="upper left", frameon=False, handletextpad=0.1)


def confusion(axes: Axes, counts: np.ndarray, names: Sequence[str]) -> None:
    """`counts` has a row for each actual class and a column for each predicted one."""
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1.15, edgecolor="white", lw=1)
    for (row, column), count in np.ndenumerate(counts):
        if count or len(names) < 5:
            colour = "white" if shares[row, column] > 0.6 else "black"
            size = "medium" if len(names) < 6 else "x-small"
            axes.text(
                column + 0.5, row + 0.5, f"{count:,}", ha="center", va="center", color=colour, size=size
            )
    centres, short = np.arange(len(names)) + 0.5, _shortened(names, 16)
    axes.set_xticks(centres, short, parse_math=False, **(_SLANTED if len("".join(short)) > 24 else {}))
    axes.set_yticks(centres, short, parse_math=False)
    axes.set(xlabel="predicted", ylabel="actual", ylim=(len(names), 0))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def effect_curves(
    axes: Axes, grid: np.ndarray, mean: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> None:
    """Curves with bands over numbers or dates. The last three have a column for each curve."""
    for curve, colour in zip(range(mean.shape[1]), COLOURS, strict=False):
        curves = mean[:, curve], lower[:, curve], upper[:, curve]
        band(axes, grid, *curves, colour, marker="o" if len(grid) < 13 else "", ms=4)
    if grid.dtype.kind == "M":
        locator = dates.AutoDateLocator(minticks=2, maxticks=5)
        axes.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=_ROUND_STEPS, integer=bool((grid % 1 == 0).all())))


def effect_points(
    axes: Axes, names: Sequence[str], mean: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> None:
    """The same as `effect_curves`, for categories."""
    curves, places = mean.shape[1], np.arange(len(names))
    for curve, colour in zip(range(curves), COLOURS, strict=False):
        shifted = places + 0.6 * ((curve + 0.5) / curves - 0.5)
        axes.vlines(
            shifted, lower[:, curve], upper[:, curve], color=colour, alpha=0.3, lw=6 if curves < 4 else 3
        )
        axes.plot(shifted, mean[:, curve], "o", color=colour, ms=5)
    short = _shortened(names, 14)
    crowded = max(map(len, short)) * len(short) > 30
    axes.set_xticks(places, short, parse_math=False, **(_SLANTED if crowded else {}))
    axes.set_xlim(-0.6, len(names) - 0.4)


def traces(axes: Axes, chains: Sequence[np.ndarray]) -> None:
    for index, values in enumerate(chains):
        colour = COLOURS[index % len(COLOURS)]
        axes.plot(np.arange(1, len(values) + 1), values, color=colour, lw=1, alpha=0.8)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=_ROUND_STEPS, integer=True))


def _diagonal(axes: Axes, xlabel: str, ylabel: str) -> None:
    if not _shows(axes, "perfect"):
        axes.plot([0, 1], [0, 1], color=GUIDE, lw=1, ls="--", label="perfect", zorder=1)
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel=xlabel, ylabel=ylabel)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    entries = sorted(zip(*axes.get_legend_handles_labels(), strict=True), key=lambda one: one[1] == "perfect")
    axes.legend(*zip(*entries, strict=True), loc="upper left", frameon=False)


def _shows(axes: Axes, label: str) -> bool:
    return label in axes.get_legend_handles_labels()[1]


def _shortened(names: Sequence[str], length: int) -> list[str]:
    return [name if len(name) <= length else name[: length - 1] + "…" for name in names]
