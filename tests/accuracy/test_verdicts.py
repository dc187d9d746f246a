"""`diagnose` flags the runs that are wrong and passes those that are right."""

import warnings

import pytest
import torch
from reference_problems import generated
from torch import nn

import dither
from dither.errors import DitherWarning

ROWS = 500
# The loss has a curvature of about 0.2 here, so this step widens the posterior by a few percent.
GOOD_LR = 0.5
samplers = pytest.mark.parametrize("method", ["sgld", "sghmc"])


def logistic(method, lr, **options):
    x = torch.randn(ROWS, 3)
    y = (torch.rand(ROWS) < torch.sigmoid(x @ torch.tensor([1.0, -1.0, 0.5]))).float()
    settings = {"epochs": 4000, "batch_size": ROWS, "burn_in": 300, "prior": dither.priors.Normal(3.0)}
    friction = {"friction": 0.3} if method == "sghmc" else {}
    settings |= {"likelihood": "bernoulli", "method": method, "lr": lr, "seed": 0, "progress": False}
    return dither.fit(nn.Linear(3, 1), (x, y), **settings | friction | options)


def said(posterior):
    return " ".join(posterior.diagnose().warnings)


def test_a_good_step_passes_without_a_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", DitherWarning)
        assert logistic("sghmc", GOOD_LR, chains=2).diagnose().ok


@samplers
def test_a_step_100_times_too_large(method):
    with pytest.warns(DitherWarning, match="step is too large"):
        posterior = logistic(method, 100 * GOOD_LR, epochs=1500)
    assert "Lower lr" in said(posterior)


@samplers
def test_a_step_10000_times_too_small(method):
    assert "step is too small" in said(logistic(method, GOOD_LR / 10_000, epochs=1500))


@pytest.mark.parametrize("method", ["sgld", "sghmc", "hmc"])
def test_a_run_cut_short(method):
    assert "too short" in said(generated("logistic", 1000).fit(method=method, epochs=200, seed=0))


class SignUnknown(nn.Module):
    """Two modes, w = ±1, that fit the data equally, and differ on its second output."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return torch.cat([x * self.w**2, x * self.w], dim=1)


class FirstOutput(dither.likelihoods.Likelihood):
    def distribution(self, outputs):
        return torch.distributions.Normal(outputs[:, 0], 0.1)


def test_chains_stuck_in_different_modes():
    x = torch.randn(200, 1)
    settings = {"prior": dither.priors.Normal(1.0), "epochs": 600, "chains": 10, "seed": 0, "progress": False}
    posterior = dither.fit(SignUnknown(), (x, x[:, 0]), likelihood=FirstOutput(), **settings)
    draws = posterior.sample(None)["w"]
    assert draws.min() < -0.9 and draws.max() > 0.9
    assert "stuck in different modes" in said(posterior)


@pytest.mark.slow
def test_default_runs_pass():
    problem = generated("logistic", 1000)
    passed = [problem.fit(seed=seed).diagnose().ok for seed in range(20)]
    print(f"\n{sum(passed)} of 20 passed")
    assert sum(passed) >= 19
