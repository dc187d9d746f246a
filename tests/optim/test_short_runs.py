"""A sampler that was given no burn_in has a posterior whenever its run ends."""

import copy

import pytest
import torch
from torch import nn

import dither
from dither.errors import StateError

ROWS = 50


def sampler(kind=dither.SGHMC, **options):
    model = nn.Linear(200, 1, bias=False)
    settings = {"num_data": ROWS, "lr": 0.05, "prior": dither.priors.Flat(), "seed": 0}
    return model, kind(model, **settings | options)


def train(model, optimizer, steps):
    """Each weight's posterior is N(3, 1/ROWS)."""
    for _ in range(steps):
        optimizer.zero_grad()
        ((model.weight - 3).square().sum() / 2).backward()
        optimizer.step()


@pytest.mark.parametrize("kind", [dither.SGHMC, dither.SGLD])
@pytest.mark.parametrize("steps", [400, 1500, 2020])
def test_the_later_half_of_the_run_is_the_posterior(kind, steps):
    model, optimizer = sampler(kind)
    train(model, optimizer, steps)
    posterior = optimizer.posterior()
    draws = posterior.sample(None)["weight"]
    assert posterior.settings["burn_in"] == steps // 2 and len(draws) >= 20
    # Five standard errors, counting only one draw of each of the 200 weights.
    assert abs(draws.mean() - 3) < 5 * (ROWS * 200) ** -0.5
    assert abs(draws.std() * ROWS**0.5 - 1) < 5 * 400**-0.5


def test_a_long_run_is_that_of_the_usual_burn_in():
    found = []
    for options in ({}, {"burn_in": 2000}):
        torch.manual_seed(0)
        model, optimizer = sampler(**options)
        train(model, optimizer, 2700)
        found.append(optimizer.posterior().sample(None)["weight"])
    assert torch.equal(*found)


def test_a_given_burn_in_is_kept():
    model, optimizer = sampler(burn_in=2000)
    train(model, optimizer, 100)
    with pytest.raises(StateError, match="1910 more steps"):
        optimizer.posterior()


def test_the_early_draws_survive_a_resume():
    model, optimizer = sampler()
    train(model, optimizer, 150)
    other, resumed = sampler()
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for pair in ((model, optimizer), (other, resumed)):
        train(*pair, 50)
    assert torch.equal(*(one.posterior().sample(None)["weight"] for one in (optimizer, resumed)))
