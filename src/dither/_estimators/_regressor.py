"""The scikit-learn regressor."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import RegressorMixin
from torch import Tensor

from dither import _checks, _random
from dither._estimators._ensemble import StackedDraws
from dither._estimators._estimator import Estimator, _generator, one_or_all
from dither._estimators._targets import LIKELIHOODS, Posed, Targets, pose
from dither._prediction import Predictor, Regression, Rescaled, Units, thresholds
from dither._reading import Encoded
from dither.errors import InputError


class BayesianRegressor(RegressorMixin, Estimator):
    """A Bayesian neural network for a table as it comes, with answers in the target's units.

    Args:
        likelihood: "auto" follows the target: skewed, positive, zero-heavy, counted, bounded or two-humped.
            Also "heteroscedastic_t", "heteroscedastic", "gaussian", "student_t" and "negative_binomial".
        method: "sghmc", "sgld", "bbb", "ivon", "vadamw", or "map" for a deep ensemble.
        hidden: The width of each hidden layer. None chooses by the size of the data.
        chains: The number of independent runs. None chooses.
        effort: Multiplies the length of the run.
        na: Numbers or words that stand for a missing value in X, such as [-200].
        false_alarm_rate: The share of ordinary rows that `unfamiliar` may flag.
        progress: Show a progress bar.
        random_state: A seed or a NumPy generator.

    Attributes:
        distribution_: In words, what the target was taken for. A list if there are several.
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

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, exposure: Any = None
    ) -> Self:
        """Reads the columns of `X`, samples the network's posterior, and calibrates `unfamiliar`.

        Args:
            X: The table.
            y: Each row's target, or several.
            sample_weight: How much each row counts.
            groups: Each row's group, such as its patient, if predictions are for new groups.
            exposure: What the target is proportional to, such as years insured. Predictions are then for
                one unit of it, or for their own `exposure`.
        """
        return self._fit(X, y, sample_weight, groups, exposure)

    def predict_distribution(self, X: Any, draws: int | None = None, *, exposure: Any = None) -> Any:
        """The predictive distribution of each row, as `Posterior.predict` gives it, in y's units.

        It holds every draw of every row. `draws` takes fewer than all, evenly from the run.
        """
        return self._whole_distribution(self._encode(X), draws, exposure)

    def predict(self, X: Any, return_std: bool = False, *, exposure: Any = None) -> Any:
        """The predictive mean of each row; with `return_std`, its standard deviation too, noise included."""
        x = self._encode(X)
        mean, std = self._collect(x, exposure, 2, lambda _, p: torch.stack([p.mean, p.std]))
        return (mean, std) if return_std else mean

    def predict_interval(self, X: Any, level: float = 0.9, *, exposure: Any = None) -> np.ndarray:
        """Each row's central interval that holds this much probability. The last axis is low and high."""
        ends = self._collect(self._encode(X), exposure, 2, lambda _, p: torch.stack(p.interval(level)))
        return np.moveaxis(ends, 0, -1)

    def predict_quantiles(self, X: Any, q: float | Sequence[float], *, exposure: Any = None) -> np.ndarray:
        """Each row's quantile at `q`. Several levels stack on a last axis."""
        levels = _checks.tensor("q", q)
        if levels.ndim > 1 or not levels.numel():
            raise InputError(f"q must be a level or a list of levels, such as [0.1, 0.5], got {q!r}.")
        found = self._collect(self._encode(X), exposure, levels.numel(), lambda _, p: p.quantile(levels))
        return np.moveaxis(found, 0, -1) if levels.ndim else found[0]

    def predict_cdf(self, X: Any, t: Any, *, exposure: Any = None) -> np.ndarray:
        """The probability that each row's target is at most `t`: a number, or an array shaped like y."""
        x = self._encode(X)
        limits = thresholds(t, self._shape_of(x))
        return self._collect(x, exposure, 1, lambda rows, p: p.cdf(limits[rows]))[0]

    def sample_y(self, X: Any, n: int = 1, random_state: Any = 0, *, exposure: Any = None) -> np.ndarray:
        """`n` possible targets for each row, on a last axis. In one sample all rows share the weights."""
        seeds = _generator(random_state).integers(2**63, size=2).tolist()
        noise = _random.generator(seeds[0])

        def sample(_: slice, p: Regression) -> Tensor:
            # Every batch picks the same draws, and has noise of its own.
            return p._sample(p._pick_draws(n, _random.generator(seeds[1])), noise)

        return np.moveaxis(self._collect(self._encode(X), exposure, _checks.count("n", n), sample), 0, -1)

    def _collect(
        self, x: Encoded, exposure: Any, count: int, ask: Callable[[slice, Regression], Tensor]
    ) -> np.ndarray:
        """`count` answers for each target, on a leading axis, from a batch of rows at a time."""
        answers = np.empty((count, *self._shape_of(x)))
        for rows, distribution in self._distributions(x, exposure):
            answers[:, rows] = ask(rows, distribution).numpy()
        return answers

    def _shape_of(self, x: Encoded) -> tuple[int, ...]:
        return (len(x),) if self._units.flat else (len(x), len(self._units.scale))

    def _pose(
        self,
        targets: Targets,
        x: Tensor,
        weights: np.ndarray,
        exposure: np.ndarray | None,
        random: np.random.Generator,
    ) -> Posed:
        return pose(
            _checks.one_of("likelihood", self.likelihood, LIKELIHOODS), targets, x, weights, exposure, random
        )

    def _adopt_meaning(self, meaning: Any) -> None:
        self._units = Units(**meaning)
        self.distribution_ = one_or_all(
            list(self._units.words) or [self._ensembles[0].likelihood_name] * len(self._units.scale)
        )

    def _describe_meaning(self) -> Any:
        return self._units._asdict()

    def _distribution(
        self, stacks: list[StackedDraws], outputs: list[Tensor], exposure: np.ndarray | None
    ) -> Regression:
        shares, likelihoods = stacks[0].shares, stacks[0].likelihoods
        return Predictor(shares, likelihoods, Rescaled(self._units, exposure, likelihoods[0]))(outputs[0])

    def _expected(self, stack: StackedDraws, outputs: Tensor) -> Tensor:
        pairs = zip(stack.likelihoods, outputs, strict=True)
        return torch.stack([one._rough_mean(drawn) for one, drawn in pairs]).mean(0)
