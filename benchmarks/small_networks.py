"""`fit` on small networks: the compiled loop against the general path, taking turns.

python -m benchmarks.small_networks
"""

import itertools
import statistics
import time
import warnings

import torch
from torch import nn

import dither

CHAINS, ROUNDS, BATCH_SIZE = 8, 3, 32
X, Y = torch.randn(1024, 8), torch.randn(1024, 1)
METHODS = {"sgld": {"lr": 1e-4, "max_draws": 50}, "sghmc": {"max_draws": 50}, "bbb": {}, "map": {}}


def microseconds_a_step(widths: list[int], method: str, *, compiled: bool) -> float:
    """Of the whole call, with its tuning and diagnosis, for each chain."""
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    epochs, chains = (1500, CHAINS) if compiled else (60, 1)
    began = time.perf_counter()
    dither.fit(
        nn.Sequential(*layers[:-1]),
        (X, Y),
        likelihood=dither.likelihoods.Gaussian(1.0),
        prior=dither.priors.Normal(1.0),
        method=method,
        epochs=epochs,
        batch_size=BATCH_SIZE,
        chains=chains,
        compiled=compiled,
        progress=False,
        **METHODS[method],
    )
    return 1e6 * (time.perf_counter() - began) / (chains * epochs * len(X) / BATCH_SIZE)


def main() -> None:
    warnings.simplefilter("ignore", dither.errors.DitherWarning)
    print(f"{'network':12}{'method':8}{'compiled µs':>13}{'general µs':>12}{'ratio':>7}")
    for widths, method in itertools.product(([8, 50, 1], [8, 50, 50, 1]), METHODS):
        rounds = [
            [microseconds_a_step(widths, method, compiled=c) for c in (True, False)] for _ in range(ROUNDS)
        ]
        # The median also drops the round that compiles.
        fast, slow = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{'-'.join(map(str, widths)):12}{method:8}{fast:>13.1f}{slow:>12.0f}{slow / fast:>7.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
