"""`fit` with no tuning argument, against known posteriors. Run with -s to see the errors."""

import pytest
from reference_problems import POSTERIORDB, generated, posteriordb

from dither.diagnostics._convergence import effective_draws

pytestmark = pytest.mark.slow
methods = pytest.mark.parametrize("method", ["sghmc", "hmc", "sgld"])


# `fit` runs for about this many effective draws. The estimate of their number is too rough to trust beyond.
MOST_EFFECTIVE = 1000


def check(problem, method, name):
    """Three Monte Carlo errors, also in a flagged run: it must be no worse than its effective draws say."""
    posterior = problem.fit(method=method, seed=0)
    (mean_error, std_error), diagnosis = problem.errors(posterior), posterior.diagnose()
    steps, draws = posterior.settings["steps"], effective_draws(diagnosis.measures)
    print(f"\n{name} {method}: mean {mean_error:.3f}, std {std_error:.1%}", end=", ")
    print(f"{steps} steps, {draws:.0f} effective draws, ok={diagnosis.ok}")
    if diagnosis.ok:
        assert draws >= 400
    else:
        assert method == "sgld" and name in POSTERIORDB
        assert any("Run longer" in warning for warning in diagnosis.warnings)
    error = min(draws, MOST_EFFECTIVE) ** -0.5
    assert mean_error < 3 * error and std_error < 3 * error / 2**0.5


@methods
@pytest.mark.parametrize("name", POSTERIORDB)
def test_posteriordb(data_dir, name, method):
    check(posteriordb(data_dir, name), method, name)


@methods
@pytest.mark.parametrize("rows", [100, 3000, 100_000])
@pytest.mark.parametrize("kind", ["linear", "logistic"])
def test_generated_problems(kind, rows, method):
    check(generated(kind, rows), method, f"{kind} {rows}")
