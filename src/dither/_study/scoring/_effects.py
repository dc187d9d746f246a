"""How the prediction moves with one column while the others keep their values: partial dependence."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from dither._reading import CategoryEncoder, Column, Labels, as_text, read_dates, read_numbers, read_times

_BACKGROUND_ROWS, _GRID_ROWS = 100, 20_000
_DRAWS = 64
_POINTS, _DATE_POINTS, _MOST_STEPS, _MOST_LEVELS = 25, 49, 12, 8
_WEEK = np.timedelta64(7, "D")


@dataclass(frozen=True)
class Effect:
    """The last three have a row for each point of the grid, and a column for each class that was asked for.

    The band holds 90% of the draws of the average prediction. It leaves out the noise of single rows.
    """

    column: Column
    grid: np.ndarray  # Numbers, dates, hours of the day, or labels as objects.
    mean: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def partial_dependence(
    model: Any, inputs: pd.DataFrame, columns: list[Column], classes: list[int]
) -> list[Effect]:
    """In the target's units, or as the probability of each of `classes`."""
    rows = np.random.default_rng(0).permutation(len(inputs))
    design = model._design
    background = design.rows(design.encoder.transform(inputs.iloc[rows[:_BACKGROUND_ROWS]]), slice(None))
    stacks, found = model._stacks(_DRAWS), []
    for column in columns:
        assert column.encoder is not None
        grid, cells = _grid(inputs[column.name].iloc[rows[:_GRID_ROWS]], column, model._encoder.na)
        if not len(grid):
            continue
        encoded = np.zeros((len(grid), column.encoder.width), dtype=np.float32)
        column.encoder.write(cells, column.kind, (), encoded)
        averages = []
        for point in encoded:
            x = background.values.index_fill(1, design.inputs[design.encoder.columns.index(column)], 0)
            x[:, column.span] = torch.from_numpy(point)
            distribution = model._distribution_of(stacks, background._replace(values=x))
            averages.append(each_draw(distribution, classes).mean(1))
        draws = np.stack(averages, axis=1)
        if np.isfinite(draws).all():
            found.append(Effect(column, grid, draws.mean(0), *np.quantile(draws, [0.05, 0.95], axis=0)))
    return found


def each_draw(distribution: Any, classes: list[int]) -> np.ndarray:
    if classes:
        return distribution._log_classes[..., classes].exp().numpy()
    return distribution.mean_draws.numpy().reshape(*distribution.mean_draws.shape[:2], -1)


def _grid(cells: pd.Series, column: Column, na: Any) -> tuple[np.ndarray, pd.Series]:
    """The points to show, and the same as cells for the encoder."""
    if column.kind == "number":
        grid = _spread(read_numbers(cells, na=na))
    elif column.kind == "time":
        seconds = _spread(read_times(cells, na=na))
        return seconds / 3600, pd.Series(pd.to_timedelta(seconds, unit="s"))
    elif column.kind == "date":
        grid = _dates(read_dates(cells, na=na))
        return grid, pd.Series(grid).dt.tz_localize("UTC")
    else:
        return _levels(
            Labels.of(cells, na), column.encoder.rare if isinstance(column.encoder, CategoryEncoder) else []
        )
    return grid, pd.Series(grid)


def _levels(labels: Labels, rare: list[str]) -> tuple[np.ndarray, pd.Series]:
    """The commonest. A missing cell counts as one, since its being missing can be what matters."""
    counts = np.append(labels.counts, (labels.codes < 0).sum())
    names = [as_text(label) for label in labels.spellings]
    titles, pooled = [*names, "(missing)"], np.flatnonzero(pd.Index(labels.keys).isin(rare))
    if len(pooled) > 1:
        # The rare levels share an input, so one stands for all.
        counts[pooled[0]], counts[pooled[1:]], titles[pooled[0]] = counts[pooled].sum(), 0, "(rare ones)"
    shown = np.sort(np.argsort(-counts, kind="stable")[: min(_MOST_LEVELS, np.count_nonzero(counts))])
    return np.array(titles, dtype=object)[shown], pd.Series([*names, ""]).iloc[shown]


def _spread(values: np.ndarray) -> np.ndarray:
    """Every value if there are few, and otherwise even steps that leave out the extremes."""
    values = values[~np.isnan(values)]
    if len(distinct := np.unique(values)) <= _MOST_STEPS:
        return distinct
    low, high = np.quantile(values, [0.02, 0.98])
    return np.linspace(low, high, _POINTS) if low < high else np.linspace(distinct[0], distinct[-1], _POINTS)


def _dates(dates: np.ndarray) -> np.ndarray:
    distinct = np.unique(dates[~np.isnat(dates)])
    if len(distinct) <= _DATE_POINTS:
        return distinct
    step = (distinct[-1] - distinct[0]) / (_DATE_POINTS - 1)
    if step > _WEEK / 3:
        # Other steps would land on changing weekdays, and draw the weekly cycle as false slow waves.
        step = np.ceil(step / _WEEK).astype(int) * _WEEK
    return np.arange(distinct[0], distinct[-1], step)
