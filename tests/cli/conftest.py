import contextlib
import io
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from dither.cli import main


class Run(NamedTuple):
    code: int
    out: str
    err: str

    def table(self, **options):
        assert self.code == 0, self.err
        return pd.read_csv(io.StringIO(self.out), **options)


class Fit(NamedTuple):
    table: object
    model: object
    run: Run


@pytest.fixture(scope="session")
def cli():
    def run(*arguments):
        out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
        with (
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
            pytest.raises(SystemExit) as stop,
        ):
            main([str(argument) for argument in arguments])
        return Run(stop.value.code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())

    return run


@pytest.fixture(scope="session")
def houses():
    """Makes a table whose `price` has noise of 10 around a line, and whose `kind` follows the area."""

    def make(rows=300, seed=0):
        random = np.random.default_rng(seed)
        area, town = random.uniform(30, 130, rows).round(1), random.choice(["north", "south"], rows)
        return pd.DataFrame(
            {
                "id": [f"{row:05}" for row in range(rows)],
                "area": area,
                "town": town,
                "price": (2 * area + 40 * (town == "south") - 200 + random.normal(0, 10, rows)).round(2),
                "kind": np.where(area + random.normal(0, 10, rows) > 90, "house", "flat"),
            }
        )

    return make


@pytest.fixture(scope="session")
def fit(cli, tmp_path_factory):
    """Writes a frame as CSV, and runs a short `dither fit` on it."""

    def run(frame, target, *options):
        folder = tmp_path_factory.mktemp("fit")
        table, model = folder / "table.csv", folder / "model.dither"
        frame.to_csv(table, index=False)
        return Fit(
            table, model, cli("fit", table, "--target", target, "--out", model, "--effort", 0.1, *options)
        )

    return run


@pytest.fixture(scope="session")
def regression(fit, houses):
    frame = houses().astype({"price": object})
    frame.loc[:2, "price"] = ["", "NA", -999]
    return fit(frame, "Price", "--drop", "kind", "--na", "-999")


@pytest.fixture(scope="session")
def classification(fit, houses):
    return fit(houses(), "kind", "--drop", "price")
