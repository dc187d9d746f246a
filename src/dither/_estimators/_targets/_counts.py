"""Tells counts of events from other whole numbers, such as losses in dollars or seats taken."""

import math

import numpy as np
from scipy import optimize, stats

from dither._estimators._targets._ridge import Ridge

# The Kolmogorov distance from a uniform that matters, and what chance gives times the root of the rows.
_FAR, _BY_CHANCE = 0.15, 2.0
_LOG_SIZES = -8, 15


def is_negative_binomial(
    y: np.ndarray, exposure: np.ndarray, ridge: Ridge, random: np.random.Generator
) -> bool:
    """Whether the values above zero lie where one around a Poisson regression would put them."""
    from sklearn.linear_model import PoissonRegressor

    y, exposure = y[ridge.rows], exposure[ridge.rows]
    if not y.any():
        return True
    usual = exposure * y.sum() / exposure.sum()
    model = PoissonRegressor(alpha=ridge.x.shape[1] / len(y), solver="newton-cholesky")
    means = usual * model.fit(ridge.x, y / usual, usual).predict(ridge.x)

    def counts(log_size: float) -> stats.rv_discrete:
        return stats.nbinom(math.exp(log_size), 1 / (1 + means / math.exp(log_size)))

    fitted = counts(optimize.minimize_scalar(lambda size: -counts(size).logpmf(y).sum(), bounds=_LOG_SIZES).x)
    beyond = (fitted.sf(y) + random.random(len(y)) * fitted.pmf(y)) / fitted.sf(0)
    return stats.kstest(beyond[y > 0], "uniform").statistic < max(_FAR, _BY_CHANCE / math.sqrt((y > 0).sum()))
