"""A column's cells as numbers, dates or times, whether they are typed or text."""

import numpy as np
import pandas as pd

from dither._reading._cells import Cells, MissingCodes, cell_at
from dither._reading._dates import DateColumn, Dates, typed_dates, written_dates, written_times
from dither._reading._numbers import typed_numbers, without_codes, written_numbers
from dither._reading._units import Amounts
from dither._reading._zones import Times
from dither.errors import InputError


def read_numbers(
    column: pd.Series, *, na: MissingCodes = (), usual: tuple[float, float] | None = None
) -> np.ndarray:
    """The cells as float64, NaN where missing. `usual`, a range of likely values, can settle 1,234."""
    return number_column(column, na, usual).values


def number_column(
    column: pd.Series, na: MissingCodes = (), usual: tuple[float, float] | None = None
) -> Amounts:
    typed = typed_numbers(column)
    values, unit = written_numbers(Cells.of(column, na), usual) if typed is None else Amounts(typed)
    values = without_codes(values, na)
    if np.isinf(values).any():
        raise InputError(
            f"{cell_at(column, int(np.isinf(values).argmax()))}, which is infinite. Correct the cell, or "
            "declare it as a missing value with --na (na= in Python)."
        )
    return Amounts(values, unit)


def read_dates(column: pd.Series, *, na: MissingCodes = ()) -> np.ndarray:
    """The cells as datetime64[us], NaT where missing. If some carry a zone, all become UTC."""
    return _stamps(date_column(column, na).times)


def as_dates(column: pd.Series, *, na: MissingCodes = ()) -> pd.Series:
    """`read_dates` as a column that says if it is in UTC, so that a model reads it as it does the cells."""
    times = date_column(column, na).times
    dates = pd.Series(_stamps(times), column.index, name=column.name)
    return dates.dt.tz_localize("UTC") if times.zone else dates


def _stamps(times: Times) -> np.ndarray:
    return (times.on_clock(times.zone) * 1e6).round().astype("datetime64[us]")


def date_column(
    column: pd.Series, na: MissingCodes = (), day_first: bool | None = None, last_year: int | None = None
) -> DateColumn:
    times = typed_dates(column)
    if times is None:
        return written_dates(Cells.of(column, na), day_first, last_year)
    if codes := [code for code in na if isinstance(code, str)]:
        declared = Dates.of(Cells.of(pd.Series(codes)).texts).day_first
        times = times._replace(seconds=np.where(np.isin(times.seconds, declared), np.nan, times.seconds))
    return DateColumn(times)


def read_times(column: pd.Series, *, na: MissingCodes = ()) -> np.ndarray:
    """The cells as seconds since midnight, NaN where missing."""
    times = time_column(column, na)
    return times.on_clock(times.zone)


def time_column(column: pd.Series, na: MissingCodes = ()) -> Times:
    if column.dtype.kind == "m":
        # A duration counts from the model's own midnight, so it lacks no zone.
        return Times(read_numbers(column), np.zeros(len(column)))
    return written_times(Cells.of(column, na))
