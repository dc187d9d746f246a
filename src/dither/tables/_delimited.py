"""Text files: which encoding, which delimiter, and then the rows."""

import codecs
import collections
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, TextIO

import charset_normalizer

from dither.errors import FileError
from dither.tables._layout import Row
from dither.tables._limits import check_size
from dither.tables._names import quoted

# The rarer inside a cell, the earlier: ties go to the first.
DELIMITERS = {"\t": "tabs", ";": "semicolons", "|": "vertical bars", ",": "commas"}
_NO_DELIMITER = "\x1f"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BLOCK = 1 << 20
_ROWS_SNIFFED = 200


def find_encoding(file: BinaryIO, name: str) -> str:
    head = file.read(_BLOCK)
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if head[:1000].count(0) > len(head[:1000]) / 4:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    decoder, block, lines = codecs.getincrementaldecoder("utf-8")(), head, 0
    try:
        while block:
            decoder.decode(block)
            lines += block.count(b"\n")
            check_size(name, lines - 1, 1)
            block = file.read(_BLOCK)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return _legacy_encoding(block)
    return "utf-8-sig"


def open_rows(text: TextIO, name: str) -> tuple[str, Iterator[Row]]:
    """The delimiter, which is "" for a single column, and the rows."""
    try:
        sample = text.read(_BLOCK)
        sample += text.readline(_BLOCK)
    except UnicodeError as error:
        raise _not_text(name) from error
    _refuse_other_formats(sample, name)
    lines = io.StringIO(sample).readlines()
    if declared := re.match(r'"?sep=(.)"?\s*\n', sample, re.IGNORECASE):
        delimiter, lines[0] = declared[1], "\n"
    else:
        delimiter = _find_delimiter(lines)
    return delimiter, _rows(itertools.chain(lines, text), name, delimiter)


def _legacy_encoding(block: bytes) -> str:
    # A few accents are too little for a statistical guess, and Western text has no long runs of them.
    if not re.search(rb"[\x80-\xff]{4}", block) and not re.search(rb"[\x81\x8d\x8f\x90\x9d]", block):
        return "cp1252"
    telling = re.findall(rb"[^\r\n,;\t]*[\x80-\xff][^\r\n,;\t]*", block)
    guess = charset_normalizer.from_bytes(b"\n".join(telling[:2000])).best()
    return guess.encoding if guess else "cp1252"


def _not_text(name: str) -> FileError:
    return FileError(f"{name} is not a table: it is neither text, nor a workbook, nor Parquet.")


def _refuse_other_formats(sample: str, name: str) -> None:
    head = sample[:4000]
    if head.startswith("%PDF") or len(re.findall(r"[\x01-\x08\x0e-\x19]", head)) > len(head) / 100:
        raise _not_text(name)
    if head and head.count("\0") > len(head) / 2:
        raise _not_text(name)
    for pattern, kind in (
        (r'\s*(\[\s*[\[{]|\{\s*")', "JSON"),
        (r"\s*<(\?xml|!doctype|html|table)", "markup"),
    ):
        if re.match(pattern, head, re.IGNORECASE):
            raise FileError(f"{name} holds {kind}, not a table. Save it as CSV, xlsx or Parquet.")


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter or _NO_DELIMITER, skipinitialspace=delimiter != " ")


def _find_delimiter(lines: list[str]) -> str:
    """The one that splits the most rows into one number of cells."""
    lines = [line for line in lines if line.strip() and not line.startswith("# ")][:_ROWS_SNIFFED] or lines
    if len(lines) > 1 and _one_column_with_commas(lines):
        return ""
    agreeing = {"": 0}
    for delimiter in DELIMITERS:
        widths: collections.Counter[int] = collections.Counter()
        try:
            for cells in _reader(lines, delimiter):
                widths[len(cells)] += 1
        except csv.Error:
            pass  # An open quote. The rows before it still count, and reading will report it.
        # Counted by cells, so that a long title does not outvote a table of one row.
        usual = max(widths, key=lambda width: (width * widths[width], width), default=1)
        if usual > 1:
            agreeing[delimiter] = widths[usual]
    return max(agreeing, key=agreeing.__getitem__)


def _one_column_with_commas(lines: list[str]) -> bool:
    numbers = (re.fullmatch(r"\s*(-?[\d.]+(,[\d.]+)*|[^,;\t|]*)\s*", line) for line in lines[1:])
    return not set(lines[0]) & set(DELIMITERS) and all(numbers)


def _rows(lines: Iterable[str], name: str, delimiter: str) -> Iterator[Row]:
    # A last, blank line shows whether the file ends inside quotes.
    reader = _reader(itertools.chain(lines, ["\n"]), delimiter)
    end, cells = 0, []
    try:
        for cells in reader:
            start, end = end + 1, reader.line_num
            if end > start:
                _refuse_swallowed_rows(cells, name, start, delimiter)
            yield start, cells
    except csv.Error as error:
        raise FileError(
            f"{name} has a cell of more than {csv.field_size_limit():,} characters on line {end + 1}. "
            'Look there for a quote (") that is never closed.'
        ) from error
    except UnicodeError as error:
        raise FileError(
            f"{name} is damaged or changes its encoding after line {end}. Save it again as UTF-8."
        ) from error
    if cells:
        raise _open_quote(name, start, cells[-1])


def _refuse_swallowed_rows(cells: list[str], name: str, line: int, delimiter: str) -> None:
    """A stray quote runs on to the next one, and takes whole rows into its cell."""
    for cell in cells:
        counts = [part.count(delimiter or _NO_DELIMITER) for part in cell.split("\n")[1:]]
        if len(cells) > 2 and counts and min(counts[:-1] or counts) >= len(cells) - 1:
            raise _open_quote(name, line, cell)


def _open_quote(name: str, line: int, cell: str) -> FileError:
    return FileError(
        f'{name} has a quote (") on line {line} that is not closed, before {quoted(cell[:20])}. '
        "Close it or remove it."
    )
