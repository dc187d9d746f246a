"""`dither inspect`."""

from typing import Annotated

import typer

from dither.cli._arguments import TableArgument
from dither.cli._reading import (
    CategoryOption,
    DatesOption,
    DecimalOption,
    EncodingOption,
    SheetOption,
    open_table,
)
from dither.cli._terminal import say
from dither.errors import InputError

_WIDEST_NAME = 32


def inspect(
    table: TableArgument,
    na: Annotated[
        list[str] | None,
        typer.Option(metavar="CODE", help="A value that means missing, such as -200. May be repeated."),
    ] = None,
    category: CategoryOption = None,
    encoding: EncodingOption = None,
    sheet: SheetOption = None,
    decimal: DecimalOption = None,
    dates: DatesOption = None,
) -> None:
    """Show how a table and each of its columns would be read."""
    from dither._reading import Column, counted
    from dither._study import missing_codes

    read, codes = open_table(table, encoding, sheet, decimal, dates, category=category), na or []
    frame = read.frame
    for line in (f"{counted(len(frame), 'row')}, {counted(frame.shape[1], 'column')}.", *read.notes, ""):
        say(line)
    width = min(max(map(len, frame.columns)), _WIDEST_NAME)
    problems = []
    for name, column in frame.items():
        try:
            reading = Column.fit(column, codes, alone=frame.shape[1] == 1).reading
        except InputError as error:
            # The other columns are still worth seeing, and may have problems of their own.
            reading = "cannot be read: see below"
            problems.append(str(error))
        say(f"{name:{width}}  {reading}", indent="  ")
    for warning in missing_codes(frame, na=codes):
        say()
        say(f"Warning: {warning}", fg="yellow")
    if problems:
        raise InputError("\n".join(problems))
