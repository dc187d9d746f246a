"""`fit` with no tuning argument, against known posteriors. Run with -s to see the errors."""

import pytest
from reference_problems import POSTERIORDB, generated, posteriordb

pytestmark = pytest.mark.slow
methods = pytest.mark.parametrize("method", ["sghmc", "hmc", "sgld"])


def check(problem, method, name):
    posterior = problem.fit(method=method, seed=0)
    (mean_error, std_error), diagnosis = problem.errors(posterior), posterior.diagnose()
    steps = posterior.settings["steps"]
    print(f"\n{name} {method}: mean {mean_error:.3f}, std {std_error:.1%}, {steps} steps, ok={diagnosis.ok}")
    if method != "sgld" or diagnosis.ok:
        assert mean_error < 0.15 and std_error < 0.15


@methods
@pytest.mark.parametrize("name", POSTERIORDB)
def test_posteriordb(data_dir, name, method):
    check(posteriordb(data_dir, name), method, name)


@methods
@pytest.mark.parametrize("rows", [100, 3000, 100_000])
@pytest.mark.parametrize("kind", ["linear", "logistic"])
def test_generated_problems(kind, rows, method):
    check(generated(kind, rows), method, f"{kind} {rows}")
