"""Which prior should be the default, and how much a wrong guess costs: `python -m benchmarks.priors`.

Each figure is a validation log-likelihood a row, in nats (higher is better), from chains of 4,000
steps. The validation rows are carved from the training rows, and regression targets are standardised.
"""

import argparse
import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import dither
from benchmarks import data
from dither import priors

STEPS = 4000


def network(split: data.Split, widths: list[int], *, normalised: bool = False) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in zip([split.x.shape[1], *widths], widths, strict=False):
        layers += [nn.Linear(before, after), *([nn.LayerNorm(after)] if normalised else []), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], split.outputs))


def by_fan_in(model: nn.Module) -> priors.Normal:
    named = model.named_parameters()
    return priors.Normal(
        {name: torch.tensor(math.sqrt(2 / w.shape[1]) if w.ndim > 1 else 1.0) for name, w in named}
    )


CANDIDATES: dict[str, Callable[[nn.Module], Any]] = {
    "Normal(1)": lambda model: priors.Normal(1.0),
    "by fan-in": by_fan_in,
    "Hierarchical": lambda model: priors.Hierarchical(),
}


def fitted(
    model: nn.Module, split: data.Split, method: str, prior: Any, steps: int, chains: int = 1, seed: int = 0
) -> dither.Posterior:
    batch_size = len(split.y) if method == "sghmc" and len(split.y) < 1000 else 128
    epochs = steps // math.ceil(len(split.y) / batch_size)
    options = {"epochs": epochs, "batch_size": batch_size, "chains": chains, "seed": seed, "progress": False}
    return dither.fit(
        model, (split.x, split.y), likelihood=split.likelihood, method=method, prior=prior, **options
    )


def score(posterior: dither.Posterior, split: data.Split) -> float:
    return -dither.metrics.nll(posterior.predict(split.held_out_x, 200), split.held_out_y)


def cases(name: str) -> dict[str, tuple[nn.Module, data.Split]]:
    split = data.load(name).for_choosing()
    torch.manual_seed(0)
    if name == "mnist":
        return {"100": (network(split, [100]), split)}
    pretrained = network(split, [50])
    earlier, later = (
        split._replace(x=split.x[100:], y=split.y[100:]),
        split._replace(x=split.x[:100], y=split.y[:100]),
    )
    pretrained.load_state_dict(fitted(pretrained, earlier, "map", priors.Normal(1.0), STEPS).mean)
    return {
        "50": (network(split, [50]), split),
        "400": (network(split, [400]), split),
        "50-50, LayerNorm": (network(split, [50, 50], normalised=True), split),
        "pretrained, 100 rows": (pretrained, later),
    }


def choose(names: list[str], methods: list[str]) -> None:
    print(f"{'':40}" + "".join(f"{label:>14}" for label in CANDIDATES))
    for name in names:
        for case, (model, split) in cases(name).items():
            for method in methods:
                builders = [
                    build for label, build in CANDIDATES.items() if (method, label) != ("map", "Hierarchical")
                ]
                scores = [
                    score(fitted(model, split, method, build(model), STEPS), split) for build in builders
                ]
                print(
                    f"{name:10}{case:22}{method:8}" + "".join(f"{value:14.3f}" for value in scores),
                    flush=True,
                )


def sensitivity(names: list[str], methods: list[str], kinds: list[str], chains: int) -> None:
    """The last column repeats the second with another seed, to show how much is luck."""
    runs = {"0.01": (0.01, 0), "1": (1.0, 0), "100": (100.0, 0), "1 again": (1.0, 1)}
    print(f"{'scale':32}" + "".join(f"{label:>10}" for label in runs))
    for name in names:
        split = data.load(name).for_choosing()
        torch.manual_seed(0)
        model = network(split, [50])
        for method, kind in itertools.product(methods, kinds):
            fits = (
                fitted(model, split, method, getattr(priors, kind)(scale), STEPS, chains, seed)
                for scale, seed in runs.values()
            )
            scores = "".join(f"{score(posterior, split):10.3f}" for posterior in fits)
            print(f"{name:10}{method:8}{kind:14}{scores}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", choices=["default", "sensitivity"])
    parser.add_argument("--data", nargs="+", default=["digits", "concrete"])
    parser.add_argument("--methods", nargs="+")
    parser.add_argument("--priors", nargs="+", default=["Hierarchical", "Normal"], help="for sensitivity")
    parser.add_argument("--chains", type=int, default=4, help="for sensitivity")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", dither.errors.DitherWarning)
    if arguments.question == "default":
        choose(arguments.data, arguments.methods or ["sghmc", "bbb", "map"])
    else:
        sensitivity(arguments.data, arguments.methods or ["sghmc", "bbb"], arguments.priors, arguments.chains)


if __name__ == "__main__":
    main()
