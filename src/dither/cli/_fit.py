"""`dither fit`."""

import math
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dither.cli._arguments import TableArgument, named_columns
from dither.cli._files import check_output, writing
from dither.cli._reading import (
    CategoryOption,
    DatesOption,
    DecimalOption,
    EncodingOption,
    NaOption,
    SheetOption,
    open_table,
)
from dither.cli._terminal import note, say, show_table, show_verdict, warn, warnings_shown
from dither.errors import InputError

if TYPE_CHECKING:
    from dither._study import Study
    from dither._study.scoring import Evaluation


Task = StrEnum("Task", ["regression", "classification"])
Method = StrEnum("Method", ["sghmc", "sgld", "bbb", "ivon", "vadamw", "map"])
Likelihood = StrEnum(
    "Likelihood",
    ["auto", "heteroscedastic_t", "heteroscedastic", "gaussian", "student_t", "negative_binomial"],
)


def fit(
    table: TableArgument,
    target: Annotated[str, typer.Option(metavar="COLUMN", help="The column to predict.")],
    out: Annotated[Path, typer.Option(metavar="MODEL", help="The file to save the model in.")],
    drop: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Columns to leave out. May be repeated.")
    ] = None,
    time: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Hold out the latest rows by this column.")
    ] = None,
    group: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Hold out whole groups, such as patients, by this column."),
    ] = None,
    weight: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="How much each row counts, in the fit and the scores."),
    ] = None,
    exposure: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="What the target grows in proportion to, such as years insured."),
    ] = None,
    na: NaOption = None,
    task: Annotated[
        Task | None,
        typer.Option(
            "--task", metavar="TASK", help="regression or classification. By default the target decides."
        ),
    ] = None,
    method: Annotated[
        Method, typer.Option(metavar="M", help="sghmc, sgld, bbb, ivon, vadamw, or map for a deep ensemble.")
    ] = Method.sghmc,
    likelihood: Annotated[
        Likelihood,
        typer.Option(
            metavar="L",
            help="For regression: auto, heteroscedastic_t, heteroscedastic, gaussian, student_t, or "
            "negative_binomial for counts.",
        ),
    ] = Likelihood.auto,
    effort: Annotated[float, typer.Option(metavar="X", help="Multiplies the length of training.")] = 1.0,
    seed: Annotated[int, typer.Option(metavar="N", help="Decides all that is random.")] = 0,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write a report, as one HTML page.")
    ] = None,
    category: CategoryOption = None,
    encoding: EncodingOption = None,
    sheet: SheetOption = None,
    decimal: DecimalOption = None,
    dates: DatesOption = None,
) -> None:
    """Train a model on a table, score it on held-out rows, and save it."""
    if not 0 < effort < math.inf:
        raise InputError(f"--effort must be a number above 0, such as 0.5 or 2, got {effort:g}.")
    if seed < 0:
        raise InputError(f"--seed must be a whole number from 0 up, got {seed}.")
    check_output("--out", out, {"the table": table})
    if report is not None:
        check_output("--report", report, {"the table": table, "the model": out})
    from dither._study import prepare

    read = open_table(table, encoding, sheet, decimal, dates, expected=[target], category=category)
    study = prepare(
        read,
        target,
        drop=named_columns(read.frame.columns, drop),
        time=time,
        group=group,
        weight=weight,
        exposure=exposure,
        na=na or (),
        task=task and task.value,
        likelihood=likelihood.value,
        seed=seed,
    )
    source = "standard input" if table == "-" else Path(table).name
    note(f"Read {len(read.frame):,} rows and {read.frame.shape[1]:,} columns from {source}.", bold=True)
    _show_study(study)
    settings = {
        "method": method.value,
        "likelihood": likelihood.value,
        "effort": effort,
        "random_state": seed,
    }
    fit_and_report(study, settings, source=source, out=out, report=report)


def fit_and_report(
    study: "Study", settings: dict[str, Any], *, source: str, out: Path | None, report: Path | None
) -> None:
    from dither._study.scoring import fitted

    settings = settings | {"progress": True}
    evaluation = _score_trial(study, settings)
    note()
    note(f"Fitting the final model on all {len(study.y):,} rows.", bold=True)
    with warnings_shown() as doubts:
        model = fitted(study, settings)
    if study.classes is None:
        note(f"The target's distribution: {model.distribution_}.")
    if (diagnosis := model.diagnose()).ok and not diagnosis.converged:
        note("The fit has not converged, which is usual for a network: another seed would differ somewhat.")
    # Drawn before anything is saved, so that a failure cannot leave a new model beside an old report.
    html = ""
    if report is not None:
        from dither._study.report import page

        html = page(study, model, evaluation, source=source, warnings=[*study.warnings, *doubts])
    if out is not None:
        model.set_params(progress=False).save(out)
        note(f"Saved the model as {out}")
    if report is not None:
        with writing(report) as file:
            file.write(html.encode())
        note(f"Saved the report as {report}")


def _show_study(study: "Study") -> None:
    from dither._reading import quoted

    for text in study.notes:
        note(text)
    show_table(study.readings.items(), figures=False, err=True)
    classes = "" if study.classes is None else f" into {len(study.classes):,} classes"
    note(f"Predicting {quoted(study.target)} by {study.task}{classes}, {study.why}.")
    for text in study.warnings:
        warn(text)


def _score_trial(study: "Study", settings: dict[str, Any]) -> "Evaluation | None":
    from dither._study.scoring import judge, score_table, trial, unchecked

    if study.held_out is None:
        show_verdict(unchecked(study.split))
        return None
    note()
    note(f"Fitting a trial model on {(~study.held_out).sum():,} rows.", bold=True)
    evaluation = trial(study, settings)
    for text in evaluation.notes:
        note(text)
    say()
    say(f"Scores on {evaluation.rows:,} held-out rows, {study.split}:")
    show_table(score_table(evaluation), figures=True)
    show_verdict(judge(evaluation, warned=bool(study.warnings), caveats=study.caveats))
    return evaluation
