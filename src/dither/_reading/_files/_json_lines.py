"""JSON Lines: an object for each row."""

import json
from collections.abc import Iterable

import pandas as pd

from dither._reading._files._layout import column_names
from dither._reading._limits import check_size
from dither.errors import FileError


def read_json_lines(lines: Iterable[str], name: str, notes: list[str]) -> pd.DataFrame:
    """Indexed by line. The keys of an inner object become columns such as `address.city`."""
    records = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            records[number] = record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise _not_an_object(name, number) from error
        if not isinstance(record, dict):
            raise _not_an_object(name, number)
        check_size(name, len(records), len(record))
    frame = pd.json_normalize(list(records.values())).convert_dtypes()
    if not frame.shape[1]:
        raise FileError(f"{name} is empty.")
    check_size(name, *frame.shape)
    frame.columns = column_names(list(frame.columns), notes)
    return frame.set_axis(pd.Index(list(records), name="line"))


def _not_an_object(name: str, line: int) -> FileError:
    return FileError(f"Line {line} of {name} is not one whole JSON object. Correct it or remove it.")
