"""Random numbers that leave torch's global generator, which all threads share, alone."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator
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


class _Own(threading.local):
    generator: torch.Generator | None = None


_own = _Own()


def current() -> torch.Generator:
    """What dither seeds and draws on: this thread's own generator if it has one, or else the global one."""
    return _own.generator or torch.default_generator


def is_private() -> bool:
    return _own.generator is not None


@contextlib.contextmanager
def private() -> Iterator[None]:
    """Gives this thread a generator of its own. Under one seed it gives the global one's numbers."""
    with _using(torch.Generator()):
        yield


@contextlib.contextmanager
def borrowing(devices: Collection[torch.device]) -> Iterator[None]:
    """Uses the global generators, of the CPU and of these GPUs, and then puts their state back."""
    with _using(None), rewinding(devices):
        yield


@contextlib.contextmanager
def _using(own: torch.Generator | None) -> Iterator[None]:
    before, _own.generator = _own.generator, own
    try:
        yield
    finally:
        _own.generator = before


@contextlib.contextmanager
def rewinding(devices: Collection[torch.device] = ()) -> Iterator[None]:
    """As `torch.random.fork_rng`, for the current generator."""
    if not is_private():
        with torch.random.fork_rng(devices=devices):
            yield
        return
    state = current().get_state()
    try:
        yield
    finally:
        current().set_state(state)


def lending() -> contextlib.AbstractContextManager[Any]:
    """Has code that takes no generator draw on the current one."""
    return DrawingFrom(current()) if is_private() else contextlib.nullcontext()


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
