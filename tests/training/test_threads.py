"""A seeded fit neither reads nor moves the global generator, which other threads may be drawing on."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils import data as td

import dither
from dither import _warning

X = torch.arange(72.0).reshape(24, 3).sin()
Y = 30 * X.sum(1)
ROWS = td.TensorDataset(X, Y)


def network(*middle):
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 1))


def beside_a_thread_that_draws(calls):
    """The calls' results. The thread must see the numbers that it would have seen alone."""
    drawn, stop = [], threading.Event()

    def draw():
        while not stop.wait(0.001):
            drawn.append(float(torch.rand(())))

    twin = torch.Generator().set_state(torch.get_rng_state())
    with ThreadPoolExecutor(len(calls) + 1) as pool:
        pool.submit(draw)
        try:
            results = list(pool.map(lambda call: call(), calls))
        finally:
            stop.set()
    assert drawn and drawn == [float(torch.rand((), generator=twin)) for _ in drawn]
    assert torch.equal(torch.get_rng_state(), twin.get_state())
    return results


def test_fits_in_threads_repeat_and_leave_the_global_generator_alone(fit, assert_same, tmp_path):
    names, trained = iter("ab"), nn.Linear(3, 1)
    nn.init.constant_(trained.weight, 30.0)
    cases = [
        (network(), (X, Y), {"chains": 2}),
        (network(), (X, Y), {"chains": 2, "compiled": False, "sample_weight": torch.arange(24)}),
        (network(), (X, Y), {"method": "map", "epochs": 5, "prior": None}),  # pilot runs and units
        (trained, (X, Y), {"method": "map", "prior": None}),
        (network(), list(ROWS), {"method": "hmc", "lr": None, "epochs": 8, "batch_size": 12}),
        (network(), (X, Y), {"method": "bbb", "family": torch.distributions.StudentT(5.0), "epochs": 1}),
        (network(nn.BatchNorm1d(4)), td.DataLoader(ROWS, 4, shuffle=True), {"validation": ROWS}),
        (network(nn.LayerNorm(4)), td.DataLoader(ROWS, 4, shuffle=True), {"params": ["3.weight", "3.bias"]}),
    ]
    calls = [lambda case=case: fit(*case[:2], **case[2]) for case in cases]
    calls.append(lambda: fit(cases[0][0], list(ROWS), checkpoint=tmp_path / next(names)))
    for together, call in zip(beside_a_thread_that_draws(calls), calls, strict=True):
        assert_same(together, call())


def test_estimators_in_threads_repeat():
    def predicted(seed):
        options = {"effort": 0.05, "chains": 2, "hidden": (4,), "random_state": seed}
        return dither.BayesianRegressor(**options).fit(X.numpy(), Y.numpy()).predict(X.numpy()).tolist()

    with warnings.catch_warnings(action="ignore"):
        calls = [lambda seed=seed: predicted(seed) for seed in range(3)]
        assert beside_a_thread_that_draws(calls) == [call() for call in calls]


class Augmented(td.Dataset):
    def __len__(self):
        return len(Y)

    def __getitem__(self, row):
        return X[row] + torch.randn(3), Y[row]


class NoisyInEval(nn.Module):
    def forward(self, x):
        return x if self.training else x + torch.randn_like(x)


class Sampled(nn.Module):
    def nll(self, outputs, y):
        return (outputs[:, 0] + torch.randn(len(y)) - y).abs().mean()


@pytest.mark.parametrize(
    ("middle", "data", "likelihood"),
    [
        (nn.Dropout(0.5), (X, Y), dither.likelihoods.Gaussian(30.0)),
        (NoisyInEval(), (X, Y), "gaussian"),
        (nn.Identity(), Augmented(), "gaussian"),
        (nn.Identity(), td.DataLoader(Augmented(), 4), "gaussian"),
        (nn.Identity(), (X, Y), Sampled()),
    ],
    ids=["dropout", "eval mode", "dataset", "loader", "likelihood"],
)
def test_the_seed_reaches_the_callers_own_random_numbers(fit, middle, data, likelihood):
    model, draws = network(middle), []
    for seed in range(2):
        state = torch.manual_seed(seed).get_state()
        draws.append(fit(model, data, likelihood=likelihood).sample(None))
        assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(*draws, rtol=0, atol=0)


def test_silence_holds_for_one_thread():
    with warnings.catch_warnings(record=True, action="always") as caught, _warning.silenced():
        _warning.warn("here", 1)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(_warning.warn, "there", 1).result()
    assert [str(one.message) for one in caught] == ["there"]
