"""Reads y: numbers and their units for the regressor, labels for the classifier."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from dither._reading import MOST_CLASSES
from dither.errors import InputError

MOST_TARGETS = 1000
GUIDES = 8
# The spread given to a constant target, as a share of its size: the network needs something to fit.
_CONSTANT_SPREAD = 1e-12
# Keeps the square of a wild value within float32.
_LEAST_SHARE_OF_STD = 1e-9
# The network trains in float32, which holds every whole number up to here.
_LARGEST_COUNT = 2**24


@dataclass(frozen=True)
class Targets:
    """`flat` says that y had one axis."""

    columns: list[np.ndarray]
    names: list[str] | None
    flat: bool

    def called(self, index: int) -> str:
        if self.names:
            return f"The target {self.names[index]!r}"
        return "y" if len(self.columns) == 1 else f"Column {index} of y"

    def of_rows(self, rows: np.ndarray) -> "Targets":
        return Targets([column[rows] for column in self.columns], self.names, self.flat)


class Posed(NamedTuple):
    """What an estimator makes of y."""

    meaning: Any  # for `_adopt_meaning`
    problems: list[dict[str, Any]]  # for each network, the arguments of `train` about y
    guide: np.ndarray  # up to GUIDES columns that stand for y in quick models
    weights: np.ndarray
    doubts: Sequence[str] = ()


def read_targets(y: Any, rows: int) -> Targets:
    if y is None:
        raise InputError("The estimator requires y to be passed, but the target y is None.")
    if sparse.issparse(y):
        y = y.toarray()
    elif hasattr(y, "to_pandas"):
        y = y.to_pandas()
    if isinstance(y, pd.Series):
        targets = Targets([y.to_numpy()], None if y.name is None else [str(y.name)], flat=True)
    elif isinstance(y, pd.DataFrame):
        targets = Targets([column.to_numpy() for _, column in y.items()], list(map(str, y)), flat=False)
    else:
        array = _as_array(y)
        targets = Targets([array] if array.ndim == 1 else list(array.T), None, flat=array.ndim == 1)
    if not 1 <= len(targets.columns) <= MOST_TARGETS:
        raise InputError(
            f"y has {len(targets.columns):,} columns, but must have from 1 to {MOST_TARGETS:,}: one for each "
            "target."
        )
    if len(targets.columns[0]) != rows:
        raise InputError(f"X has {rows:,} rows, but y has {len(targets.columns[0]):,}. They must match.")
    for index, column in enumerate(targets.columns):
        if column.dtype.kind == "c":
            raise InputError("Complex data not supported. Give the real and imaginary parts a column each.")
        _refuse(pd.isna(column), targets.called(index), "is missing (NaN)", "Drop those rows.")
    return targets


def _as_array(y: Any) -> np.ndarray:
    try:
        array = np.array(y.tolist()) if np.ma.is_masked(y) else np.asarray(y)
    except ValueError as error:
        raise InputError(f"The rows of y must all have the same length: {error}") from error
    if array.ndim not in (1, 2):
        got = f"shape {array.shape}" if array.ndim else repr(y)
        raise InputError(f"y must hold the targets, with shape (rows,) or (rows, targets), got {got}.")
    if array.dtype.kind == "U" and not isinstance(y, np.ndarray):
        # NumPy turns a NaN among strings into the label "nan".
        mixed = np.asarray(y, dtype=object)
        return mixed if pd.isna(mixed).any() else array
    return array


def _refuse(bad: np.ndarray, subject: str, problem: str, advice: str) -> None:
    if bad.any():
        raise InputError(
            f"{subject} {problem} in row {bad.argmax()}, counting from 0 ({bad.sum():,} of {len(bad):,} "
            f"rows). {advice}"
        )


def as_numbers(targets: Targets, *, counts: bool) -> np.ndarray:
    """Shape (rows, targets)."""
    columns = []
    for index, column in enumerate(targets.columns):
        subject = targets.called(index)
        if column.dtype.kind in "mM":
            raise InputError(f"{subject} holds dates or durations. Turn it into numbers, such as days.")
        values = np.asarray(pd.to_numeric(column, errors="coerce"), dtype=np.float64)
        text = np.isnan(values)
        _refuse(
            text,
            subject,
            f"is {str(column[text.argmax()])!r}, which is not a number,",
            "For classes use BayesianClassifier.",
        )
        _refuse(np.isinf(values), subject, "is infinite", "Drop those rows.")
        if counts:
            wrong = ~are_counts(values)
            _refuse(
                wrong,
                subject,
                f"is {values[wrong.argmax()]:g}",
                f"Counts are whole numbers from 0 to {_LARGEST_COUNT:,}; use another likelihood.",
            )
        columns.append(values)
    return np.stack(columns, axis=1)


def are_counts(values: np.ndarray) -> np.ndarray:
    return (values >= 0) & (values % 1 == 0) & (values <= _LARGEST_COUNT)


def is_constant(values: np.ndarray) -> np.ndarray:
    return (values == values[0]).all(0)


def units_of(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation of each column, unless a few wild values make those."""
    # A power of two divides exactly, and keeps the squares from overflowing or vanishing.
    size = np.ldexp(1.0, np.frexp(np.abs(values).max(0))[1] - 1)
    shrunk, constant = values / size, is_constant(values)
    low, median, high = np.quantile(shrunk, [0.05, 0.5, 0.95], axis=0, method="nearest")
    std = shrunk.std(0)
    wild = (high > low) & (std > high - low)
    offset = np.where(constant, values[0], np.where(wild, median, shrunk.mean(0)) * size)
    spread = np.where(wild, np.maximum(high - low, _LEAST_SHARE_OF_STD * std), std)
    return offset, np.where(constant, _CONSTANT_SPREAD, spread) * size


def as_classes(column: np.ndarray, subject: str) -> tuple[np.ndarray, np.ndarray]:
    """The sorted labels, and each row's place among them."""
    if column.dtype == object:
        inferred = pd.Series(column).infer_objects()
        column = inferred.to_numpy() if inferred.dtype.kind in "biuf" else column
    if column.dtype.kind == "f":
        _refuse(np.isinf(column), subject, "is infinite", "Drop those rows.")
        fractional = column % 1 != 0
        _refuse(
            fractional,
            f"Unknown label type: continuous. {subject}",
            f"is {column[fractional.argmax()]:g}",
            "Use BayesianRegressor, or turn the labels into text.",
        )
    try:
        numbers, labels = pd.factorize(column)
        if len(labels) > MOST_CLASSES:
            raise InputError(
                f"{subject} has {len(labels):,} classes, and the limit is {MOST_CLASSES:,}. If it is a "
                "quantity, use BayesianRegressor; otherwise merge the rare classes."
            )
        order = np.argsort(labels)
    except TypeError as error:
        raise InputError(
            f"Unknown label type. {subject} must be all text or all numbers ({error}). Use y.astype(str)."
        ) from error
    return labels[order].astype(column.dtype), np.argsort(order)[numbers]
