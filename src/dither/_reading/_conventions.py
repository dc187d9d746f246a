"""What is known about how a file was written: from the user, from its other columns and from training."""

from dataclasses import dataclass

import pandas as pd

_KEY = "dither.conventions"
DAY_FIRST = {"day-first": True, "month-first": False}


@dataclass(frozen=True)
class ReadOptions:
    """Each field is the command-line option of that name."""

    encoding: str | None = None
    sheet: str | None = None
    decimal: str | None = None  # "." or ",".
    dates: str | None = None  # A key of DAY_FIRST.


@dataclass(frozen=True)
class Conventions:
    """pandas hands `attrs` on, so a column or a few rows are later read as the whole file would be."""

    given: ReadOptions = ReadOptions()
    trained: ReadOptions = ReadOptions()  # What the model was fitted with.
    decimal: str | None = None  # The mark that some column cannot be read without.
    typed_decimal: str | None = None  # The mark of a workbook's typed numbers, if no text looks like 1.234.
    likely_decimal: str | None = None  # The mark that a column with 987 and 1,234 suggests.
    point_may_group: bool = False  # Whether the file is of a kind in which 1.234 can be over a thousand.
    day_first: bool | None = None  # The order that some column cannot be read without.
    na_among_numbers: bool = False  # Whether the file writes NA for a missing number.

    @classmethod
    def of(cls, column: pd.Series) -> "Conventions":
        return column.attrs.get(_KEY) or cls()

    def attach(self, table: pd.DataFrame | pd.Series) -> None:
        table.attrs = {_KEY: self}

    @property
    def settled_decimal(self) -> str | None:
        """The mark of a column that does not show its own, unless training was told the other."""
        return self.given.decimal or (self.decimal if self.trained.decimal in (None, self.decimal) else None)

    @property
    def expected_decimal(self) -> str | None:
        """The same, or else a point where there is no reason for doubt."""
        doubtful = self.point_may_group or self.trained.decimal == "," or self.decimal == ","
        return self.settled_decimal or (None if doubtful else ".")
