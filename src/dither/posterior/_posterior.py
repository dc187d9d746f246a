"""The one object that every method ends in."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dither import _checks, priors
from dither.diagnostics import Diagnosis
from dither.diagnostics._verdict import judge
from dither.errors import InputError, StateError
from dither.kernels._noise import derive_key
from dither.posterior import _archive, _file
from dither.posterior._arguments import Arguments
from dither.posterior._arviz import to_datatree
from dither.posterior._assessment import as_batch, assess
from dither.posterior._components import Component, Values
from dither.posterior._network import LIKELIHOOD, MODEL, Network, unprefixed
from dither.posterior._prediction import predict

_DEFAULT_DRAWS = 32
_PREDICTION_STREAM = 1


class Posterior:
    """A snapshot of a distribution over a module's weights. Later training does not change it.

    Get one from `optimizer.posterior()`, `dither.fit` or `dither.load`. Wherever a method takes `draws`,
    stored draws are picked evenly from the run, at most as many as there are; None takes them all.
    """

    def __init__(
        self, network: Network, likelihood: Any, components: list[Component], record: dict[str, Any]
    ) -> None:
        self._network = network
        self._likelihood = likelihood
        self._components = components
        # Plain data that is saved with the posterior: "settings", and what `fit` adds.
        self._record = record

    @property
    def settings(self) -> dict[str, Any]:
        """How it was fitted: the method, `num_data`, the prior, the temperature or KL weight."""
        return copy.deepcopy(self._record["settings"])

    @property
    def history(self) -> list[dict[str, float]]:
        """What `fit` measured as it went: `chain`, `epoch`, `step`, `nll`, `kl`, `validation_nll`."""
        return copy.deepcopy(self._record.get("history", []))

    @property
    def num_draws(self) -> int | None:
        """The number of stored draws: 1 for a point, None for a mean-field posterior."""
        sizes = [component.size for component in self._components]
        return None if None in sizes else sum(size or 0 for size in sizes)

    @property
    def mean(self) -> Values:
        """The mean of each trained parameter, by name."""
        return {name: value.clone() for name, value in self._summary[0].items()}

    @property
    def std(self) -> Values:
        """The standard deviation of each trained parameter, by name."""
        return {name: value.clone() for name, value in self._summary[1].items()}

    @property
    def likelihood(self) -> Any:
        """A copy of the likelihood, with its parameters at their posterior mean."""
        values = unprefixed(LIKELIHOOD, next(self._draws(1, 0)))
        means = {name: self._moments(LIKELIHOOD + name)[0].to(value) for name, value in values.items()}
        return self._likelihood_with(means)

    def sample(self, draws: int | None = _DEFAULT_DRAWS, *, seed: int = 0) -> Values:
        """The weights of each draw on a leading axis, by name. `outputs` uses the same ones."""
        drawn = [
            {name: values[name].clone() for name in self._network.trained}
            for values in self._draws(draws, seed)
        ]
        return unprefixed(MODEL, {name: torch.stack([one[name] for one in drawn]) for name in drawn[0]})

    def draw_weights(self, draws: int | None = _DEFAULT_DRAWS) -> Tensor:
        """Each draw's share of an average: equal within a chain, unless its step size changed."""
        chains = [component.shares(count) for component, count in self._allot(draws)]
        return torch.cat(chains) / len(chains)

    def outputs(
        self, x: Any, draws: int | None = _DEFAULT_DRAWS, *, seed: int = 0, batch_size: int | None = 1024
    ) -> Tensor:
        """The model's raw outputs, with the draws on a leading axis.

        `x` is a tensor, or a tuple or dict of forward arguments. The model runs in eval mode on
        `batch_size` rows at a time, or with None on `x` as it is.
        """
        if batch_size is not None:
            batch_size = _checks.count("batch_size", batch_size)
        return self._network.run(self._draws(draws, seed), Arguments.of(x).checked(), batch_size)

    def predict(
        self, x: Any, draws: int | None = _DEFAULT_DRAWS, *, seed: int = 0, batch_size: int | None = 1024
    ) -> Any:
        """The predictive distribution of each row, with its aleatoric and epistemic parts.

        Classification has `probs`, `label`, `entropy`, `aleatoric` and `epistemic`. Regression has `mean`,
        `std`, `aleatoric_std`, `epistemic_std`, `quantile(q)` and `interval(level)`. Both have `log_prob(y)`.
        """
        if self._likelihood is None:
            raise StateError(
                'predict() needs a likelihood: take the posterior with posterior(likelihood="categorical"), '
                "say. outputs() works without one."
            )
        return self._predict(self.outputs(x, draws, seed=seed, batch_size=batch_size), draws)

    def diagnose(self, data: Any = None, *, validation: Any = None) -> Diagnosis:
        """A printable verdict, with `.ok` and `.warnings`.

        `fit` has already measured what needs data. After your own loop, pass some training rows as `data`
        and held-out rows as `validation`, each a pair (x, y), to have those checks made too.
        """
        assessment = self._record.get("assessment", {})
        if data is not None or validation is not None:
            training = None if data is None else as_batch("data", data)
            assessment = assessment | assess(
                self, training, None if validation is None else as_batch("validation", validation)
            )
        evidence = self._record.get("evidence", [{}] * len(self._components))
        return judge(self._record["settings"], evidence, assessment, self.num_draws)

    def as_prior(self) -> priors.Normal:
        """A normal prior with each weight's posterior mean and std, for the next batch of data.

        It keeps all of a normal mean-field posterior. Of stored draws it loses the correlations.
        """
        std = {name: value for name, value in self.std.items() if value.any() or not value.numel()}
        if not any(value.numel() for value in std.values()):
            raise StateError(
                "A point estimate has no spread to make a prior from. "
                "Use priors.Normal(std, center=posterior.mean)."
            )
        return priors.Normal(std, center=self.mean)

    def to_arviz(self, x: Any = None, draws: int | None = None) -> Any:
        """An ArviZ DataTree of `draws` draws a chain: the weights, and the outputs on `x` if given."""
        sizes = [component.size for component in self._components if component.size]
        wanted = min(sizes, default=_DEFAULT_DRAWS) if draws is None else _checks.count("draws", draws)
        return to_datatree(self._network, self._components, min([wanted, *sizes]), x)

    def save(self, path: _archive.PathLike) -> None:
        """Writes one safetensors file, atomically. `dither.load(path, model)` opens it."""
        tree = _file.describe(self._network, self._likelihood, self._components)
        _archive.write(path, "posterior", tree | {"record": self._record})

    def __repr__(self) -> str:
        settings = self._record["settings"]
        weights = sum(
            self._network.module.get_parameter(name.removeprefix(MODEL)).numel()
            for name in self._network.trained
        )
        shown = [f"method={settings['method']!r}", f"weights={weights}"]
        if len(self._components) > 1:
            shown.append(f"chains={len(self._components)}")
        if self.num_draws not in (None, 1):
            shown.append(f"draws={self.num_draws}")
        shown += [
            f"{name}={settings[name]}" for name in ("temperature", "kl_weight") if settings.get(name, 1) != 1
        ]
        if self._likelihood is not None:
            shown.append(f"likelihood={type(self._likelihood).__name__}")
        return f"Posterior({', '.join(shown)})"

    def _predict(self, outputs: Tensor, draws: int | None) -> Any:
        likelihoods = [one for chain, count in self._allot(draws) for one in self._likelihoods(chain, count)]
        return predict(outputs, self.draw_weights(draws), likelihoods, self._record.get("target_shape"))

    def _allot(self, draws: int | None) -> list[tuple[Component, int]]:
        """Shares the draws among the chains, as evenly as their sizes allow."""
        stored = self.num_draws
        wanted = (stored or _DEFAULT_DRAWS) if draws is None else _checks.count("draws", draws)
        counts = [0] * len(self._components)
        smallest_first = sorted(range(len(counts)), key=lambda index: self._components[index].size or wanted)
        for done, index in enumerate(smallest_first):
            fair = -((sum(counts) - wanted) // (len(counts) - done))
            counts[index] = min(fair, self._components[index].size or fair)
        return [
            (component, count) for component, count in zip(self._components, counts, strict=True) if count
        ]

    def _draws(self, draws: int | None, seed: int) -> Iterator[Values]:
        if isinstance(seed, bool) or not hasattr(seed, "__index__"):
            raise InputError(f"seed must be a whole number, got {seed!r}.")
        for chain, (component, count) in enumerate(self._allot(draws)):
            yield from component.sample(count, derive_key(int(seed), chain, _PREDICTION_STREAM))

    def _likelihoods(self, component: Component, count: int) -> list[Any]:
        """The likelihood that goes with each draw."""
        if component.size is None or not unprefixed(LIKELIHOOD, next(component.sample(1, 0))):
            return [self._likelihood_with(unprefixed(LIKELIHOOD, component.fixed))] * count
        return [
            self._likelihood_with(unprefixed(LIKELIHOOD, values)) for values in component.sample(count, 0)
        ]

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
    def _summary(self) -> tuple[Values, Values]:
        mean, std = {}, {}
        for name, like in self._network.module.named_parameters():
            if MODEL + name in self._network.trained:
                first, variance = self._moments(MODEL + name)
                mean[name], std[name] = first.to(like), variance.sqrt().to(like)
        return mean, std
