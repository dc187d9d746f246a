"""Five-fold held-out NLL of `BayesianClassifier` beside two of scikit-learn's, all at their defaults.

python -m benchmarks.classifiers
"""

import time
import warnings
from collections.abc import Iterator
from typing import Any

import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import dither
from benchmarks.data import data_dir


def tables() -> Iterator[tuple[str, pd.DataFrame, pd.Series]]:
    titanic = pd.read_csv(data_dir() / "tables" / "titanic3.csv").dropna(subset="survived")
    yield "titanic3", titanic.drop(columns=["survived", "boat", "body"]), titanic.survived
    bank = pd.read_csv(data_dir() / "tables" / "bank.csv", sep=";")
    yield "bank", bank.drop(columns="y"), bank.y
    yield "breast cancer", *load_breast_cancer(return_X_y=True, as_frame=True)


def encoded(model: Any, *, fill: bool) -> Any:
    """The peers take no text. Boosting deals with missing numbers itself."""
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()) if fill else "passthrough"
    categories = OneHotEncoder(min_frequency=5, handle_unknown="infrequent_if_exist", sparse_output=False)
    columns = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")), remainder=categories
    )
    return make_pipeline(columns, model)


def models(seed: int) -> dict[str, Any]:
    return {
        "dither": dither.BayesianClassifier(random_state=seed),
        "boosting": encoded(HistGradientBoostingClassifier(random_state=seed), fill=False),
        "boosting, early stopping": encoded(
            HistGradientBoostingClassifier(early_stopping=True, random_state=seed), fill=False
        ),
        "MLP": encoded(MLPClassifier(random_state=seed), fill=True),
        "MLP, early stopping": encoded(MLPClassifier(early_stopping=True, random_state=seed), fill=True),
    }


def main() -> None:
    warnings.simplefilter("ignore")  # of unseen categories, and of the MLP's last epoch
    results = []
    for name, x, y in tables():
        for fold, (train, test) in enumerate(StratifiedKFold(5, shuffle=True, random_state=0).split(x, y)):
            for tool, model in models(fold).items():
                began = time.perf_counter()
                model.fit(x.iloc[train], y.iloc[train])
                seconds = time.perf_counter() - began
                nll = log_loss(y.iloc[test], model.predict_proba(x.iloc[test]))
                results.append({"table": name, "tool": tool, "nll": nll, "seconds": seconds})
    summary = pd.DataFrame(results).groupby(["table", "tool"], sort=False)
    table = summary.agg(nll=("nll", "mean"), error=("nll", "sem"), seconds=("seconds", "median"))
    print(table.to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
