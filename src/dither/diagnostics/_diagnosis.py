"""The verdict, and how it prints."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

_WIDTH = 100
_SHOWN = {
    "r_hat": "R-hat, predictions",
    "ess": "effective draws, predictions",
    "log_likelihood_r_hat": "R-hat, log-likelihood",
    "log_likelihood_ess": "effective draws, log-likelihood",
    "acceptance": "acceptance rate",
    "divergences": "divergences after burn-in",
    "coverage": "held-out coverage of 90% intervals",
    "overconfidence": "held-out confidence less accuracy",
}
_COLUMNS = {
    "kinetic": "kinetic T",
    "configurational": "config. T",
    "gradient_noise": "grad. noise",
    "balance": "balance",
}
_MOST_ROWS = 12


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Print it for a report.

    Attributes:
        warnings: Why the predictions cannot be relied on, and what to change.
        notes: What was not checked, or is worth knowing.
        measures: The figures behind the verdict, by name.
        tensors: Each tensor's temperatures and gradient noise, by parameter name.
        unconverged: The strict checks that failed. Those that spoil the predictions are in `warnings` too.
    """

    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    measures: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, dict[str, float]] = field(default_factory=dict)
    unconverged: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether the predictions can be relied on. A small model must also have converged."""
        return not self.warnings

    @property
    def converged(self) -> bool:
        """Whether the strict checks on mixing and on the spread have passed. Networks seldom pass them."""
        return not self.unconverged

    def __repr__(self) -> str:
        lines = ["No problem found in the predictions." if self.ok else "Do not trust this posterior yet."]
        lines += _points("!", self.warnings) + _points("-", self.notes)
        if self.converged:
            lines.append("No strict check of convergence failed.")
        elif self.ok:
            lines.append("Not converged, which is usual for a network: another seed would differ somewhat.")
        else:
            lines.append("Not converged.")
        lines += _points("~", [text for text in self.unconverged if text not in self.warnings])
        if figures := [
            f"  {shown:36}{self.measures[key]:>9.4g}" for key, shown in _SHOWN.items() if key in self.measures
        ]:
            lines += ["", *figures]
        return "\n".join(lines + self._table())

    def _table(self) -> list[str]:
        columns = [key for key in _COLUMNS if any(key in row for row in self.tensors.values())]
        if not columns:
            return []
        names = list(self.tensors)[:_MOST_ROWS]
        width = max(map(len, names))
        lines = ["", f"  {'':{width}}" + "".join(f"{_COLUMNS[key]:>13}" for key in columns)]
        for name in names:
            row = self.tensors[name]
            lines.append(
                f"  {name:{width}}"
                + "".join(f"{row[key]:>13.3g}" if key in row else " " * 13 for key in columns)
            )
        if len(self.tensors) > _MOST_ROWS:
            lines.append(f"  and {len(self.tensors) - _MOST_ROWS} more in .tensors")
        return lines


def _points(mark: str, texts: list[str]) -> list[str]:
    return [
        textwrap.fill(text, _WIDTH, initial_indent=f"  {mark} ", subsequent_indent="    ") for text in texts
    ]
