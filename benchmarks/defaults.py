"""`dither.fit` at its defaults, beside AdamW with a validated weight decay.

python -m benchmarks.defaults              # results go to --out as they come, so it can resume
python -m benchmarks.defaults --match wine --method map

dither gets the data in its own units. AdamW gets it standardised, as a careful user would have it.
"""

import argparse
import copy
import itertools
import json
import math
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dither
from benchmarks.default_problems import PROBLEMS, Problem

DECAYS = (0.01, 0.3, 3.0)
RATE, RATE_WHEN_TRAINED, BATCH_SIZE = 0.01, 0.001, 128
FEWEST_STEPS, FEWEST_EPOCHS = 600, 20
MOST_POINTS_BEHIND, LARGEST_RATIO = 5.0, 1.1


class Rows(NamedTuple):
    x: Tensor
    y: Tensor

    def __call__(self, index: Any) -> "Rows":
        return Rows(self.x[index], self.y[index])


class Scaler:
    def __init__(self, rows: Rows) -> None:
        real, std = rows.y.is_floating_point(), rows.x.std(0)
        self.x_mean, self.x_std = rows.x.mean(0), torch.where(std > 0, std, std.max())
        self.y_mean, self.y_std = (rows.y.mean(), rows.y.std()) if real else (0, 1)

    def __call__(self, rows: Rows) -> Rows:
        y = (rows.y - self.y_mean) / self.y_std if rows.y.is_floating_point() else rows.y
        return Rows((rows.x - self.x_mean) / self.x_std, y)

    @torch.no_grad()
    def for_raw_data(self, model: nn.Sequential) -> nn.Sequential:
        model = copy.deepcopy(model)
        model[0].weight /= self.x_std
        model[0].bias -= model[0].weight @ self.x_mean
        model[-1].weight *= self.y_std
        model[-1].bias.mul_(self.y_std).add_(self.y_mean)
        return model


def network(problem: Problem, inputs: int, outputs: int) -> nn.Sequential:
    layers = [nn.Linear(*pair) for pair in itertools.pairwise((inputs, *problem.hidden, outputs))]
    return nn.Sequential(*[part for layer in layers for part in (layer, problem.activation())][:-1])


def loss(model: nn.Module, rows: Rows) -> Tensor:
    outputs = model(rows.x)
    return (
        F.mse_loss(outputs[:, 0], rows.y) if rows.y.is_floating_point() else F.cross_entropy(outputs, rows.y)
    )


def adamw(start: nn.Sequential, rows: Rows, rate: float, decay: float) -> nn.Sequential:
    model, count = copy.deepcopy(start), len(rows.y)
    steps = max(FEWEST_STEPS, FEWEST_EPOCHS * count // BATCH_SIZE)
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=decay, fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * step / steps)) / 2
        optimizer.zero_grad()
        loss(model, rows(torch.randint(count, (BATCH_SIZE,))) if count > BATCH_SIZE else rows).backward()
        optimizer.step()
    return model


def rival(start: nn.Sequential, rows: Rows, rate: float) -> nn.Sequential:
    """Chooses the decay on a quarter of the rows, and then trains on them all."""
    held_out, kept = rows(slice(len(rows.y) // 4)), rows(slice(len(rows.y) // 4, None))
    decay = min(DECAYS, key=lambda decay: loss(adamw(start, kept, rate, decay), held_out).item())
    return adamw(start, rows, rate, decay)


def score(outputs: Tensor, y: Tensor) -> float:
    """The RMSE, or the accuracy in percent."""
    if y.is_floating_point():
        return (outputs.flatten() - y).double().square().mean().sqrt().item()
    return 100 * (outputs.argmax(1) == y).double().mean().item()


def set_up(problem: Problem, seed: int) -> tuple[Rows, Rows, Scaler, nn.Sequential]:
    """The training rows, the test rows, and a module for standardised data."""
    torch.manual_seed(seed)
    x, y = problem.sample(np.random.default_rng(seed))
    real = y.dtype.kind == "f"
    rows = Rows(torch.tensor(x).float(), torch.tensor(y).float() if real else torch.tensor(y).long())
    seen = problem.rows + problem.trained_on
    scaler, model = Scaler(rows(slice(seen))), network(problem, x.shape[1], 1 if real else y.max() + 1)
    if problem.trained_on:
        model = adamw(model, scaler(rows(slice(problem.rows, seen))), RATE, DECAYS[0])
    return rows(slice(problem.rows)), rows(slice(seen, None)), scaler, model


def rival_scores(problem: Problem, seed: int) -> dict[str, float]:
    train, test, scaler, model = set_up(problem, seed)
    model = scaler.for_raw_data(
        rival(model, scaler(train), RATE_WHEN_TRAINED if problem.trained_on else RATE)
    )
    constant = train.y.mean() if train.y.is_floating_point() else train.y.bincount()[None]
    return {"adamw": score(model(test.x).detach(), test.y), "constant": score(constant, test.y)}


def own_scores(problem: Problem, seed: int, **options: Any) -> dict[str, Any]:
    train, test, scaler, model = set_up(problem, seed)
    model = scaler.for_raw_data(model) if problem.trained_on else model
    real, began = train.y.is_floating_point(), time.process_time()
    with warnings.catch_warnings(action="ignore", category=dither.errors.DitherWarning):
        likelihood = "gaussian" if real else "categorical"
        posterior = dither.fit(model, train, likelihood=likelihood, seed=seed, progress=False, **options)
    seconds, p, diagnosis = time.process_time() - began, posterior.predict(test.x), posterior.diagnose()
    return {
        "regression": real,
        "dither": score(p.mean if real else p.probs, test.y),
        "nll": dither.metrics.nll(p, test.y),
        "coverage": dither.metrics.coverage(p, test.y) if real else math.nan,
        "ok": diagnosis.ok,
        "warnings": diagnosis.warnings,
        "seconds": seconds,
    }


def report(results: pd.DataFrame) -> None:
    columns = ["regression", "dither", "adamw", "constant", "coverage", "ok", "seconds"]
    table = results.groupby("problem", sort=False)[columns].mean()
    real = table.pop("regression") > 0
    table["ratio"], table["points"] = (table.dither / table.adamw)[real], (table.dither - table.adamw)[~real]
    print(table.to_string(float_format="{:.3g}".format, na_rep=""))
    behind = table.index[(table.ratio > LARGEST_RATIO) | (table.points < -MOST_POINTS_BEHIND)]
    # Under a quarter of the rival's gain over a constant, where that gain is clear.
    sign = np.where(results.regression, -1 / results.constant, 0.01)
    own, rivals = ((results[name] - results.constant) * sign for name in ("dither", "adamw"))
    print(f"\nRMSE over AdamW's: median {table.ratio.median():.2f}, worst {table.ratio.max():.2f}")
    print(f"Accuracy less AdamW's: median {table.points.median():+.1f}, worst {table.points.min():+.1f}")
    print(f"Clearly behind AdamW: {list(behind)}")
    print(f"Collapsed: {((rivals > 0.1) & (own < rivals / 4)).sum()} of {len(results)} fits")
    print(f"ok: {results.ok.sum()} of {len(results)} fits")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--match", default="", help="only the problems whose label holds this text")
    parser.add_argument("--method", help="in place of the default")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("defaults.jsonl"), help="delete it to start afresh")
    given = parser.parse_args()
    torch.set_num_threads(1)
    options = {"method": given.method} if given.method else {}

    saved = map(json.loads, given.out.read_text().splitlines()) if given.out.exists() else ()
    done = {(row["problem"], row["seed"], row["method"]): row for row in saved}
    rivals = {key[:2]: {name: row[name] for name in ("adamw", "constant")} for key, row in done.items()}
    results = []
    for seed, problem in itertools.product(given.seeds, PROBLEMS):
        if given.match not in problem.label:
            continue
        if (key := (problem.label, seed, given.method)) not in done:
            done[key] = dict(zip(("problem", "seed", "method"), key, strict=True))
            done[key] |= rivals.get(key[:2]) or rival_scores(problem, seed)
            done[key] |= own_scores(problem, seed, **options)
            with given.out.open("a") as file:
                file.write(json.dumps(done[key]) + "\n")
        results.append(done[key])
    report(pd.DataFrame(results))


if __name__ == "__main__":
    main()
