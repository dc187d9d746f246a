"""dither, untuned, beside tuned AdamW and its usual extensions, on six tasks with real data.

    python -m benchmarks.scoreboard --out scoreboard    # results go there as they come, so it can resume
    python -m benchmarks.scoreboard --validation        # scores development rows, and not the test rows
    python -m benchmarks.scoreboard --quick             # a few rows, to see that it runs

Two processes may share a folder if they have different --tasks. It needs the packages in
benchmarks/peers/scoreboard.txt, and Fashion-MNIST's training files beside its test files.
"""

import argparse
import functools
import json
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import dither
from benchmarks.scoreboard import own
from benchmarks.scoreboard.rivals import Rivals
from benchmarks.scoreboard.scores import score
from benchmarks.scoreboard.tasks import TASKS, Task

RIVALS = "adamw", "ensemble", "mc_dropout", "laplace_torch", "ivon_opt"
OWN = {
    "laplace": own.laplace,
    "vadamw": functools.partial(own.own_loop, dither.VariationalAdamW),
    "bbb": functools.partial(own.own_loop, dither.BayesByBackprop),
    "ivon": functools.partial(own.own_loop, dither.IVON),
    "fit": own.fit,
}


def results(name: str, task: Task, rivals: Rivals, seed: int) -> Iterator[dict[str, Any]]:
    if name in RIVALS:
        predictor, seconds = getattr(rivals, name)(seed)
        yield {"row": name, **score(predictor, task), "seconds": seconds}
        return
    posterior, seconds = OWN[name](task, rivals, seed)
    yield {"row": name, **score(own.predictor(posterior), task), "seconds": seconds}
    began = time.process_time()
    calibrated = posterior.calibrate(task.held_out)
    seconds += time.process_time() - began
    yield {"row": f"{name}, calibrated", **score(own.predictor(calibrated), task), "seconds": seconds}


def report(table: pd.DataFrame) -> None:
    """Means, with standard errors over the seeds. `error_by_rows` is that from the rows scored."""
    for task, rows in table.drop(columns=["seed", "contender"]).groupby("task", sort=False):
        groups = rows.drop(columns="task").groupby("row", sort=False)
        shown = groups.mean().map("{:.4g}".format) + groups.sem().map(
            " ± {:.2g}".format, na_action="ignore"
        ).fillna("")
        print(f"\n{task}\n{shown.assign(seeds=groups.size()).to_string()}")
    nlls = table.pivot_table(index="row", columns="task", values="nll", sort=False)
    if {"adamw", "ensemble"} <= set(nlls.index):
        closed = (nlls.loc["adamw"] - nlls) / (nlls.loc["adamw"] - nlls.loc["ensemble"])
        print(f"\nShare of the gap in NLL from AdamW to the ensemble that is closed\n{closed.round(2)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("scoreboard"))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--contenders", nargs="+", choices=[*RIVALS, *OWN], default=[*RIVALS, *OWN])
    parser.add_argument("--seeds", type=int, default=3, help="the ensemble has only one")
    parser.add_argument("--epochs", type=int, help="in place of each task's own")
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    folder = options.out / "quick" if options.quick else options.out
    folder = folder / f"{options.epochs}-epochs" if options.epochs else folder
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / ("validation.jsonl" if options.validation else "test.jsonl")).touch()

    def read() -> list[dict[str, Any]]:
        return [json.loads(line) for line in path.read_text().splitlines()]

    load = functools.cache(lambda name: TASKS[name](options.validation))
    done = {(one["task"], one["contender"], one["seed"]) for one in read()}
    for seed in range(options.seeds):
        for task_name in options.tasks:
            for name in options.contenders:
                if (task_name, name, seed) in done or (seed and name == "ensemble"):
                    continue
                task = load(task_name).quick() if options.quick else load(task_name)
                task = replace(task, epochs=options.epochs or task.epochs)
                found = list(results(name, task, Rivals(task, folder / task_name), seed))
                key = {"task": task_name, "contender": name, "seed": seed}
                with path.open("a") as file:
                    file.write("".join(json.dumps(key | one) + "\n" for one in found))
    report(pd.DataFrame(read()))


if __name__ == "__main__":
    main()
