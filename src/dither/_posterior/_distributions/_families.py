"""The shape of the noise ε in w = μ + σ·ε. It always has zero mean and unit variance."""

import math
from typing import Any

import torch
from torch import Tensor, distributions

from dither import _checks, _random, _updates
from dither._kernels import derive_key
from dither.errors import InputError

_FUSED = {
    "normal": (_updates.NORMAL, 0.5 * math.log(2 * math.pi * math.e)),
    "laplace": (_updates.LAPLACE, 1 + 0.5 * math.log(2)),
}
_ENTROPY_SAMPLES = 100_000


class Family:
    def __init__(self, source: str | distributions.Distribution) -> None:
        self.source = source
        if not isinstance(source, distributions.Distribution):
            _checks.one_of("family (unless it is a torch distribution)", source, _FUSED)
            return
        try:
            self._shift, self._scale = float(source.mean), float(source.stddev)
        except (NotImplementedError, RuntimeError, ValueError):
            self._shift = self._scale = math.nan
        if not (math.isfinite(self._shift) and 0 < self._scale < math.inf):
            raise InputError(f"family must be a scalar distribution with a finite variance, got {source!r}.")

    def noise(self, like: Tensor, key: int, tensor: int, tick: int) -> _updates.Noise:
        if isinstance(self.source, str):
            return _updates.Noise(_FUSED[self.source][0], key, tensor, tick)
        values = (
            _sample(self.source, like.numel(), derive_key(key, tensor, tick)) - self._shift
        ) / self._scale
        return _updates.Noise(
            _updates.GIVEN, key, tensor, tick, torch.empty_like(like).copy_(values.reshape(like.shape))
        )

    def entropy(self) -> float:
        if isinstance(self.source, str):
            return _FUSED[self.source][1]
        try:
            entropy = float(self.source.entropy())
        except NotImplementedError:
            entropy = -float(self.source.log_prob(_sample(self.source, _ENTROPY_SAMPLES, 0)).mean())
        return entropy - math.log(self._scale)

    def describe(self) -> Any:
        """For a file: a name, torch's class and its arguments, or None for a class of the user's."""
        if isinstance(self.source, str):
            return self.source
        kind = type(self.source)
        try:
            arguments = {name: float(getattr(self.source, name)) for name in self.source.arg_constraints}
            description = {"class": kind.__name__, "arguments": arguments}
            return description if type(Family.from_description(description).source) is kind else None
        except (AttributeError, KeyError, TypeError, ValueError, RuntimeError):
            return None

    @classmethod
    def from_description(cls, description: Any) -> "Family":
        if isinstance(description, str):
            return cls(description)
        kind = vars(distributions)[description["class"]]
        if not (isinstance(kind, type) and issubclass(kind, distributions.Distribution)):
            raise KeyError(description["class"])
        arguments: dict[str, Any] = {name: float(value) for name, value in description["arguments"].items()}
        return cls(kind(**arguments))


def _sample(source: distributions.Distribution, count: int, seed: int) -> Tensor:
    with _random.DrawingFrom(_random.generator(seed, source.mean.device)):
        return source.sample((count,))
