"""Whether a posterior can be trusted. `Posterior.diagnose()` returns a `Diagnosis`."""

from dither.diagnostics._convergence import effective_draws, wanted_draws
from dither.diagnostics._diagnosis import Diagnosis
from dither.diagnostics._finding import BEARABLE_FACTOR
from dither.diagnostics._mixing import FEWEST_DRAWS, descent, mixing
from dither.diagnostics._subset import most_rows, paired_groups
from dither.diagnostics._verdict import judge

__all__ = ["Diagnosis"]
