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
    from dither._estimators import BayesianClassifier, BayesianRegressor
    from dither._laplace import laplace
    from dither._methods import IVON, MAP, SGHMC, SGLD, BayesByBackprop, VariationalAdamW
    from dither._posterior import Posterior
    from dither._prediction import Classification, Regression
    from dither._training import fit
    from dither.bandits import ThompsonAgent
    from dither.loading import load

__all__ = [
    "IVON",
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
    "VariationalAdamW",
    "bandits",
    "diagnostics",
    "errors",
    "fit",
    "integrations",
    "laplace",
    "likelihoods",
    "load",
    "metrics",
    "plots",
    "priors",
    "schedules",
]

_HOMES = {
    "IVON": "_methods",
    "MAP": "_methods",
    "SGHMC": "_methods",
    "SGLD": "_methods",
    "BayesByBackprop": "_methods",
    "VariationalAdamW": "_methods",
    "BayesianClassifier": "_estimators",
    "BayesianRegressor": "_estimators",
    "Classification": "_prediction",
    "Posterior": "_posterior",
    "Regression": "_prediction",
    "ThompsonAgent": "bandits",
    "fit": "_training",
    "laplace": "_laplace",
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
