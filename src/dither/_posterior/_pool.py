"""Draws from a posterior's chains and runs the model on them. `Posterior` builds its interface on this."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dither import _checks
from dither._kernels import derive_key
from dither._model import (
    LIKELIHOOD,
    MODEL,
    Arguments,
    Batches,
    Network,
    Values,
    joined,
    unprefixed,
    with_row_axis,
    without_targets,
)
from dither._posterior import _settling
from dither._posterior._distributions import WeightDistribution, unwrapped
from dither._posterior._pruning import Compact, compact, has_steady_matrix
from dither._prediction import is_tracked, outside_transforms, plain
from dither.errors import InputError

DEFAULT_DRAWS = 32
HowMany = int | Literal["auto"] | None
_PREDICTION_STREAM = 1


class Pool:
    """The chains count equally, however many draws each has."""

    def __init__(
        self, network: Network, likelihood: Any, components: list[WeightDistribution], record: dict[str, Any]
    ) -> None:
        self._network = network
        self._likelihood = likelihood
        self._components = components
        # Plain data that is saved with the posterior: "settings", and what `fit` adds.
        self._record = record
        self._gives_logits = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compact"}

    @property
    def _stored_draws(self) -> int | None:
        sizes = [component.size for component in self._components]
        return None if None in sizes else sum(size or 0 for size in sizes)

    def _allot(self, draws: HowMany) -> list[tuple[WeightDistribution, int]]:
        """Shares the draws among the chains, as evenly as their sizes allow."""
        if isinstance(draws, str) and draws == "auto":
            draws = self._record["settings"].get("draws", DEFAULT_DRAWS)
        wanted = (self._stored_draws or DEFAULT_DRAWS) if draws is None else _checks.count("draws", draws)
        counts = [0] * len(self._components)
        smallest_first = sorted(range(len(counts)), key=lambda index: self._components[index].size or wanted)
        for done, index in enumerate(smallest_first):
            fair = -((sum(counts) - wanted) // (len(counts) - done))
            counts[index] = min(fair, self._components[index].size or fair)
        return [
            (component, count) for component, count in zip(self._components, counts, strict=True) if count
        ]

    def _draws(self, draws: HowMany, seed: int, *, kept_only: bool = False) -> Iterator[Values]:
        if isinstance(seed, bool) or not hasattr(seed, "__index__"):
            raise InputError(f"seed must be a whole number, got {seed!r}.")
        for chain, (component, count) in enumerate(self._allot(draws)):
            source = unwrapped(component)[0] if kept_only else component
            yield from source.sample(count, derive_key(int(seed), chain, _PREDICTION_STREAM))

    @outside_transforms()
    def _likelihoods(self, component: WeightDistribution, count: int) -> list[Any]:
        """The likelihood that goes with each draw."""
        if component.size is None or not unprefixed(LIKELIHOOD, next(component.sample(1, 0))):
            return [self._likelihood_with(unprefixed(LIKELIHOOD, component.fixed))] * count
        return [
            self._likelihood_with(unprefixed(LIKELIHOOD, values)) for values in component.sample(count, 0)
        ]

    @outside_transforms()
    def _likelihood_with(self, values: Values) -> Any:
        likelihood = copy.deepcopy(self._likelihood)
        if isinstance(likelihood, nn.Module):
            for name, tensor in (*likelihood.named_parameters(), *likelihood.named_buffers()):
                tensor.data = values.get(name, tensor.data).clone()
            likelihood.eval().requires_grad_(False)
        return likelihood

    def _moments(self, name: str) -> tuple[Tensor, Tensor]:
        means, variances = (
            torch.stack(part)
            for part in zip(*(chain.moments(name) for chain in self._components), strict=True)
        )
        mean = means.mean(0)
        return mean, (variances + (means - mean) ** 2).mean(0)

    @functools.cached_property
    @outside_transforms()
    def _summary(self) -> tuple[Values, Values]:
        mean, std = {}, {}
        for name, like in self._network.module.named_parameters():
            if MODEL + name in self._network.trained:
                first, variance = self._moments(MODEL + name)
                mean[name], std[name] = first.to(like), variance.sqrt().to(like)
        return mean, std

    def _outputs(self, x: Arguments | Batches, draws: HowMany, seed: int, batch_size: int | None) -> Tensor:
        """Outputs that the likelihood is to read."""
        outputs, example = self._run(x, draws, seed, batch_size)
        self._settle(example, outputs)
        return outputs

    def _settle(self, x: Arguments, outputs: Tensor) -> None:
        """After an ordinary loop, the first prediction is where the likelihood first meets the model."""
        likelihood, network = self._likelihood, self._network
        checks_logits = _settling.takes_logits(likelihood) and not self._gives_logits and outputs.numel()
        x = without_targets(x, network.module)._map(plain, lambda value: isinstance(value, Tensor))
        with network._lock, outside_transforms():
            if checks_logits:
                if _settling.within_unit_range(plain(outputs)[0]):
                    _settling.check_logits(likelihood, network.module, x)
                self._gives_logits = True
            if _settling.needs_axis(likelihood, outputs.ndim - 1) and likelihood._found_dim is None:
                trained = [name.removeprefix(MODEL) for name in network.trained]
                _settling.find_axis(likelihood, network.module, trained, x)

    def _run(
        self, x: Arguments | Batches, draws: HowMany, seed: int, batch_size: int | None
    ) -> tuple[Tensor, Arguments]:
        """The outputs, and some of the inputs."""
        batches = iter([x] if isinstance(x, Arguments) else x)
        if (first := next(batches, None)) is None:
            raise InputError("x has no rows.")
        batches = itertools.chain([first], batches)
        if any(map(is_tracked, first.tensors().values())):
            return self._run_tracked(list(batches), draws, seed, batch_size), first
        with outside_transforms():
            network, drawn = self._runnable(first, draws, seed)
            if not isinstance(x, Arguments):
                return network.run(drawn, batches, batch_size), first
            if not (network is self._network or has_steady_matrix(self._components[0], self._network)):
                drawn = iter(drawn)  # or the stack's indices would pass for a frozen part, and worth sharing
            if self._is_all_random:
                drawn = iter(drawn)  # spares the network a look at the draws for something to share
            return network.run(drawn, x, batch_size), x

    def _run_tracked(
        self, batches: list[Arguments], draws: HowMany, seed: int, batch_size: int | None
    ) -> Tensor:
        """Plain passes, for autograd to follow. It keeps every row's activations, so nothing is split."""
        network, drawn, outputs = self._network, self._draws(draws, seed), []
        lasting = unwrapped(self._components[0])[0].fixed
        batches = [without_targets(batch, network.module).to(network.like) for batch in batches]
        for _ in range(sum(count for _, count in self._allot(draws))):
            with outside_transforms():
                module = network.holding(next(drawn), lasting)
            parts = [with_row_axis(one.copy().call(module), one.rows, batch_size)[None] for one in batches]
            outputs.append(joined(parts, [batch.rows for batch in batches]))
        return torch.cat(outputs)

    @functools.cached_property
    def _is_all_random(self) -> bool:
        fixed = unwrapped(self._components[0])[0].fixed
        return not self._network.frozen and not any(name.startswith(MODEL) for name in fixed)

    def _runnable(
        self, x: Arguments, draws: HowMany, seed: int, *, sparse: bool = True
    ) -> tuple[Network, Iterable[Values]]:
        """The network that gives the outputs fastest, and its draws. Without `sparse` it is plain torch."""
        small = None
        if not x.named and [isinstance(v, Tensor) for v in x.positional] == [True]:
            small = self._compact if sparse else self._compacted(sparse=False)
        if small is None or not small.serves(x.positional[0], lambda: self._draws(2, 0, kept_only=True)):
            return self._network, _Replay(lambda: self._draws(draws, seed))
        self._network._check_frozen()
        return small.network, _Replay(lambda: map(small.renamed, self._draws(draws, seed, kept_only=True)))

    def _compacted(self, *, sparse: bool) -> Compact | None:
        kept = unwrapped(self._components[0])[1]
        return compact(self._network, kept, sparse=sparse) if kept else None

    @functools.cached_property
    def _compact(self) -> Compact | None:
        return self._compacted(sparse=True)


class _Replay:
    """Gives the same draws each time that it is iterated."""

    def __init__(self, draws: Callable[[], Iterator[Values]]) -> None:
        self._draws = draws

    def __iter__(self) -> Iterator[Values]:
        return self._draws()
