"""The checked settings of an agent that has a network."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from dither import _checks, priors
from dither._methods import METHODS, keywords_of, minibatch_methods
from dither._traits import Traits
from dither.errors import InputError

# The keywords that an agent passes on to a method that takes them, with their defaults here.
_METHOD_OPTIONS = {"friction": 0.1, "init_std": 0.01}


@dataclass
class Settings:
    method: str
    options: dict[str, Any]
    prior: Any
    noise_std: float | None
    temperature: float
    lr: float | None
    draws: int
    buffer_size: int
    batch_size: int
    steps: int
    train_every: int | None
    warm_up: int
    scale_contexts: bool
    compiled: bool | None

    def __post_init__(self) -> None:
        taken = keywords_of(_checks.one_of("method", self.method, minibatch_methods()))
        if self.traits.is_density and not hasattr(METHODS[self.method], "sampled"):
            raise InputError(f"An agent cannot act on the draws of method={self.method!r}.")
        defaults = {name: value for name, value in _METHOD_OPTIONS.items() if name in taken}
        for name in self.options.keys() - defaults.keys():
            hint = _checks.suggestion(name, [*defaults, *vars(self), "model", "seed"])
            raise InputError(f"An agent with method={self.method!r} takes no keyword {name!r}.{hint}")
        self.options = {
            name: _checks.number(name, value, above=0) for name, value in (defaults | self.options).items()
        }
        if self.prior is not None and type(self.prior) not in (getattr(priors, n) for n in priors.__all__):
            raise InputError(
                f"An agent's prior must come from dither.priors, so that it can be saved. Got {self.prior!r}."
            )
        for name in ("noise_std", "temperature", "lr"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, _checks.number(name, value, above=0))
        for name in ("draws", "buffer_size", "batch_size", "steps"):
            setattr(self, name, _checks.count(name, getattr(self, name)))
        if self.train_every is not None:
            self.train_every = _checks.count("train_every", self.train_every)
        self.warm_up = _checks.count("warm_up", self.warm_up, at_least=0)
        for name in ("scale_contexts", "compiled"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise InputError(f"{name} must be True, False or None, got {value!r}.")

    @property
    def traits(self) -> Traits:
        return METHODS[self.method].traits

    def as_arguments(self) -> dict[str, Any]:
        """Plain data, from which `prior_from` gets the prior back."""
        plain = {name: value for name, value in vars(self).items() if name != "options"} | self.options
        if self.prior is not None:
            fields = {field.name: getattr(self.prior, field.name) for field in dataclasses.fields(self.prior)}
            plain["prior"] = {"name": type(self.prior).__name__, "arguments": _storable(fields)}
        return plain


def prior_from(description: dict[str, Any]) -> Any:
    name = _checks.one_of("prior", description["name"], priors.__all__)
    return getattr(priors, name)(**description["arguments"])


def _storable(value: Any) -> Any:
    """NumPy's numbers and arrays become Python's and torch's."""
    if isinstance(value, dict):
        return {name: _storable(item) for name, item in value.items()}
    if isinstance(value, np.ndarray):
        return _checks.tensor("prior", value)
    return value.item() if isinstance(value, np.generic) else value
