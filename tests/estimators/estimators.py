"""A small table of every kind of column, and estimators fitted to it once. Tests must not change them."""

import functools
import warnings

import numpy as np
import pandas as pd

import dither
from dither.errors import DitherWarning

QUICK = {"effort": 0.5, "chains": 2, "hidden": (16,), "random_state": 0}
NOISE = 30.0


def houses(rows=300, seed=0):
    """The price depends on `area` most, then on `town`, and on nothing else."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "id": np.arange(rows),
            "area": random.normal(100, 20, rows),
            "town": random.choice(["Ayr", "Bath", "Cork"], rows),
            "sold": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 10, rows), unit="D"),
            "garden": random.random(rows) < 0.5,
            "age": np.where(random.random(rows) < 0.2, np.nan, random.uniform(0, 80, rows)),
            "currency": "EUR",
        }
    )
    price = 5000 + 5 * frame.area + 100 * (frame.town == "Bath") + random.normal(0, NOISE, rows)
    return frame, price.rename("price")


def band(price):
    return pd.Series(np.array(["low", "mid", "high"])[np.digitize(price, [5480, 5580])], name="band")


def fit(kind, x, y, **options):
    """For tests that are not about the quality of the fit."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DitherWarning)
        return kind(**QUICK | {"effort": 0.05} | options).fit(x, y)


@functools.cache
def regressor():
    return dither.BayesianRegressor(**QUICK).fit(*houses())


@functools.cache
def classifier():
    frame, price = houses()
    return dither.BayesianClassifier(**QUICK).fit(frame, band(price))
