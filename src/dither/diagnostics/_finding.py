"""What a check has to say, and how it picks out tensors."""

from typing import NamedTuple

from dither.diagnostics._bounds import ERRORS

Tensors = dict[str, dict[str, float]]


class Finding(NamedTuple):
    """The first sentence says what is wrong, and the rest what to do. With neither flag it is a note."""

    text: str
    unreliable: bool = False
    unconverged: bool = False


def outside(tensors: Tensors, key: str, low: float, high: float) -> dict[str, float]:
    """The tensors whose figure is clearly outside the range."""
    return {
        name: row[key]
        for name, row in tensors.items()
        if key in row
        and not low - (slack := ERRORS * row.get(f"{key}_error", 0.0)) <= row[key] <= high + slack
    }


def listed(figures: dict[str, float]) -> str:
    more = f" and {len(figures) - 3} more" if len(figures) > 3 else ""
    return ", ".join(f"{value:.3g} in {name!r}" for name, value in list(figures.items())[:3]) + more
