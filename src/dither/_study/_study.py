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
    counted,
    find_column,
    kind_of,
    quoted,
    read_numbers,
)
from dither._study._groups import likely_group
from dither._study._holdout import hold_out
from dither._study._leak_checks import leaks
from dither._study._outliers import missing_codes, wild_target
from dither._study._readable import readable_columns
from dither._study._roles import AMOUNTS, RowFacts, rows_that_count
from dither._study._task import check_from_zero, check_learnable, choose_task, rare_classes, read_target
from dither.errors import InputError

_MOST_ROWS_SEARCHED = 20_000


@dataclass(frozen=True)
class Study:
    """`inputs` and `y` have only the rows with a target."""

    target: str
    task: str
    why: str
    inputs: pd.DataFrame
    y: np.ndarray  # Numbers, or places among the classes.
    classes: np.ndarray | None
    target_encoder: NumericEncoder | None  # How a later table's target is read, if it is a number.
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
    task, why = choose_task(frame[target], task, likelihood, "exposure" in roles, na)
    found = read_target(frame[target], task, na)
    check_learnable(found, target)
    if likelihood == "negative_binomial" or "exposure" in roles:
        check_from_zero(frame[target], found, counts=likelihood == "negative_binomial")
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
        *(wild_target(frame[target], y) if found.classes is None else rare_classes(y, found.classes)),
    ]  # fmt: skip
    held_out, split = hold_out(frame, y, found.classes, roles, facts.groups, na, seed)
    return Study(
        target=target,
        task=task,
        why=why,
        inputs=inputs,
        y=y,
        classes=found.classes,
        target_encoder=NumericEncoder.fit(frame[target], "number", na)[0] if found.classes is None else None,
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


def _caveats(frame: pd.DataFrame, na: Sequence[str]) -> list[str]:
    """Which question rows that are held out at random answer, where the table suggests another."""
    caveats = []
    if group := likely_group(frame, na):
        caveats.append(
            f"Many rows share a value of {quoted(group)}, so these scores are for more rows of the same "
            f"ones. For new ones, which can be much harder, give --group {as_argument(group)}."
        )
    sample = frame.iloc[:: len(frame) // _MOST_ROWS_SEARCHED + 1]
    if time := next((name for name, _, _ in readable_columns(sample, ["date"], na)), None):
        caveats.append(
            f"These scores are for rows from the same period of {quoted(time)} as the training rows. For a "
            f"later one, which can be much harder, give --time {as_argument(time)}."
        )
    return caveats
