"""The cap on a mean-field network's σ."""

import math

import pytest
import torch
from optim.methods import train
from torch import nn

import dither

both = pytest.mark.parametrize("method", ["bbb", "ivon"])


def fitted(method, epochs=1500, **options):
    """Half of the inputs are always 0, so the data leaves their weights free."""
    torch.manual_seed(0)
    x = torch.randn(400, 8) * (torch.arange(8) < 4)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
    options |= {"method": method, "epochs": epochs, "progress": False, "seed": 0}
    return dither.fit(model, (x, (x[:, 0] > 0).long()), likelihood="categorical", **options)


def ratio(posterior):
    return float(posterior.std["0.weight"].max() / posterior.mean["0.weight"].square().mean().sqrt())


@both
def test_a_networks_free_weights_stop_at_the_cap_and_it_says_so(method):
    posterior = fitted(method)
    # The weights' size was last measured some steps before the end.
    assert ratio(posterior) == pytest.approx(1, rel=0.01)
    assert posterior.settings["max_std_ratio"] == 1 and "max_std_ratio" in repr(posterior)
    diagnosis = posterior.diagnose()
    assert diagnosis.ok and any("capped" in note for note in diagnosis.notes)
    assert not any("growing" in text and "0.weight" in text for text in diagnosis.unconverged)
    assert ratio(fitted(method, max_std_ratio=0.25)) == pytest.approx(0.25, rel=0.01)


@both
@pytest.mark.parametrize(
    "options", [{"max_std_ratio": math.inf}, {"prior": dither.priors.Normal(1.0)}], ids=str
)
def test_without_it_or_under_a_given_prior_they_reach_the_priors_spread(method, options):
    posterior = fitted(method, **options)
    torch.testing.assert_close(posterior.std["0.weight"][:, 4:], torch.ones(16, 4), rtol=0.01, atol=0)
    assert "max_std_ratio" not in posterior.settings


def test_a_state_from_before_the_cap_goes_on_without_it():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimizer = dither.BayesByBackprop(model, num_data=9)
    state = optimizer.state_dict()
    del state["dither"]["max_std_ratio"]
    optimizer.load_state_dict(state)
    train(optimizer, lambda: model(torch.ones(1, 2)).sum())
    assert "max_std_ratio" not in optimizer.posterior().settings
