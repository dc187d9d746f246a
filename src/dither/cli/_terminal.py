"""Prints plain text. Nothing in a name or a cell is taken for markup or for a terminal's command."""

import contextlib
import re
import shutil
import sys
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TextIO

import typer

from dither.errors import DitherWarning

if TYPE_CHECKING:
    from dither._study.scoring import Verdict

# Control characters, marks that reverse the direction of text, and halves of a character.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {"good": "green", "mixed": "yellow", "poor": "red"}
_WIDEST, _UNWRAPPED = 110, 10**6


def say(text: str = "", *, err: bool = False, indent: str = "", **style: Any) -> None:
    stream = sys.stderr if err else sys.stdout
    text = indent + _printable(text, stream)
    if width := _width(stream):
        text = textwrap.fill(
            text, width, subsequent_indent=f"{indent}  ", break_on_hyphens=False, break_long_words=False
        )
    typer.secho(text, err=err, **style)


def note(text: str = "", **style: Any) -> None:
    say(text, err=True, **style)


def warn(text: str) -> None:
    note(f"Warning: {text}", fg="yellow")


def show_table(
    rows: Iterable[Sequence[str]], *, figures: bool, err: bool = False, indent: str = "  "
) -> None:
    """Each row has a name, then words, or `figures`, which are aligned on the right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    stream = sys.stderr if err else sys.stdout
    table = Table.grid(padding=(0, 0, 0, 2 + figures))
    for row in rows:
        table.add_row(*(Text(_printable(cell, stream)) for cell in row))
    for at, column in enumerate(table.columns):
        column.justify, column.overflow = "right" if figures and at else "left", "fold"
    console = Console()
    options = console.options.update_width((_width(stream) or _UNWRAPPED) - len(indent))
    for line in console.render_lines(table, options, pad=False):
        typer.echo((indent + "".join(piece.text for piece in line)).rstrip(), err=err)


def show_verdict(verdict: "Verdict") -> None:
    say()
    say(f"{verdict.headline}.", bold=True, fg=_COLOURS[verdict.tone])
    for finding in verdict.findings:
        say(f"{'-' if finding.good else '!'} {finding.text}", indent="  ")


@contextlib.contextmanager
def warnings_shown() -> Iterator[list[str]]:
    """Prints each of dither's warnings once, with no file and line, and keeps its text."""
    shown: list[str] = []
    with warnings.catch_warnings():
        usual = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
            if not issubclass(category, DitherWarning):
                usual(message, category, *place, **more)
            elif (text := " ".join(str(message).split())) not in shown:
                shown.append(text)
                warn(text)

        warnings.simplefilter("always", DitherWarning)
        warnings.showwarning = show
        yield shown


def _printable(text: str, stream: TextIO) -> str:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    text = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _width(stream: TextIO) -> int | None:
    """Only a terminal gets its lines wrapped, so that a log can be searched."""
    return min(shutil.get_terminal_size().columns, _WIDEST) if stream.isatty() else None
