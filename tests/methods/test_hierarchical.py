"""Learned prior scales, and a posterior as the next prior."""

import math

import pytest
import torch
from optim.architectures import Vector, make_task
from optim.methods import train
from torch import nn

import dither
from dither import priors, schedules
from dither.errors import InputError, StateError

COPIES = 300
OBSERVED, NOISE = torch.tensor([1.5, -0.5, 1.0]), 0.5


def by_quadrature(guess, temperature):
    """E[w] and E[w²] for OBSERVED ~ N(w, T·NOISE²), w ~ N(0, T·s²) and s ~ half-Cauchy(guess)."""
    s = torch.logspace(-5, 4, 4000, dtype=torch.float64)[:, None]
    evidence = torch.distributions.Normal(0, (temperature * (s**2 + NOISE**2)).sqrt()).log_prob(OBSERVED)
    share = (evidence.sum(1, keepdim=True) + (s / (1 + (s / guess) ** 2)).log()).softmax(0)
    kept = s**2 / (s**2 + NOISE**2)
    mean = kept * OBSERVED
    return (share * mean).sum(0), (share * (mean**2 + temperature * kept * NOISE**2)).sum(0)


@pytest.mark.filterwarnings("ignore::dither.errors.DitherWarning")
@pytest.mark.parametrize(
    ("options", "guess", "temperature", "center"),
    [({}, 1.0, 1.0, 0.0), ({"lr": 2e-3}, 3.0, 1.0, 0.0), ({}, 1.0, 0.25, 0.0), ({}, 1.0, 1.0, 4.0)],
    ids=["tuned", "given_lr", "cold", "centred"],
)
def test_gibbs_steps_agree_with_quadrature(options, guess, temperature, center):
    # With a scale for each column, the columns are independent copies of one problem.
    model = Vector(torch.full((3, COPIES), center))
    prior = priors.Hierarchical(guess, per_input=True, center="current" if center else None)
    optimizer = dither.SGHMC(
        model, num_data=1, prior=prior, temperature=temperature, burn_in=1000, thin=5, seed=0, **options
    )
    train(optimizer, lambda: ((model() - center - OBSERVED[:, None]) / NOISE).square().sum() / 2, 2500)
    draws = optimizer.posterior().sample(None)["weight"].double() - center
    for power, expected in enumerate(by_quadrature(guess, temperature), 1):
        found = (draws**power).mean(0)
        error = 4 * found.std(1) / math.sqrt(COPIES)
        # A tuned step may add 4% to the variance.
        allowed = 0.04 * temperature * NOISE**2 * (power - 1)
        assert ((found.mean(1) - expected).abs() < error + allowed).all(), (found.mean(1), expected, error)


@pytest.mark.parametrize("guess", [0.01, 1.0, 100.0])
@pytest.mark.parametrize("per_input", [False, True])
def test_empirical_bayes_maximises_its_objective(guess, per_input):
    model, target = Vector(torch.randn(6, 2)), torch.randn(6, 2) * torch.tensor([0.1, 3.0])
    prior = priors.Hierarchical(guess, per_input=per_input, center=0.5)
    optimizer = dither.BayesByBackprop(model, num_data=50, lr=0.02, prior=prior, seed=0)
    train(optimizer, lambda: (model() - target).square().sum() / 2, 501)  # the last step refits the scales
    posterior = optimizer.posterior()
    squares = ((posterior.mean["weight"] - 0.5) ** 2 + posterior.std["weight"] ** 2).double()
    squares = squares if per_input else squares.reshape(-1, 1)
    s = torch.logspace(-3, 3, 60_001, dtype=torch.float64)[:, None]
    objective = -len(squares) * s.log() - squares.sum(0) / (2 * s**2) + (s / (1 + (s / guess) ** 2)).log()
    found = torch.tensor(posterior.settings["prior_scales"]["weight"], dtype=torch.float64).reshape(-1)
    torch.testing.assert_close(found, s[objective.argmax(0), 0], rtol=3e-4, atol=0)  # the grid's spacing


@pytest.mark.parametrize(
    ("kind", "options"), [(dither.SGHMC, {"burn_in": 800}), (dither.BayesByBackprop, {"lr": 0.02})]
)
def test_per_input_scales_find_the_relevant_features(kind, options):
    x, truth = torch.randn(200, 6), torch.randn(12, 6) * torch.tensor([1.0, 0, 0, 1, 0, 0])
    y, model = x @ truth.T + torch.randn(200, 12), nn.Linear(6, 12)
    optimizer = kind(model, num_data=200, prior=priors.Hierarchical(per_input=True), seed=0, **options)
    train(optimizer, lambda: (model(x) - y).square().sum(1).mean() / 2, 1000)
    scales = optimizer.posterior().settings["prior_scales"]
    inputs = torch.tensor(scales["weight"])
    assert inputs[[0, 3]].min() > 3 * inputs[[1, 2, 4, 5]].max()
    assert isinstance(scales["bias"], float)


def test_per_input_names_a_matrix():
    task = make_task()
    optimizer = dither.BayesByBackprop(
        task.model, num_data=9, prior=priors.Hierarchical(per_input="2.weight")
    )
    scales = optimizer.posterior().settings["prior_scales"]
    assert [name for name, scale in scales.items() if isinstance(scale, list)] == ["2.weight"]
    with pytest.raises(InputError, match=r"Did you mean '2\.weight'"):
        dither.SGLD(make_task().model, num_data=9, prior=priors.Hierarchical(per_input="2.wieght"))
    with pytest.raises(InputError, match="needs a weight matrix"):
        dither.SGLD(Vector(torch.ones(3)), num_data=9, prior=priors.Hierarchical(per_input=True))


@pytest.mark.parametrize("in_a_group", [False, True])
def test_map_refuses_it(in_a_group):
    prior = priors.Hierarchical()
    options = {"params": [{"params": "0", "prior": prior}]} if in_a_group else {"prior": prior}
    with pytest.raises(InputError, match="Hierarchical"):
        dither.MAP(make_task().model, num_data=10, **options)


def test_two_batches_in_turn_give_the_joint_posterior():
    """Each weight has its own column of ones, an orthogonal design, for which mean field is exact."""
    rows, prior = 10, priors.Normal(0.5)
    batches = torch.randn(2, COPIES)  # each the mean of its rows, whose noise is 1
    for batch in batches:
        model = Vector(torch.zeros(COPIES))
        lr = schedules.Cosine(0.05, 1000)
        optimizer = dither.BayesByBackprop(model, num_data=rows, lr=lr, prior=prior, init_std=0.2, seed=0)
        train(optimizer, lambda model=model, batch=batch: (model() - batch).square().sum() / 2, 1000)
        prior = (posterior := optimizer.posterior()).as_prior()
    precision = 2 * rows + 0.5**-2
    misses = posterior.mean["weight"] - rows * batches.sum(0) / precision
    # The optimizer's noise averages out over the copies. Too much or too little weight on a batch does not.
    for errors in *(misses * batches), posterior.std["weight"] * math.sqrt(precision) - 1:
        assert abs(errors.mean()) < 4 * errors.std() / math.sqrt(COPIES)


def test_a_tuned_sampler_reaches_a_prior_centred_far_from_its_start():
    model = Vector(torch.randn(COPIES) / 10)
    prior = priors.Normal({"weight": torch.full((COPIES,), 0.01)}, center={"weight": torch.tensor(5.0)})
    optimizer = dither.SGHMC(model, num_data=1e4, prior=prior, thin=2, seed=0)
    train(optimizer, lambda: (model() - 5).square().sum() / 2, 2400)
    squares = (2e4 * (optimizer.posterior().sample(None)["weight"] - 5) ** 2).mean(0)
    assert abs(squares.mean() - 1) < 0.04 + 4 * squares.std() / math.sqrt(COPIES)


def test_a_posterior_with_an_empty_tensor_serves_as_a_prior():
    model = nn.ModuleList([Vector(torch.ones(2)), Vector(torch.ones(0))])
    first = dither.BayesByBackprop(model, num_data=10, init_std=0.3)
    second = dither.BayesByBackprop(model, num_data=10, init_std=0.3, prior=first.posterior().as_prior())
    assert second.kl_divergence() == pytest.approx(0, abs=1e-5)


def test_a_point_estimate_is_no_prior():
    with pytest.raises(StateError, match="no spread"):
        dither.MAP(make_task().model, num_data=10).posterior().as_prior()


def test_scales_start_at_init_std_and_stay_above_it_until_the_chain_is_warm():
    model = Vector(torch.zeros(50))
    prior = priors.Hierarchical(init_std=0.3)
    optimizer = dither.SGHMC(model, num_data=1e6, prior=prior, burn_in=400, thin=1, seed=0)

    def scale_after(steps):
        train(optimizer, lambda: model().square().sum() / 2, steps)
        return math.sqrt(optimizer.state[model.weight]["prior_variance"][0])

    # The descent takes 160 steps, and warming up 600 more.
    assert scale_after(0) == scale_after(759) == pytest.approx(0.3)
    # The data holds the weights to about 0.001.
    assert scale_after(300) < 0.01
