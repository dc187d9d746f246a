"""`dither demo`."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dither.cli._files import writing
from dither.cli._fit import carry_out
from dither.errors import InputError

if TYPE_CHECKING:
    from dither._demo import Results


def demo(
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder for the picture and the report.")
    ] = Path("dither-demo"),
) -> None:
    """See how each method treats digits and other images, then a report on a table."""
    _prepare(out)
    typer.echo("Training one network three ways. The first run also compiles the kernels.", err=True)
    from dither._demo import demo_figure, run

    results = run()
    _show(results)
    picture = out / "demo.png"
    with writing(picture) as file:
        demo_figure(results).savefig(file, format="png")
    typer.echo(f"\nSaved {picture}")
    _report_on_a_table(out / "report.html")


def _report_on_a_table(report: Path) -> None:
    from dither._demo import SOURCE, TARGET, diabetes
    from dither._study import prepare

    typer.echo(f"\nNow what dither fit does, for {TARGET} in {SOURCE}.", err=True)
    carry_out(prepare(diabetes(), TARGET), {"random_state": 0}, source=SOURCE, out=None, report=report)


def _prepare(folder: Path) -> None:
    """Fails before the training, not after it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. Give --out another folder.") from error


def _show(results: "Results") -> None:
    methods, kinds = results.methods, list(results.images)
    tables = {
        "Held-out digits": {
            "accuracy": [f"{method.accuracy:.1%}" for method in methods],
            "NLL (lower is better)": [f"{method.nll:.3f}" for method in methods],
            "calibration error (lower is better)": [f"{method.calibration_error:.3f}" for method in methods],
        },
        "Mean confidence in the top guess": {
            kind: [f"{method.mean_confidence(kind):.0%}" for method in methods] for kind in kinds
        },
        "Told from digits by entropy (AUROC)": {
            kind: [f"{method.auroc[kind]:.3f}" for method in methods] for kind in methods[0].auroc
        },
    }
    names = [method.name for method in methods]

    def line(label: str, cells: list[str]) -> str:
        return f"{label:38}" + "".join(c.rjust(max(len(n), 6) + 3) for c, n in zip(cells, names, strict=True))

    typer.echo(f"\n{results.setup}")
    for title, rows in tables.items():
        typer.secho(f"\n{line(title, names)}", bold=True)
        for label, cells in rows.items():
            typer.echo(line(f"  {label}", cells))
    typer.echo("\n" + "\n".join(results.findings()) + "\n")
    for method in methods:
        typer.echo(f"{method.name}: {method.settings}" + ("" if method.converged else "; not converged"))
    for method in methods:
        for caution in method.cautions:
            typer.echo(f"Note on {method.name}: {caution}", err=True)
