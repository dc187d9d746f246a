"""The network behind the estimators, and how much effort goes into it."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dither import likelihoods, priors
from dither.errors import DitherWarning
from dither.posterior._posterior import Posterior
from dither.training._fit import fit

REGRESSION_LIKELIHOODS = ("auto", "heteroscedastic", "gaussian", "student_t", "negative_binomial")
METHODS = ("sghmc", "sgld", "bbb", "map")


def describe_network(network: nn.Module) -> dict[str, Any]:
    """Plain data, for `make_network(**description)`."""
    layers = [part for part in network.children() if isinstance(part, nn.Linear)]
    return {
        "widths": [layers[0].in_features, *(layer.out_features for layer in layers)],
        "activation": "relu",
    }


def make_network(widths: Sequence[int], activation: str) -> nn.Sequential:
    parts: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        parts += [nn.Linear(inputs, outputs), {"relu": nn.ReLU}[activation]()]
    return nn.Sequential(*parts[:-1])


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
    """`x` is encoded. `y` has class numbers, or a column for each target: standardised, or counts."""
    noise: Any = likelihoods.Heteroscedastic(1e-3) if likelihood == "auto" else likelihood
    outputs = classes or y.shape[1] * (2 if likelihood in ("auto", "heteroscedastic") else 1)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore", DitherWarning)
        torch.manual_seed(seed)
        return fit(
            make_network([x.shape[1], *((16,) if hidden is None else hidden), outputs], "relu"),
            (x, y),
            likelihood=noise,
            method=method,
            prior=None if method == "map" else priors.Hierarchical(per_input=True),
            epochs=max(int(400 * effort), 60),
            batch_size=len(y),
            chains=chains or 2,
            seed=seed,
            progress=progress,
        )
