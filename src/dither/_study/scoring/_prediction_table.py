"""An estimator's predictions for a table, as CSV, a batch at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa

from dither._reading import as_text, counted, quoted
from dither._study._roles import read_amounts, roles_in
from dither._study.scoring._writing import flag_cells, header_line, lines, number_cells, text_cells
from dither.errors import InputError

_Columns = list[tuple[str, pa.Array]]


class PredictionTable:
    """Iterate for the bytes. `unfamiliar` and `notes` fill in on the way."""

    def __init__(
        self,
        model: Any,
        frame: pd.DataFrame,
        *,
        level: float,
        keep: Sequence[str],
        quantiles: Sequence[float] = (),
        above: Sequence[float] = (),
    ) -> None:
        self._model, self._kept = model, frame[list(keep)]
        self._level, self._quantiles, self._above = level, quantiles, above
        self._inputs, self.notes = model_inputs(model, frame, spare=keep)
        self.unfamiliar, self._exposure = 0, None
        if name := model._about.get("roles", {}).get("exposure"):
            if found := roles_in(frame, {"exposure": name}):
                self._exposure = read_amounts(frame[found["exposure"]], "exposure", model._encoder.na)
            else:
                self.notes.append(
                    f"The table has no column {quoted(name)}, so the predictions are for one unit of it."
                )

    def __iter__(self) -> Iterator[bytes]:
        for rows, distribution, unfamiliar in self._model._in_batches(self._inputs, exposure=self._exposure):
            self.unfamiliar += int(unfamiliar.sum())
            names, cells = zip(
                *self._columns(distribution), ("unfamiliar", flag_cells(unfamiliar)), strict=True
            )
            if rows.start == 0:
                yield header_line([*self._kept_names(names), *names])
            yield lines([*(text_cells(column.iloc[rows]) for _, column in self._kept.items()), *cells])

    def _columns(self, distribution: Any) -> _Columns:
        if self._model._task == "regression":
            targets = _regression_columns(distribution, self._level, self._quantiles, self._above)
        else:
            each = distribution if isinstance(distribution, list) else [distribution]
            targets = [_classification_columns(one) for one in each]
        if len(targets) == 1:
            return targets[0]
        prefixes = self._model.target_names_ or [f"y{at}" for at in range(len(targets))]
        return [
            (f"{prefix}_{name}", cells)
            for prefix, columns in zip(prefixes, targets, strict=True)
            for name, cells in columns
        ]

    def _kept_names(self, predicted: Sequence[str]) -> list[str]:
        names: list[str] = []
        for original in self._kept.columns:
            name = original
            while name in predicted or name in names or (name != original and name in self._kept.columns):
                name = f"input_{name}"
            if name != original:
                self.notes.append(
                    f"The kept column {quoted(original)} is called {quoted(name)} in the output."
                )
            names.append(name)
        return names


def input_names(model: Any) -> list[str]:
    """The names that a table needs. A model that was fitted on an array has none."""
    names = [str(column.name) for column in model._encoder.columns]
    return [] if names == [str(at) for at in range(len(names))] else names


def model_inputs(model: Any, frame: pd.DataFrame, *, spare: Sequence[str]) -> tuple[pd.DataFrame, list[str]]:
    """Without names to go by, the columns go by position; the `spare` ones only if they are needed."""
    count = len(model._encoder.columns)
    if input_names(model):
        return frame, []
    # This is the header that pandas writes for an array.
    if set(numbers := [str(at) for at in range(count)]) <= set(frame.columns):
        return frame[numbers], []
    inputs = frame if frame.shape[1] == count else frame.drop(columns=list(spare))
    if inputs.shape[1] != count:
        raise InputError(
            f"The model was fitted on {counted(count, 'column')} without names, and the table has "
            f"{inputs.shape[1]:,}. Give it just those, in the same order, or fit on a DataFrame."
        )
    return inputs.set_axis(range(count), axis=1), ["The model has no column names, so they go by position."]


def _regression_columns(
    distribution: Any, level: float, quantiles: Sequence[float], above: Sequence[float]
) -> list[_Columns]:
    lower, upper = distribution.interval(level)
    amounts = {
        name: getattr(distribution, name) for name in ("mean", "std", "epistemic_std", "aleatoric_std")
    }
    amounts |= {"lower": lower, "upper": upper}
    amounts |= {f"q_{as_text(q)}": distribution.quantile(q) for q in quantiles}
    chances = {f"p_above_{as_text(value)}": 1 - distribution.cdf(value) for value in above}
    arrays = {
        name: (field[:, None] if field.ndim == 1 else field).numpy().T
        for name, field in (amounts | chances).items()
    }
    return [
        [
            (name, number_cells(values[target], resolving=std if name in amounts else math.inf))
            for name, values in arrays.items()
        ]
        for target, std in enumerate(arrays["std"])
    ]


def _classification_columns(distribution: Any) -> _Columns:
    labels = [as_text(label) for label in distribution.classes]
    return [
        ("label", text_cells(labels).take(distribution.label.numpy())),
        *((f"p_{label}", number_cells(p)) for label, p in zip(labels, distribution.probs.T, strict=True)),
        ("epistemic", number_cells(distribution.epistemic)),
        ("aleatoric", number_cells(distribution.aleatoric)),
    ]
