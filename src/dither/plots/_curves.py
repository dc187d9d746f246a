"""What a choice costs: error against pruning, and regret against time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator, StrMethodFormatter

from dither import _checks, _drawing
from dither.errors import InputError
from dither.plots._canvas import axes_for, colours, finish, named, numbers

_METRICS = {"error": "error", "nll": "NLL, nats a row"}
_FRACTION_TICKS = [0, 0.5, 0.75, 0.9, 0.95, 0.98, 0.99, 0.998, 0.9999, 0.99999]


def pruning(curve: Any, *, metric: str = "error", ax: Axes | None = None) -> Axes:
    """The error against the fraction pruned. Each halving of the weights that remain is as wide as the last.

    Args:
        curve: What `Posterior.pruning_curve` returns, or a dict of those by name.
        metric: "error", which is the error rate or a regression's RMSE, or "nll".
        ax: The axes to draw on.
    """
    _checks.one_of("metric", metric, _METRICS)
    series = {label: _points(one, metric) for label, one in named("curve", curve).items()}
    axes = axes_for(ax)
    axes.set_xscale("function", functions=(_halvings, lambda halvings: 1 - np.exp2(-halvings)))
    for (label, (fractions, scores)), colour in zip(series.items(), colours(axes), strict=False):
        axes.plot(fractions, scores, "o-", color=colour, lw=2, ms=5, label=label)
        if not fractions[0]:
            axes.axhline(scores[0], color=colour, lw=1, ls=":")
    axes.xaxis.set(
        major_locator=FixedLocator(_FRACTION_TICKS),
        minor_locator=NullLocator(),
        major_formatter=FuncFormatter(lambda fraction, _: f"{100 * fraction:g}%"),
    )
    return finish(axes, "weights pruned", _METRICS[metric], "upper left")


def regret(runs: Any, *, ax: Axes | None = None) -> Axes:
    """Cumulative regret against the step. Several seeds give their mean, and a band from least to most.

    Args:
        runs: One run, a list with a run for each seed, or a dict of those by agent. A run is the
            cumulative regret after each step, or a result of the bandit runner. A DataFrame is a dict of
            its columns.
        ax: The axes to draw on.
    """
    if hasattr(runs, "columns"):  # a DataFrame has its steps down the rows, unlike an array
        runs = dict(runs.items())
    series = {label: _seeds(one) for label, one in named("runs", runs).items()}
    axes = axes_for(ax)
    for (label, seeds), colour in zip(series.items(), colours(axes), strict=False):
        steps = np.arange(1, seeds.shape[1] + 1)
        if len(seeds) > 1:
            _drawing.band(axes, steps, seeds.mean(0), seeds.min(0), seeds.max(0), colour, label=label)
        else:
            axes.plot(steps, seeds[0], color=colour, lw=2, label=label)
    if axes.get_xscale() == "linear":
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    return finish(axes, "step", "cumulative regret", "upper left")


def _halvings(fraction: np.ndarray) -> np.ndarray:
    return -np.log2(np.maximum(1 - fraction, 1e-15))


def _points(curve: Any, metric: str) -> tuple[np.ndarray, np.ndarray]:
    keys = {"fraction", metric}
    if not (
        isinstance(curve, Sequence) and all(isinstance(one, Mapping) and keys <= set(one) for one in curve)
    ):
        raise InputError(
            f"curve must be a list of dicts with 'fraction' and {metric!r}, as pruning_curve() returns, "
            f"got a {type(curve).__name__}."
        )
    fractions = numbers(
        "curve", [_checks.number("fraction", one["fraction"], at_least=0, below=1) for one in curve]
    )
    # A score may be infinite, where too much is pruned. Matplotlib leaves that point out.
    scores = _checks.tensor(metric, [one[metric] for one in curve]).double().numpy()
    if not np.isfinite(scores).any():
        raise InputError(f"The curve has no finite {metric}. Try the other metric=.")
    order = np.argsort(fractions, kind="stable")
    return fractions[order], scores[order]


def _curve(run: Any) -> Any:
    return getattr(run, "regret", run)


def _seeds(runs: Any) -> np.ndarray:
    """A row for each seed."""
    runs = _curve(runs)
    if isinstance(runs, list | tuple) and runs and np.ndim(_curve(runs[0])):
        runs = [numbers("regret", _curve(one)) for one in runs]
        if len(lengths := {one.size for one in runs}) > 1:
            raise InputError(f"An agent's runs must be equally long, got lengths of {sorted(lengths)}.")
    seeds = numbers("regret", runs)
    if seeds.ndim not in (1, 2):
        raise InputError(f"regret must have the shape (steps,) or (seeds, steps), got {seeds.shape}.")
    return np.atleast_2d(seeds)
