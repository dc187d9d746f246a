"""Random numbers that leave torch's global generator, which all threads share, alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# What torch's distributions and layers draw with. Each takes `generator=`.
_DRAWS = {
    getattr(owner, name)
    for owner, names in (
        (torch, "rand randn randint randperm normal bernoulli multinomial poisson binomial"),
        (torch, "rand_like randn_like randint_like _standard_gamma _sample_dirichlet"),
        (Tensor, "uniform_ normal_ bernoulli_ exponential_ cauchy_ geometric_ log_normal_ random_"),
        (Tensor, "bernoulli multinomial"),
        (nn.init, "uniform_ normal_ kaiming_uniform_"),
    )
    for name in names.split()
}


def generator(seed: int, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(seed % 2**64)


class DrawingFrom(TorchFunctionMode):
    """Hands a generator to code that takes none, such as a distribution's `sample` or a new layer.

    It holds for this thread alone, and slows every torch call, so it is for short stretches.
    """

    def __init__(self, source: torch.Generator) -> None:
        super().__init__()
        self._source = source

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DRAWS and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self._source}
        return func(*args, **kwargs)
