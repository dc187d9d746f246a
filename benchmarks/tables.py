"""The estimators at their defaults on 24 real tables, beside CatBoost, RealMLP, TabM and a linear model.

    python -m benchmarks.tables --out tables.jsonl    # results go there as they come, so it can resume
    python -m benchmarks.tables --validation          # scores rows carved from the training part

It needs the packages in benchmarks/peers/tables.txt. A peer's distribution is its prediction plus its
errors on unseen rows.
"""

import argparse
import itertools
import json
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import dither
from benchmarks.table_suite import REGRESSIONS, TABLES, load

LEVELS = np.linspace(
    0.05, 0.95, 10
)  # the middles of ten equal shares, over which the pinball loss is the CRPS
STOPPING_SHARE, PATIENCE, MOST_TEST_ROWS = 0.15, 50, 3000


class Rows(NamedTuple):
    x: pd.DataFrame
    y: np.ndarray
    test_x: pd.DataFrame
    test_y: np.ndarray

    @property
    def is_regression(self) -> bool:
        return self.y.dtype.kind == "f"


def split(name: str, seed: int, most_rows: int, *, validation: bool) -> Rows:
    x, y = load(name)
    train, test = np.split(np.random.default_rng(seed).permutation(len(y)), [len(y) * 3 // 4])
    if validation:
        train, test = np.split(train, [len(train) * 7 // 10])
    train, test = train[:most_rows], test[:MOST_TEST_ROWS]
    if name not in REGRESSIONS:  # no model can give a class that it never saw a probability
        test = test[np.isin(y[test], y[train])]
    return Rows(x.iloc[train], y[train], x.iloc[test], y[test])


def with_text(rows: Rows) -> tuple[Rows, list[str]]:
    names = [name for name, column in rows.x.items() if column.dtype.kind not in "fiu"]
    x, test_x = (
        one.assign(**{name: one[name].astype(object).map(str) for name in names}) for one in rows[::2]
    )
    return rows._replace(x=x, test_x=test_x), names


def stopping_rows(rows: Rows) -> np.ndarray:
    stopping = np.arange(len(rows.y)) < STOPPING_SHARE * len(rows.y)
    return stopping if rows.is_regression else stopping & np.isin(rows.y, rows.y[~stopping])


def run_dither(rows: Rows, seed: int) -> tuple[Any, Rows, np.ndarray | None]:
    kind = dither.BayesianRegressor if rows.is_regression else dither.BayesianClassifier
    return kind(random_state=seed).fit(rows.x, rows.y), rows, None


def run_catboost(rows: Rows, seed: int) -> tuple[Any, Rows, np.ndarray | None]:
    import catboost

    (rows, categories), stopping = with_text(rows), stopping_rows(rows)
    kind = catboost.CatBoostRegressor if rows.is_regression else catboost.CatBoostClassifier
    model = kind(
        random_seed=seed, thread_count=1, verbose=0, allow_writing_files=False, cat_features=categories
    )
    if not rows.is_regression and len(set(rows.y)) > 10:
        # Its default statistics of each category for each class then take over half an hour.
        model.set_params(one_hot_max_size=255)
    watched = rows.x[stopping], rows.y[stopping]
    model.fit(rows.x[~stopping], rows.y[~stopping], eval_set=watched, early_stopping_rounds=PATIENCE)
    return with_errors(model, rows, stopping)


def without_blanks(rows: Rows) -> tuple[Rows, list[str]]:
    """For the networks. A blank number becomes the median, and a flag."""
    rows, categories = with_text(rows)
    columns = make_column_transformer(
        ("passthrough", categories),
        remainder=SimpleImputer(strategy="median", add_indicator=True),
        verbose_feature_names_out=False,
    ).set_output(transform="pandas")
    return rows._replace(x=columns.fit_transform(rows.x), test_x=columns.transform(rows.test_x)), categories


def run_realmlp(rows: Rows, seed: int) -> tuple[Any, Rows, np.ndarray | None]:
    """Its tuned defaults, but a classifier stops by its log loss and does not smooth its labels."""
    import pytabkit

    (rows, categories), stopping = without_blanks(rows), stopping_rows(rows)
    options = {"random_state": seed, "n_threads": 1, "device": "cpu", "verbosity": 0}
    if rows.is_regression:
        model = pytabkit.RealMLP_TD_Regressor(**options)
    else:
        model = pytabkit.RealMLP_TD_Classifier(**options, val_metric_name="cross_entropy", use_ls=False)
    model.fit(rows.x, rows.y, val_idxs=np.flatnonzero(stopping), cat_col_names=categories)
    return with_errors(model, rows, stopping)


def run_tabm(rows: Rows, seed: int) -> tuple[Any, Rows, np.ndarray | None]:
    from benchmarks.peers.tabm_model import TabMModel

    (rows, categories), stopping = without_blanks(rows), stopping_rows(rows)
    return with_errors(TabMModel(categories, seed).fit(rows.x, rows.y, stopping), rows, stopping)


def with_errors(model: Any, rows: Rows, unseen: np.ndarray) -> tuple[Any, Rows, np.ndarray | None]:
    return model, rows, rows.y[unseen] - model.predict(rows.x[unseen]) if rows.is_regression else None


def run_linear(rows: Rows, seed: int) -> tuple[Any, Rows, np.ndarray | None]:
    rows, categories = with_text(rows)
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), categories),
        remainder=make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()),
    )
    if not rows.is_regression:
        last = LogisticRegressionCV(Cs=np.logspace(-3, 2, 6), cv=3, scoring="neg_log_loss")
        # Each fold needs every class, so a very rare one's rows are repeated.
        counts = pd.Series(rows.y).map(pd.Series(rows.y).value_counts()).to_numpy()
        order = np.repeat(np.arange(len(counts)), np.where(counts < 3, 3, 1))
        return make_pipeline(columns, last).fit(rows.x.iloc[order], rows.y[order]), rows, None
    model = make_pipeline(columns, RidgeCV(np.logspace(-4, 4, 17)))
    errors = rows.y - cross_val_predict(model, rows.x, rows.y, cv=KFold(5))
    return model.fit(rows.x, rows.y), rows, errors


MODELS = {
    "dither": run_dither,
    "catboost": run_catboost,
    "realmlp": run_realmlp,
    "tabm": run_tabm,
    "linear": run_linear,
}


def scores(model: Any, rows: Rows, errors: np.ndarray | None) -> dict[str, float]:
    x, y = rows.test_x, rows.test_y
    if not rows.is_regression:
        chances = model.predict_proba(x)[np.arange(len(y)), np.searchsorted(model.classes_, y)]
        return {"error": -np.log(chances.clip(1e-15)).mean()}
    if errors is None:
        distribution = model.predict_distribution(x)
        mean, quantiles = distribution.mean.numpy(), distribution.quantile(LEVELS).numpy().T
    else:
        mean = model.predict(x)
        quantiles = mean[:, None] + np.quantile(errors, LEVELS)
    above = y[:, None] - quantiles
    return {
        "error": np.sqrt(np.mean((mean - y) ** 2)),
        "crps": 2 * np.maximum(LEVELS * above, (LEVELS - 1) * above).mean(),
        "below": np.mean(above[:, 0] < 0),
        "above": np.mean(above[:, -1] > 0),
        "total": mean.mean() / y.mean(),
        "total_error": (mean - y).std() / np.sqrt(len(y)) / abs(y.mean()),
    }


def report(results: pd.DataFrame) -> None:
    means = results.groupby(["table", "model"], sort=False).mean().drop(columns="split")
    errors, seconds = (means[name].unstack(sort=False) for name in ("error", "seconds"))
    crps = means.reindex(columns=["crps"])["crps"].unstack(sort=False).dropna()
    own = means[means.index.isin(["dither"], level="model")].droplevel("model").drop(columns="error")
    print(errors.join(own).to_string(float_format="{:.4g}".format, na_rep=""))
    print("\nMean rank in RMSE or log loss:", errors.rank(axis=1).mean().round(2).to_dict())
    print("Mean rank in CRPS:", crps.rank(axis=1).mean().round(2).to_dict())
    if {"dither", "catboost"} <= set(errors):
        ratios = errors["dither"] / errors["catboost"]
        print(f"At or below CatBoost's error on {(ratios <= 1).sum()} of {len(ratios)} tables.")
        print("Above it:", ratios[ratios > 1].round(3).to_dict())
        print(f"Median CPU time over CatBoost's: {(seconds['dither'] / seconds['catboost']).median():.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("tables.jsonl"))
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--most-rows", type=int, default=4500, help="to train on")
    parser.add_argument("--validation", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    lines = options.out.read_text().splitlines() if options.out.exists() else []
    results = [json.loads(line) for line in lines]
    done = {(one["split"], one["table"], one["model"]) for one in results}
    for seed, table, name in itertools.product(range(options.splits), options.tables, options.models):
        if (seed, table, name) not in done:
            rows = split(table, seed, options.most_rows, validation=options.validation)
            began = time.process_time()
            fitted = MODELS[name](rows, seed)
            seconds = time.process_time() - began
            results.append(
                {"split": seed, "table": table, "model": name, **scores(*fitted), "seconds": seconds}
            )
            with options.out.open("a") as file:
                print(json.dumps(results[-1], default=float), file=file)
    report(pd.DataFrame(results))


if __name__ == "__main__":
    main()
