"""A network's inputs: the encoded columns, the effects of their pooled levels, and that of the groups."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dither._estimators._inputs._imputation import Imputer, Part, Rows
from dither._estimators._inputs._level_effects import inputs_of_rows, level_effects
from dither._reading import NEW, CategoryEncoder, Encoded, Encoder


@dataclass(frozen=True)
class Design:
    """The defaults leave the encoded columns as they are."""

    encoder: Encoder
    effects: list[Tensor] = field(default_factory=list)  # for each column with pooled levels, a row for each
    group_inputs: int = 0  # unknown at every prediction, which is for a new group
    stand_ins: Imputer | None = None

    @classmethod
    def fit(
        cls,
        encoder: Encoder,
        encoded: Encoded,
        guide: np.ndarray,
        weights: np.ndarray,
        groups: np.ndarray | None,
        random: np.random.Generator,
    ) -> tuple["Design", Tensor]:
        """With the training rows' inputs."""
        values, pooled = encoded.values, [_pooled(encoder, encoded, name) for name in _pooling(encoder)]
        is_an_input = groups is None or any(_is_same(groups, one) for one in encoded.levels.values())
        columns = pooled if groups is None or is_an_input else [*pooled, groups]
        found = level_effects(values, guide, columns, weights)
        if groups is not None and not is_an_input:
            # No prediction knows its group's effect, so there is no trust to learn. And a network that can
            # tell the groups apart would read a row's own target from an effect that leaves it out.
            found[-1] = found[-1][0], found[-1][0][groups]
        x = torch.from_numpy(np.hstack([values, *(rows for _, rows in found)]) if found else values)
        tables = [torch.from_numpy(table) for table, _ in found]
        design = cls(encoder, tables[: len(pooled)], 0 if is_an_input else tables[-1].shape[1])
        parts = [
            Part(inputs, column.kind == "number" and len(inputs) == 1, encoded.levels.get(column.name))
            for column, inputs in zip(encoder.columns, design.inputs, strict=True)
            if column.used
        ]
        if design.group_inputs:
            parts.append(Part(torch.arange(x.shape[1])[-design.group_inputs :], False, groups))
        return cls(encoder, design.effects, design.group_inputs, Imputer.fit(x, parts, random)), x

    @property
    def inputs(self) -> list[Tensor]:
        """Those that each column gives."""
        found = {
            column.name: torch.arange(column.span.start, column.span.stop) for column in self.encoder.columns
        }
        start = self.encoder.width
        for name, table in zip(_pooling(self.encoder), self.effects, strict=False):
            found[name] = torch.cat([found[name], start + torch.arange(table.shape[1])])
            start += table.shape[1]
        return list(found.values())

    def rows(self, encoded: Encoded, chosen: slice | np.ndarray) -> Rows:
        values = encoded.rows(chosen)
        extra = [
            inputs_of_rows(table.numpy(), _pooled(self.encoder, encoded, name, chosen))
            for name, table in zip(_pooling(self.encoder), self.effects, strict=False)
        ]
        if extra or self.group_inputs:
            values = np.hstack([values, *extra, np.zeros((len(values), self.group_inputs), np.float32)])
        x = torch.from_numpy(values)
        if self.stand_ins is None or not (encoded.unknown or self.group_inputs):
            return Rows(x)
        unknown = torch.zeros_like(x, dtype=torch.int8)
        unknown[:, x.shape[1] - self.group_inputs :] = NEW
        for column, inputs in zip(self.encoder.columns, self.inputs, strict=True):
            if column.name in encoded.unknown:
                unknown[:, inputs] = torch.from_numpy(encoded.unknown[column.name][chosen])[:, None]
        return Rows(x, unknown)

    def describe(self) -> dict[str, Any]:
        stand_ins = self.stand_ins and dict(vars(self.stand_ins))
        return {"effects": self.effects, "group_inputs": self.group_inputs, "stand_ins": stand_ins}

    @classmethod
    def from_description(cls, encoder: Encoder, tree: dict[str, Any]) -> "Design":
        if not tree:
            return cls(encoder)
        stand_ins = tree["stand_ins"] and Imputer(**tree["stand_ins"])
        return cls(encoder, tree["effects"], tree["group_inputs"], stand_ins)


def _pooling(encoder: Encoder) -> dict[str, int]:
    """The columns with pooled levels, and how many levels of each come before those."""
    columns = ((column.name, column.encoder) for column in encoder.columns)
    return {name: len(one.levels) for name, one in columns if isinstance(one, CategoryEncoder) and one.rare}


def _pooled(
    encoder: Encoder, encoded: Encoded, name: str, rows: slice | np.ndarray = slice(None)
) -> np.ndarray:
    return np.maximum(encoded.levels[name][rows] - _pooling(encoder)[name], -1)


def _is_same(groups: np.ndarray, levels: np.ndarray) -> bool:
    pairs = len(np.unique(groups.astype(np.int64) * (levels.max() + 2) + levels))
    return pairs == groups.max() + 1 == len(np.unique(levels))
