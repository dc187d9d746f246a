"""What the user says about a file, where the file itself cannot."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReadOptions:
    """Each field is the command-line option of that name."""

    encoding: str | None = None
    sheet: str | None = None
    decimal: str | None = None  # "." or ",".
    dates: str | None = None  # "day-first" or "month-first".
