import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dither
from dither.likelihoods import Heteroscedastic, HeteroscedasticT


@pytest.mark.parametrize("kind", [Heteroscedastic, functools.partial(HeteroscedasticT, 5.0)])
@pytest.mark.parametrize("unit", [300.0, [0.01, 50.0]])
def test_the_unit_scales_the_spread_and_is_saved_and_exported(kind, unit, tmp_path):
    torch.manual_seed(0)
    model, x, likelihood = nn.Linear(3, 4), torch.randn(5, 3), kind(unit=unit)
    spread = torch.tensor(unit) * F.softplus(model(x)[:, 2:]) + 1e-6
    torch.testing.assert_close(likelihood.distribution(model(x)).scale, spread)

    posterior = dither.MAP(model, num_data=5, likelihood=likelihood).posterior()
    std = posterior.predict(x).std
    posterior.save(tmp_path / "saved")
    assert torch.equal(dither.load(tmp_path / "saved", model).predict(x).std, std)
    posterior.export(tmp_path / "graph.pt2", x)
    torch.testing.assert_close(torch.export.load(tmp_path / "graph.pt2").module()(x)["std"], std)


def test_the_default_unit_is_left_out_of_files():
    assert Heteroscedastic()._arguments() == {"min_std": 1e-6}


@pytest.mark.parametrize("unit", [0, [1.0, -1.0], "1", [1.0, 2.0, 3.0]])
def test_a_wrong_unit_is_refused(unit):
    with pytest.raises(dither.errors.InputError, match="unit"):
        Heteroscedastic(unit=unit).distribution(torch.zeros(5, 4))
