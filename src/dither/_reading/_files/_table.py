"""Opens a table, whatever its format."""

import contextlib
import dataclasses
import gzip
import itertools
import os
import re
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

from dither._reading._cells import Cells, is_text, matches
from dither._reading._conventions import Conventions, ReadOptions
from dither._reading._dates import Dates
from dither._reading._files._decoding import (
    checked_encoding,
    decoded_lines,
    encoding_name,
    find_encoding,
    is_unicode,
)
from dither._reading._files._delimited import DELIMITERS, SPACES, open_rows
from dither._reading._files._json_lines import read_json_lines
from dither._reading._files._layout import TEXT, column_names, lay_out
from dither._reading._files._sheets import as_rows, read_sheet
from dither._reading._limits import check_bytes, check_size
from dither._reading._names import listed, quoted
from dither._reading._numbers import Readings, column_readings
from dither.errors import FileError, InputError

_ROWS_OF_EVIDENCE = 1000
_COLUMNS_OF_EVIDENCE = 200
# Not the sheet: a later workbook may have the training sheet too, and scores on that would flatter.
_KEPT_OPTIONS = ("encoding", "decimal", "dates")
_OTHER_FORMATS = {
    "JSON": r'\s*(\[\s*[\[{]|\{\s*")',
    "markup": r"\s*<(\?xml|!doctype|html|table)",
    "a PDF": "%PDF",
}


@dataclass(frozen=True)
class Table:
    """`frame` is indexed by each row's place in the file. But for Parquet and JSON, its cells are text."""

    frame: pd.DataFrame
    notes: list[str]
    # How the file was written. A model keeps this, for later files that do not show it.
    conventions: dict[str, str] = field(default_factory=dict)


def read_table(
    source: str | os.PathLike[str],
    *,
    expected: Collection[str] = (),
    options: ReadOptions | None = None,
    trained: Mapping[str, str] | None = None,
) -> Table:
    """Reads a file, or standard input for "-". `expected` names help to find the sheet and the header.

    `trained` holds the `conventions` of a model's training table.
    """
    name = "Standard input" if source == "-" else os.fspath(source)
    earlier = ReadOptions(**{key: (trained or {}).get(key) for key in _KEPT_OPTIONS})
    known = Conventions(options or ReadOptions(), earlier)
    with _opened(source, name) as file:
        head = file.read(16)
        file.seek(0)
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            table = _read_workbook(file, name, expected, known)
        elif known.given.sheet is not None:
            raise InputError(f"{name} is not a workbook, so it has no sheets. Leave out --sheet.")
        elif head.startswith(b"PAR1"):
            table = _read_parquet(file, name, known)
        elif head[4:10] == b'\0\0\0\0{"':
            raise FileError(
                f"{name} is a saved model, not a table. To use it, run: dither predict MODEL TABLE"
            )
        else:
            table = _read_text(file, name, expected, known)
    if not len(table.frame):
        raise FileError(f"{name} has no rows below its header ({listed(table.frame.columns)}).")
    given = {key: value for key in ("decimal", "dates") if (value := getattr(known.given, key))}
    return dataclasses.replace(table, conventions=table.conventions | given)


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


def _read_text(file: BinaryIO, name: str, expected: Collection[str], known: Conventions) -> Table:
    given = known.given.encoding
    encoding = find_encoding(file, name, known.trained.encoding) if given is None else checked_encoding(given)
    lines = decoded_lines(file, name, encoding)
    head = list(itertools.islice(lines, 50))
    start, lines = "".join(head), itertools.chain(head, lines)
    notes: list[str] = []
    if re.match(r'\s*\{\s*".*\}\s*(\n\s*\{|$)', start):
        frame, layout = read_json_lines(lines, name, notes), "in JSON Lines"
        _with_evidence(frame, known).attach(frame)
    else:
        for kind, pattern in _OTHER_FORMATS.items():
            if re.match(pattern, start, re.IGNORECASE):
                raise FileError(
                    f"{name} holds {kind}, not a table. Save it as CSV, xlsx, Parquet or JSON Lines."
                )
        delimiter, rows = open_rows(lines, name)
        frame, notes = lay_out(rows, name, "line", expected, spaced=delimiter == SPACES)
        # These are what spreadsheets write where 1.234 is over a thousand.
        known = _with_evidence(frame, dataclasses.replace(known, point_may_group=delimiter in (";", "\t")))
        known.attach(frame)
        between = SPACES if delimiter == SPACES else DELIMITERS.get(delimiter, repr(delimiter))
        layout = f"separated by {between}" if delimiter else "in one column"
        layout += ", with decimal commas" if known.expected_decimal == "," else ""
    summary = [f"Read as {encoding_name(encoding)} text {layout}."]
    if is_unicode(encoding):
        return Table(frame, [*summary, *notes])
    if given is None and known.trained.encoding is None:
        word = re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", start)
        sample = quoted(word[0]) if word else "a letter"
        summary.append(f"The encoding is a guess. If {sample} looks wrong, give --encoding.")
    return Table(frame, [*summary, *notes], {"encoding": encoding})


def _read_workbook(file: BinaryIO, name: str, expected: Collection[str], known: Conventions) -> Table:
    grid, summary = read_sheet(file, name, known.given.sheet, expected)
    # Typed numbers are spelled with the decimal mark of those kept as text, so that one rule reads both.
    texts = {cell for row in grid for cell in row if isinstance(cell, str)}
    written = Cells.of(pd.Series(list(texts), dtype=TEXT)).texts
    readings = Readings.of(written.filter(matches(written, r"\d[.,]|[.,]\d")))
    marks = readings.only(~readings.worded).marks()
    mark = known.given.decimal or (marks.pop() if len(marks) == 1 else known.trained.decimal or ".")

    def laid_out(mark: str) -> tuple[pd.DataFrame, list[str], Conventions]:
        frame, notes = lay_out(as_rows(grid, mark), name, "row", expected)
        return frame, notes, _with_evidence(frame, known)

    frame, notes, found = laid_out(mark)
    if not known.given.decimal and found.decimal not in (None, mark):
        # The first mark was in labels or titles, and the columns of numbers have the other.
        frame, notes, found = laid_out(mark := "," if mark == "." else ".")
    # A typed 1.234 is spelled with `mark`, whatever the other columns or training had.
    decimal = mark if mark in (",", found.decimal) or known.trained.decimal else None
    typed = None if readings.ambiguous.any() else mark
    dataclasses.replace(found, decimal=decimal, typed_decimal=typed).attach(frame)
    return Table(frame, [summary, *notes])


def _read_parquet(file: BinaryIO, name: str, known: Conventions) -> Table:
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
    _with_evidence(frame, known).attach(frame)
    return Table(frame, notes)


def _with_evidence(frame: pd.DataFrame, known: Conventions) -> Conventions:
    """Adds what the file's columns show, each of which can settle a doubt in another."""
    marks, likely_marks, orders, na_among_numbers = set(), set(), set(), False
    sample = frame.iloc[:, :_COLUMNS_OF_EVIDENCE]
    sample = sample.sample(_ROWS_OF_EVIDENCE, random_state=0) if len(sample) > _ROWS_OF_EVIDENCE else sample
    for _, column in sample.items():
        if not is_text(column):
            continue
        cells = Cells.of(column)
        filled = ~cells.unmeasured()
        texts, has_na = cells.texts.filter(filled), matches(cells.texts, "^na$").any()
        if matches(texts, r"\d" if has_na else r"\d[.,]\d").any():
            readings = column_readings(cells)
            if readings.numeric[filled].mean() > 0.9:
                marks |= readings.marks()
                likely_marks |= {readings.likely_mark()} - {None}
                na_among_numbers |= bool(has_na)
        if matches(texts, r"^\d\d?[-/]\d\d?[-/]\d").any() and (dates := Dates.of(texts)).valid.mean() > 0.9:
            orders |= set(dates.orders())
    return dataclasses.replace(
        known,
        decimal=_sole(marks),
        likely_decimal=_sole(likely_marks),
        day_first=_sole(orders),
        na_among_numbers=na_among_numbers,
    )


def _sole(found: set[Any]) -> Any:
    return next(iter(found)) if len(found) == 1 else None
