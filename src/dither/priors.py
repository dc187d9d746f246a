"""Priors over weights. Each treats the weights as independent.

A prior is centred on zero unless `center` says otherwise: `"current"` for the module's weights when the
optimizer is built, a number, or a dict from parameter names to tensors, such as a `state_dict()`.

A `torch.distributions` object, or a function from a weight tensor to its log-density, also serves as a
prior. Its gradient then comes from autograd, which is slower.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

import torch
from torch import Tensor

from dither import _checks
from dither.errors import InputError

__all__ = ["Flat", "Hierarchical", "Laplace", "Normal", "ScaleMixture"]

_Center = Literal["current"] | float | Mapping[str, Tensor] | None
# Beyond this range a precision, or its product with a weight, overflows a float32.
_SCALES = {"at_least": 1e-12, "at_most": 1e12}


@dataclass(frozen=True, repr=False, eq=False)
class _Centered:
    center: _Center = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if isinstance(self.center, str):
            _checks.one_of("center", self.center, ["current"])
        elif self.center is not None and not isinstance(self.center, Mapping):
            _checks.number("center", self.center)

    def __repr__(self) -> str:
        shown = []
        for entry in sorted(fields(self), key=lambda entry: bool(entry.kw_only)):
            value = getattr(self, entry.name)
            if value is not None and value is not False:
                shown.append(f"{entry.name}={'{...}' if isinstance(value, Mapping) else repr(value)}")
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True, repr=False, eq=False)
class Normal(_Centered):
    """Under MAP this is an L2 penalty. `std` is a number, or a dict with a tensor for each parameter."""

    std: float | Mapping[str, Tensor] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.std, Mapping):
            _checks.number("std", self.std, above=0, **_SCALES)

    def log_prob(self, offset: Tensor) -> Tensor:
        """The log-density of each weight, given its distance from the centre."""
        if isinstance(self.std, Mapping):
            raise InputError("This prior has a std for each parameter, so it has no single density.")
        return _normal_log_prob(offset, self.std)


@dataclass(frozen=True, repr=False, eq=False)
class Laplace(_Centered):
    """Under MAP this is an L1 penalty."""

    scale: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.number("scale", self.scale, above=0, **_SCALES)

    def log_prob(self, offset: Tensor) -> Tensor:
        """The log-density of each weight, given its distance from the centre."""
        return -offset.abs() / self.scale - math.log(2 * self.scale)


@dataclass(frozen=True, repr=False, eq=False)
class ScaleMixture(_Centered):
    """`pi`·N(0, wide_std²) + (1 - `pi`)·N(0, narrow_std²), the prior of Blundell et al. (2015)."""

    pi: float = 0.5
    wide_std: float = 1.0
    narrow_std: float = math.exp(-6)

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.number("pi", self.pi, above=0, below=1)
        _checks.number("wide_std", self.wide_std, above=0, **_SCALES)
        _checks.number("narrow_std", self.narrow_std, above=0, **_SCALES)
        if self.narrow_std > self.wide_std:
            raise InputError(
                f"narrow_std ({self.narrow_std:g}) must not exceed wide_std ({self.wide_std:g})."
            )

    def log_prob(self, offset: Tensor) -> Tensor:
        """The log-density of each weight, given its distance from the centre."""
        return torch.logaddexp(
            math.log(self.pi) + _normal_log_prob(offset, self.wide_std),
            math.log1p(-self.pi) + _normal_log_prob(offset, self.narrow_std),
        )


@dataclass(frozen=True, repr=False, eq=False)
class Hierarchical(_Centered):
    """A normal prior whose standard deviation is learned from the data, one for each tensor.

    Samplers draw it by Gibbs steps, and Bayes by Backprop fits it by empirical Bayes. It is not for MAP,
    whose joint mode has every weight at the centre.

    Args:
        scale: A guess. Each standard deviation is half-Cauchy with this median, so a poor one costs little.
        per_input: Give each input feature its own standard deviation, in the model's first weight matrix
            or in the one named.
        init_std: Where the standard deviations start. By default at `scale` or 1, whichever is larger.
            A sampler keeps them from falling below a given one until the chain is warm, which takes at least
            the first half of burn-in.
    """

    scale: float = 1.0
    per_input: bool | str = field(default=False, kw_only=True)
    init_std: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.number("scale", self.scale, above=0, **_SCALES)
        if self.init_std is not None:
            _checks.number("init_std", self.init_std, above=0, **_SCALES)


@dataclass(frozen=True)
class Flat:
    """No prior. Under MAP this is maximum likelihood."""

    def log_prob(self, offset: Tensor) -> Tensor:
        """Zero for each weight."""
        return torch.zeros_like(offset)


def _normal_log_prob(offset: Tensor, std: float) -> Tensor:
    return -0.5 * (offset / std) ** 2 - math.log(std * math.sqrt(2 * math.pi))


_Prior = _Centered | Flat | torch.distributions.Distribution | Callable[[Tensor], Any]
