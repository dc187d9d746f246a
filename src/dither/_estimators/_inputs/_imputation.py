"""Values for the inputs that a row leaves unknown: a new level, or a blank in a column that had none.

Each draw of the weights gets another plausible value. The prediction then averages over them, and its spread
includes theirs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dither._reading import KNOWN, NEW

_COUNT = 128
_MOST_ROWS, _MOST_INPUTS, _ROWS_AN_INPUT = 20_000, 512, 4


class Rows(NamedTuple):
    values: Tensor
    unknown: Tensor | None = None  # KNOWN, BLANK or NEW for each value


class Part(NamedTuple):
    """The inputs that one column gives."""

    inputs: Tensor
    is_number: bool
    levels: np.ndarray | None  # a number for each row's level


@dataclass(frozen=True)
class Imputer:
    """All fields are saved in model files. Each column is shuffled apart, so no row is a training row."""

    values: Tensor  # (2, count, inputs): for a blank as common as in the rows; for a new level, each alike
    numbers: Tensor  # which inputs the others can tell about, through the mean and the precision of all
    mean: Tensor
    precision: Tensor

    @classmethod
    def fit(cls, x: Tensor, parts: Sequence[Part], random: np.random.Generator) -> "Imputer":
        values, numbers = x.new_zeros(2, _COUNT, x.shape[1]), []
        some = random.permutation(len(x))[:_MOST_ROWS]
        for inputs, is_number, levels in parts:
            distinct = some if levels is None else np.unique(levels, return_index=True)[1]
            for chosen, rows in zip(values, (some, distinct), strict=True):
                chosen[:, inputs] = _spread_over(x[torch.from_numpy(rows)[:, None], inputs], random)
            numbers += inputs.tolist() * is_number
        if x.shape[1] > min(_MOST_INPUTS, len(some) / _ROWS_AN_INPUT):
            numbers, x = [], x[:, :0]
        sample = x[some].double()
        centred = sample - sample.mean(0)
        ridge = (x.shape[1] / len(sample)) ** 2 * torch.eye(sample.shape[1], dtype=sample.dtype)
        precision = torch.linalg.inv(centred.T @ centred / (len(sample) - sample.shape[1]) + ridge)
        return cls(values, torch.tensor(numbers, dtype=torch.int64), sample.mean(0), precision[numbers])

    def filler(self, rows: Rows) -> Callable[[Tensor], Tensor]:
        """From the numbers of some draws to their inputs, of shape (draws, rows, inputs)."""
        x, unknown = rows
        assert unknown is not None
        wanted = (unknown[:, self.numbers] != KNOWN).any(0)
        inputs, precision = self.numbers[wanted], self.precision[wanted]
        blank = (unknown[:, inputs] != KNOWN).double()
        if len(inputs):
            # A normal's conditional mean and covariance, given the row's known inputs.
            among = blank[:, :, None] * precision[:, inputs] * blank[:, None] + torch.diag_embed(1 - blank)
            covariance = torch.linalg.inv(among)
            pull = torch.where(unknown == KNOWN, x - self.mean, 0) @ precision.T * blank
            mean, root = (
                self.mean[inputs] - (covariance @ pull[..., None])[..., 0],
                torch.linalg.cholesky(covariance),
            )
            own = self.values[0][:, inputs].double()
            scores = (own - own.mean(0)) / own.std(0).clamp(min=1e-6)

        def fill(draws: Tensor) -> Tensor:
            typical, new = self.values[:, draws % _COUNT, None]
            filled = torch.where(unknown == KNOWN, x, torch.where(unknown == NEW, new, typical))
            if len(inputs):
                drawn = mean + torch.einsum("rij,dj->dri", root, scores[draws % _COUNT])
                filled[..., inputs] = torch.where(blank > 0, drawn.to(x.dtype), x[:, inputs])
            return filled

        return fill


def _spread_over(rows: Tensor, random: np.random.Generator) -> Tensor:
    """Evenly through the sorted rows, so that the values taken have their mean."""
    order = np.lexsort(rows.numpy().T[::-1])
    return rows[order[(2 * random.permutation(_COUNT) + 1) * len(rows) // (2 * _COUNT)]]
