"""Opens a table, whatever its format."""

import contextlib
import datetime
import gzip
import io
import os
import sys
import tempfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import python_calamine as calamine

from dither.errors import FileError
from dither.tables._cells import Cells, is_text, matches
from dither.tables._dates import DAY_FIRST, Dates
from dither.tables._delimited import DELIMITERS, find_encoding, open_rows
from dither.tables._layout import TEXT, column_names, lay_out
from dither.tables._limits import check_bytes, check_size
from dither.tables._names import as_text, find_column, listed, name_key, quoted
from dither.tables._numbers import DECIMAL_MARK, UNSETTLED, Readings
from dither.tables._options import ReadOptions

__all__ = ["Table", "find_column", "read_table"]

_ENCODING_NAMES = {"utf-8-sig": "UTF-8", "cp1252": "Windows-1252"}
_ROWS_OF_EVIDENCE = 1000
_COLUMNS_OF_EVIDENCE = 200


@dataclass(frozen=True)
class Table:
    """`frame` is indexed by each row's place in the file. Except from Parquet, its cells are text."""

    frame: pd.DataFrame
    notes: list[str]
    # How the file was written, as plain data. A model keeps it, for later files that do not show it.
    conventions: dict[str, str] = field(default_factory=dict)


def read_table(
    source: str | os.PathLike[str],
    *,
    expected: Collection[str] = (),
    options: ReadOptions | None = None,
    trained: Mapping[str, str] | None = None,
) -> Table:
    """Reads a file, or standard input for "-". `expected` names help to find the sheet and the header."""
    name = "Standard input" if source == "-" else os.fspath(source)
    with _opened(source, name) as file:
        head = file.read(16)
        file.seek(0)
        if head.startswith(b"PAR1"):
            table = _read_parquet(file, name)
        elif head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            table = _read_workbook(file, name, expected)
        elif head[4:10] == b'\0\0\0\0{"':
            raise FileError(
                f"{name} is a saved model, not a table. To use it, run: dither predict MODEL TABLE"
            )
        else:
            table = _read_text(file, name, expected)
    if not len(table.frame):
        raise FileError(f"{name} has no rows below its header ({listed(table.frame.columns)}).")
    return table


@contextlib.contextmanager
def _opened(source: str | os.PathLike[str], name: str) -> Iterator[BinaryIO]:
    """The bytes as a file that can be read twice, which a pipe cannot."""
    with contextlib.ExitStack() as stack:

        def spooled(stream: IO[bytes] | gzip.GzipFile) -> BinaryIO:
            copy = stack.enter_context(tempfile.TemporaryFile())
            while block := stream.read(1 << 20):
                copy.write(block)
                check_bytes(name, copy.tell())
            copy.seek(0)
            return copy

        if source == "-" and (sys.stdin is None or sys.stdin.isatty()):
            raise FileError("Nothing is piped to standard input. Pipe a table in, or name a file.")
        try:
            if source == "-":
                file = spooled(sys.stdin.buffer)
            else:
                path = Path(os.path.expanduser(source))
                file = stack.enter_context(path.open("rb"))
                check_bytes(name, path.stat().st_size)
                file = file if path.is_file() else spooled(file)
            compressed = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            file = spooled(gzip.GzipFile(fileobj=file, mode="rb")) if compressed else file
        except FileNotFoundError as error:
            raise FileError(f"There is no file at {name}.") from error
        except (OSError, EOFError, zlib.error) as error:
            raise FileError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from error
        yield file


def _read_text(file: BinaryIO, name: str, expected: Collection[str]) -> Table:
    encoding = find_encoding(file, name)
    file.seek(0)
    with io.TextIOWrapper(file, encoding) as text:
        delimiter, rows = open_rows(text, name)
        frame, notes = lay_out(rows, name, "line", expected)
    marks = _record_conventions(frame)
    if len(marks) == 1:
        frame.attrs[DECIMAL_MARK] = next(iter(marks))
    elif delimiter in (";", "\t"):
        # These are what spreadsheets write where 1.234 is over a thousand.
        frame.attrs[DECIMAL_MARK] = UNSETTLED
    summary = f"Read as {_ENCODING_NAMES.get(encoding, encoding.upper())} text"
    summary += (
        f" separated by {DELIMITERS.get(delimiter, repr(delimiter))}" if delimiter else " in one column"
    )
    summary += ", with decimal commas." if marks == {","} else "."
    return Table(frame, [summary, *notes])


def _read_workbook(file: BinaryIO, name: str, expected: Collection[str]) -> Table:
    try:
        book = calamine.CalamineWorkbook.from_filelike(file)
        worksheets = [
            sheet for sheet in book.sheets_metadata if sheet.typ == calamine.SheetTypeEnum.WorkSheet
        ]
        shown = [sheet for sheet in worksheets if sheet.visible == calamine.SheetVisibleEnum.Visible]
        sheets = [book.get_sheet_by_name(sheet.name) for sheet in shown or worksheets]
    except calamine.CalamineError as error:
        raise FileError(
            f"Cannot read {name} as a workbook ({error}). If it is an archive, unpack it; if it has a "
            "password or is damaged, save it again."
        ) from error
    sheets = [sheet for sheet in sheets if sheet.height]
    if not sheets:
        raise FileError(f"{name} is empty.")
    for sheet in sheets:
        check_size(name, sheet.height - 1, sheet.width)
    wanted = {name_key(column) for column in expected}

    def promise(sheet: calamine.CalamineSheet) -> tuple[int, int]:
        names = {name_key(cell) for row in sheet.to_python(nrows=30) for cell in row}
        return len(names & wanted), sheet.height * sheet.width

    sheet = max(sheets, key=promise)
    grid = sheet.to_python(skip_empty_area=False)
    # Typed numbers are spelled with the decimal mark of those kept as text, so that one rule reads both.
    written = {cell.strip() for row in grid[:_ROWS_OF_EVIDENCE] for cell in row if isinstance(cell, str)}
    mark = "," if Readings.of(pa.array(written, pa.string())).marks() == {","} else "."

    def laid_out(mark: str) -> tuple[pd.DataFrame, list[str], set[str]]:
        cells = ([_cell_text(cell, mark) for cell in row] for row in grid)
        frame, notes = lay_out(enumerate(cells, 1), name, "row", expected)
        return frame, notes, _record_conventions(frame)

    frame, notes, marks = laid_out(mark)
    if mark == "." and marks == {","}:
        # The points were in labels or titles, and the columns of numbers have commas.
        frame, notes, marks = laid_out(mark := ",")
    if marks == {mark} or mark == ",":
        frame.attrs[DECIMAL_MARK] = mark
    others = [other.name for other in sheets if other is not sheet]
    passed_over = f", not {listed(others)}" if others else ""
    return Table(frame, [f"Read the sheet {quoted(sheet.name)}{passed_over}.", *notes])


def _cell_text(cell: Any, decimal_mark: str) -> str:
    if isinstance(cell, float):
        return as_text(cell).replace(".", decimal_mark)
    if isinstance(cell, datetime.timedelta):
        minutes, seconds = divmod(round(cell.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return as_text(cell)


def _read_parquet(file: BinaryIO, name: str) -> Table:
    def exact_type(kind: pa.DataType) -> Any:
        """NumPy would turn whole numbers with gaps into floats, and text into Python objects."""
        if pa.types.is_string(kind) or pa.types.is_large_string(kind):
            return TEXT
        return pd.ArrowDtype(kind) if pa.types.is_integer(kind) else None

    try:
        parquet = pq.ParquetFile(file)
        check_size(name, parquet.metadata.num_rows, len(parquet.schema_arrow))
        data = parquet.read()
        data = data.select(
            [at for at, n in enumerate(data.column_names) if not n.startswith("__index_level_")]
        )
        notes = ["Read as Parquet."]
        data = data.rename_columns(column_names(data.column_names, notes))
        frame = data.to_pandas(types_mapper=exact_type, ignore_metadata=True, date_as_object=False)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise FileError(f"Cannot read {name} as Parquet: {error}") from error
    frame.index = pd.RangeIndex(1, len(frame) + 1, name="row")
    frame.attrs = {}
    _record_conventions(frame)
    return Table(frame, notes)


def _record_conventions(frame: pd.DataFrame) -> set[str]:
    """Notes the file's order of day and month in `attrs`, and returns the decimal marks that it uses.

    pandas hands `attrs` on, so a column or a few rows are later read as the whole file would be.
    """
    marks, orders = set(), set()
    sample = frame.iloc[:, :_COLUMNS_OF_EVIDENCE]
    sample = sample.sample(_ROWS_OF_EVIDENCE, random_state=0) if len(sample) > _ROWS_OF_EVIDENCE else sample
    for _, column in sample.items():
        if not is_text(column):
            continue
        cells = Cells.of(column)
        texts = cells.texts.filter(~cells.unmeasured())
        if matches(texts, r"\d[.,]\d").any() and (readings := Readings.of(texts)).numeric.mean() > 0.9:
            marks |= readings.marks()
        if matches(texts, r"^\d\d?[-/]\d\d?[-/]\d").any() and (dates := Dates.of(texts)).valid.mean() > 0.9:
            orders |= set(dates.orders())
    if len(orders) == 1:
        frame.attrs[DAY_FIRST] = orders.pop()
    return marks
