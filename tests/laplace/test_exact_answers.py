"""`dither.laplace` against closed forms and dense Gauss-Newton matrices, in float64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call, jacrev

import dither
from dither import likelihoods as lk
from dither.priors import Normal


def ridge(x, y, noise, prior):
    """The exact posterior's mean and covariance, with the bias last, and a model at the mean."""
    design = nn.functional.pad(x, (0, 1), value=1.0)
    covariance = torch.linalg.inv(design.T @ design / noise**2 + torch.eye(design.shape[1]) / prior**2)
    mean = covariance @ design.T @ y / noise**2
    model = nn.Linear(x.shape[1], 1).double()
    model.weight.data, model.bias.data = mean[None, :-1].clone(), mean[-1:].clone()
    return model, covariance


def flat(values):
    return torch.cat([one.flatten() for one in values.values()])


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(1, 300), st.integers(1, 8), st.sampled_from([0.0, 2000.0]), st.integers(0, 99))
def test_linear_regression_is_exact(rows, columns, offset, seed):
    torch.manual_seed(seed)
    x = torch.randn(rows, columns).double() @ torch.randn(columns, columns).double() + offset
    y = x.sum(1) + 0.5 * torch.randn(rows)
    model, covariance = ridge(x, y, 0.5, 2.0)
    posterior = dither.laplace(model, (x, y), likelihood=lk.Gaussian(0.5), prior=Normal(2.0))
    assert flat(posterior.mean).equal(flat(model.state_dict()))
    torch.testing.assert_close(flat(posterior.std), covariance.diag().sqrt(), rtol=1e-4, atol=0)


def test_the_evidence_is_at_its_maximum_in_the_prior_and_the_noise():
    x = torch.randn(40, 12).double()
    y = x @ (0.3 * torch.randn(12).double()) + 0.7 * torch.randn(40)
    design, noise, prior = nn.functional.pad(x, (0, 1), value=1.0), 1.0, 1.0
    for _ in range(12):  # the weights must be the mode under what is found
        posterior = dither.laplace(ridge(x, y, noise, prior)[0], (x, y), likelihood="gaussian")
        noise, prior = float(posterior.likelihood.std), posterior.settings["prior_scales"]["weight"]
    logs = torch.tensor([noise, prior], dtype=torch.float64).log().requires_grad_()
    marginal = (2 * logs[0]).exp() * torch.eye(40) + (2 * logs[1]).exp() * design @ design.T
    torch.distributions.MultivariateNormal(0 * y, marginal).log_prob(y).backward()
    # The noise level's own wide prior pulls by 0.01 for each unit of its logarithm.
    assert logs.grad.abs().max() < 0.02


def dense_reference(model, names, x, likelihood, prior):
    """The Jacobian as a function, and the covariance. F is the Hessian of the KL divergence."""
    weights = {name: model.get_parameter(name).detach() for name in names}

    def jacobian(rows):
        parts = jacrev(lambda values: functional_call(model, values, rows).flatten())(weights)
        return torch.cat([one.flatten(1) for one in parts.values()], 1).detach()

    outputs = model(x).detach()
    fisher = torch.autograd.functional.hessian(
        lambda other: torch.distributions.kl_divergence(
            likelihood.distribution(outputs), likelihood.distribution(other.view_as(outputs))
        ).sum(),
        outputs.flatten(),
    )
    curvature = jacobian(x).T @ fisher @ jacobian(x)
    return jacobian, torch.linalg.inv(curvature + torch.eye(len(curvature)) / prior**2)


def network(outputs):
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, outputs))


# The factors are exact for one row, for one unit, and where every row has the same G.
EXACT = {
    "one row, classes": (network(5), "2", (1, 3), lk.Categorical()),
    "one row, hidden layer": (network(5), "0", (1, 3), lk.Categorical()),
    "one row, predicted noise": (network(2), "0", (1, 3), lk.Heteroscedastic()),
    "logistic": (network(1), "2", (50, 3), lk.Bernoulli()),
    "several targets": (network(3), "2", (50, 3), lk.Gaussian(0.3)),
    "tokens": (network(2), "2", (9, 4, 3), lk.Gaussian(0.3)),
    "one unit under others": (
        nn.Sequential(nn.Linear(3, 1), nn.ELU(inplace=True), nn.Linear(1, 4)),
        "0",
        (50, 3),
        lk.Categorical(),
    ),
    "conv1d": (nn.Sequential(nn.Conv1d(2, 2, 3, dilation=2, bias=False)), "0", (6, 2, 9), lk.Gaussian(0.3)),
    "conv2d": (
        nn.Sequential(nn.Conv2d(2, 3, 3, stride=2, padding=1, padding_mode="reflect")),
        "0",
        (6, 2, 4, 4),
        lk.Gaussian(0.3),
    ),
}


@pytest.mark.parametrize("case", EXACT)
def test_it_matches_the_dense_gauss_newton_matrix(case):
    model, layer, shape, likelihood = EXACT[case]
    for part in model.double().modules():
        getattr(part, "reset_parameters", int)()
    x, new = torch.randn(shape).double(), 2 * torch.randn(3, *shape[1:]).double()
    y = likelihood.distribution(model(x)).sample()
    posterior = dither.laplace(model, (x, y), likelihood=likelihood, params=layer, prior=Normal(1.5))
    jacobian, covariance = dense_reference(model, list(posterior.mean), x, likelihood, 1.5)
    torch.testing.assert_close(flat(posterior.std), covariance.diag().sqrt())

    offsets = torch.cat([one.flatten(1) for one in posterior.sample(4000).values()], 1) - flat(posterior.mean)
    whitened = offsets @ torch.linalg.cholesky(covariance.inverse())
    # Opposite pairs make 2,000 independent draws, and a variance has an error of √(2/n).
    assert (whitened.T @ whitened / 4000 - torch.eye(len(covariance))).abs().max() < 4.5 * math.sqrt(2 / 2000)
    linearised = model(new).flatten() + offsets[:6] @ jacobian(new).T
    torch.testing.assert_close(posterior.outputs(new, 6).flatten(1), linearised.detach())


class Poisson(lk.Likelihood):
    def distribution(self, outputs):
        return torch.distributions.Poisson(outputs.exp())


@pytest.mark.parametrize(
    ("likelihood", "outputs"),
    [(lk.StudentT(4, 0.5), 1), (lk.NegativeBinomial(0.5), 1), (Poisson(), 1), (lk.Categorical(), 20)],
    ids=["student", "counts", "own", "many classes"],
)
def test_the_curvature_is_the_expected_square_of_the_score(likelihood, outputs):
    rows, model = 20_000, nn.Linear(1, outputs, bias=False).double()
    x = torch.ones(rows, 1).double()
    at = model(x).detach().requires_grad_()
    y = likelihood.distribution(at).sample()
    (scores,) = torch.autograd.grad(likelihood.nll(at, y) * rows, at)
    wanted = torch.linalg.inv(scores.T @ scores + torch.eye(outputs) / 0.02**2).diag()
    posterior = dither.laplace(model, (x, y), likelihood=likelihood, prior=Normal(0.02), batch_size=5000)
    # The reference is sampled, and so are the last two curvatures.
    error = math.sqrt(2 / rows) * float((scores.square().std(0) / scores.square().mean(0)).max())
    torch.testing.assert_close(flat(posterior.std) ** 2, wanted, rtol=4 * error, atol=0)


def test_padding_and_the_batch_size_change_nothing():
    model, x, y = network(3).double(), torch.randn(30, 5, 3).double(), torch.randint(3, (30, 5))
    y[:, 3:] = -100
    options = {"likelihood": "categorical", "params": model}
    padded = dither.laplace(model, (x, y), **options, batch_size=7)
    torch.testing.assert_close(padded.std, dither.laplace(model, (x[:, :3], y[:, :3]), **options).std)
