"""Default SGHMC on a 50-unit ReLU network, against exact HMC: `python -m benchmarks.hmc_agreement`.

Two independent HMC runs are made, and their distance from each other shows what can be resolved.
Finished chains are kept in the cache folder, so the run can be stopped and started again.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

import dither
from benchmarks import data, reference_hmc

CHAINS = 8


def network(split: data.Split) -> nn.Module:
    hidden = reference_hmc.HIDDEN
    return nn.Sequential(nn.Linear(split.x.shape[1], hidden), nn.ReLU(), nn.Linear(hidden, split.outputs))


def reference(name: str, split: data.Split, chains: range, gradients: int, cache: Path) -> list[torch.Tensor]:
    """Held-out probabilities, or predictive means and standard deviations."""
    runs = []
    for chain in chains:
        path = cache / f"{name}-{gradients}-{chain}.npz"
        if not path.exists():
            arrays = split.x.numpy(), split.y.numpy(), split.held_out_x.numpy()
            outputs, noise, acceptance = reference_hmc.run_chain(*arrays, split.outputs, gradients, chain)
            np.savez(path, outputs=outputs, noise=noise, acceptance=acceptance)
        runs.append(np.load(path))
    outputs, noise = (
        torch.tensor(np.concatenate([run[key] for run in runs])) for key in ("outputs", "noise")
    )
    if split.outputs > 1:
        return [outputs.softmax(-1).mean(0)]
    return [outputs[..., 0].mean(0), (outputs[..., 0].var(0) + noise.square().mean()).sqrt()]


def summary(posterior: dither.Posterior, split: data.Split, draws: int | None) -> list[torch.Tensor]:
    prediction = posterior.predict(split.held_out_x, draws)
    return [prediction.probs] if split.outputs > 1 else [prediction.mean, prediction.std]


def distance(found: list[torch.Tensor], exact: list[torch.Tensor]) -> str:
    if len(exact) == 1:
        return f"total variation {(found[0] - exact[0]).abs().sum(1).mean() / 2:.4f}"
    ratios = found[1] / exact[1]
    return (
        f"means off by {((found[0] - exact[0]).abs() / exact[1]).mean():.3f} predictive std; "
        f"spreads off by {(ratios - 1).abs().mean():.1%} (mean ratio {ratios.mean():.3f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["digits", "concrete"])
    parser.add_argument("--gradients", type=int, default=200_000, help="for each HMC chain")
    parser.add_argument("--cache", type=Path, default=Path("build/hmc"))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", dither.errors.DitherWarning)
    for name in arguments.names:
        split = data.load(name)
        exact, second = (
            reference(name, split, range(first, first + CHAINS), arguments.gradients, arguments.cache)
            for first in (0, CHAINS)
        )
        torch.manual_seed(arguments.seed)
        posterior = dither.fit(
            network(split), (split.x, split.y), likelihood=split.likelihood, seed=arguments.seed
        )
        print(f"{name}: {posterior}, {posterior.settings['steps']} steps a chain")
        print(f"  second HMC run    {distance(second, exact)}")
        print(f"  SGHMC, all draws  {distance(summary(posterior, split, None), exact)}")
        print(f"  SGHMC, 32 draws   {distance(summary(posterior, split, 32), exact)}")
        print(posterior.diagnose(validation=(split.held_out_x, split.held_out_y)), flush=True)


if __name__ == "__main__":
    main()
