"""The `dither` command. Each subcommand imports what it needs when it runs, so that `--help` is instant."""

from typing import Annotated

import typer

import dither
from dither.cli._demo import demo
from dither.errors import DitherError

_app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
_app.command()(demo)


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
        typer.echo(f"Error: {error}", err=True)
        raise SystemExit(1) from None
