"""What an estimator may be told of each row besides its cells: a weight, a group and an exposure."""

from typing import Any

import numpy as np
import pandas as pd

from dither.errors import InputError


def read_weights(sample_weight: Any, rows: int) -> np.ndarray:
    weights = _numbers("sample_weight", 1.0 if sample_weight is None else sample_weight, rows)
    _refuse("sample_weight", weights, weights < 0, "Weights are numbers from 0 up.")
    if not weights.any():
        raise InputError("sample_weight is zero in every row. Give some rows a weight above zero.")
    return weights


def as_counts(weights: np.ndarray, x: np.ndarray) -> np.ndarray:
    """How many rows each one is worth. Taken as they are, a survey's weights would claim a census."""
    if (weights % 1 == 0).all() and weights.max() > 1 and len(np.unique(x, axis=0)) <= len(x) / 2:
        return weights
    shares = weights / weights.max()
    return shares / shares.mean()


def read_exposure(exposure: Any, rows: int) -> np.ndarray | None:
    if exposure is None:
        return None
    values = _numbers("exposure", exposure, rows)
    _refuse("exposure", values, values <= 0, "Drop the rows that have none.")
    return values


def read_groups(groups: Any, rows: int) -> np.ndarray | None:
    if groups is None:
        return None
    labels = _one_a_row("groups", np.asarray(groups), rows)
    _refuse("groups", labels, pd.isna(labels), "Give such rows a group each, or drop them.")
    return pd.factorize(labels)[0]


def _numbers(name: str, given: Any, rows: int) -> np.ndarray:
    try:
        values = np.array(given, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must have a number for each row ({error}).") from error
    values = _one_a_row(name, values if values.ndim else np.full(rows, values), rows)
    _refuse(name, values, ~np.isfinite(values), "Fill it in, or drop those rows.")
    return values


def _one_a_row(name: str, values: np.ndarray, rows: int) -> np.ndarray:
    if values.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"X has {rows:,} rows, but {name} has shape {values.shape}. Pass one value for each row."
        )
    return values.reshape(rows)


def _refuse(name: str, values: np.ndarray, bad: np.ndarray, advice: str) -> None:
    if bad.any():
        raise InputError(f"{name} is {values[bad.argmax()]} in row {bad.argmax()}, counting from 0. {advice}")
