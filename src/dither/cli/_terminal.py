"""Prints plain text. Nothing in a name or a cell is taken for markup or for a terminal's command."""

import contextlib
import re
import shutil
import sys
import textwrap
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import typer

from dither.errors import DitherWarning

if TYPE_CHECKING:
    from dither._scoring import Verdict

# Control characters, marks that reverse the direction of text, and halves of a character.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {"good": "green", "mixed": "yellow", "poor": "red"}
_WIDEST, _WIDEST_NAME = 110, 32


def say(text: str = "", *, err: bool = False, indent: str = "", **style: Any) -> None:
    """Only a terminal gets its lines wrapped, so that a log can be searched."""
    stream = sys.stderr if err else sys.stdout
    text = indent + _printable(text, getattr(stream, "encoding", None))
    if stream.isatty():
        width = min(shutil.get_terminal_size().columns, _WIDEST)
        text = textwrap.fill(
            text, width, subsequent_indent=f"{indent}  ", break_on_hyphens=False, break_long_words=False
        )
    typer.secho(text, err=err, **style)


def note(text: str = "", **style: Any) -> None:
    say(text, err=True, **style)


def warn(text: str) -> None:
    note(f"Warning: {text}", fg="yellow")


def show_readings(readings: dict[str, str]) -> None:
    names = [_printable(name) for name in readings]
    width = min(max(map(_width, names)), _WIDEST_NAME)
    for name, reading in zip(names, readings.values(), strict=True):
        note(f"{name}{' ' * (width - _width(name))}  {reading}", indent="  ")


def show_scores(rows: Sequence[Sequence[str]]) -> None:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        figures = "".join(cell.rjust(width + 3) for cell, width in zip(cells, others, strict=True))
        say(name.ljust(first) + figures, indent="  ")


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


def _printable(text: str, encoding: str | None = None) -> str:
    text = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
    return text.encode(encoding, "backslashreplace").decode(encoding) if encoding else text


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
