"""Under the default prior, the units of the data do not matter."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import dither
from dither._training._standardising import Standardiser

ROWS = 48


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(3, 4, batch_first=True, bidirectional=True), nn.Linear(8, 1)

    def forward(self, x):
        return self.out(self.lstm(x)[0][:, -1]).squeeze(-1)


class HeadFirst(nn.Module):
    """Its layers are declared in the wrong order, and the inputs enter twice."""

    def __init__(self):
        super().__init__()
        self.out, self.hidden = nn.Linear(7, 1), nn.Linear(3, 4)

    def forward(self, x):
        return self.out(torch.cat([self.hidden(x).tanh(), x], 1))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        return F.linear(self.layer(x).tanh(), self.layer.weight.T).sum(1)


def dense(outputs=1):
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, outputs))


def convolutional():
    return nn.Sequential(nn.Conv1d(3, 4, 2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 1))


def rows(*shape, count=ROWS):
    x = torch.randn(count, *shape)
    return x, x.flatten(1)[:, :2].sum(1).tanh() + 0.2 * torch.randn(count)


def at_the_mean(posterior, model, x):
    return torch.func.functional_call(model, posterior.mean, x).flatten()


def assert_alike_in_any_units(model, x, y, **options):
    """Rounding of the offsets differs by about 1e-6, which a few dozen steps magnify."""
    options = {"epochs": 4, "batch_size": 8, "seed": 0, "progress": False} | options
    found = []
    for x_unit, y_unit, offset in ((1e-3, 5e3, 4.0), (2e4, 1e-2, -7.0)):
        data = (x + offset) * x_unit, (y + offset) * y_unit
        # A learned level has a prior of its own, which is only nearly flat.
        noise = {"likelihood": dither.likelihoods.Gaussian(std=0.2 * y_unit)}
        posterior = dither.fit(model, data, **noise | options)
        if options["method"] == "bbb":  # whose spread depends on the offset, as any mean-field one does
            found.append((at_the_mean(posterior, model, data[0]) / y_unit - offset,))
        else:
            p = posterior.predict(data[0])
            found.append((p.mean / y_unit - offset, p.std / y_unit))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
    assert (found[0][0] - y).square().mean() < 2 * y.var()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("options", [{"method": "map"}, {"method": "bbb"}, {"method": "sghmc", "lr": 1e-3}])
def test_each_method_gives_the_same_answer_in_any_units(options, compiled):
    assert_alike_in_any_units(dense(), *rows(3), compiled=compiled, **options)


@pytest.mark.parametrize(("make", "shape"), [(Recurrent, (5, 3)), (HeadFirst, (3,)), (convolutional, (3, 3))])
def test_so_does_each_kind_of_model(make, shape):
    assert_alike_in_any_units(make(), *rows(*shape), method="map")


def test_so_does_a_predicted_spread():
    assert_alike_in_any_units(dense(2), *rows(3), method="map", likelihood="heteroscedastic")


def test_the_default_fit_finds_the_noise_of_raw_data():
    x, y = rows(3, count=1200)
    x, y = (x + 3) * torch.tensor([1e-3, 40, 9e3]), 250_000 + 60_000 * y
    posterior = dither.fit(dense(), (x[:200], y[:200]), likelihood="gaussian", chains=2, progress=False)
    p, noise = posterior.predict(x[200:]), 0.2 * 60_000
    # 41 weights on 200 rows add a fifth to the variance at most.
    assert (p.mean - y[200:]).square().mean().sqrt() < noise * math.sqrt(1.2) * (1 + 4 / math.sqrt(2000))
    assert posterior.settings["standardised"] == ["0.weight", "2.weight"]


def test_a_given_prior_is_on_the_weights_as_they_are():
    x, y = 100 * torch.randn(40, 2), 3000 * torch.randn(40)
    prior, likelihood = dither.priors.Normal(2.0), dither.likelihoods.Gaussian(std=3000.0)
    posterior = dither.fit(nn.Linear(2, 1), (x, y), likelihood=likelihood, prior=prior, progress=False)
    design = F.pad(x, (0, 1), value=1.0).double()
    exact = (design.T @ design / 3000**2 + torch.eye(3) / 4).inverse().diag().sqrt()
    found = torch.cat([posterior.std["weight"][0], posterior.std["bias"]])
    assert posterior.settings["standardised"] == []
    # The tuner allows 10% of excess variance, and `fit` stops at 400 effective draws.
    assert ((found / exact - 1).abs() < 0.05 + 4 / math.sqrt(2 * 400)).all()


def test_data_near_standard_units_is_left_alone(fit):
    x, y = rows(3)
    assert fit(dense(), (2 * x + 1, y), prior=None).settings["standardised"] == []


def test_a_weight_that_is_also_used_outside_its_layer_is_left_alone(fit):
    x, y = rows(3)
    assert fit(Tied(), (1e3 * x, y), prior=None, method="map").settings["standardised"] == []


@pytest.mark.parametrize("method", ["map", "bbb"])
def test_start_goes_on_from_the_same_function_and_keeps_pruned_weights_zero(fit, method):
    x, y = rows(3)
    data, model = (500 + 30 * x, 9000 + 700 * y), dense()
    first = fit(model, data, prior=None, method="bbb", epochs=20, lr=0.02).prune(0.3)
    second = fit(model, data, prior=None, method=method, start=first, epochs=1, lr=1e-7)
    assert second.settings["standardised"]
    for name, before in first.mean.items():
        assert (second.mean[name][before == 0] == 0).all()
    torch.testing.assert_close(
        *(at_the_mean(one, model, data[0]) for one in (second, first)), rtol=1e-4, atol=0
    )


def test_a_standardised_posterior_opens_with_the_plain_module(fit, assert_same, tmp_path):
    x, y = rows(3)
    posterior = fit(model := dense(), (1e3 * x, 1e3 * y), prior=None)
    posterior.save(tmp_path / "raw.safetensors")
    assert_same(posterior, dither.load(tmp_path / "raw.safetensors", model))
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.booleans(), st.booleans(), st.floats(-4, 4), st.floats(-50, 50))
def test_folding_does_what_the_hook_did_and_can_be_undone(convolves, at_input, log_scale, shift):
    layer = (nn.Conv2d(3, 3, 2) if convolves else nn.Linear(3, 3)).double()
    x = torch.randn(5, 3, *[4, 4] * convolves).double()
    scale = (10**log_scale * (1 + torch.rand(3).double())).view(3, *[1, 1] * convolves)
    standardiser = Standardiser("", [["weight", "bias"]], at_input, shift * scale, scale)
    own = {name: value.detach() for name, value in layer.named_parameters()}
    folded = standardiser.fold(own)
    plain = torch.func.functional_call(layer, folded, x)
    standardiser.attach(layer)
    torch.testing.assert_close(plain, layer(x))
    torch.testing.assert_close(standardiser.inverse().fold(folded), own)
