"""Files of format version 1 must open for ever. Never rewrite them: a new version gets a new folder."""

import json
from pathlib import Path

import pytest
import torch
from scipy import stats
from torch import nn

import dither

FOLDER = Path(__file__).parent / "format_1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
X, Y = torch.tensor([[0.5, -1.0], [2.0, 0.25]]), torch.tensor([0, 1])
NOISE = {
    "mean_field_normal": stats.norm(),
    "mean_field_laplace": stats.laplace(scale=0.5**0.5),
    "mean_field_student_t": stats.t(5, scale=0.6**0.5),
}


def load(name):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Tanh(), nn.Linear(2, 1))
    model[0].bias.data = torch.tensor([0.25, -0.5])  # frozen in every file
    return dither.load(FOLDER / f"{name}.safetensors", model)


def assert_matches(values, expected):
    torch.testing.assert_close(values, {name: torch.tensor(value) for name, value in expected.items()})


@pytest.mark.parametrize("name", ["point", "draws", "chains", *NOISE])
def test_weights_and_settings(name):
    posterior, expected = load(name), EXPECTED[name]
    assert_matches(posterior.mean, expected["mean"])
    assert_matches(posterior.std, expected["std"])
    assert (posterior.settings["method"], posterior.num_draws) == (expected["method"], expected["num_draws"])


@pytest.mark.parametrize("name", ["point", "draws", "chains"])
def test_predictions_of_stored_draws(name):
    p = load(name).predict(X)
    values = {"outputs": p.outputs, "draw_weights": p.draw_weights, "log_prob": p.log_prob(Y)}
    assert_matches(values, EXPECTED[name]["prediction"])


@pytest.mark.parametrize("name", NOISE)
def test_statistics_of_mean_field_draws(name):
    posterior, expected, draws = load(name), EXPECTED[name], 600
    noise = [
        (drawn - posterior.mean[key]) / posterior.std[key] for key, drawn in posterior.sample(draws).items()
    ]
    assert stats.kstest(torch.cat([one.flatten() for one in noise]), NOISE[name].cdf).pvalue > 1e-4
    p = posterior.predict(X, draws)
    # The stored moments come from 50,000 draws.
    error = torch.tensor(expected["epistemic_std"]) * (1 / draws + 1 / 50_000) ** 0.5
    assert ((p.mean - torch.tensor(expected["predicted_mean"])).abs() < 4.5 * error).all()
    torch.testing.assert_close(p.aleatoric_std, torch.tensor(expected["aleatoric_std"]))
