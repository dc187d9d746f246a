"""sklearn-contrib-bde with its README's recipe, in the peers' own environment.

    python run_bde.py ROWS.npz RESULT.npz

ROWS has x, y, test_x and test_y. RESULT gets each test row's log-density and the fit's seconds.
"""

import os
import sys
import time

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"

import jax
import numpy as np
from bde import BdeRegressor
from bde.loss import GaussianNLL
from scipy import special, stats


def main(source: str, target: str) -> None:
    rows = np.load(source)
    x, y = rows["x"], rows["y"]
    x_mean, x_std = x.mean(0), x.std(0) + 1e-8
    model = BdeRegressor(
        hidden_layers=[16, 16],
        n_members=8,
        seed=0,
        loss=GaussianNLL(),
        epochs=200,
        validation_split=0.15,
        lr=1e-3,
        weight_decay=1e-4,
        warmup_steps=5000,
        n_samples=2000,
        n_thinning=2,
        patience=10,
    )
    began = time.perf_counter()
    model.fit((x - x_mean) / x_std, ((y - y.mean()) / y.std())[:, None])
    # JAX returns before it has finished.
    jax.block_until_ready(model.positions_eT_)
    seconds = time.perf_counter() - began
    raw = np.asarray(model.predict((rows["test_x"] - x_mean) / x_std, raw=True), np.float64)
    means, levels = raw.reshape(-1, len(rows["test_y"]), 2).transpose(2, 0, 1)
    stds = (np.logaddexp(levels, 0) + 1e-6) * y.std()
    densities = stats.norm.logpdf(rows["test_y"], y.mean() + y.std() * means, stds)
    np.savez(target, log_prob=special.logsumexp(densities, 0) - np.log(len(means)), seconds=seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
