"""Bayesian neural networks for PyTorch, at the price of ordinary training.

The names in `__all__` are the public interface. They load on first use, so the import is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dither import (
        bandits,
        diagnostics,
        errors,
        integrations,
        likelihoods,
        metrics,
        plots,
        priors,
        schedules,
    )
    from dither.bandits import ThompsonAgent
    from dither.loading import load
    from dither.optim._bayes_by_backprop import BayesByBackprop
    from dither.optim._map import MAP
    from dither.optim._sghmc import SGHMC
    from dither.optim._sgld import SGLD
    from dither.posterior._posterior import Posterior
    from dither.posterior._prediction import Classification, Regression
    from dither.tables._classifier import BayesianClassifier
    from dither.tables._regressor import BayesianRegressor
    from dither.training._fit import fit

__all__ = [
    "MAP",
    "SGHMC",
    "SGLD",
    "BayesByBackprop",
    "BayesianClassifier",
    "BayesianRegressor",
    "Classification",
    "Posterior",
    "Regression",
    "ThompsonAgent",
    "bandits",
    "diagnostics",
    "errors",
    "fit",
    "integrations",
    "likelihoods",
    "load",
    "metrics",
    "plots",
    "priors",
    "schedules",
]

_HOMES = {
    "MAP": "optim._map",
    "SGHMC": "optim._sghmc",
    "SGLD": "optim._sgld",
    "BayesByBackprop": "optim._bayes_by_backprop",
    "BayesianClassifier": "tables._classifier",
    "BayesianRegressor": "tables._regressor",
    "Classification": "posterior._prediction",
    "Posterior": "posterior._posterior",
    "Regression": "posterior._prediction",
    "ThompsonAgent": "bandits",
    "fit": "training._fit",
    "load": "loading",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("dither")
    if name in _HOMES:
        return getattr(import_module(f"dither.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"dither.{name}")
    raise AttributeError(f"module 'dither' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
