"""Gradients of a prediction with respect to its inputs, against finite differences."""

import pytest
import torch
from torch import distributions, func, nn
from torch.utils.checkpoint import checkpoint

import dither
from dither import likelihoods as lk

X, Y = torch.linspace(-2, 2, 16).double().reshape(8, 2).sin(), torch.arange(8) % 2


def network(outputs=1):
    return nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, outputs)).double()


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Laplace(lk.Likelihood):
    def distribution(self, outputs):
        return distributions.Laplace(outputs[:, :1], outputs[:, 1:].exp())


class VaryingTails(lk.Likelihood):
    def distribution(self, outputs):
        return distributions.StudentT(3 + outputs[:, 1:].exp(), outputs[:, :1], 1.0)


def fields(posterior, x):
    p = posterior.predict(x, 3)
    common = p.outputs, p.log_prob(Y[: len(x)])
    if hasattr(p, "probs"):
        return *common, p.probs, p.entropy, p.aleatoric, p.epistemic
    quantiles = () if p._mixture._discrete else p.interval(0.8)
    return *common, p.mean, p.std, p.aleatoric_std, p.epistemic_std, *quantiles


def check(posterior):
    def flat(x):
        return torch.cat([field.flatten() for field in fields(posterior, x)])

    x, before = X[:2], flat(X[:2])
    steps = 1e-4 * torch.eye(4).double().reshape(4, 2, 2)
    expected = torch.stack([flat(x + step) - flat(x - step) for step in steps], 1) / 2e-4
    torch.testing.assert_close(flat(x.clone().requires_grad_()), before)
    found = torch.autograd.functional.jacobian(flat, x)
    torch.testing.assert_close(found.flatten(1), expected, rtol=1e-4, atol=1e-5)
    assert not before.requires_grad
    return flat, found


@pytest.mark.parametrize(
    ("likelihood", "outputs"),
    [
        ("categorical", 3),
        ("bernoulli", 1),
        ("gaussian", 1),
        ("heteroscedastic", 2),
        ("heteroscedastic_t", 2),
        ("negative_binomial", 1),
        (Laplace(), 2),
        (VaryingTails(), 2),
    ],
    ids=str,
)
def test_every_field_of_each_likelihood(train, likelihood, outputs):
    flat, found = check(train(network(outputs), X, Y, likelihood=likelihood).posterior())
    for transform in (func.jacrev, func.jacfwd):
        torch.testing.assert_close(transform(flat)(X[:2]), found)


KINDS = {
    "point": lambda train: train(network(), X, Y, "map").posterior(),
    "mean field": lambda train: train(network(), X, Y, "bbb").posterior(),
    "head": lambda train: train(network(), X, Y, "bbb", params="2").posterior(),
    "pruned": lambda train: train(network(), X, Y, "bbb").posterior().prune(0.3),
    "batch norm": lambda train: train(network().insert(1, nn.BatchNorm1d(5).double()), X, Y).posterior(),
    "chains": lambda _: dither.fit(
        network(), (X, Y), likelihood="gaussian", method="map", chains=2, epochs=2, progress=False
    ),
}


@pytest.mark.filterwarnings("ignore::dither.errors.DitherWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_posterior_and_a_transform_leaves_no_trace(train, kind):
    posterior = KINDS[kind](train)
    # First, so that whatever the posterior keeps is made during a transform.
    scale = func.grad(lambda a: a * posterior.predict(X).mean.sum())(X[0, 0])
    slopes = func.grad(lambda x: posterior.predict(x).mean.sum())(X)
    torch.testing.assert_close(scale, posterior.predict(X).mean.sum())
    each_row = func.vmap(func.grad(lambda row: posterior.predict(row[None]).mean.sum()))(X)
    torch.testing.assert_close(each_row, slopes)
    check(posterior)


def test_activation_checkpoints_recompute_with_their_own_draw(train):
    check(train(Checkpointed(*network()), X, Y, "bbb").posterior())


def test_a_logit_of_exactly_zero():
    model = nn.Linear(1, 1, bias=False)
    posterior = dither.MAP(model, num_data=1).posterior("bernoulli")
    slope = func.grad(lambda x: posterior.predict(x).probs.sum())(torch.zeros(1, 1))
    torch.testing.assert_close(slope, model.weight / 4)


def test_scores_take_a_prediction_that_has_a_graph(train):
    posterior = train(network(), X, Y, likelihood="student_t").posterior()
    tracked, plain = posterior.predict(X.clone().requires_grad_()), posterior.predict(X)
    for score in (dither.metrics.nll, dither.metrics.crps, dither.metrics.coverage):
        assert score(tracked, Y) == pytest.approx(score(plain, Y))
