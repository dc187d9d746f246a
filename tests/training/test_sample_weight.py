"""A weight counts its row that often."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils import data as td

import dither
from dither import likelihoods as lk
from dither._model._intake import as_data
from dither._posterior._posterior import parts_of
from dither._training._sample_weight import mean_nll
from dither.errors import FileError, InputError

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(12, 3, generator=GENERATOR)
Y = X.sum(1) + torch.randn(12, generator=GENERATOR)
COUNTS = torch.tensor([1, 0, 3, 1, 2, 5, 0, 1, 4, 1, 2, 1])
REPEATED = torch.repeat_interleave(COUNTS)
ROWS = td.TensorDataset(X, Y)
# A correct sampler fails one such comparison in 150,000.
SIGMAS = 4.5


class Laplace(lk.Likelihood):
    def distribution(self, outputs):
        return torch.distributions.Laplace(outputs, 0.5)


class OnlyNLL(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(()))

    def nll(self, outputs, y):
        return ((outputs - y) / self.log_scale.exp()).square().sum() / len(y) + self.log_scale


class Doubled(lk.Gaussian):
    def nll(self, outputs, y):
        return 2 * super().nll(outputs, y)


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


@pytest.mark.parametrize(
    "likelihood", [*(kind() for kind in lk._BY_NAME.values()), Laplace(), OnlyNLL(), Doubled()], ids=repr
)
def test_the_loss_and_its_gradients_are_those_of_repeated_rows(likelihood):
    likelihood, outputs = copy.deepcopy(likelihood).double(), torch.randn(12, 5, 2).double().requires_grad_()
    y = torch.randint(2, (12, 5, 1 if isinstance(likelihood, lk._WithPredictedSpread) else 2)).double()
    if isinstance(likelihood, lk.Categorical):
        y = y[..., 0].long().index_fill(1, torch.tensor(4), -100)
    wanted = likelihood.nll(outputs[REPEATED], y[REPEATED])
    found = mean_nll(likelihood, outputs, y, COUNTS / COUNTS.double().mean())
    leaves = [outputs, *likelihood.parameters()]
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, leaves)] for loss in (found, wanted)))


@pytest.mark.parametrize(
    ("method", "compiled"),
    [("hmc", False), *((m, c) for m in ("sghmc", "sgld", "bbb", "map") for c in (False, True))],
)
def test_on_whole_batches_the_steps_are_those_on_repeated_rows(fit, model, method, compiled):
    options = {"method": method, "compiled": compiled, "batch_size": 100, "epochs": 30}
    # A learned level would start from another guess.
    options |= {"likelihood": lk.StudentT(4, 0.7)}
    if method == "hmc":  # its tuning would magnify the rounding
        model, options = model.double(), options | {"lr": None, "epochs": 60}
    weighted = fit(model, (X, Y), sample_weight=COUNTS.numpy(), **options)
    repeated = fit(model, (X[REPEATED], Y[REPEATED]), **options)
    torch.testing.assert_close(weighted.sample(None), repeated.sample(None), rtol=1e-4, atol=1e-5)
    assert weighted.history[-1]["nll"] == pytest.approx(repeated.history[-1]["nll"], rel=1e-4)
    assert weighted.settings["num_data"] == len(REPEATED)
    assert weighted.settings["weighted"] and not repeated.settings["weighted"]
    scores = [parts_of(one).record["assessment"]["training"] for one in (weighted, repeated)]
    assert scores[0]["gain"] == pytest.approx(scores[1]["gain"], abs=1e-4)


@pytest.mark.parametrize("batch_size", [40, 20])
def test_the_exact_posterior_of_a_weighted_regression(fit, batch_size):
    """The outputs are independent copies of one problem, so their last draws are independent too."""
    copies, x = 400, torch.randn(40, 2)
    weights = 6 * torch.rand(40) ** 2
    y = x.sum(1) + torch.where(weights > 2, 1.0, -1.0) * x[:, 0] + torch.randn(40)
    precision = (x.T * weights) @ x + torch.eye(2)
    mean = torch.linalg.solve(precision, (x.T * weights) @ y)
    # 4,000 steps are about ten relaxation times. The step and the batches add about 1% to the variance.
    options = {"method": "sgld", "lr": 0.003, "epochs": 100 * batch_size, "batch_size": batch_size}
    data = x, y[:, None].expand(-1, copies)
    posterior = fit(
        nn.Linear(2, copies, bias=False),
        data,
        likelihood=lk.Gaussian(1.0),
        sample_weight=weights,
        max_draws=2,
        **options,
    )
    scores = (posterior.sample(None)["weight"][-1] - mean) @ torch.linalg.cholesky(precision)
    assert scores.mean(0).abs().max() < SIGMAS / math.sqrt(copies)
    assert abs(scores.var() - 1) < SIGMAS * math.sqrt(2 / scores.numel())


def test_weights_of_0_and_1_select_rows(fit, assert_same, model):
    kept = COUNTS > 0
    assert_same(fit(model, (X, Y), sample_weight=kept), fit(model, (X[kept], Y[kept])))


def test_with_num_data_only_the_ratios_matter(fit, assert_same, model):
    assert_same(*(fit(model, (X, Y), sample_weight=COUNTS / unit, num_data=12) for unit in (1, 1024)))


@pytest.mark.parametrize(
    "data",
    [
        list(ROWS),
        {"input": X, "labels": Y},
        td.DataLoader(ROWS, 4, shuffle=True),
        td.DataLoader(ROWS, 4, sampler=td.SubsetRandomSampler([0, *range(2, 12)])),
    ],
    ids=["dataset", "dict", "loader", "sampler"],
)
def test_each_form_of_data_keeps_rows_and_weights_together(fit, assert_same, model, data):
    options = {"sample_weight": COUNTS.tolist(), "compiled": False}
    assert_same(fit(model, data, **options), fit(model, (X, Y), **options))


def test_stored_features_keep_their_weights(fit):
    model = nn.Sequential(
        nn.Linear(3, 64), nn.LayerNorm(64), nn.Linear(64, 2), nn.Tanh(), nn.Linear(2, 1)
    ).double()
    options = {
        "params": [model[4]],
        "lr": None,
        "batch_size": 100,
        "epochs": 60,
        "likelihood": lk.Gaussian(1.0),
    }
    weighted = fit(model, list(ROWS), sample_weight=COUNTS, **options)
    assert weighted.settings["stored_features"]
    torch.testing.assert_close(weighted.mean, fit(model, (X[REPEATED], Y[REPEATED]), **options).mean)


def test_a_sample_of_the_rows_follows_their_weights():
    weights = torch.tensor([0.5, 0.01, 3.0]).double().repeat_interleave(200)
    y = (
        as_data((torch.zeros(600, 1), torch.arange(600) // 200), "data")
        .labelled()
        .weighted(weights)
        .head(351)[1]
    )
    assert y.bincount().tolist() == [50, 1, 300]


def test_units_follow_the_weights(fit):
    y, weights = Y.index_fill(0, torch.tensor(3), 1e4), torch.ones(12).index_fill(0, torch.tensor(3), 1e-9)
    assert fit(nn.Linear(3, 1), (X, y), prior=None).settings["standardised"]
    assert not fit(nn.Linear(3, 1), (X, y), prior=None, sample_weight=weights).settings["standardised"]


def test_the_noise_level_of_pilot_runs_follows_the_weights(fit):
    """Two outputs, each noisy in one half of the rows. The weights favour the first half."""
    first = torch.arange(120) % 2 == 0
    y = (
        torch.stack([torch.where(first, 3.0, 1.0), torch.where(first, 1.0, 3.0)], 1)
        * torch.randn(120, 2).sign()
    )
    weights = torch.where(first, 1.9, 0.1)
    options = {
        "method": "map",
        "epochs": 200,
        "lr": 0.02,
        "batch_size": 120,
        "prior": dither.priors.Normal(0.01),
    }
    posterior = fit(nn.Linear(10, 2), (torch.randn(120, 10), y), sample_weight=weights, **options)
    # The folds' shares of each half differ by chance, which moves each fold's mean square by about 5%.
    assert posterior.likelihood.std.tolist() == pytest.approx([8.6**0.5, 1.4**0.5], rel=0.05)


def test_a_checkpoint_remembers_the_weights(fit, assert_same, model, tmp_path):
    path = tmp_path / "run.safetensors"
    assert_same(*(fit(model, (X, Y), sample_weight=COUNTS, checkpoint=path) for _ in range(2)))
    for other in (None, COUNTS[[2, 1, 0, *range(3, 12)]]):
        with pytest.raises(FileError, match="sample_weight differs"):
            fit(model, (X, Y), sample_weight=other, checkpoint=path)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (-COUNTS, "is -1 in row 0"),
        ([1.0] * 11 + [math.nan], "NaN in row 11"),
        ([math.inf] * 12, "an infinite value"),
        (COUNTS[:5], r"shape \(5,\), but the data has 12 rows"),
        (2.0, r"shape \(\)"),
        (0 * COUNTS, "zero in every row"),
        ([0.01] * 12, "adds up to 0.12"),
        (["a"] * 12, "array of numbers"),
    ],
)
def test_bad_weights_are_refused(fit, model, weights, message):
    with pytest.raises(InputError, match=f"sample_weight .*{message}"):
        fit(model, (X, Y), sample_weight=weights)


def test_rows_without_numbers_are_refused(fit, model):
    loader = td.DataLoader(ROWS, 4, sampler=td.WeightedRandomSampler(COUNTS, 12))
    with pytest.raises(InputError, match="once an epoch"):
        fit(model, loader, sample_weight=COUNTS)
