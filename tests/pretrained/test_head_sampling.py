"""A head with more weights than rows, on correlated features, against its exact posterior."""

from unittest import mock

import pytest
import torch
from torch import nn

import dither
from dither._training._checkpoints._checkpoint import Checkpoint
from dither.priors import Hierarchical

ROWS, FEATURES, NOISE = 30, 100, 0.3


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 100), nn.Tanh(), nn.Linear(100, FEATURES), nn.Softplus())
        self.head = nn.Linear(FEATURES, 1, bias=False)

    def forward(self, x):
        return self.head(self.body(x))


def exact_moments(features, y, center):
    """By quadrature over log s, with the weights integrated out."""
    scales = torch.linspace(-6, 6, 400, dtype=torch.float64).exp()[:, None, None]
    marginal = scales**2 * (features @ features.T) + NOISE**2 * torch.eye(ROWS)
    evidence = torch.distributions.MultivariateNormal(features @ center, marginal).log_prob(y)
    shares = (evidence + (scales / (1 + scales**2)).log().flatten()).softmax(0)
    gain = scales**2 * features.T @ torch.linalg.inv(marginal)
    means = center + gain @ (y - features @ center)
    variances = scales[:, 0] ** 2 * (1 - (gain * features.T).sum(-1))
    mean = shares @ means
    return mean, (shares @ (variances + (means - mean) ** 2)).sqrt()


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [True, False])
def test_a_learned_scale_mixes_at_the_defaults(compiled):
    model, x = Model(), 3 * torch.randn(ROWS, 6)
    with torch.no_grad():
        features, center = model.body(x).double(), model.head.weight[0].double()
    y = features @ (center + 2 * torch.randn(FEATURES)) + NOISE * torch.randn(ROWS)
    mean, std = exact_moments(features, y, center)
    posterior = dither.fit(
        model,
        (x, y),
        likelihood=dither.likelihoods.Gaussian(std=NOISE),
        prior=Hierarchical(center="current"),
        params="head",
        compiled=compiled,
        progress=False,
        seed=0,
    )
    # With 400 effective draws a spread is known to 3.5% and a mean to 0.05 spreads. There are 100 of each.
    assert posterior.diagnose().ok
    ratios = posterior.std["head.weight"][0] / std
    assert abs(ratios.mean() - 1) < 0.1
    assert ratios.std() < 0.05
    assert ((posterior.mean["head.weight"][0] - mean) / std).abs().max() < 0.2


@pytest.mark.parametrize(
    "prior", [Hierarchical(center="current"), dither.priors.Normal(1.0)], ids=["scale", "bias"]
)
@pytest.mark.parametrize("stop", [30, 90], ids=["burn-in", "sampling"])
def test_the_extra_moves_resume_bit_for_bit(prior, stop, tmp_path):
    model, data = Model(), (torch.randn(ROWS, 6), torch.randn(ROWS))
    model.head = nn.Linear(FEATURES, 1)
    options = {"likelihood": "gaussian", "prior": prior, "params": "head", "progress": False, "seed": 0}
    options |= {"epochs": 130, "burn_in": 70, "compiled": False, "checkpoint": tmp_path / "checkpoint"}
    expected, write = dither.fit(model, data, **options | {"checkpoint": None}), Checkpoint.write

    def write_and_stop(store, state):
        if state["chain"]["step"] >= stop:
            write(store, state)
            raise KeyboardInterrupt

    stopping = mock.patch.multiple(Checkpoint, write=write_and_stop, is_due=lambda *_, **__: True)
    with stopping, pytest.raises(KeyboardInterrupt):
        dither.fit(model, data, **options)
    with mock.patch.object(Checkpoint, "is_due", return_value=False):
        assert torch.equal(dither.fit(model, data, **options).outputs(data[0]), expected.outputs(data[0]))
