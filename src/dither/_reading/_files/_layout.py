"""Finds the table in a grid of text: below titles and units, above totals and footnotes."""

import array
import itertools
import re
import statistics
from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dither._reading._cells import Cells
from dither._reading._limits import check_size
from dither._reading._names import counted, fold, name_key, quoted, tidy
from dither.errors import FileError

Row = tuple[int, list[str]]  # Its number in the file, and its cells.
TEXT = pd.StringDtype("pyarrow")

HEAD_ROWS = 200
_MOST_ROWS_ABOVE_THE_HEADER = 30
_MOST_FOOTNOTES = 20
_CELLS_IN_A_BATCH = 30_000
_BATCHES_IN_A_CHUNK = 32
_FIGURE = re.compile(r"[-+−(]?[$€£]?[.,]?\d[-+\d.,:/ eETZ]*[%)€]?|-?[iI]nf")
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt|totale|totaal|average|mean):?")
_NOTE = re.compile(
    r"[*†‡©].*|(foot)?(notes?|sources?|quelle|hinweis|n\.?b\.?) ?\d?:.*", re.IGNORECASE | re.DOTALL
)


def lay_out(
    rows: Iterator[Row], name: str, unit: str, expected: Collection[str], *, spaced: bool = False
) -> tuple[pd.DataFrame, list[str]]:
    """A frame of text indexed by `unit` ("line" or "row"), and notes on what was left out.

    `spaced` says that runs of spaces part the cells, so that an empty one leaves no trace.
    """
    passed, head = _first_rows(rows)
    if not head:
        raise FileError(f"{name} is empty.")
    check_size(name, 1, _filled(head[0][1]))
    at = _header_place(head, expected)
    line, header = head[at]
    _refuse_figures_as_names(head[at:], name, unit)
    notes = []
    if at:
        title = quoted(next(cell for cell in head[0][1] if cell))
        notes.append(f"Skipped {counted(at, unit)} above the header, starting with {title}.")
    if _holds_units(head[at + 1 :]):
        line = head[at + 1][0]
        notes.append(f"Skipped {unit} {line}, which holds units or descriptions rather than values.")
    body = itertools.chain((row for row in passed if row[0] > line), rows)
    frame, short = _gather(body, len(header), name, unit)
    frame = _without_empty_columns(frame, header, notes)
    frame = _without_empty_rows(frame, short, notes)
    frame = _without_footer(frame, short, notes)
    if len(padded := frame.index.intersection(short)) and frame.shape[1] > 1:
        if spaced:
            raise FileError(
                f"Line {padded[0]} of {name} has fewer cells than the header, and spaces do not show which "
                "are empty. Write NA in them, or save the table as CSV."
            )
        notes.append(
            f"Found {counted(len(padded), 'row')} with fewer cells than the header, the first on {unit} "
            f"{padded[0]}. The last columns were taken as missing there."
        )
    return frame, notes


def header_of(rows: Iterator[Row], expected: Collection[str]) -> list[str]:
    """The names that `lay_out` would find, or none if no row is below them."""
    _, head = _first_rows(rows)
    if not head or (at := _header_place(head, expected)) == len(head) - 1:
        return []
    return [cell for cell in head[at][1] if cell]


def column_names(header: list[str], notes: list[str], places: Collection[int] = ()) -> list[str]:
    """Tidy and unique. A column with no name is called after its place."""
    given = [tidy(header[at]) or f"column {at + 1}" for at in places or range(len(header))]
    names: dict[str, None] = {}
    taken = set(given)
    for name in given:
        if name in names:
            numbered = (f"{name} ({number})" for number in itertools.count(2))
            first, name = name, next(other for other in numbered if other not in taken)
            taken.add(name)
            notes.append(f"The name {quoted(first)} is repeated, so a later column is called {quoted(name)}.")
        names[name] = None
    return list(names)


def _first_rows(rows: Iterator[Row]) -> tuple[list[Row], list[Row]]:
    """The rows taken from the first filled one on, and those of them that are filled."""
    passed, head = [], []
    for number, cells in rows:
        if tidy("".join(cells)):
            head.append((number, [cell.strip() for cell in cells]))
        if head:
            passed.append((number, cells))
        if len(head) == HEAD_ROWS:
            break
    return passed, head


def _filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")


def is_figure(cell: str) -> bool:
    return bool(_FIGURE.fullmatch(cell))


def _figure_columns(rows: list[Row]) -> list[int]:
    """The columns in which these rows hold mostly numbers or dates."""
    columns = itertools.zip_longest(*(cells for _, cells in rows[:20]), fillvalue="")
    return [at for at, cells in enumerate(columns) if sum(map(is_figure, cells)) > 0.7 * _filled(list(cells))]


def _words_over_figures(rows: list[Row]) -> int:
    """In how many columns the first row has a word and the others figures; 0 if it has a figure itself."""
    cells = rows[0][1]
    if any(map(is_figure, cells)):
        return 0
    above = pd.Series([cells[at] for at in _figure_columns(rows[1:]) if at < len(cells)], dtype=TEXT)
    words = Cells.of(above)
    return int(words.counts[~words.unmeasured()].sum())


def _header_place(head: list[Row], expected: Collection[str]) -> int:
    if wanted := {name_key(name) for name in expected}:
        hits = [len(wanted & set(map(name_key, cells))) for _, cells in head[:_MOST_ROWS_ABOVE_THE_HEADER]]
        # One hit could be a title, or a cell that happens to repeat a name.
        if max(hits) > 1:
            return hits.index(max(hits))
    usual = statistics.median_high(_filled(cells) for _, cells in head)

    def is_wide(cells: list[str]) -> bool:
        # pandas and R leave the column of row names unnamed.
        return 2 * _filled(cells) > usual or (len(cells) == 2 and not cells[0])

    def is_comment(cells: list[str]) -> bool:
        return cells[0].startswith("# ") and len(cells) != len(head[-1][1])

    place = next((at for at, (_, cells) in enumerate(head) if is_wide(cells) and not is_comment(cells)), 0)
    if place and _is_sparse_header(head[place - 1], head[place]):
        return place - 1
    if _filled(head[place][1]) >= usual > 1 and wanted & set(map(name_key, head[place][1])):
        return place
    # Export details and group names can be wide too. The header then follows them, and names more.
    for at in range(place + 1, min(len(head), _MOST_ROWS_ABOVE_THE_HEADER)):
        (number, cells), present = head[at], head[place][1]
        gain = _names_in(cells) - _names_in(present)
        after_gap = number > head[at - 1][0] + 1
        repeats = cells == present or any(map(is_figure, cells))
        if not repeats and gain + after_gap > 0 and (_words_over_figures(head[at:]) or (gain and after_gap)):
            place = at
        elif at > place + 1 and len(cells) == len(present) and _filled(present) >= usual > 2:
            break
    return place


def _names_in(cells: list[str]) -> int:
    """An unnamed first column, of row names, counts as named."""
    return len(set(cells) - {""}) + (not cells[0] and all(cells[1:]))


def _is_sparse_header(row: Row, below: Row) -> bool:
    """Whether `row` names only some of the columns, with values straight below it."""
    adjoining = row[0] + 1 == below[0] and len(row[1]) == len(below[1])
    words = _filled(row[1]) > 1 and not any(map(is_figure, row[1]))
    return (
        adjoining
        and words
        and any(is_figure(cell) for name, cell in zip(row[1], below[1], strict=True) if name)
    )


def _refuse_figures_as_names(rows: list[Row], name: str, unit: str) -> None:
    number, header = rows[0]
    above = [header[at] for at in _figure_columns(rows[1:] or rows) if at < len(header) and header[at]]
    if not above or not all(map(is_figure, above)):
        return
    # Years, wavelengths and pandas' own 0, 1, 2 do name columns, and they rise in even steps.
    steps = np.diff(pd.to_numeric(above, errors="coerce"))
    if above == ["0"] or (
        len(steps) and steps.min() > 0 and steps.max() < 1.5 * steps.min() and _alike(steps)
    ):
        return
    raise FileError(
        f"{name} seems to have no header: {unit} {number} holds values such as {quoted(above[0])}. "
        "Add a first row that names the columns."
    )


def _alike(steps: np.ndarray) -> bool:
    """A single step is always even, so it has to be 1."""
    return len(steps) > 1 or steps[0] == 1


def _holds_units(body: list[Row]) -> bool:
    if len(body) < 2:
        return False
    words = _words_over_figures(body)
    bracketed = all(re.fullmatch(r"[(\[].*[)\]]", cell) for cell in body[0][1] if cell)
    # A word in the only column of figures is more likely a slip, and is reported as one.
    return words > 0 and (bracketed or (len(_figure_columns(body[1:])) > 1 and not _shares_a_value(body)))


def _shares_a_value(rows: list[Row]) -> bool:
    """Whether a cell of the first row comes again in its column, as a category does and a unit does not."""
    first = rows[0][1]
    again = {one for _, cells in rows[1:] for one, other in zip(first, cells, strict=False) if one == other}
    return not Cells.of(pd.Series(list(again), dtype=TEXT)).unmeasured().all()


def _gather(rows: Iterator[Row], width: int, name: str, unit: str) -> tuple[pd.DataFrame, list[int]]:
    """The cells in Arrow arrays, and the numbers of the rows that were too short."""
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    flat: list[str] = []
    numbers, short = array.array("q"), []
    # Only one batch at a time is held as Python strings, which take several times the memory.
    batch = width * max(_CELLS_IN_A_BATCH // width, 250)

    def store() -> None:
        check_size(name, len(numbers) - 1, width)
        texts = pc.utf8_trim_whitespace(pa.array(flat, pa.large_string()))
        texts = pc.if_else(pc.equal(pc.binary_length(texts), 0), None, texts)
        by_column = texts.take(np.arange(len(flat)).reshape(-1, width).T.ravel())
        height = len(flat) // width
        # Merging leaves the allocator no gaps between many small arrays.
        merge = len(flat) == batch and len(numbers) // height % _BATCHES_IN_A_CHUNK == 0
        for at, chunk in enumerate(chunks):
            chunk.append(by_column.slice(at * height, height))
            if merge:
                chunk[-_BATCHES_IN_A_CHUNK:] = [pa.concat_arrays(chunk[-_BATCHES_IN_A_CHUNK:])]
        flat.clear()

    for number, cells in rows:
        if len(cells) < width:
            short.append(number)
            cells = cells + [""] * (width - len(cells))
        elif len(cells) > width:
            _refuse_extra_cells(cells, width, f"{unit.capitalize()} {number} of {name}")
            cells = cells[:width]
        numbers.append(number)
        flat += cells
        if len(flat) == batch:
            store()
    store()
    columns = {at: TEXT.__from_arrow__(pa.chunked_array(parts)) for at, parts in enumerate(chunks)}
    return pd.DataFrame(columns, index=pd.Index(np.array(numbers), name=unit), copy=False), short


def _refuse_extra_cells(cells: list[str], width: int, row: str) -> None:
    if extra := next((cell for cell in cells[width:] if cell.strip()), None):
        raise FileError(
            f"{row} has {len(cells):,} cells but the header has {width:,}, which leaves {quoted(extra)} "
            "over. Put quotes around any cell that holds the delimiter, or name the extra column."
        )


def _without_empty_columns(frame: pd.DataFrame, header: list[str], notes: list[str]) -> pd.DataFrame:
    """A named column stays even if empty, since a model may ask for it."""
    kept = [at for at, name in enumerate(header) if tidy(name) or frame[at].notna().any()]
    if len(kept) < len(header):
        notes.append(f"Skipped {counted(len(header) - len(kept), 'empty column')}.")
        frame = pd.DataFrame({at: frame[at] for at in kept}, copy=False)
    frame.columns = column_names(header, notes, kept)
    return frame


def _without_empty_rows(frame: pd.DataFrame, short: list[int], notes: list[str]) -> pd.DataFrame:
    keep = frame.notna().any(axis=1).to_numpy()
    unwritten = frame.index.isin(short)
    if frame.shape[1] == 1:
        # Here a blank line is how a missing value looks, unless the file ends with it.
        keep = np.logical_or.accumulate((keep | ~unwritten)[::-1])[::-1]
    end = len(keep) - keep[::-1].argmax() if keep.any() else 0
    if skipped := int((~keep[:end]).sum() + (~unwritten[end:]).sum()):
        notes.append(f"Skipped {counted(skipped, 'empty row')}.")
    # A slice shares its memory, and a mask copies it.
    return frame.iloc[:end] if keep[:end].all() else frame[keep]


def _without_footer(frame: pd.DataFrame, short: list[int], notes: list[str]) -> pd.DataFrame:
    if frame.shape[1] < 2:
        return frame
    tail = frame.iloc[-_MOST_FOOTNOTES - 20 :]
    rows = list(zip(tail.index, tail.fillna("").to_numpy().tolist(), strict=True))
    end = len(rows)
    while end > 1 and _is_remark(rows[end - 1][1], frame):
        end -= 1
    # A last row that merely has empty cells is data. A footnote is set off, cut short or out of place.
    among_figures = 0 in _figure_columns(rows[:end])
    most_words = max((len(cells[0].split()) for _, cells in rows[:end]), default=0)
    while end < len(rows):
        number, (first, *_) = rows[end]
        is_prose = _NOTE.fullmatch(first) or len(first.split()) > most_words + 2
        if number > rows[end - 1][0] + 1 or number in short or among_figures or is_prose:
            break
        end += 1
    last = end
    while end > 2 and _is_total(rows[end - 1][1], frame):
        end -= 1
    if end == len(rows):
        return frame
    label = next(cell for cell in rows[end][1] if cell)
    unit = str(frame.index.name)
    notes.append(
        f"Skipped {counted(len(rows) - end, unit)} below the table, from {quoted(label)} on "
        f"{unit} {rows[end][0]}."
    )
    frame = frame.iloc[: len(frame) - (len(rows) - end)]
    return _without_subtotals(frame, rows[end][1].index(label), notes) if end < last else frame


def _without_subtotals(frame: pd.DataFrame, at: int, notes: list[str]) -> pd.DataFrame:
    """A spreadsheet puts "North Total" under the rows of "North", in the column that has the grand total."""
    labels = frame.iloc[:, at].str.lower()
    words = labels.str.extract(rf"^(.*) {_TOTAL.pattern}$")[0]
    if not (found := (words == labels.shift()).fillna(False).astype(bool)).any():
        return frame
    notes.append(
        f"Skipped {counted(int(found.sum()), 'subtotal')}, such as {quoted(frame.iloc[found.argmax(), at])}."
    )
    return frame[~found]


def _is_remark(cells: list[str], frame: pd.DataFrame) -> bool:
    # A note with a delimiter in it, or its text beside "Source:", runs on into the next cells.
    runs_on = _NOTE.fullmatch(cells[0]) and ":" in cells[0]
    if (_filled(cells) != 1 and not runs_on) or not cells[0] or is_figure(cells[0]):
        return False
    if not tidy(cells[0]):
        return True  # The end-of-file mark of old programs.
    is_value = Cells.of(pd.Series(cells[:1])).unmeasured()[0] or (frame.iloc[:, 0] == cells[0]).sum() > 1
    return not is_value


def _is_total(cells: list[str], frame: pd.DataFrame) -> bool:
    words = [(at, cell) for at, cell in enumerate(cells) if cell and not is_figure(cell)]
    if len(words) != 1 or not _TOTAL.fullmatch(fold(words[0][1])):
        return False
    at, label = words[0]
    others = frame.iloc[:, at]
    # "Average" can be a rating too, unless it stands among figures or leaves other cells empty.
    if fold(label) in ("average", "mean") and "" not in cells and not is_figure(str(others.iloc[0])):
        return False
    return bool((others == label).sum() == 1)
