"""The columns of a table as numbers, for checks that must not fail on a bad cell."""

from collections.abc import Container, Iterator

import numpy as np
import pandas as pd

from dither._reading import Labels, MissingCodes, kind_of, read_numbers
from dither.errors import InputError


def readable_columns(
    frame: pd.DataFrame, kinds: Container[str], na: MissingCodes
) -> Iterator[tuple[str, str, np.ndarray]]:
    """The name, kind and values of each column of these `kinds`. Labels are numbered, and NaN is missing."""
    for name, column in frame.items():
        try:
            if (kind := kind_of(column, na=na)) not in kinds:
                continue
            if kind == "number":
                yield str(name), kind, read_numbers(column, na=na)
            else:
                codes = Labels.of(column, na).codes
                yield str(name), kind, np.where(codes < 0, np.nan, codes)
        except InputError:
            continue  # Encoding reports it, and a dropped column need not be readable.
