"""Workbooks: which sheet holds the table, and its cells as text."""

import datetime
from collections.abc import Collection, Iterable, Iterator
from typing import Any, BinaryIO

import python_calamine as calamine

from dither._reading._files._layout import HEAD_ROWS, Row, header_of
from dither._reading._limits import check_size
from dither._reading._names import as_text, listed, matching_columns, name_key, quoted
from dither.errors import FileError, InputError


def read_sheet(
    file: BinaryIO, name: str, wanted: str | None, expected: Collection[str]
) -> tuple[list[list[Any]], str]:
    """The typed cells of the `wanted` sheet, or of the one that fits, and a note on which it was."""
    try:
        book = calamine.CalamineWorkbook.from_filelike(file)
        listing = [sheet for sheet in book.sheets_metadata if sheet.typ == calamine.SheetTypeEnum.WorkSheet]
        names = [sheet.name for sheet in listing]
        shown = [sheet.name for sheet in listing if sheet.visible == calamine.SheetVisibleEnum.Visible]
        candidates = (shown or names) if wanted is None else matching_columns(names, wanted)
        sheets = [book.get_sheet_by_name(candidate) for candidate in candidates]
    except calamine.CalamineError as error:
        raise FileError(
            f"Cannot read {name} as a workbook ({error}). If it is an archive, unpack it; if it has a "
            "password or is damaged, save it again."
        ) from error
    if wanted is not None and not sheets:
        raise InputError(f"{name} has no sheet {quoted(wanted)}. Give --sheet one of {listed(names)}.")
    sheets = [sheet for sheet in sheets if sheet.height]
    if not sheets:
        raise FileError(f"{name if wanted is None else f'The sheet {quoted(wanted)}'} is empty.")
    for sheet in sheets:
        check_size(name, sheet.height - 1, sheet.width)
    sheet = _fitting_sheet(sheets, name, expected)
    others = [other.name for other in sheets if other is not sheet]
    passed_over = f", not {listed(others)}. To read another, give --sheet" if others else ""
    return sheet.to_python(skip_empty_area=False), f"Read the sheet {quoted(sheet.name)}{passed_over}."


def as_rows(grid: Iterable[list[Any]], decimal_mark: str) -> Iterator[Row]:
    return enumerate(([_cell_text(cell, decimal_mark) for cell in row] for row in grid), 1)


def _fitting_sheet(
    sheets: list[calamine.CalamineSheet], name: str, expected: Collection[str]
) -> calamine.CalamineSheet:
    """The one with the most `expected` columns. If none has any, the largest stands for what is expected."""
    headers = {
        sheet.name: set(map(name_key, header_of(as_rows(sheet.to_python(nrows=HEAD_ROWS), "."), expected)))
        for sheet in sheets
    }
    sheets = sorted(sheets, key=lambda sheet: -sheet.height * sheet.width)
    wanted = set(map(name_key, expected)) or headers[sheets[0].name]
    hits = [len(headers[sheet.name] & wanted) for sheet in sheets]
    fitting = [sheet for sheet, count in zip(sheets, hits, strict=True) if count == max(hits)]
    if len(fitting) > 1 and max(hits):
        raise InputError(
            f"The sheets {listed([sheet.name for sheet in fitting])} of {name} fit equally well. Choose one "
            "with --sheet."
        )
    return fitting[0]


def _cell_text(cell: Any, decimal_mark: str) -> str:
    if isinstance(cell, float):
        return as_text(cell).replace(".", decimal_mark)
    if isinstance(cell, datetime.timedelta):
        minutes, seconds = divmod(round(cell.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return as_text(cell)
