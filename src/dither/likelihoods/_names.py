"""The likelihoods by name."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from dither import _checks
from dither.errors import InputError
from dither.likelihoods._base import Likelihood
from dither.likelihoods._heads import for_outputs
from dither.likelihoods._labels import Bernoulli, Categorical
from dither.likelihoods._mixture import _LogisticMixture
from dither.likelihoods._one_spread import Gaussian, NegativeBinomial, StudentT, _ExposedCounts
from dither.likelihoods._predicted_spread import Heteroscedastic, HeteroscedasticT, MeanAndSpread

_BY_NAME: dict[str, type[Likelihood]] = {
    "categorical": Categorical,
    "bernoulli": Bernoulli,
    "gaussian": Gaussian,
    "heteroscedastic": Heteroscedastic,
    "heteroscedastic_t": HeteroscedasticT,
    "student_t": StudentT,
    "negative_binomial": NegativeBinomial,
}
# Those that files and the compiled loop know.
_BUILT_IN: dict[str, type[Likelihood]] = _BY_NAME | {
    "logistic_mixture": _LogisticMixture,
    "mean_and_spread": MeanAndSpread,
    "exposed_counts": _ExposedCounts,
}


def _resolve(likelihood: Any) -> Any:
    """The object for a name, or the object itself once it is known to be a likelihood."""
    if isinstance(likelihood, str):
        return _BY_NAME[_checks.one_of("likelihood", likelihood, _BY_NAME)]()
    if isinstance(likelihood, Mapping | tuple | list):
        each = likelihood.items() if isinstance(likelihood, Mapping) else enumerate(likelihood)
        return for_outputs({key: _resolve(one) for key, one in each if one is not None})
    if type(likelihood) is nn.CrossEntropyLoss:
        options = {name: getattr(likelihood, name) for name in ("weight", "ignore_index", "label_smoothing")}
        return Categorical(**options)
    if type(likelihood) is nn.BCEWithLogitsLoss and likelihood.weight is None:
        ones = likelihood.pos_weight
        return Bernoulli(weight=None if ones is None else torch.stack([torch.ones_like(ones), ones], -1))
    if isinstance(likelihood, type):
        raise InputError(f"likelihood is the class {likelihood.__name__}; pass {likelihood.__name__}().")
    if not callable(getattr(likelihood, "nll", None)):
        raise InputError(
            f"likelihood must be a name ({', '.join(_BY_NAME)}) or a module with nll(outputs, y), "
            f"got {likelihood!r}."
        )
    return likelihood
