"""Time and peak memory of `dither fit` and `dither predict` as a generated table grows.

python -m benchmarks.table_growth [ROWS ...]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import make_friedman1


def write_table(path: Path, rows: int) -> None:
    """Ten numbers, one of them with gaps; a category; a date; and a target with noise of 1."""
    x, y = make_friedman1(rows, noise=1.0, random_state=0)
    random = np.random.default_rng(0)
    table = pd.DataFrame(x.round(5)).add_prefix("x")
    table["x9"] = table.x9.mask(random.random(rows) < 0.1)
    table["region"] = random.choice(["north", "south", "east", "west"], rows)
    table["day"] = np.datetime64("2020-01-01") + random.integers(0, 1500, rows)
    table["y"] = (y + 2 * (table.region == "north")).round(4)
    table.to_csv(path, index=False)


def run(*arguments: str | Path) -> tuple[float, float]:
    """The command's seconds and its peak resident memory in GB."""
    began = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([sys.executable, "-m", "dither", *arguments], stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            output.seek(0)
            raise SystemExit(output.read())
    return time.perf_counter() - began, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main() -> None:
    print(f"{'rows':>10}{'fit s':>9}{'fit GB':>9}{'predict s':>11}{'predict GB':>12}{'RMSE':>8}")
    for rows in map(int, sys.argv[1:] or (10_000, 100_000, 1_000_000)):
        with tempfile.TemporaryDirectory() as folder:
            table, model, out = (Path(folder, name) for name in ("table.csv", "model.safetensors", "out.csv"))
            write_table(table, rows)
            fit = run("fit", table, "--target", "y", "--out", model)
            predict = run("predict", model, table, "--out", out, "--keep", "y")
            found = pd.read_csv(out, usecols=["y", "mean"])
            rmse = np.sqrt(((found.y - found["mean"]) ** 2).mean())
        print(
            f"{rows:>10,}{fit[0]:>9.1f}{fit[1]:>9.2f}{predict[0]:>11.1f}{predict[1]:>12.2f}{rmse:>8.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
