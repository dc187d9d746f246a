"""Follows a few weights of each tensor through a run, for the checks that `diagnose` makes.

They rest on one identity. Under the density exp(-U/T), Cov(w, ∂U/∂w) = T for every weight. It gives a
sampler's configurational temperature, and it also holds, with T = 1, at the optimum of a mean-field fit.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dither._kernels import pull, to_host
from dither._optim import ParameterStep

_WEIGHTS_IN_ALL, _FEWEST_A_TENSOR = 1024, 8
_MOST_RECORDS, _FEWEST_RECORDS = 512, 20
_STRETCHES = 10


def some_of(values: Tensor, tensors: int) -> Tensor:
    """A view of evenly spaced elements of a dense tensor, the same ones each time."""
    count = min(values.numel(), max(_WEIGHTS_IN_ALL // tensors, _FEWEST_A_TENSOR))
    # An odd spacing, so as not to stay in one column of a matrix.
    return values.as_strided((count,), (max(values.numel() // count - 1, 1) | 1,))


def some_of_each(rows: Sequence[Sequence[Tensor | None]]) -> list[list[Any]]:
    """On the host. A row has what goes with one tensor of the step, such as its gradient."""
    parts = iter(
        to_host([None if part is None else some_of(part, len(rows)) for row in rows for part in row])
    )
    return [[next(parts) for _ in row] for row in rows]


class Trace:
    """Like the draws, the records stay bounded and evenly spread."""

    def __init__(self, stride: int) -> None:
        self.stride = stride
        self._sizes: dict[str, int] = {}
        self._records: list[Tensor] = []

    def is_due(self, step: int) -> bool:
        return step % self.stride == 0

    def record(self, parts: Sequence[ParameterStep], num_data: float, origin: str = "") -> None:
        """Notes w, less the state's tensor named `origin`, ∂U/∂w = N·u, and the prior's part in that."""
        positions, forces, pulls = [], [], []
        sampled = some_of_each(
            [(part.weights, part.gradient, part.param.state.get(origin), *part.prior[4:]) for part in parts]
        )
        for part, (weights, gradient, start, *tables) in zip(parts, sampled, strict=True):
            force = pull(type(part.prior)(*part.prior[:4], *tables), weights)
            pulls.append(force)
            positions.append(weights if start is None else weights - start)
            forces.append(force if gradient is None else force.add(gradient, alpha=num_data))
        sizes = {part.param.label: len(force) for part, force in zip(parts, forces, strict=True)}
        if sizes != self._sizes:
            self._sizes, self._records = sizes, []
        if len(self._records) >= _MOST_RECORDS:
            self._records, self.stride = self._records[::2], 2 * self.stride
        if sizes:
            self._records.append(torch.cat([*positions, *forces, *pulls]).reshape(3, -1))

    def temperatures(self) -> dict[str, dict[str, float]]:
        """Each tensor's configurational temperature, with its standard error."""
        return {
            name: _with_error(
                "configurational", ((positions - positions.mean(0)) * (forces - forces.mean(0))).mean(1)
            )
            | _of_prior(positions, pulls)
            for name, positions, forces, pulls in self._columns(0)
        }

    def stationarity(self) -> dict[str, dict[str, float]]:
        """For a mean-field fit, over the later part of the run. With `origin` at μ, the positions are σ·ε.

        "balance" is 1 once σ has settled. "pull" is the squared distance of μ from its optimum, in σ.
        """
        found = {}
        for name, offsets, forces, of_prior in self._columns(len(self._records) // 2):
            pulls = forces * offsets.square().mean(0).sqrt()
            # Products of different records, so that the gradient's noise drops out.
            pull = (pulls * (pulls.sum(0) - pulls) / (len(pulls) - 1)).mean(1)
            noise = float(pulls.var(0).mean()) / len(pulls)
            found[name] = (
                _with_error("balance", (offsets * forces).mean(1))
                | {
                    "pull": float(pull.mean()),
                    "pull_error": 1.5 * noise,
                }
                | _of_prior(offsets, of_prior)
            )
        return found

    def state(self) -> dict[str, Any]:
        records = torch.stack(self._records) if self._records else None
        return {"stride": self.stride, "sizes": dict(self._sizes), "records": records}

    def load(self, state: dict[str, Any]) -> None:
        self.stride, self._sizes = state["stride"], dict(state["sizes"])
        records = [] if state["records"] is None else state["records"].cpu()
        # Where a state lacks the prior's row, that is unknown.
        self._records = [F.pad(one, (0, 0, 0, 3 - len(one)), value=math.nan).clone() for one in records]

    def _columns(self, first: int) -> list[tuple[str, Tensor, Tensor, Tensor]]:
        if len(self._records) - first < _FEWEST_RECORDS:
            return []
        parts = torch.stack(self._records[first:]).double().split(list(self._sizes.values()), dim=2)
        return [
            (name, part[:, 0], part[:, 1], part[:, 2]) for name, part in zip(self._sizes, parts, strict=True)
        ]


def _of_prior(positions: Tensor, pulls: Tensor) -> dict[str, float]:
    """The prior's share of Cov(w, ∂U/∂w)."""
    share = float(((positions - positions.mean(0)) * pulls).mean())
    return {} if math.isnan(share) else {"prior_share": share}


def _with_error(name: str, series: Tensor) -> dict[str, float]:
    """The mean, and its standard error from the means of stretches, since neighbours are correlated."""
    stretches = torch.stack([stretch.mean() for stretch in series.tensor_split(_STRETCHES)])
    return {name: float(series.mean()), f"{name}_error": float(stretches.std()) / math.sqrt(_STRETCHES)}
