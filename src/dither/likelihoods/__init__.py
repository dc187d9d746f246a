"""Likelihoods: how a network's outputs explain the targets.

A likelihood is a module with `nll(outputs, y)`: the mean over rows (the first axis) of each row's
negative log-likelihood. A row's targets add up, so `num_data` is always the number of rows.
"""

from dither.likelihoods._axes import _fits, _OverAxis
from dither.likelihoods._base import Likelihood, _or_base
from dither.likelihoods._labels import Bernoulli, Categorical
from dither.likelihoods._mixture import _LogisticMixture
from dither.likelihoods._names import _BUILT_IN, _BY_NAME, _resolve
from dither.likelihoods._one_spread import (
    _LEAST_DISPERSION,
    _LOG_ROOT_TWO_PI,
    Gaussian,
    NegativeBinomial,
    StudentT,
    _ExposedCounts,
)
from dither.likelihoods._predicted_spread import (
    _DF_FLOOR,
    _DF_SPAN,
    Heteroscedastic,
    HeteroscedasticT,
    _WithPredictedSpread,
)
from dither.likelihoods._warped_mixture import UNBOUNDED, Scale, WarpedMixture

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gaussian",
    "Heteroscedastic",
    "HeteroscedasticT",
    "Likelihood",
    "NegativeBinomial",
    "StudentT",
]
for _name in __all__:
    globals()[_name].__module__ = __name__
