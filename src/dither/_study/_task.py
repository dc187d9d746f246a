"""Whether a column of a file is a quantity or a class, and its values as that."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from dither._reading import (
    MOST_CLASSES,
    Labels,
    MissingCodes,
    as_text,
    cell_at,
    kind_of,
    listed,
    quoted,
    read_numbers,
)
from dither.errors import InputError

_MOST_CLASS_CODES = 10
_FEWEST_ROWS_A_CODE = 5
_RARE = 5


class Target(NamedTuple):
    values: np.ndarray  # For each row a number, or the place of its class.
    present: np.ndarray
    classes: np.ndarray | None


def choose_task(
    column: pd.Series, task: str | None, likelihood: str, exposed: bool, na: MissingCodes
) -> tuple[str, str]:
    """The task, and why."""
    if likelihood == "auto" and not exposed:
        return _task_of(column, na) if task is None else (task, "as --task says")
    option = "--exposure" if exposed else f"--likelihood {likelihood}"
    if task == "classification":
        raise InputError(f"{option} is for regression. Leave it out with --task {task}.")
    return "regression", f"because of {option}"


def _task_of(column: pd.Series, na: MissingCodes) -> tuple[str, str]:
    # Without its name, a column of numbers is never taken for an identifier.
    kind, name = kind_of(column.rename(0), na=na), quoted(column.name)
    if kind in ("category", "boolean", "constant", "empty"):
        return "classification", "because the target holds labels"
    if kind != "number":
        held = {"date": "dates", "time": "times of day"}.get(kind, "text that hardly repeats")
        raise InputError(
            f"The target {name} holds {held}, and a target must be a number or a class. Choose another "
            "column, or give --task classification if these are classes."
        )
    values = read_numbers(column, na=na)
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(distinct) == 2:
        return "classification", "because the target takes only two values"
    if len(distinct) > _MOST_CLASS_CODES:
        return "regression", "because the target holds numbers"
    from_the_start = distinct[0] in (0, 1) and (np.diff(distinct) == 1).all()
    span = f"from {distinct[0]:g} to {distinct[-1]:g}"
    if from_the_start and counts.mean() >= _FEWEST_ROWS_A_CODE:
        return (
            "classification",
            f"because the target holds codes {span} (give --task regression if they are amounts)",
        )
    return (
        "regression",
        f"because the target holds numbers {span} (give --task classification if its "
        f"{len(distinct)} values are classes)",
    )


def read_target(column: pd.Series, task: str, na: MissingCodes) -> Target:
    if task == "regression":
        if kind_of(column.rename(0), na=na) in ("category", "boolean", "text", "identifier"):
            _refuse_labels(column, na)
        values = read_numbers(column, na=na)
        if not (values == 0).any():
            _refuse_dashes(column, na)
        return Target(values, ~np.isnan(values), None)
    labels = Labels.of(column, na)
    texts = [as_text(spelling) for spelling in labels.spellings]
    # As numbers, the classes sort as 2, 10 and not as 10, 2.
    whole = all(re.fullmatch(r"0|-?[1-9]\d{0,17}", text, re.ASCII) for text in texts)
    classes = np.array([int(text) for text in texts]) if whole else np.array(texts, dtype=object)
    order = np.argsort(classes)
    return Target(np.append(np.argsort(order), -1)[labels.codes], labels.codes >= 0, classes[order])


def check_learnable(target: Target, name: str) -> None:
    distinct = np.unique(target.values[target.present])
    if not len(distinct):
        raise InputError(f"The target {quoted(name)} has no value in any row. Choose another column.")
    if len(distinct) == 1:
        value = distinct[0] if target.classes is None else target.classes[0]
        raise InputError(
            f"The target {quoted(name)} is {quoted(value)} in every row that has one, so there is nothing "
            "to learn. Choose another column, or add rows with other values."
        )
    if target.classes is not None and len(distinct) > MOST_CLASSES:
        raise InputError(
            f"The target {quoted(name)} has {len(distinct):,} classes, and the limit is {MOST_CLASSES:,}. "
            "Merge the rare ones, or give --task regression if it is an amount."
        )


def check_from_zero(column: pd.Series, target: Target, *, counts: bool) -> None:
    """Refuses a negative target, as an exposure does, and for `counts` also a fraction."""
    if (wrong := target.present & ((target.values < 0) | (counts & (target.values % 1 != 0)))).any():
        rule = "counts are whole numbers" if counts else "what grows with an exposure runs"
        remedy = "use another --likelihood" if counts else "leave out --exposure"
        raise InputError(
            f"{cell_at(column, int(wrong.argmax()))}, but {rule} from 0 up. Correct the cell, or {remedy}."
        )


def rare_classes(y: np.ndarray, classes: np.ndarray) -> list[str]:
    if not len(rare := classes[np.bincount(y) < _RARE]):
        return []
    subject = f"The class {listed(rare)} has" if len(rare) == 1 else f"The classes {listed(rare)} each have"
    return [
        f"{subject} fewer than {_RARE} rows: too few to learn from or to score. Check the spelling, merge "
        "rare classes, or add rows."
    ]


def _refuse_labels(column: pd.Series, na: MissingCodes) -> None:
    """The advice for one stray word, to correct it, would mislead here."""
    try:
        read_numbers(column, na=na)
    except InputError as error:
        raise InputError(
            f"Regression needs numbers, but the target {quoted(column.name)} holds labels such as "
            f"{quoted(Labels.of(column, na).spellings[-1])}. Choose another column, or fit a classifier."
        ) from error


def _refuse_dashes(column: pd.Series, na: MissingCodes) -> None:
    """Skipping the rows of an amount that is mostly zero would overstate all the others."""
    if column.dtype.kind == "O" and "-" not in na and (dashes := column.astype(str).str.strip() == "-").any():
        raise InputError(
            f"{cell_at(column, int(dashes.argmax()))}, which can mean 0 or a missing value. Write 0 in such "
            "cells, or give --na - to skip their rows."
        )
