"""Rows that belong together, such as the visits of one patient."""

import numpy as np
import pandas as pd

from dither._reading import Labels, MissingCodes, is_called_an_identifier
from dither._study._readable import readable_columns

_MOST_ROWS = 20_000
# Fewer make an ordinary category, such as a month, of which no new one is expected.
_FEWEST_GROUPS = 15


def group_numbers(column: pd.Series, na: MissingCodes) -> np.ndarray:
    """A number for each row. One with a blank is a group by itself."""
    labels = Labels.of(column, na)
    return np.where(labels.codes < 0, len(labels.keys) + np.arange(len(column)), labels.codes)


def likely_group(frame: pd.DataFrame, na: MissingCodes) -> str | None:
    """The column that most plainly names many things with several rows each, if any does.

    Quantities repeat too, so numbers count only under a name such as `id`, or with each one's rows together.
    """
    found = []
    frame = frame.iloc[:_MOST_ROWS]
    for name, kind, values in readable_columns(frame, ["category", "identifier", "number"], na):
        codes = pd.factorize(values[~np.isnan(values)])[0]
        counts, called = np.bincount(codes), is_called_an_identifier(name)
        if (values % 1 > 0).any() or counts[counts > 1].sum() <= len(frame) / 2:
            continue
        # Counted so that one large level and a tail of small ones are not many.
        effective = len(codes) ** 2 / (counts @ counts)
        together = np.count_nonzero(np.diff(codes)) < len(counts)
        if effective >= _FEWEST_GROUPS and (kind != "number" or called or together):
            found.append((called, together, effective, name))
    return max(found)[-1] if found else None
