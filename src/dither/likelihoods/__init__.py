"""Likelihoods: how a network's outputs explain the targets.

A likelihood is a module with `nll(outputs, y)`: the mean over rows (the first axis) of each row's
negative log-likelihood. A row's targets add up, so `num_data` is always the number of rows.
"""

from dither.likelihoods._axes import _fits, _OverAxis
from dither.likelihoods._base import Likelihood, _or_base, _reader_of
from dither.likelihoods._heads import _Heads
from dither.likelihoods._labels import Bernoulli, Categorical, _checked_weight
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
    MeanAndSpread,
    _WithPredictedSpread,
)
from dither.likelihoods._readers import pair_in as _pair_in
from dither.likelihoods._warped_mixture import UNBOUNDED, Scale, WarpedMixture

__all__ = [
    "Bernoulli",
    "Categorical",
    "Gaussian",
    "Heteroscedastic",
    "HeteroscedasticT",
    "Likelihood",
    "MeanAndSpread",
    "NegativeBinomial",
    "StudentT",
]
for _name in __all__:
    globals()[_name].__module__ = __name__
