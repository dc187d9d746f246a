"""What each chain predicted, draw after draw."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from dither._posterior import parts_of
from dither._study.scoring._effects import each_draw

_ROWS = 200
_MOST_OUTPUTS = 10_000  # For one draw.


class Traces(NamedTuple):
    """An array for each chain."""

    nll: list[np.ndarray]  # On a sample of the training rows.
    prediction: list[np.ndarray]  # For one row: its mean, or the probability of its class.
    row: Any  # That row's place in the file.


def traces(model: Any, inputs: pd.DataFrame, y: np.ndarray, exposure: np.ndarray | None = None) -> Traces:
    """`y` has numbers, or places among the classes."""
    rows = np.random.default_rng(0).permutation(len(y))[:_ROWS]
    rows = rows[: _MOST_OUTPUTS // len(getattr(model, "classes_", [0]))]
    encoded = model._encoder.transform(inputs.iloc[rows])
    distribution = model._distribution_of(
        model._stacks(None),
        model._design.rows(encoded, slice(None)),
        None if exposure is None else exposure[rows],
    )
    log_probs = distribution._log_probs(torch.from_numpy(y[rows])).flatten(1).numpy()
    predictions = (
        np.exp(log_probs) if model._task == "classification" else each_draw(distribution, [])[..., 0]
    )
    # A row of middling doubt: neither one that is settled nor the worst.
    shown = np.argsort(np.ptp(predictions, axis=0))[len(rows) // 2]
    ends = np.cumsum([count for _, count in parts_of(model.posterior_).allot(len(log_probs))])[:-1]
    return Traces(
        np.split(-log_probs.mean(1), ends), np.split(predictions[:, shown], ends), inputs.index[rows[shown]]
    )
