"""The network behind the estimators, and its likelihood. docs/tables.md lists the defaults."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dither import _random, _warning, likelihoods
from dither.posterior._posterior import Posterior
from dither.tables._effort import run_settings
from dither.training._fit import fit

REGRESSION_LIKELIHOODS = (
    "auto",
    "heteroscedastic_t",
    "heteroscedastic",
    "gaussian",
    "student_t",
    "negative_binomial",
)
METHODS = ("sghmc", "sgld", "bbb", "map")

_ACTIVATIONS: dict[str, type[nn.Module]] = {"tanh": nn.Tanh, "silu": nn.SiLU}
_WIDTHS = (2000, 16), (30_000, 32), (math.inf, 48)  # up to so many rows, three layers of so many units
_WIDEST_FOR_OUTPUTS = 64
_LEAST_NOISE = 1e-3
_MOST_GRADES, _ROWS_A_GRADE = 20, 5


def make_network(widths: Sequence[int], activations: Sequence[str]) -> nn.Sequential:
    layers = [nn.Linear(*pair, dtype=torch.float32, device="cpu") for pair in itertools.pairwise(widths)]
    between = [_ACTIVATIONS[name]() for name in activations]
    return nn.Sequential(*itertools.chain(*zip(layers[:-1], between, strict=True)), layers[-1])


def describe_network(network: nn.Module) -> dict[str, Any]:
    """Plain data, for `make_network(**description)`."""
    layers = [part for part in network.children() if isinstance(part, nn.Linear)]
    return {
        "widths": [layers[0].in_features, *(layer.out_features for layer in layers)],
        "activations": [type(part).__name__.lower() for part in network.children() if part not in layers],
    }


def train(
    x: Tensor,
    y: Tensor,
    *,
    likelihood: str,
    classes: int = 0,
    method: str = "sghmc",
    hidden: Sequence[int] | None = None,
    chains: int | None = None,
    effort: float = 1.0,
    seed: int,
    progress: bool = False,
) -> Posterior:
    """`x` has the features. `y` has class numbers, or a column for each target: standardised, or counts."""
    rows, inputs = x.shape
    noise = _likelihood(likelihood, y)
    varying = isinstance(noise, likelihoods.Heteroscedastic | likelihoods.HeteroscedasticT)
    outputs = classes or y.shape[1] * (2 if varying else 1)
    if hidden is None:
        width = next(width for most, width in _WIDTHS if rows <= most)
        hidden = [max(width, min(outputs, _WIDEST_FOR_OUTPUTS))] * 3
    # Bounded units overfit less. An unbounded last layer reaches a skewed target's large values, which
    # would otherwise be written off as noise.
    activations = ["tanh"] * (len(hidden) - 1) + ["silu"] * bool(hidden)
    with _random.DrawingFrom(_random.generator(seed)):
        network = make_network([inputs, *hidden, outputs], activations)
    with _warning.silenced():
        if likelihood == "negative_binomial":
            network.get_parameter(f"{len(network) - 1}.bias").data = (y.mean(0) + 1 / rows).log()
        run = run_settings(method, rows, network, chains, effort, logits=bool(classes))
        return fit(network, (x, y), likelihood=noise, method=method, seed=seed, progress=progress, **run)


def _likelihood(name: str, y: Tensor) -> Any:
    if name not in ("auto", "heteroscedastic_t", "heteroscedastic"):
        return name
    floor = min(_least_noise(column) for column in y.T)
    if name == "heteroscedastic":
        return likelihoods.Heteroscedastic(floor)
    return likelihoods.HeteroscedasticT(min_scale=floor)


def _least_noise(target: Tensor) -> float:
    """For a rating, the level at which the density stands for a probability of 1.

    Below it the noise would collapse onto the common grades, and score absurdly well.
    """
    grades = target.unique()
    if not 1 < len(grades) <= min(_MOST_GRADES, len(target) / _ROWS_A_GRADE):
        return _LEAST_NOISE
    return max(float(grades.diff().min()) / math.sqrt(2 * math.pi), _LEAST_NOISE)
