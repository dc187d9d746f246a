"""A model that gives probabilities where logits belong."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dither
from dither.errors import InputError

FIT = {"method": "map", "epochs": 1, "progress": False, "seed": 0}
pytestmark = pytest.mark.filterwarnings("ignore::dither.errors.DitherWarning")


class Ending(nn.Module):
    def __init__(self, width, ending, bias=True):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 6, bias), nn.Tanh(), nn.Linear(6, width, bias))
        self.ending = ending

    def forward(self, x):
        return self.ending(self.body(x))


PROBABILITIES = {
    "sigmoid module": ("bernoulli", 1, nn.Sigmoid()),
    "squeezed": ("bernoulli", 1, lambda z: z.sigmoid().squeeze()),
    "written out": ("bernoulli", 1, lambda z: 1 / (1 + (-z).exp())),
    "clamped": ("bernoulli", 1, lambda z: z.sigmoid().clamp(1e-6, 1 - 1e-6)),
    "one of a softmax": ("bernoulli", 2, lambda z: z.softmax(1)[:, 1]),
    "softmax module": ("categorical", 3, nn.Softmax(1)),
    "averaged": ("categorical", 3, lambda z: (F.softmax(z, 1) + F.softmax(2 * z, 1)) / 2),
    "overflowing": ("categorical", 3, lambda z: z.exp() / z.exp().sum(1, keepdim=True)),
    "sigmoid of classes": ("categorical", 3, torch.sigmoid),
}


@pytest.mark.parametrize("name", PROBABILITIES)
def test_probabilities_are_refused_wherever_a_likelihood_would_read_them(name, tmp_path):
    likelihood, width, ending = PROBABILITIES[name]
    model, x = Ending(width, ending), torch.randn(10, 3)
    posterior = dither.MAP(model, num_data=10).posterior(likelihood)
    for call in (
        lambda: dither.fit(model, (x, torch.arange(10) % 2), likelihood=likelihood, **FIT),
        lambda: posterior.predict(x),
        lambda: posterior.predict(x[:1]),
        lambda: posterior.export(tmp_path / "graph.pt2", x),
    ):
        with pytest.raises(InputError, match="takes logits"):
            call()
    torch.testing.assert_close(posterior.outputs(x)[0], model(x))


@pytest.mark.parametrize("method", ["bbb", "sgld"])
def test_probabilities_from_ones_own_loop_are_refused(train, method, tmp_path):
    model, x, y = Ending(3, nn.Softmax(1)), torch.randn(10, 3), torch.arange(10) % 3
    posterior = train(model, x, y, method, "categorical").posterior()
    posterior.save(tmp_path / "saved")
    for call in (
        lambda: posterior.predict(x),
        lambda: posterior.diagnose((x, y)),
        lambda: posterior.pruning_curve((x, y)),
        lambda: dither.load(tmp_path / "saved", model).predict(x),
    ):
        with pytest.raises(InputError, match="takes logits"):
            call()


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    "ending",
    [
        lambda z: 0.5 + z / 100,
        lambda z: z.log_softmax(1),
        lambda z: z.relu() / 10,
        lambda z: F.softplus(z) / 10,
        lambda z: 20 * (z - 8).sigmoid(),
        lambda z: z * z.sigmoid(),
    ],
    ids=["small", "log softmax", "relu", "softplus", "scaled sigmoid", "gated"],
)
def test_logits_that_happen_to_lie_between_0_and_1_pass(ending, bias):
    model, x = Ending(2, ending, bias), torch.randn(10, 3)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    dither.fit(model, (x, torch.arange(10) % 2), likelihood="categorical", **FIT)
    posterior, state = dither.MAP(model, num_data=10).posterior("categorical"), torch.get_rng_state()
    p = posterior.predict(x)
    torch.testing.assert_close(p.probs, model(x).softmax(1))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())


def test_a_head_of_zeros_and_a_regression_on_shares_pass():
    model, x, y = nn.Linear(3, 1), torch.randn(10, 3), torch.arange(10) % 2
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    dither.fit(model, (x, y), likelihood="bernoulli", **FIT).predict(x)
    dither.fit(Ending(1, nn.Sigmoid()), (x, y), likelihood="gaussian", **FIT).predict(x)
