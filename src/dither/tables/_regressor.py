"""The scikit-learn regressor."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.base import RegressorMixin
from torch import Tensor

from dither import _checks, _random
from dither.errors import InputError
from dither.posterior._prediction import Regression, thresholds
from dither.tables import _model
from dither.tables._distributions import RescaledRegression
from dither.tables._encoding import Encoded
from dither.tables._ensemble import Stack
from dither.tables._estimator import Estimator, _generator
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
        mean, std = self._collect(x, 2, lambda _, p: torch.stack([p.mean, p.std]))
        return (mean, std) if return_std else mean

    def predict_interval(self, X: Any, level: float = 0.9) -> np.ndarray:
        """Each row's central interval that holds this much probability. The last axis is low and high."""
        ends = self._collect(self._encode(X), 2, lambda _, p: torch.stack(p.interval(level)))
        return np.moveaxis(ends, 0, -1)

    def predict_quantiles(self, X: Any, q: float | Sequence[float]) -> np.ndarray:
        """Each row's quantile at `q`. Several levels stack on a last axis."""
        levels = _checks.tensor("q", q)
        if levels.ndim > 1 or not levels.numel():
            raise InputError(f"q must be a level or a list of levels, such as [0.1, 0.5], got {q!r}.")
        found = self._collect(self._encode(X), levels.numel(), lambda _, p: p.quantile(levels))
        return np.moveaxis(found, 0, -1) if levels.ndim else found[0]

    def predict_cdf(self, X: Any, t: Any) -> np.ndarray:
        """The probability that each row's target is at most `t`: a number, or an array shaped like y."""
        x = self._encode(X)
        limits = thresholds(t, self._shape_of(x))
        return self._collect(x, 1, lambda rows, p: p.cdf(limits[rows]))[0]

    def sample_y(self, X: Any, n: int = 1, random_state: Any = 0) -> np.ndarray:
        """`n` possible targets for each row, on a last axis. In one sample all rows share the weights."""
        seeds = _generator(random_state).integers(2**63, size=2).tolist()
        noise = _random.generator(seeds[0])

        def sample(_: slice, p: Regression) -> Tensor:
            # Every batch picks the same draws, and has noise of its own.
            return p._sample(p._pick_draws(n, _random.generator(seeds[1])), noise)

        return np.moveaxis(self._collect(self._encode(X), _checks.count("n", n), sample), 0, -1)

    def _collect(self, x: Encoded, count: int, ask: Callable[[slice, Regression], Tensor]) -> np.ndarray:
        """`count` answers for each target, on a leading axis, from a batch of rows at a time."""
        answers = np.empty((count, *self._shape_of(x)))
        for rows, distribution in self._distributions(x):
            answers[:, rows] = ask(rows, distribution).numpy()
        return answers

    def _shape_of(self, x: Encoded) -> tuple[int, ...]:
        return (len(x),) if self._flat else (len(x), len(self._scale))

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
