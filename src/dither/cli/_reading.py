"""The options of every command that reads a table, and the reading."""

import dataclasses
from collections.abc import Collection, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dither.cli._arguments import named_columns

if TYPE_CHECKING:
    from dither._reading import Table

_PANEL = "Reading the table"


class DecimalMark(StrEnum):
    point = "."
    comma = ","


class DateOrder(StrEnum):
    day_first = "day-first"
    month_first = "month-first"


EncodingOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The text's encoding, such as windows-1250.", rich_help_panel=_PANEL),
]
SheetOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The sheet of a workbook.", rich_help_panel=_PANEL)
]
DecimalOption = Annotated[
    DecimalMark | None,
    typer.Option(metavar="MARK", help="The decimal mark: . or ,", rich_help_panel=_PANEL),
]
DatesOption = Annotated[
    DateOrder | None,
    typer.Option(metavar="ORDER", help="day-first or month-first.", rich_help_panel=_PANEL),
]
NaOption = Annotated[
    list[str] | None,
    typer.Option(metavar="CODE", help="A value that means missing, such as -200. May be repeated."),
]
CategoryOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="A,B",
        help="Columns that hold codes, not quantities. May be repeated.",
        rich_help_panel=_PANEL,
    ),
]


def open_table(
    source: str,
    encoding: str | None,
    sheet: str | None,
    decimal: DecimalMark | None,
    dates: DateOrder | None,
    *,
    expected: Collection[str] = (),
    category: Sequence[str] | None = None,
    model: Any = None,
) -> "Table":
    """With a `model`, the conventions of its training file settle what this file and the options do not."""
    from dither._reading import ReadOptions, read_table

    options = ReadOptions(encoding, sheet, decimal and decimal.value, dates and dates.value)
    trained = None if model is None else model._about.get("conventions")
    table = read_table(source, expected=expected, options=options, trained=trained)
    if not (codes := named_columns(table.frame.columns, category)):
        return table
    frame = table.frame.astype(dict.fromkeys(codes, "category"))
    return dataclasses.replace(table, frame=frame)
