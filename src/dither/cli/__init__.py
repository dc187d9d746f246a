"""The `dither` command. Each subcommand imports what it needs when it runs, so that `--help` is instant."""

from typing import Annotated, NoReturn

import typer

import dither
from dither.cli._demo import demo
from dither.cli._evaluate import evaluate
from dither.cli._fit import fit
from dither.cli._inspect import inspect
from dither.cli._predict import predict
from dither.cli._terminal import note
from dither.errors import DitherError

_app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for _command in (demo, fit, predict, evaluate, inspect):
    _app.command()(_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"dither {dither.__version__}")
        raise typer.Exit


@_app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Bayesian neural networks for PyTorch, at the price of ordinary training."""


def main(arguments: list[str] | None = None) -> None:
    """Runs the command line and exits. An error that the user can put right gets no traceback."""
    try:
        _app(args=arguments, prog_name="dither")
    except (DitherError, OSError) as error:
        _fail(str(error))
    except MemoryError:
        _fail("There is not enough memory. Use fewer rows at a time, or fewer columns.")


def _fail(message: str) -> NoReturn:
    for line in f"Error: {message}".split("\n"):
        note(line)
    raise SystemExit(1) from None
