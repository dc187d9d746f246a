"""Whether a posterior can be trusted. `Posterior.diagnose()` returns a `Diagnosis`."""

from dither.diagnostics._diagnosis import Diagnosis

__all__ = ["Diagnosis"]
