"""`dither inspect`."""

from dither.cli._arguments import TableArgument
from dither.cli._reading import (
    CategoryOption,
    DatesOption,
    DecimalOption,
    EncodingOption,
    NaOption,
    SheetOption,
    open_table,
)
from dither.cli._terminal import say, show_table
from dither.errors import InputError


def inspect(
    table: TableArgument,
    na: NaOption = None,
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
    readings, problems = {}, []
    for name, column in frame.items():
        try:
            readings[name] = Column.fit(column, codes, alone=frame.shape[1] == 1).reading
        except InputError as error:
            # The other columns are still worth seeing, and may have problems of their own.
            readings[name] = "cannot be read: see below"
            problems.append(str(error))
    show_table(readings.items(), figures=False)
    for warning in missing_codes(frame, na=codes):
        say()
        say(f"Warning: {warning}", fg="yellow")
    if problems:
        raise InputError("\n".join(problems))
