"""The scikit-learn regressor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sklearn.base import RegressorMixin
from torch import Tensor

from dither import _checks
from dither.tables import _model
from dither.tables._distributions import RescaledRegression
from dither.tables._ensemble import Stack
from dither.tables._estimator import Estimator
from dither.tables._targets import Targets, as_numbers, is_constant, units_of


class BayesianRegressor(RegressorMixin, Estimator):
    """A Bayesian neural network for a table as it comes, with answers in the target's units.

    Args:
        likelihood: "auto" is "heteroscedastic_t": noise that depends on the input, with learned tails. Also
            "heteroscedastic", "gaussian", "student_t", and for counts "negative_binomial".
        method: "sghmc", "sgld", "bbb", or "map" for a deep ensemble.
        hidden: The width of each hidden layer. None chooses by the size of the data.
        chains: The number of independent runs. None chooses.
        effort: Multiplies the length of the run.
        na: Numbers or words that stand for a missing value in X, such as [-200].
        false_alarm_rate: The share of ordinary rows that `unfamiliar` may flag.
        progress: Show a progress bar.
        random_state: A seed or a NumPy generator.

    Attributes:
        feature_importances_: Each input column's share in the predictions.
        false_alarm_rate_: The rate that `unfamiliar` really has, given the number of rows.
        target_names_: The names in y, if it was a Series or a DataFrame.
    """

    _task = "regression"

    def __init__(
        self,
        *,
        likelihood: str = "auto",
        method: str = "sghmc",
        hidden: Sequence[int] | None = None,
        chains: int | None = None,
        effort: float = 1.0,
        na: Sequence[Any] = (),
        false_alarm_rate: float = 0.01,
        progress: bool = False,
        random_state: Any = None,
    ) -> None:
        self.likelihood = likelihood
        self.method = method
        self.hidden = hidden
        self.chains = chains
        self.effort = effort
        self.na = na
        self.false_alarm_rate = false_alarm_rate
        self.progress = progress
        self.random_state = random_state

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean of each row; with `return_std`, its standard deviation too, noise included."""
        x = self._encode(X)
        shape = (len(x),) if self._flat else (len(x), len(self._scale))
        mean, std = np.empty(shape), np.empty(shape)
        for rows, distribution in self._distributions(x):
            mean[rows], std[rows] = distribution.mean.numpy(), distribution.std.numpy()
        return (mean, std) if return_std else mean

    def _pose(self, targets: Targets, random: np.random.Generator) -> tuple[Any, list[dict[str, Any]]]:
        likelihood = _checks.one_of("likelihood", self.likelihood, _model.REGRESSION_LIKELIHOODS)
        counts = likelihood == "negative_binomial"
        values = as_numbers(targets, counts=counts)
        if counts:
            offset, scale, y = np.zeros(values.shape[1]), np.ones(values.shape[1]), values
        else:
            offset, scale = units_of(values)
            y, constant = (values - offset) / scale, is_constant(values)
            # On exact zeros the noise level would shrink without end.
            y[:, constant] = random.standard_normal((len(y), constant.sum()))
        meaning = {"offset": offset.tolist(), "scale": scale.tolist(), "flat": targets.flat}
        return meaning, [{"y": torch.from_numpy(y).float(), "likelihood": likelihood}]

    def _adopt_meaning(self, meaning: Any) -> None:
        self._offset = torch.tensor(meaning["offset"], dtype=torch.float64)
        self._scale = torch.tensor(meaning["scale"], dtype=torch.float64)
        self._flat = meaning["flat"]

    def _describe_meaning(self) -> Any:
        return {"offset": self._offset.tolist(), "scale": self._scale.tolist(), "flat": self._flat}

    def _distribution(self, stacks: list[Stack], outputs: list[Tensor]) -> RescaledRegression:
        return RescaledRegression(stacks[0], outputs[0], self._offset, self._scale, flat=self._flat)

    def _expected(self, stack: Stack, outputs: Tensor) -> Tensor:
        pairs = zip(stack.likelihoods, outputs, strict=True)
        return torch.stack([one.distribution(drawn).mean for one, drawn in pairs]).mean(0)
