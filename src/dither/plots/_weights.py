"""Distributions over all of a network's weights."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.ticker import PercentFormatter
from torch import Tensor, nn

from dither._posterior import Posterior
from dither.errors import InputError
from dither.plots._canvas import axes_for, colours, finish, named, numbers

_ENOUGH_VALUES, _MOST_DRAWS = 100_000, 32
# A few far values must not squeeze the rest into one bin.
_SHOWN = (0.001, 0.999)
# The mean of a weight that the data never reaches decays without end, and so does its ratio.
_MOST_DECADES = 6
_CURVE_POINTS = 1000


def weights(posterior: Any, *, ax: Axes | None = None) -> Axes:
    """The density of the weights' values in draws from the posterior, without the pruned ones.

    Args:
        posterior: A posterior, an ordinary module, or a dict of those by name.
        ax: The axes to draw on.
    """
    series = {
        _noting_pruned(label, one): _values(one) for label, one in named("posterior", posterior).items()
    }
    axes = axes_for(ax)
    for (label, values), colour in zip(series.items(), colours(axes), strict=False):
        counts, edges = _histogram(values)
        _stairs(axes, counts / len(values) / np.diff(edges), edges, colour, label)
    return finish(axes, "weight", "density", "upper right")


def signal_to_noise(posterior: Any, *, cumulative: bool = False, ax: Axes | None = None) -> Axes:
    """The distribution of |μ|/σ over the weights, on a logarithmic axis.

    Args:
        posterior: A posterior that `prune` accepts, or a dict of them by name.
        cumulative: Show the share of the weights up to each ratio, which is the fraction that pruning
            there removes. Otherwise the pruned weights, whose ratio is 0, are left out.
        ax: The axes to draw on.
    """
    series = {
        _noting_pruned(label, one): _ratios(one) for label, one in named("posterior", posterior).items()
    }
    axes = axes_for(ax)
    axes.set_xscale("log")
    for (label, ratios), colour in zip(series.items(), colours(axes), strict=False):
        logs = np.log10(ratios[(ratios > 0) & np.isfinite(ratios)])
        counts, edges = _histogram(logs, widest=_MOST_DECADES)
        if cumulative:
            grid = 10 ** np.linspace(edges[0], max(edges[-1], logs.max()), _CURVE_POINTS)
            shares = np.searchsorted(np.sort(ratios), grid * (1 + 1e-12), side="right") / len(ratios)
            axes.plot(grid, shares, color=colour, lw=2, label=label)
        else:
            _stairs(axes, counts / len(logs) / np.diff(edges), 10**edges, colour, label)
    if cumulative:
        axes.set_ylim(0, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ylabel = "weights with at most this ratio" if cumulative else "density, per factor of ten"
    return finish(axes, "signal-to-noise ratio |μ|/σ", ylabel, "upper left")


def _values(source: Any) -> np.ndarray:
    if isinstance(source, nn.Module):
        return numbers("The module's weights", _joined(source.parameters()))
    if not isinstance(source, Posterior):
        raise InputError(
            f"weights() takes a Posterior, a module or a dict of those, got a {type(source).__name__}."
        )
    values = _joined(source.sample(1).values())
    # A small network is drawn many times over, for a smoother picture.
    if (draws := min(_ENOUGH_VALUES // max(len(values), 1), _MOST_DRAWS)) > 1:
        values = _joined(source.sample(draws).values())
    return numbers("The posterior's weights", values[values != 0] if source.pruned_fraction else values)


def _ratios(source: Any) -> np.ndarray:
    if not isinstance(source, Posterior):
        raise InputError(
            f"signal_to_noise() takes a Posterior or a dict of them, got a {type(source).__name__}."
        )
    ratios = _joined(source.signal_to_noise().values()).numpy()
    if not ((ratios > 0) & np.isfinite(ratios)).any():
        raise InputError(
            "Every weight's signal-to-noise ratio is 0 or infinite, so there is nothing to draw."
        )
    return ratios


def _joined(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([torch.empty(0), *(one.detach().cpu().flatten() for one in tensors)]).double()


def _noting_pruned(label: str, source: Any) -> str:
    if not getattr(source, "pruned_fraction", 0):
        return label
    note = f"{100 * source.pruned_fraction:.4g}% pruned"
    return f"{label} ({note})" if label else note


def _histogram(values: np.ndarray, widest: float = np.inf) -> tuple[np.ndarray, np.ndarray]:
    low, high = (
        np.quantile(values, _SHOWN[0], method="lower"),
        np.quantile(values, _SHOWN[1], method="higher"),
    )
    return np.histogram(
        values, int(np.clip(2 * np.cbrt(len(values)), 10, 150)), (max(low, high - widest), high)
    )


def _stairs(axes: Axes, heights: np.ndarray, edges: np.ndarray, colour: str, label: str) -> None:
    axes.stairs(
        heights, edges, fill=True, facecolor=to_rgba(colour, 0.2), edgecolor=colour, lw=1.3, label=label
    )
