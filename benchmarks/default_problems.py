"""Generated and bundled problems for a network, from tiny to large and in any units."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn import datasets
from torch import nn

Rows = tuple[np.ndarray, np.ndarray]
Maker = Callable[[int, np.random.Generator], Rows]


def linear(inputs: int, relevant: int | None = None, noise: float = 0.5) -> Maker:
    def make(rows: int, rng: np.random.Generator) -> Rows:
        x, slopes = rng.normal(size=(rows, inputs)), rng.normal(size=relevant or inputs)
        return x, rng.normal(x[:, : len(slopes)] @ slopes / np.linalg.norm(slopes), noise)

    return make


def factors(inputs: int, classes: int = 0) -> Maker:
    """Many correlated inputs, behind which are five causes."""

    def make(rows: int, rng: np.random.Generator) -> Rows:
        causes = rng.normal(size=(rows, 5))
        x = rng.normal(causes @ rng.normal(size=(5, inputs)) / 2, 1.0)
        if classes:
            return x, causes[:, :classes].argmax(1)
        return x, rng.normal(causes[:, 0] + np.tanh(2 * causes[:, 1]), 0.3)

    return make


def waves(rows: int, rng: np.random.Generator) -> Rows:
    x = rng.uniform(-2, 2, (rows, 2))
    return x, rng.normal(np.sin(2 * x[:, 0]) + 0.5 * np.cos(3 * x[:, 1]), 0.1)


def friedman(rows: int, rng: np.random.Generator) -> Rows:
    x, y = datasets.make_friedman1(rows, noise=1.0, random_state=_seed(rng))
    return x, y / 5


def teacher(rows: int, rng: np.random.Generator) -> Rows:
    x = rng.normal(size=(rows, 20))
    return x, rng.normal(np.tanh(x @ rng.normal(0, 0.35, (20, 6))) @ rng.normal(0, 0.6, 6), 0.2)


def skewed(rows: int, rng: np.random.Generator) -> Rows:
    """Log-normal inputs and target, as incomes and prices are."""
    logs = rng.normal(size=(rows, 6))
    return np.exp(0.8 * logs), np.exp(rng.normal(0.4 * logs[:, 0] + 0.3 * logs[:, 1], 0.25))


def steps(rows: int, rng: np.random.Generator) -> Rows:
    x = np.c_[rng.normal(size=(rows, 3)), rng.random((rows, 5)) < [0.5, 0.3, 0.1, 0.03, 0.01]]
    return x, rng.normal((x[:, 0] > 0.3) + x[:, 3] * x[:, 1] + 2 * x[:, 6], 0.3)


def moons(rows: int, rng: np.random.Generator) -> Rows:
    return datasets.make_moons(rows, noise=0.2, random_state=_seed(rng))


def circles(rows: int, rng: np.random.Generator) -> Rows:
    return datasets.make_circles(rows, noise=0.12, factor=0.5, random_state=_seed(rng))


def spirals(rows: int, rng: np.random.Generator) -> Rows:
    arm, radius = rng.integers(3, size=rows), rng.uniform(0.1, 1, rows)
    angle = rng.normal(5 * radius + 2 * np.pi * arm / 3, 0.3)
    return radius[:, None] * np.c_[np.cos(angle), np.sin(angle)], arm


def parity(rows: int, rng: np.random.Generator) -> Rows:
    x = rng.normal(size=(rows, 8))
    return x, (x[:, 0] * x[:, 1] > 0).astype(int)


def clusters(rows: int, rng: np.random.Generator) -> Rows:
    shape = {"n_features": 30, "n_informative": 8, "n_classes": 4}
    return datasets.make_classification(rows, flip_y=0.05, random_state=_seed(rng), **shape)


def bundled(name: str) -> Maker:
    """All its rows, in its own units, however many are asked for."""

    def make(rows: int, rng: np.random.Generator) -> Rows:
        own_units = {"scaled": False} if name == "diabetes" else {}
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True, **own_units)
        order = rng.permutation(len(y))
        return x[order], y[order]

    return make


def _seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**31))


class Problem(NamedTuple):
    name: str
    make: Maker
    rows: int
    hidden: tuple[int, ...]
    activation: type[nn.Module] = nn.ReLU
    # What the inputs and the target are multiplied by, after an offset of a few spreads. "mixed" gives each
    # input its own factor, from 0.001 to 10,000.
    x_unit: float | str = 1.0
    y_unit: float = 1.0
    trained_on: int = 0  # other rows, on which the module has been trained already

    @property
    def label(self) -> str:
        return f"{self.name}, {self.rows}" + (", trained" if self.trained_on else "")

    def sample(self, rng: np.random.Generator) -> Rows:
        """The training rows, the earlier ones, and then at most 2,000 to score on."""
        x, y = self.make(self.rows + self.trained_on + 2000, rng)
        if self.x_unit != 1:
            mixed = rng.permutation(np.logspace(-3, 4, x.shape[1]))
            x = (x + rng.uniform(0, 5, x.shape[1])) * (mixed if self.x_unit == "mixed" else self.x_unit)
        return x, y if self.y_unit == 1 else (y + 5) * self.y_unit


digits, iris, wine, cancer, diabetes = map(bundled, ("digits", "iris", "wine", "breast_cancer", "diabetes"))

PROBLEMS = [
    Problem("iris", iris, 12, (16,)),
    Problem("iris", iris, 45, (16, 16), nn.Tanh),
    Problem("wine", wine, 12, (32,)),
    Problem("wine", wine, 30, (16, 16, 16, 16)),
    Problem("wine", wine, 60, ()),
    Problem("cancer", cancer, 20, (32, 32), nn.GELU),
    Problem("cancer", cancer, 200, (16,)),
    Problem("digits", digits, 20, (64,)),
    Problem("digits", digits, 100, (32, 32), x_unit=0.001),
    Problem("digits", digits, 600, (24,), nn.Tanh),
    Problem("moons", moons, 30, (32, 32)),
    Problem("moons", moons, 300, (16,), nn.Tanh, x_unit=10_000),
    Problem("circles", circles, 60, (32,), nn.SiLU, x_unit="mixed"),
    Problem("spirals", spirals, 400, (16, 16, 16, 16)),
    Problem("parity", parity, 200, (24,)),
    Problem("clusters", clusters, 100, (32,), x_unit="mixed"),
    Problem("clusters", clusters, 20_000, (32, 32)),
    Problem("factor classes", factors(1000, 3), 30, (8,)),
    Problem("factor classes", factors(200, 5), 100, (), x_unit=100),
    Problem("linear", linear(2), 12, (), x_unit="mixed", y_unit=10_000),
    Problem("linear", linear(3), 15, (32,), y_unit=0.001),
    Problem("linear", linear(10), 40, (16, 16, 16, 16), nn.Tanh),
    Problem("linear", linear(20), 5000, (), x_unit=10_000, y_unit=0.001),
    Problem("sparse", linear(100, 3), 80, (16,)),
    Problem("factors", factors(1000), 40, (), y_unit=1000),
    Problem("factors", factors(300), 60, (16, 16), x_unit=0.001, y_unit=10_000),
    Problem("diabetes", diabetes, 25, (32,)),
    Problem("diabetes", diabetes, 250, (16, 16)),
    Problem("waves", waves, 40, (32, 32), nn.Tanh),
    Problem("waves", waves, 500, (16, 16, 16), x_unit=0.001, y_unit=10_000),
    Problem("friedman", friedman, 100, (32,), nn.ELU, x_unit="mixed", y_unit=100),
    Problem("friedman", friedman, 20_000, (32, 32), x_unit=10_000, y_unit=0.001),
    Problem("teacher", teacher, 1000, (12,), nn.SiLU),
    Problem("skewed", skewed, 200, (16, 16), x_unit=10_000, y_unit=10_000),
    Problem("steps", steps, 400, (16, 16)),
    Problem("digits", digits, 12, (48,), trained_on=1000),
    Problem("digits", digits, 100, (24, 24), trained_on=800),
    Problem("cancer", cancer, 15, (16,), trained_on=300),
    Problem("spirals", spirals, 20, (16, 16, 16, 16), x_unit=1000, trained_on=2000),
    Problem("waves", waves, 12, (32, 32), nn.Tanh, trained_on=2000),
    Problem("friedman", friedman, 40, (32, 32), x_unit="mixed", y_unit=10_000, trained_on=3000),
    Problem("teacher", teacher, 500, (16,), y_unit=0.001, trained_on=150),
    Problem("linear", linear(30), 20, (), trained_on=1000),
]
