"""Delimited text: which delimiter, and then the rows. `csv.Sniffer` gives up on a title or on one column."""

import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from dither._reading._cells import Cells
from dither._reading._dates import Dates, clock_times
from dither._reading._files._layout import Row, is_figure
from dither._reading._names import quoted
from dither.errors import FileError

# The rarer inside a cell, the earlier: ties go to the first.
DELIMITERS = {"\t": "tabs", ";": "semicolons", "|": "vertical bars", ",": "commas"}
SPACES = "spaces"  # Any number of them.
_NO_DELIMITER = "\x1f"
_LINES_SEARCHED = 500
_ROWS_SNIFFED = 200


def open_rows(lines: Iterator[str], name: str) -> tuple[str, Iterator[Row]]:
    """The delimiter, which is "" for a single column, and the rows."""
    head = list(itertools.islice(lines, _LINES_SEARCHED))
    if head and (declared := re.match(r'"?sep=(.)"?\s*\n', head[0], re.IGNORECASE)):
        delimiter, head[0] = declared[1], "\n"
    else:
        delimiter = _find_delimiter(head)
    if delimiter == SPACES and head[0].startswith('"'):
        header, first = itertools.islice(_reader(head, SPACES), 2)
        # R's write.table gives the row names no cell in the header.
        head[0] = f'"" {head[0]}' if len(first) == len(header) + 1 else head[0]
    return delimiter, _rows(itertools.chain(head, lines), name, delimiter)


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    if delimiter == SPACES:
        return csv.reader((line.strip() + "\n" for line in lines), delimiter=" ", skipinitialspace=True)
    return csv.reader(lines, delimiter=delimiter or _NO_DELIMITER, skipinitialspace=delimiter != " ")


def _find_delimiter(lines: list[str]) -> str:
    """The one that splits the most rows into one number of cells."""
    lines = [line for line in lines if line.strip() and not line.startswith("# ")][:_ROWS_SNIFFED] or lines
    if _spaced(lines):
        return SPACES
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


def _spaced(lines: list[str]) -> bool:
    """Spaces are also in names and sentences, so they part only a regular table that has figures."""
    try:
        rows = list(_reader(lines, SPACES))
    except csv.Error:
        return False
    width = collections.Counter(map(len, rows)).most_common(1)[0][0] if rows else 0
    regular = [cells for cells in rows if len(cells) == width]
    if width < 2 or len(regular) < max(2, 0.7 * len(rows)):
        return False
    header, *body = regular
    unquoted = [re.sub(r'"[^"]*"|(?<=\d),(?=\d)', "", line.strip()) for line in lines]
    if sum(bool(set(line) & set(DELIMITERS)) for line in unquoted) > len(rows) - len(regular):
        return False
    if set("".join(header)) & set(DELIMITERS):
        return False
    if not any(sum(map(is_figure, cells)) > len(cells) / 2 for cells in zip(*body, strict=True)):
        return False
    # Under "net weight" or "order date", 72 kg and 31 Jan 2024 are one cell each.
    whole = Cells.of(pd.Series([" ".join(cells) for cells in body])).texts
    is_time = Dates.of(whole).valid | ~np.isnan(clock_times(whole).seconds)
    one_word = any(len(set(cells)) == 1 and not is_figure(cells[0]) for cells in zip(*body, strict=True))
    return is_time.mean() < 0.5 and not (width == 2 and one_word)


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
