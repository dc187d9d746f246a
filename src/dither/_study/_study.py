"""All that is settled about a table before training. It loads no torch, so mistakes are caught at once."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dither._reading import (
    Encoder,
    NumericEncoder,
    Table,
    as_argument,
    as_dates,
    cell_at,
    counted,
    find_column,
    kind_of,
    listed,
    quoted,
    read_dates,
    read_numbers,
)
from dither._study import _holdout
from dither._study._groups import likely_group
from dither._study._leak_checks import leaks, missing_codes, wild_target
from dither._study._roles import AMOUNTS, RowFacts, rows_that_count
from dither._study._task import Target, check_learnable, choose_task, read_target
from dither.errors import InputError

_RARE = 5


@dataclass(frozen=True)
class Study:
    """`inputs` and `y` have only the rows with a target."""

    target: str
    task: str
    why: str
    inputs: pd.DataFrame
    y: np.ndarray  # Numbers, or places among the classes.
    classes: np.ndarray | None
    measure: NumericEncoder | None  # How a later table's target is read, if it is a number.
    na: tuple[str, ...]
    conventions: dict[str, str]  # Of the file. They are saved with the model.
    readings: dict[str, str]  # How each column of the table was read, by name.
    kinds: dict[str, str]  # Of the columns that are used.
    held_out: np.ndarray | None  # A mask, or None if the table is too small to spare rows.
    split: str  # Which rows those are, in words.
    caveats: list[str]  # What scores on those rows do not tell.
    roles: dict[str, str]  # The column that each option such as --group named, by the option.
    facts: RowFacts
    notes: list[str]
    warnings: list[str]

    @functools.cached_property
    def settled(self) -> pd.DataFrame:
        """The used columns, typed, so that any of their rows read as they do in the whole table.

        On its own, a part may lack the date that shows the day is first, or the "3+" that makes 1 a label.
        """

        def typed(column: pd.Series, kind: str) -> pd.Series | np.ndarray:
            if kind in ("number", "date"):
                return (read_numbers if kind == "number" else as_dates)(column, na=self.na)
            return column.astype("category") if kind == "category" else column

        columns = {name: typed(self.inputs[name], kind) for name, kind in self.kinds.items()}
        return pd.DataFrame(columns, index=self.inputs.index, copy=False)


def prepare(
    table: Table,
    target: str,
    *,
    drop: Sequence[str] = (),
    time: str | None = None,
    group: str | None = None,
    weight: str | None = None,
    exposure: str | None = None,
    na: Sequence[str] = (),
    task: str | None = None,
    likelihood: str = "auto",
    seed: int = 0,
) -> Study:
    frame, notes = table.frame, list(table.notes)
    target = find_column(frame.columns, target)
    roles = _roles(frame, target, {"time": time, "group": group, "weight": weight, "exposure": exposure})
    if target in drop:
        raise InputError(f"{quoted(target)} is the target, so it cannot be dropped. Take it out of --drop.")
    set_aside = {target: "the target"} | {roles[role]: f"the {role}" for role in AMOUNTS if role in roles}
    if not set(frame.columns) - {*set_aside, *drop}:
        raise InputError(f"There is no column besides the target {quoted(target)} to predict it from.")

    counting, skipping = rows_that_count(frame, roles, na)
    frame, notes = frame[counting] if skipping else frame, notes + skipping
    task, why = _task(frame[target], task, likelihood, "exposure" in roles, na)
    found = read_target(frame[target], task, na)
    check_learnable(found, target)
    if likelihood == "negative_binomial":
        _check_targets(
            frame[target],
            found,
            found.values % 1 != 0,
            "counts are whole numbers",
            "use another --likelihood",
        )
    if "exposure" in roles:
        _check_targets(
            frame[target], found, False, "what grows with an exposure runs", "leave out --exposure"
        )
    if skipped := int((~found.present).sum()):
        notes.append(f"Skipped {counted(skipped, 'row')} with no {quoted(target)}.")
        frame = frame[found.present]
    y, inputs = found.values[found.present], frame.drop(columns=[*set_aside, *drop])
    facts = RowFacts.read(frame, roles, na)
    # Patient 7 is not between patients 6 and 8.
    if (group := roles.get("group", "")) in inputs and kind_of(inputs[group], na=na) == "number":
        inputs = inputs.astype({group: "category"})

    columns = Encoder.fit(inputs, na=na).columns
    if not any(column.used for column in columns):
        reasons = "; ".join(f"{quoted(column.name)} was {column.reading}" for column in columns[:5])
        raise InputError(f"No column is left to predict {quoted(target)} from: {reasons}.")
    readings = dict.fromkeys(frame.columns, "dropped: as asked") | set_aside
    readings |= {column.name: column.reading for column in columns}
    kinds = {column.name: column.kind for column in columns if column.used}
    warnings = [
        *leaks(inputs[list(kinds)], y if found.classes is None else found.classes[y],
               classification=found.classes is not None, na=na),
        *missing_codes(frame[[*kinds, target]], na=na),
        *(wild_target(frame[target], y) if found.classes is None else _rare_classes(y, found.classes)),
    ]  # fmt: skip
    held_out, split = _hold_out(frame, y, found.classes, roles, facts.groups, na, seed)
    return Study(
        target=target,
        task=task,
        why=why,
        inputs=inputs,
        y=y,
        classes=found.classes,
        measure=NumericEncoder.fit(frame[target], "number", na)[0] if found.classes is None else None,
        na=tuple(na),
        conventions=table.conventions,
        readings=readings,
        kinds=kinds,
        held_out=held_out,
        split=split,
        caveats=[] if {"time", "group"} & set(roles) else _caveats(frame.drop(columns=list(set_aside)), na),
        roles=roles,
        facts=facts,
        notes=notes,
        warnings=warnings,
    )


def _roles(frame: pd.DataFrame, target: str, named: dict[str, str | None]) -> dict[str, str]:
    roles = {role: find_column(frame.columns, name) for role, name in named.items() if name is not None}
    taken = {target: "the target"}
    for role, name in roles.items():
        if name in taken:
            raise InputError(
                f"{quoted(name)} is {taken[name]}, so it cannot also be --{role}. Name another column."
            )
        taken[name] = f"the --{role} column"
    return roles


def _task(
    column: pd.Series, task: str | None, likelihood: str, exposed: bool, na: Sequence[str]
) -> tuple[str, str]:
    if likelihood == "auto" and not exposed:
        return choose_task(column, na) if task is None else (task, "as --task says")
    option = "--exposure" if exposed else f"--likelihood {likelihood}"
    if task == "classification":
        raise InputError(f"{option} is for regression. Leave it out with --task {task}.")
    return "regression", f"because of {option}"


def _check_targets(
    column: pd.Series, target: Target, unfit: np.ndarray | bool, rule: str, remedy: str
) -> None:
    """Refuses a target that is negative, or otherwise `unfit`."""
    if (wrong := target.present & ((target.values < 0) | unfit)).any():
        raise InputError(
            f"{cell_at(column, int(wrong.argmax()))}, but {rule} from 0 up. Correct the cell, or {remedy}."
        )


def _rare_classes(y: np.ndarray, classes: np.ndarray) -> list[str]:
    if not len(rare := classes[np.bincount(y) < _RARE]):
        return []
    subject = f"The class {listed(rare)} has" if len(rare) == 1 else f"The classes {listed(rare)} each have"
    return [
        f"{subject} fewer than {_RARE} rows: too few to learn from or to score. Check the spelling, merge "
        "rare classes, or add rows."
    ]


def _caveats(frame: pd.DataFrame, na: Sequence[str]) -> list[str]:
    """Which question rows that are held out at random answer, where the table suggests another."""
    caveats = []
    if group := likely_group(frame, na):
        caveats.append(
            f"Many rows share a value of {quoted(group)}, so these scores are for more rows of the same "
            f"ones. For new ones, which can be much harder, give --group {as_argument(group)}."
        )
    if time := next((str(name) for name, cells in frame.items() if kind_of(cells, na=na) == "date"), None):
        caveats.append(
            f"These scores are for rows from the same period of {quoted(time)} as the training rows. For a "
            f"later one, which can be much harder, give --time {as_argument(time)}."
        )
    return caveats


def _hold_out(
    frame: pd.DataFrame,
    y: np.ndarray,
    classes: np.ndarray | None,
    roles: dict[str, str],
    groups: np.ndarray | None,
    na: Sequence[str],
    seed: int,
) -> tuple[np.ndarray | None, str]:
    time = roles.get("time", "")
    order = _order(frame[time], na) if time else None
    if len(y) < _holdout.FEWEST_ROWS:
        return None, f"{len(y)} rows are too few to hold some out ({_holdout.FEWEST_ROWS} are needed)"
    if groups is not None:
        if (count := len(np.unique(groups))) < 2:
            raise InputError(
                f"{quoted(roles['group'])} is the same in every row, so no group can be held out. Give "
                "--group another column, or leave it out."
            )
        held = (
            _holdout.by_group(groups, seed) if order is None else _holdout.latest_groups(groups, order, time)
        )
        chosen = len(np.unique(groups[held]))
        split = f"all those of {chosen:,} of the {count:,} groups in {quoted(roles['group'])}"
        split += f", the last to begin by {quoted(time)}" if time else ""
    elif order is not None:
        held = _holdout.latest(order, time)
        start = frame[time].iloc[int(np.where(held, order, np.inf).argmin())]
        split = f"the latest by {quoted(time)}, from {quoted(start)} on"
        if undated := int(np.isnan(order).sum()):
            split += f"; {counted(undated, 'row')} with no time stayed in training"
    elif classes is None:
        held, split = _holdout.at_random(len(y), seed), "chosen at random"
    else:
        held, split = _holdout.by_class(y, seed), "chosen at random within each class"
    if not held.any():
        return None, "every class has a single row, so none can be held out"
    if len(np.unique(y[~held])) < 2:
        return None, "the target would never vary in the rows left after holding some out"
    return held, split


def _order(times: pd.Series, na: Sequence[str]) -> np.ndarray:
    kind = kind_of(times.rename("time"), na=na)
    if kind == "number":
        return read_numbers(times, na=na)
    if kind == "date":
        return (read_dates(times, na=na) - np.datetime64(0, "us")) / np.timedelta64(1, "us")
    if kind in ("constant", "empty"):
        return np.zeros(len(times))
    raise InputError(
        f"--time needs dates or numbers, but {quoted(times.name)} holds values such as "
        f"{quoted(times.dropna().iloc[0])}. Name a column that puts the rows in order."
    )
