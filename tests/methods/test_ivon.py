"""IVON against the paper's equations, and wherever a method is named."""

import numpy as np
import pytest
import torch
from optim.architectures import Vector
from optim.methods import both_paths
from torch import nn

import dither
from dither.errors import InputError


@both_paths
def test_with_its_settings_given_it_follows_the_papers_equations(fused):
    rows, decay, lr, beta1, beta2 = 500, 0.02, 0.2, 0.9, 0.99
    model = Vector(torch.randn(7).double())
    m, g, h = model.weight.detach().clone(), 0.0, torch.full((7,), 0.5).double()
    options = {"lr": lr, "init_curvature": 0.5, "beta1": beta1, "beta2": beta2, "clip_radius": np.inf}
    prior = dither.priors.Normal((rows * decay) ** -0.5)
    optimizer = dither.IVON(model, num_data=rows, prior=prior, fused=fused, **options)
    for step in range(1, 21):
        optimizer.zero_grad()
        drawn = model().clone()
        drawn.cosh().sum().backward()
        optimizer.step()
        gradient = drawn.detach().sinh()
        estimate = gradient * (drawn.detach() - m) * rows * (h + decay)
        g = beta1 * g + (1 - beta1) * gradient
        h = beta2 * h + (1 - beta2) * estimate + 0.5 * (1 - beta2) ** 2 * (h - estimate) ** 2 / (h + decay)
        m = m - lr * (g / (1 - beta1**step) + decay * m) / (h + decay)
    posterior = optimizer.posterior()
    torch.testing.assert_close(posterior.mean["weight"], m)
    torch.testing.assert_close(posterior.std["weight"], (rows * (h + decay)).rsqrt())


@pytest.mark.parametrize("compiled", [True, False])
def test_fit_at_its_defaults_reaches_the_mean_field_answer(compiled):
    x = torch.randn(100, 20)
    y = x @ torch.randn(20) + 0.5 * torch.randn(100)
    options = {"method": "ivon", "compiled": compiled, "progress": False, "prior": dither.priors.Normal(1.0)}
    posterior = dither.fit(
        nn.Linear(20, 1, bias=False), (x, y), likelihood=dither.likelihoods.Gaussian(0.5), **options
    )
    precision = x.T @ x / 0.25 + torch.eye(20)
    std = precision.diag().rsqrt()
    # h and m each average over 500 steps or more, of estimates with a relative variance of about 2.
    error = (2 / 500) ** 0.5
    assert ((posterior.std["weight"][0] / std).log().abs() < 4 * error / 2).all()
    assert (
        ((posterior.mean["weight"][0] - precision.inverse() @ x.T @ y / 0.25) / std).abs() < 4 * error
    ).all()
    assert posterior.diagnose().converged


def test_a_run_goes_on_from_another_methods_spread():
    model = nn.Linear(3, 1)
    start = dither.BayesByBackprop(model, num_data=50, init_std=0.2).posterior()
    optimizer = dither.IVON(model, num_data=50, start=start, beta2=1.0)
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(optimizer.posterior().std, start.std)


def test_the_estimators_and_the_agents_take_it():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 2))
    y = abs(x[:, 0]) + 0.1 * rng.normal(size=400)
    regressor = dither.BayesianRegressor(method="ivon", random_state=0).fit(x[:300], y[:300])
    assert regressor.score(x[300:], y[300:]) > 0.8
    agent, right = dither.ThompsonAgent(2, 2, method="ivon", seed=0), []
    for context in x:
        action = agent.act(context)
        right.append(action == (context[0] > 0))
        agent.update(context, action, float(right[-1]))
    assert np.mean(right[-100:]) > 0.8


@pytest.mark.parametrize("name", ["init_curvature", "clip_radius", "kl_weight", "max_std_ratio"])
def test_settings_that_must_be_positive(name):
    with pytest.raises(InputError, match=f"{name} must be above 0"):
        dither.IVON(nn.Linear(1, 1), num_data=9, **{name: 0})
