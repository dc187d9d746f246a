"""The table of methods that the shared tests run over. A new method is one row."""

import pytest
import torch

import dither

_CHAIN = {"lr": 1e-3, "burn_in": 0, "thin": 1}
METHODS = {
    "map": (dither.MAP, {"lr": 1e-2}),
    "bbb": (dither.BayesByBackprop, {"lr": 1e-2, "init_std": 0.01}),
    "ivon": (dither.IVON, {"lr": 1.0}),
    "vadamw": (dither.VariationalAdamW, {"lr": 1e-2}),
    "sgld": (dither.SGLD, _CHAIN | {"lr": 2e-2}),
    "sghmc": (dither.SGHMC, _CHAIN | {"lr": 5e-3, "friction": 0.25}),
}
SAMPLERS = [name for name, (_, settings) in METHODS.items() if "thin" in settings]
RANDOM = [name for name in METHODS if name != "map"]

# These have no draw until the descent, one window of adaptation and part of another have passed.
BURN_IN = 30
_TUNED = {"burn_in": BURN_IN, "thin": 1}
SELF_TUNED = {
    "tuned_sgld": (dither.SGLD, _TUNED),
    "tuned_sghmc": (dither.SGHMC, _TUNED),
    "hierarchical_sgld": (dither.SGLD, _TUNED | {"prior": dither.priors.Hierarchical(per_input=True)}),
    "hierarchical_sghmc": (dither.SGHMC, _TUNED | {"prior": dither.priors.Hierarchical()}),
}

every_method = pytest.mark.parametrize("method", METHODS)
every_sampler = pytest.mark.parametrize("method", SAMPLERS)
both_paths = pytest.mark.parametrize("fused", [True, False], ids=["fused", "plain"])


def build(method, model, **changes):
    kind, settings = (METHODS | SELF_TUNED)[method]
    shared = {"num_data": 10_000, "prior": dither.priors.Normal(1.0), "seed": 0}
    return kind(model, **shared | settings | changes)


def train(optimizer, loss, steps=1):
    """`loss` is a function of no arguments. Returns its value at each step."""
    values = []
    for _ in range(steps):
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        values.append(value.item())
    return values


def saved_weights(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def live_weights(model):
    """What the parameters hold at this moment, which may be a draw."""
    return {name: value.detach().clone() for name, value in model.named_parameters()}


def assert_identical(actual, expected):
    """Bit for bit, through nested dicts and lists."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_identical(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_identical(one, other)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    else:
        assert actual == expected
