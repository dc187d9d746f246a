"""The likelihoods by name."""

from typing import Any

from dither import _checks
from dither.errors import InputError
from dither.likelihoods._base import Likelihood
from dither.likelihoods._labels import Bernoulli, Categorical
from dither.likelihoods._mixture import _LogisticMixture
from dither.likelihoods._one_spread import Gaussian, NegativeBinomial, StudentT, _ExposedCounts
from dither.likelihoods._predicted_spread import Heteroscedastic, HeteroscedasticT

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
    "exposed_counts": _ExposedCounts,
}


def _resolve(likelihood: Any) -> Any:
    """The object for a name, or the object itself once it is known to be a likelihood."""
    if isinstance(likelihood, str):
        return _BY_NAME[_checks.one_of("likelihood", likelihood, _BY_NAME)]()
    if isinstance(likelihood, type):
        raise InputError(f"likelihood is the class {likelihood.__name__}; pass {likelihood.__name__}().")
    if not callable(getattr(likelihood, "nll", None)):
        raise InputError(
            f"likelihood must be a name ({', '.join(_BY_NAME)}) or a module with nll(outputs, y), "
            f"got {likelihood!r}."
        )
    return likelihood
