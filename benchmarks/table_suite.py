"""The 24 real tables under `DITHER_DATA`, as a careful user would pass them."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.data import data_dir


class Table(NamedTuple):
    target: str
    dropped: tuple[str, ...] = ()  # they give the target away, or name the row
    codes: tuple[str, ...] = ()  # numbers that are categories


REGRESSIONS = {
    "meats": Table("fat", ("water", "protein")),
    "auto_mpg": Table("mpg", codes=("origin",)),
    "chicks": Table("weight", codes=("Chick", "Diet")),
    "births": Table("weight", ("lowbirthweight",)),
    "airfoil": Table("sound_pressure"),
    "ames": Table("Sale_Price"),
    "abalone": Table("rings"),
    "wages": Table("wage", codes=("nr",)),
    "medical_spending": Table("med"),
    "check_times": Table("check_time", ("package", "status")),
    "king_county": Table("price", ("id",), ("zipcode",)),
    "diamonds": Table("price"),
}
CLASSIFICATIONS = {
    "alzheimers": Table("Class"),
    "soybean": Table("class"),
    "pima_diabetes": Table("class"),
    "credit_g": Table("class"),
    "hypothyroid": Table("Class"),
    "hpc_jobs": Table("class"),
    "students_dropout": Table("Target"),
    "credit_data": Table("Status"),
    "caravan": Table("Purchase"),
    "online_shoppers": Table("Revenue"),
    "letter": Table("letter"),
    "adult": Table("income"),
}
TABLES = REGRESSIONS | CLASSIFICATIONS


def load(name: str) -> tuple[pd.DataFrame, np.ndarray]:
    table, path = TABLES[name], data_dir() / "suite" / f"{name}.csv.gz"
    separator = ";" if name in ("students_dropout", "online_shoppers") else ","
    frame = pd.read_csv(path, sep=separator, keep_default_na=False, na_values=["", "NA", "?"])
    frame = frame.dropna(subset=table.target).drop(columns=list(table.dropped)).reset_index(drop=True)
    for column in table.codes:
        frame[column] = "code " + frame[column].astype(str)
    if "date" in frame and name == "king_county":
        frame["date"] = (pd.to_datetime(frame["date"]) - pd.Timestamp("2014-01-01")).dt.days
    y = frame.pop(table.target)
    return frame, y.to_numpy(float if name in REGRESSIONS else str)
