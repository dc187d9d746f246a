"""`dither evaluate`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from dither.cli._arguments import ModelArgument, TableArgument, open_model
from dither.cli._reading import DatesOption, DecimalOption, EncodingOption, SheetOption, open_table
from dither.cli._terminal import note, say, show_table, show_verdict, warnings_shown
from dither.errors import InputError


def evaluate(
    model: ModelArgument,
    table: TableArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
    encoding: EncodingOption = None,
    sheet: SheetOption = None,
    decimal: DecimalOption = None,
    dates: DatesOption = None,
) -> None:
    """Score a model on a table that has the target column."""
    estimator = open_model(model, table)
    target = _target_name(estimator, model)
    from dither._reading import counted, find_column, quoted
    from dither._study.scoring import evaluate_table, input_names, judge, model_inputs, score_table

    expected = [*input_names(estimator), target]
    read = open_table(table, encoding, sheet, decimal, dates, expected=expected, model=estimator)
    try:
        column = find_column(read.frame.columns, target)
    except InputError as error:
        raise InputError(f"Scoring needs the model's target. {error}") from error
    inputs, notes = model_inputs(estimator, read.frame.drop(columns=column), spare=())
    for text in [*read.notes, *notes]:
        note(text)
    with warnings_shown():
        evaluation = evaluate_table(estimator, inputs, read.frame[column])
    for text in evaluation.notes:
        note(text)
    if as_json:
        typer.echo(json.dumps({"target": target, **evaluation.as_json()}, indent=2, allow_nan=False))
        return
    say(f"Scores for {quoted(target)} on {counted(evaluation.rows, 'row')}:")
    show_table(score_table(evaluation), figures=True)
    show_verdict(judge(evaluation))


def _target_name(estimator: Any, path: Path) -> str:
    names = estimator.target_names_
    if not names:
        raise InputError(
            f"The target of {path} has no name, so it cannot be found in a table. Fit on a pandas Series "
            "that has one, or score the model in Python with dither.metrics."
        )
    if len(names) > 1:
        raise InputError(
            f"{path} has {len(names)} targets, and evaluate scores one. Use dither.metrics in Python."
        )
    return str(names[0])
