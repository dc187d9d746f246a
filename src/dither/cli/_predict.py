"""`dither predict`."""

import contextlib
import math
import sys
from pathlib import Path
from typing import Annotated

import typer

from dither.cli._arguments import ModelArgument, TableArgument, named_columns, open_model
from dither.cli._files import check_output, writing
from dither.cli._reading import DatesOption, DecimalOption, EncodingOption, SheetOption, open_table
from dither.cli._terminal import note, warnings_shown
from dither.errors import InputError


def predict(
    model: ModelArgument,
    table: TableArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write here, and not to standard output.")
    ] = None,
    interval: Annotated[
        float, typer.Option(metavar="P", help="The probability between lower and upper, for regression.")
    ] = 0.9,
    quantiles: Annotated[
        list[str] | None,
        typer.Option(metavar="P,Q", help="Also write these quantiles, such as 0.1,0.5,0.9, for regression."),
    ] = None,
    above: Annotated[
        list[float] | None,
        typer.Option(
            metavar="VALUE", help="Also write the probability of a target above this. May be repeated."
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Columns of the table to copy to the output. May be repeated."),
    ] = None,
    encoding: EncodingOption = None,
    sheet: SheetOption = None,
    decimal: DecimalOption = None,
    dates: DatesOption = None,
) -> None:
    """Write a prediction and its uncertainty for each row of a table, as CSV."""
    if not 0 < interval < 1:
        raise InputError(f"--interval must be between 0 and 1, such as 0.9 for 90%, got {interval:g}.")
    levels = [_level(text) for listed in quantiles or () for text in listed.split(",")]
    if wrong := [value for value in above or () if not math.isfinite(value)]:
        raise InputError(f"--above must be a number in the target's units, got {wrong[0]}.")
    out = None if out == Path("-") else out
    if out is not None:
        check_output("--out", out, {"the table": table, "the model": model}, stream=True)
        if out.suffix.lower() in (".xlsx", ".xls", ".parquet"):
            raise InputError(f"Predictions are written as CSV. Give --out {out.with_suffix('.csv')}.")
    estimator = open_model(model, table)
    if (levels or above) and hasattr(estimator, "classes_"):
        raise InputError(
            f"{'--quantiles' if levels else '--above'} is for regression, and {model} predicts classes. "
            "Leave it out: each class's probability is written anyway."
        )
    from dither._reading import counted
    from dither._study.scoring import PredictionTable, input_names

    read = open_table(
        table, encoding, sheet, decimal, dates, expected=input_names(estimator), model=estimator
    )
    kept = named_columns(read.frame.columns, keep)
    for text in read.notes:
        note(text)
    predictions = PredictionTable(
        estimator, read.frame, level=interval, keep=kept, quantiles=levels, above=above or ()
    )
    with warnings_shown(), writing(out) if out else contextlib.nullcontext(sys.stdout.buffer) as file:
        file.writelines(predictions)
        file.flush()
    for text in predictions.notes:
        note(text)
    note(
        f"Predicted {counted(len(read.frame), 'row')}, {predictions.unfamiliar:,} of them unfamiliar."
        + (f" Saved as {out}" if out else "")
    )


def _level(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (level := float(text)) < 1:
            return level
    raise InputError(f"--quantiles takes numbers between 0 and 1, such as 0.1,0.5,0.9, got {text!r}.")
