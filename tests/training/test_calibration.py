"""From data to predictive intervals, on linear regression, where the answer is known."""

import math

import pytest
import torch
from torch import nn

import dither
from dither.likelihoods import Gaussian
from dither.priors import Normal


def test_the_predictive_is_that_of_bayesian_linear_regression(fit):
    rows, noise, contraction, draws = 40, 0.5, 0.2, 300
    # With orthogonal columns every weight has the same precision, and SGLD is an AR(1) process.
    x = torch.linalg.qr(torch.randn(rows, 2)).Q * math.sqrt(rows)
    y = x @ torch.tensor([1.0, -2.0]) + noise * torch.randn(rows)
    precision = rows / noise**2 + 1 / 0.2**2
    posterior = fit(
        nn.Linear(2, 1, bias=False),
        (x, y),
        likelihood=Gaussian(noise),
        prior=Normal(0.2),
        method="sgld",
        lr=contraction * rows / precision,
        batch_size=rows,
        epochs=100 + 15 * draws,
        burn_in=100,
        thin=15,
        max_draws=draws,
    )
    new = torch.tensor([[0.1, 0.0], [1.0, 1.0], [-6.0, 8.0]])
    mean = new @ (x.T @ y) / noise**2 / precision
    # The discrete chain's variance exceeds the posterior's by a known factor.
    epistemic = new.norm(dim=1) / math.sqrt(precision * (1 - contraction / 2))
    correlation = (1 - contraction) ** 15
    error = 4 * math.sqrt((1 + correlation) / (1 - correlation) / draws)

    p = posterior.predict(new, None)
    assert ((p.mean - mean).abs() < error * epistemic).all()
    assert ((p.epistemic_std / epistemic - 1).abs() < error / math.sqrt(2)).all()
    torch.testing.assert_close(p.aleatoric_std, torch.full((3,), noise))
    # A normal quantile from n draws has a standard error of at most 2.12·std/√n at 95%.
    high = mean + 1.6449 * (epistemic**2 + noise**2).sqrt()
    assert ((p.interval(0.9)[1] - high).abs() < 2.12 * error * epistemic).all()


# The noise starts at std(y), where a sampler relaxes in var(y)·friction/lr = 50 steps: well within burn-in.
@pytest.mark.parametrize(
    "options",
    [
        {"method": "sghmc", "lr": 0.02, "friction": 0.2, "burn_in": 300},
        {"method": "sgld", "lr": 0.1, "burn_in": 300},
        {"method": "bbb", "lr": dither.schedules.Cosine(0.05, 600)},
    ],
)
def test_intervals_cover_and_widen_away_from_the_data(fit, options):
    # Coverage then varies by 0.0076 with the fitted noise and 0.005 with the test rows: 5 points is 5σ.
    x = torch.randn(5000, 2)
    y = x @ torch.tensor([1.0, -2.0]) + 0.5 * torch.randn(5000)
    posterior = fit(nn.Linear(2, 1), (x[:1000], y[:1000]), epochs=600, batch_size=1000, **options)
    assert 0.85 < dither.metrics.coverage(posterior.predict(x[1000:]), y[1000:]) < 0.95
    near, far, farther = posterior.predict(torch.tensor([[0.0, 0], [10, 10], [100, 100]])).epistemic_std
    assert near < far < farther


def test_rescaling_the_problem_rescales_the_predictions(fit):
    x, y = torch.randn(20, 2).double(), torch.randn(20).double()

    def predict(scale):
        model = nn.Linear(2, 1, bias=False).double()
        nn.init.zeros_(model.weight)
        options = {"likelihood": Gaussian(scale), "prior": Normal(scale), "lr": 0.01 * scale**2}
        p = fit(model, (x, scale * y), **options).predict(x)
        fields = torch.stack([p.mean, p.epistemic_std, *p.interval(0.9)]) / scale
        return fields, p.log_prob(scale * y) + math.log(scale), dither.metrics.crps(p, scale * y) / scale

    torch.testing.assert_close(predict(1024.0), predict(1.0))


@pytest.mark.parametrize("scale", [1e-3, 1e4])
def test_a_learned_noise_level_follows_the_scale_of_y(fit, scale):
    x, y, model = torch.zeros(200, 1), scale * torch.randn(200), nn.Linear(1, 1, bias=False)
    lr = dither.schedules.Cosine(0.05, 200)
    posterior = fit(model, (x, y), method="map", lr=lr, epochs=50, batch_size=50)
    # Within the posterior's own standard deviation of log σ, 1/√(2N).
    assert posterior.likelihood.std.item() == pytest.approx(y.square().mean().sqrt().item(), rel=0.05)
