"""Fills in what the caller of `fit` left out. docs/fit.md lists the defaults."""

import inspect
import math
from dataclasses import dataclass
from typing import Any

from dither import _checks
from dither.errors import InputError
from dither.optim._base import PosteriorOptimizer
from dither.optim._bayes_by_backprop import BayesByBackprop
from dither.optim._draw_store import default_max_draws
from dither.optim._map import MAP
from dither.optim._sghmc import SGHMC
from dither.optim._sgld import SGLD
from dither.schedules import Cosine
from dither.training._data import Source

METHODS: dict[str, type[PosteriorOptimizer]] = {
    "bbb": BayesByBackprop,
    "sgld": SGLD,
    "sghmc": SGHMC,
    "map": MAP,
}

_BATCH_SIZE = 128
_FEWEST_STEPS, _FEWEST_EPOCHS = 4000, 20
_SMALL_MODEL = 50_000


@dataclass(frozen=True)
class Plan:
    method: str
    epochs: int
    batch_size: int
    batches: int  # steps in an epoch
    chains: int
    draws_per_step: int
    options: dict[str, Any]  # the optimizer's keywords

    @property
    def steps(self) -> int:
        return self.epochs * self.batches


def make_plan(
    method: str,
    source: Source,
    weights: int,
    *,
    epochs: int | None,
    batch_size: int | None,
    chains: int | None,
    options: dict[str, Any],
) -> Plan:
    options = dict(options)
    draws_per_step = (
        _checks.count("draws_per_step", options.pop("draws_per_step", 1)) if method == "bbb" else 1
    )
    _check_keywords(method, options)
    options.setdefault("num_data", source.rows)
    if source.own_batch_size is not None and batch_size not in (None, source.own_batch_size):
        raise InputError(
            f"batch_size={batch_size} clashes with the DataLoader's own, {source.own_batch_size}."
        )
    batch_size = _checks.count("batch_size", _or(batch_size, source.own_batch_size or _BATCH_SIZE))
    batches = source.num_batches(batch_size)
    steps = max(_FEWEST_STEPS, 2 * _checks.count("burn_in", options.get("burn_in", 0), at_least=0))
    epochs = _checks.count("epochs", _or(epochs, max(_FEWEST_EPOCHS, math.ceil(steps / batches))))
    if method in ("bbb", "map"):
        if options.get("lr") is None:
            options["lr"] = Cosine(1e-2 if weights < _SMALL_MODEL else 1e-3, epochs * batches)
    else:
        _plan_draws(options, epochs * batches, weights)
    return Plan(
        method, epochs, batch_size, batches, _checks.count("chains", _or(chains, 1)), draws_per_step, options
    )


def _plan_draws(options: dict[str, Any], steps: int, weights: int) -> None:
    burn_in = options.setdefault("burn_in", steps // 3)
    max_draws = options["max_draws"] = _checks.count(
        "max_draws", _or(options.get("max_draws"), default_max_draws(4 * weights))
    )
    thin = _checks.count("thin", options.setdefault("thin", max(math.ceil((steps - burn_in) / max_draws), 1)))
    if burn_in + thin > steps:
        raise InputError(
            f"The run has {steps} steps, which leaves no draw after burn_in={burn_in} and thin={thin}. "
            "Those count steps, not epochs: lower them, or raise epochs."
        )


def _check_keywords(method: str, options: dict[str, Any]) -> None:
    known = set(inspect.signature(METHODS[method]).parameters) - {"model"}
    for name in options.keys() - known:
        hint = _checks.suggestion(
            name, [*known, "epochs", "batch_size", "chains", "validation", "checkpoint"]
        )
        raise InputError(f"fit() with method={method!r} takes no keyword {name!r}.{hint}")


def _or(given: Any, default: Any) -> Any:
    return default if given is None else given
