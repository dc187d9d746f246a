"""`BayesianRegressor` at its defaults on the nine UCI sets, beside published figures and two peers.

    python -m benchmarks.uci --validation    # rows carved from the first split's training part
    python -m benchmarks.uci --bde PYTHON --results FILE

PYTHON is that of an environment with benchmarks/peers/bde.txt. With FILE, a stopped run goes on.
"""

import argparse
import json
import subprocess
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dither
from benchmarks.data import uci_splits

# The best of PBP, MC dropout and deep ensembles; and the better of CARD and Wasserstein-boosted trees.
PUBLISHED = {
    "bostonHousing": (-2.40, -2.32),
    "concrete": (-2.93, -2.83),
    "energy": (-1.21, -0.53),
    "kin8nm": (1.20, 1.31),
    "naval": (5.63, 6.49),
    "power": (-2.79, -2.60),
    "protein": (-2.83, -2.47),
    "wine-red": (-0.93, -0.87),
    "yacht": (-1.18, -0.16),
}
PEER_SETS, PEER_SPLITS = ("concrete", "yacht"), 5
VALIDATION_FOLDS = 6


class Rows(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    test_x: np.ndarray
    test_y: np.ndarray

    def unrepeated(self) -> np.ndarray:
        """Which test rows have inputs that no training row has."""
        seen = {row.tobytes() for row in self.x}
        return np.array([row.tobytes() not in seen for row in self.test_x])


def splits(name: str, *, validation: bool) -> Iterator[Rows]:
    table, masks = uci_splits(name)
    if validation:
        table = np.random.default_rng(1).permutation(table[~masks[0]])
        masks = np.arange(len(table)) % VALIDATION_FOLDS == np.arange(VALIDATION_FOLDS)[:, None]
    for test in masks:
        yield Rows(table[~test, :-1], table[~test, -1], table[test, :-1], table[test, -1])


def run_dither(rows: Rows, seed: int) -> dict[str, Any]:
    began = time.perf_counter()
    model = dither.BayesianRegressor(random_state=seed).fit(rows.x, rows.y)
    seconds = time.perf_counter() - began
    prediction = model.predict_distribution(rows.test_x)
    return {
        "log_prob": prediction.log_prob(rows.test_y).numpy(),
        "rmse": float(np.sqrt(np.mean((prediction.mean.numpy() - rows.test_y) ** 2))),
        "coverage": dither.metrics.coverage(prediction, rows.test_y),
        "seconds": seconds,
    }


def run_gaussian_process(rows: Rows) -> dict[str, Any]:
    kernel = kernels.ConstantKernel() * kernels.RBF(np.ones(rows.x.shape[1])) + kernels.WhiteKernel(0.1)
    model = make_pipeline(StandardScaler(), GaussianProcessRegressor(kernel, normalize_y=True))
    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):  # of length scales at their bounds
        model.fit(rows.x, rows.y)
    seconds = time.perf_counter() - began
    return {
        "log_prob": stats.norm.logpdf(rows.test_y, *model.predict(rows.test_x, return_std=True)),
        "seconds": seconds,
    }


def run_bde(rows: Rows, python: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "rows.npz"), Path(folder, "result.npz")
        np.savez(source, **rows._asdict())
        script = Path(__file__).parent / "peers" / "run_bde.py"
        subprocess.run([python, script, source, target], check=True, capture_output=True)
        with np.load(target) as result:
            return {"log_prob": result["log_prob"], "seconds": float(result["seconds"])}


def measure(options: argparse.Namespace, done: set[tuple[str, int, str]]) -> Iterator[dict[str, Any]]:
    # Imports and compilation stay out of the first fit's time. bde's time does include its compilation,
    # which it repeats in every process.
    dither.BayesianRegressor(effort=0.1).fit(np.arange(40.0)[:, None] ** 0.5, np.arange(40.0))
    for name in options.sets:
        for index, rows in zip(
            range(options.splits), splits(name, validation=options.validation), strict=False
        ):
            runs: dict[str, Any] = {"dither": (run_dither, index)}
            if name in PEER_SETS and index < PEER_SPLITS and options.bde:
                runs |= {"GP": (run_gaussian_process,), "bde": (run_bde, options.bde)}
            for tool, (run, *arguments) in runs.items():
                if (name, index, tool) not in done:
                    found = run(rows, *arguments)
                    log_prob = found.pop("log_prob")
                    scores = {"log_lik": log_prob.mean(), "unrepeated": log_prob[rows.unrepeated()].mean()}
                    yield {"set": name, "split": index, "tool": tool, **scores, **found}


def show(results: pd.DataFrame) -> None:
    own = results[results.tool == "dither"].groupby("set")
    table = own[["log_lik", "unrepeated", "rmse", "coverage", "seconds"]].mean()
    table.insert(0, "splits", own.size())
    table.insert(2, "error", own.log_lik.sem())
    table[["published Bayesian", "published, any"]] = [PUBLISHED[name] for name in table.index]
    print(table.to_string(float_format="{:.4g}".format))
    shared = results[results.groupby(["set", "split"]).tool.transform("nunique") > 1]
    if len(shared):
        means = shared.groupby(["set", "tool"])[["log_lik", "unrepeated", "seconds"]].mean()
        print(f"\nOn the splits that all ran:\n{means.to_string(float_format='{:.3f}'.format)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sets", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    parser.add_argument("--splits", type=int, default=20, help="at most this many for each set")
    parser.add_argument("--validation", action="store_true", help="leave the first split's test rows out")
    parser.add_argument("--bde", metavar="PYTHON", help="also run bde and a Gaussian process")
    parser.add_argument("--results", metavar="FILE", type=Path)
    options = parser.parse_args()
    saved = options.results.read_text() if options.results and options.results.exists() else ""
    results = [json.loads(line) for line in saved.splitlines()]
    for result in measure(options, {(one["set"], one["split"], one["tool"]) for one in results}):
        results.append(result)
        if options.results:
            with options.results.open("a") as file:
                print(json.dumps(result), file=file)
    show(pd.DataFrame(results))


if __name__ == "__main__":
    main()
