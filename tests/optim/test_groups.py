"""`params=`, parameter groups, and a likelihood's own parameters."""

import pytest
import torch
from optim.architectures import Vector, make_task
from optim.methods import METHODS, RANDOM, assert_identical, build, live_weights, saved_weights, train
from torch import nn

from dither import likelihoods, priors
from dither.errors import InputError, StateError

pytestmark = pytest.mark.parametrize("method", METHODS)

HEAD = {
    "module name": lambda model: "2",
    "names": lambda model: ("2.weight", "2.bias"),
    "nested names": lambda model: [{"params": ("2.weight", "2.bias")}],
    "pattern": lambda model: ["2.*"],
    "module": lambda model: model[2],
    "generator": lambda model: model[2].parameters(),
    "named": lambda model: model[2].named_parameters(),
    "repeated": lambda model: ["2", model[2].bias],
    "group": lambda model: {"params": model[2].parameters()},
    "mixed": lambda model: ["2.weight", {"params": ["2.bias"], "lr": 0.01}],
}


@pytest.mark.parametrize("form", HEAD)
def test_params_leaves_the_rest_untouched(method, form):
    task = make_task()
    body, head = saved_weights(task.model[0]), saved_weights(task.model[2])
    optimizer = build(method, task.model, params=HEAD[form](task.model))
    train(optimizer, task.loss, 2)
    assert_identical(live_weights(task.model[0]), body)
    assert not any(torch.equal(value, head[name]) for name, value in task.model[2].state_dict().items())
    assert optimizer.posterior().mean.keys() == {"2.weight", "2.bias"}


def test_a_tied_tensor_answers_to_either_name(method):
    task = make_task("transformer")
    optimizer = build(method, task.model, params="head")
    train(optimizer, task.loss)
    assert list(optimizer.posterior().mean) == ["embedding.weight"]


def test_each_group_has_its_own_rate_and_prior(method):
    def run(**options):
        model = nn.Sequential(Vector(torch.ones(5)), Vector(torch.ones(5)))
        optimizer = build(method, model, num_data=5, **options)
        train(optimizer, lambda: model[0]().sin().sum() + model[1]().sin().sum(), 3)
        return saved_weights(model)

    own = {"lr": 0.003, "prior": priors.Laplace(0.1)}
    grouped = run(params=[{"params": "1"} | own, {"params": "0"}])
    assert_identical(grouped["0.weight"], run()["0.weight"])
    assert_identical(grouped["1.weight"], run(**own)["1.weight"])


def test_equal_tensors_get_different_noise(method):
    model = nn.Sequential(Vector(torch.ones(5)), Vector(torch.ones(5)))
    optimizer = build(method, model)
    train(optimizer, lambda: model[0]().sum() + model[1]().sum())
    assert torch.equal(model[0](), model[1]()) == (method not in RANDOM)


def test_a_point_group_is_trained_without_noise(method):
    def run(seed):
        model = nn.Sequential(Vector(torch.ones(5)), Vector(torch.ones(5)))
        optimizer = build(method, model, seed=seed, params=["0", {"params": "1", "point": True}])
        train(optimizer, lambda: model[0]().square().sum() + model[1]().square().sum(), 3)
        return model[1]().detach(), optimizer.posterior()

    point, posterior = run(0)
    assert (point < 1).all()
    assert_identical(run(1)[0], point)
    assert_identical(posterior.mean["1.weight"], point)
    assert not posterior.std["1.weight"].any()
    assert bool(posterior.std["0.weight"].all()) == (method in RANDOM)


def test_a_group_can_be_added_during_the_run(method):
    task = make_task()
    optimizer, before = build(method, task.model, params="2"), saved_weights(task.model)
    train(optimizer, task.loss, 2)
    optimizer.add_param_group({"params": "0"})
    train(optimizer, task.loss, 2)
    posterior = optimizer.posterior()
    assert posterior.mean.keys() == before.keys()
    assert not torch.equal(posterior.mean["0.weight"], before["0.weight"])
    assert bool(posterior.std["0.weight"].all()) == (method in RANDOM)


def test_num_data_and_the_prior_can_be_changed(method):
    results, changes = [], {"num_data": 7, "prior": priors.Laplace(0.1, center="current")}
    for late in False, True:
        task = make_task()
        optimizer = build(method, task.model, **{} if late else changes)
        if late:
            optimizer.num_data, optimizer.param_groups[0]["prior"] = changes.values()
        train(optimizer, task.loss, 2)
        results.append((saved_weights(task.model), optimizer.posterior().settings))
    assert_identical(*results)


def test_a_likelihood_learns_its_noise_and_resumes(method):
    x, y = torch.randn(50, 2), torch.randn(50, 1)

    def start():
        model = nn.Linear(2, 1)
        optimizer = build(method, model, likelihood="gaussian")
        return model, optimizer, lambda: optimizer.likelihood.nll(model(x), y)

    model, optimizer, loss = start()
    train(optimizer, loss)
    early = saved_weights(optimizer.likelihood)
    other, successor, other_loss = start()
    other.load_state_dict(model.state_dict())
    successor.likelihood.load_state_dict(early)
    successor.load_state_dict(optimizer.state_dict())
    assert train(successor, other_loss, 3) == train(optimizer, loss, 3)
    assert not torch.equal(optimizer.likelihood.log_std, early["log_std"])
    assert_identical(successor.posterior().predict(x).std, optimizer.posterior().predict(x).std)
    with pytest.raises(InputError, match="trained its own"):
        optimizer.posterior(likelihoods.Gaussian(std=1.0))


@pytest.mark.parametrize("given_to_optimizer", [None, "gaussian"])
def test_a_likelihood_that_was_never_trained_is_refused(method, given_to_optimizer):
    task = make_task()
    optimizer = build(method, task.model, likelihood=given_to_optimizer)
    train(optimizer, task.loss)
    with pytest.raises(StateError, match="never trained"):
        optimizer.posterior("gaussian")
