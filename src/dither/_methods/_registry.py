"""The methods that `fit` knows, by name."""

import inspect

from dither._methods._bayes_by_backprop import BayesByBackprop
from dither._methods._hmc import HMC
from dither._methods._ivon import IVON
from dither._methods._map import MAP
from dither._methods._sghmc import SGHMC
from dither._methods._sgld import SGLD
from dither._methods._variational_adamw import VariationalAdamW
from dither._optim import PosteriorOptimizer

METHODS: dict[str, type[PosteriorOptimizer]] = {
    kind.traits.name: kind for kind in (SGHMC, SGLD, BayesByBackprop, IVON, VariationalAdamW, MAP, HMC)
}


def minibatch_methods() -> list[str]:
    return [name for name, kind in METHODS.items() if not kind.traits.needs_loss]


def keywords_of(method: str) -> set[str]:
    """`**shared` stands for those that every optimizer takes."""
    own = list(inspect.signature(METHODS[method]).parameters.values())
    if own[-1].kind is inspect.Parameter.VAR_KEYWORD:
        own += inspect.signature(PosteriorOptimizer).parameters.values()
    return {one.name for one in own if one.kind is one.KEYWORD_ONLY}
