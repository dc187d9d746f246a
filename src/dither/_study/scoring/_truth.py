"""The known targets of some rows, and how far luck can move an average over those rows."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import stats


@dataclass(frozen=True)
class Truth:
    values: np.ndarray  # Numbers, or places among the classes.
    weights: np.ndarray
    groups: np.ndarray  # A number for each row. Rows that share one are not independent.

    @classmethod
    def of(cls, values: np.ndarray, weights: Any = None, groups: Any = None) -> Self:
        return cls(
            values,
            np.ones(len(values)) if weights is None else weights / weights.max(),
            np.arange(len(values)) if groups is None else groups,
        )

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(self.values[rows], self.weights[rows], self.groups[rows])

    def per_unit(self, exposure: np.ndarray | None) -> Self:
        """Rates, weighted so that their mean is the total over the total exposure."""
        return (
            self
            if exposure is None
            else self.of(self.values / exposure, self.weights * exposure, self.groups)
        )

    @property
    def shares(self) -> np.ndarray:
        return self.weights / self.weights.sum()

    @property
    def group_count(self) -> int:
        return int(np.count_nonzero(np.bincount(self.groups)))

    def mean(self, x: np.ndarray) -> float:
        return float(self.shares @ x)

    def margin(self, x: np.ndarray, *, confidence: float, variances: np.ndarray | float = 0.0) -> float:
        """Half the confidence interval of `mean(x)`, from the cluster-robust standard error.

        A few rows can show less spread than there is, as when a rare event has not happened in them. So the
        error is at least what the `variances` that are claimed for the rows would give.
        """
        if (count := self.group_count) < 2:
            return math.inf
        totals = np.bincount(self.groups, self.shares * (x - self.mean(x)))
        variance = max(totals @ totals * count / (count - 1), np.sum(self.shares**2 * variances))
        return float(stats.t.ppf((1 + confidence) / 2, count - 1)) * math.sqrt(variance)
