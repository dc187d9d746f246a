"""The CPU time of the estimators' `fit` on the 24 tables, beside that of another version.

    git archive REVISION src | tar -x -C FOLDER
    python -m benchmarks.table_speed FOLDER/src

Each version has a process of its own, with its kernels compiled, and they take turns on each table.
"""

import argparse
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pandas as pd

import dither
from benchmarks.table_suite import TABLES
from benchmarks.tables import run_dither, split

MOST_ROWS, WARM_UP_ROWS = 4500, 100


def serve() -> None:
    """Answers each line, a table and its most rows, with the seconds of a fit."""
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        table, most_rows = line.split()
        rows, began = split(table, 0, int(most_rows), validation=False), time.process_time()
        run_dither(rows, 0)
        print(time.process_time() - began, flush=True)


def start(source: Path) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-c", "from benchmarks.table_speed import serve; serve()"],
        env=os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def seconds(version: subprocess.Popen[str], table: str, most_rows: int) -> float:
    assert version.stdin and version.stdout
    print(table, most_rows, file=version.stdin, flush=True)
    return float(version.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=Path, help="the folder that holds the other version's package")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    options = parser.parse_args()
    with start(Path(dither.__file__).parents[1]) as own, start(options.other) as other:
        for table in "abalone", "births", "pima_diabetes":  # between them, they use every kernel
            seconds(own, table, WARM_UP_ROWS), seconds(other, table, WARM_UP_ROWS)
        found = {table: [seconds(one, table, MOST_ROWS) for one in (own, other)] for table in options.tables}
    times = pd.DataFrame(found, ["this", "other"]).T
    times["other over this"] = times["other"] / times["this"]
    times.loc["median"] = times.median()
    print(times.round(2).to_string())


if __name__ == "__main__":
    main()
