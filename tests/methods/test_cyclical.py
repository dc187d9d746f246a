"""Cyclical steps cross barriers that a constant step does not."""

import pytest
import torch
from optim.architectures import Vector
from optim.methods import train

import dither
from dither import priors, schedules


@pytest.mark.parametrize("kind", [dither.SGLD, dither.SGHMC])
def test_cycles_find_several_modes_where_a_constant_step_stays_in_one(kind):
    """Each weight has a mode of width 0.1 at every multiple of 2π, with barriers of 200 nats between."""
    modes = {}
    for name, lr in ("constant", 0.05), ("cyclical", schedules.Cyclical(5.0, period=200)):
        model = Vector(torch.randn(50) / 10)
        optimizer = kind(model, num_data=100, lr=lr, prior=priors.Flat(), burn_in=0, thin=10, seed=0)
        train(optimizer, lambda model=model: -model().cos().sum(), 1000)
        draws = optimizer.posterior().sample(None)["weight"]
        # Draws are kept only once the chain has settled in a mode.
        assert draws.cos().median() > 0.98
        nearest = (draws / (2 * torch.pi)).round()
        modes[name] = torch.tensor([len(column.unique()) for column in nearest.T])
    assert modes["constant"].max() == 1
    assert modes["cyclical"].median() >= 3
