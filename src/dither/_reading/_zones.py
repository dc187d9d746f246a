"""Times with and without a zone, on one clock."""

import contextlib
from typing import NamedTuple

import numpy as np
import pandas as pd

from dither._reading._cells import cell_at
from dither._reading._names import quoted
from dither.errors import InputError

# The zone of a column whose offsets from UTC differ, and do not say when each applies.
SEVERAL = "?"


class Times(NamedTuple):
    seconds: np.ndarray  # In UTC where a zone is given, and otherwise as written.
    offsets: np.ndarray  # From UTC, in seconds. NaN where no zone is given.
    zone_name: str | None = None

    @property
    def zone(self) -> str:
        """A name, an offset such as +01:00, SEVERAL, or "" if no time has a zone."""
        offsets = np.unique(self.offsets[~np.isnan(self.offsets)])
        if self.zone_name or not len(offsets):
            return self.zone_name or ""
        if len(offsets) > 1:
            return SEVERAL
        hours, minutes = divmod(abs(int(offsets[0])) // 60, 60)
        return f"{'-' if offsets[0] < 0 else '+'}{hours:02}:{minutes:02}" if offsets[0] else "UTC"

    @property
    def naive(self) -> np.ndarray:
        return np.isnan(self.offsets) & ~np.isnan(self.seconds)

    def on_clock(self, zone: str) -> np.ndarray:
        """The seconds in UTC, taking times without a zone to be in `zone`. For "", all as written."""
        if not zone:
            return self.seconds + np.nan_to_num(self.offsets)
        seconds, naive = self.seconds.copy(), self.naive
        # pandas has no offset for a date as far off as 9999-12-31, where a few hours do not matter.
        with contextlib.suppress(ValueError, OverflowError, NotImplementedError):
            if zone != SEVERAL and naive.any():
                written = pd.DatetimeIndex(seconds[naive].astype("datetime64[s]"))
                local = written.tz_localize(zone, np.ones(len(written), dtype=bool), "shift_forward")
                seconds[naive] += (local.tz_convert(None) - written).total_seconds()
        return seconds


def on_trained_clock(
    times: Times, zone: str | None, column: pd.Series, *, daily: bool
) -> tuple[np.ndarray, list[str]]:
    """The seconds as training would have had them, and notes. `daily` says that the hour matters.

    `zone` is training's, or None for a model that did not record it.
    """
    if zone is None:
        return times.seconds, []
    name, notes = quoted(column.name), []
    if not zone and np.nan_to_num(times.offsets).any():
        notes.append(f"The times in {name} have a zone, and had none in training. They were read as written.")
    elif zone == SEVERAL and daily and times.naive.any() and not times.zone:
        raise InputError(
            f"{cell_at(column, int(times.naive.argmax()))}, with no time zone, and training had several "
            "offsets from UTC. Add the offset, as in 2024-01-31T18:30+01:00, or use tz_localize in Python."
        )
    elif zone and times.naive.any():
        read_in = "UTC" if zone == SEVERAL else f"{zone}, as in training"
        notes.append(f"Times in {name} have no zone. They were read in {read_in}.")
    return times.on_clock(zone), notes
