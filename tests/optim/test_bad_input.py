"""Errors name their cause, and a refused step changes nothing."""

import copy
import math

import pytest
import torch
from optim.architectures import Vector, make_task
from optim.methods import (
    assert_identical,
    both_paths,
    build,
    every_method,
    every_sampler,
    saved_weights,
    train,
)
from torch import distributions, nn

from dither import priors
from dither.errors import DivergenceError, InputError, StateError

SHARED = [
    ({"num_data": 0}, "num_data must be at least 1, got 0"),
    ({"num_data": math.nan}, "num_data must be a finite number"),
    ({"num_data": "100"}, "num_data must be a finite number"),
    ({"lr": -0.1}, "lr must be at least 0, got -0.1"),
    ({"lr": lambda step: math.inf}, "lr must be a finite number"),
    ({"seed": 1.5}, "seed must be a whole number"),
    ({"max_grad_norm": 0}, "max_grad_norm must be above 0"),
    ({"prior": priors.Normal}, "pass an instance"),
    ({"prior": 1.0}, "prior must come from"),
    ({"prior": priors.Normal({"0.weight": 1.0})}, "no entry for '0.bias'"),
    ({"prior": priors.Normal({"0.weight": torch.ones(4)})}, r"shape \(4,\).*shape \(8, 4\)"),
    ({"prior": priors.Normal({"0.weight": 0.0})}, "must be positive"),
    ({"prior": priors.Normal(center={"0.weight": math.nan})}, "NaN"),
    ({"likelihood": "gausian"}, "Did you mean 'gaussian'"),
    ({"params": "0.wieght"}, "Did you mean '0.weight'"),
    ({"params": []}, "nothing to train"),
    ({"params": [3]}, "got 3"),
    ({"params": [("0", "2")]}, r"got \('0', '2'\)"),
    ({"params": {"0", "2"}}, "a set"),
    ({"params": ["0", {"lr": 0.1}]}, 'needs "params"'),
    ({"params": [nn.Parameter(torch.ones(2))]}, "not the model's"),
    ({"params": ["0", {"params": "0.bias"}]}, "'0.bias' is in more than one"),
    ({"params": [{"params": "0", "weight_decay": 0.1}]}, "Weight decay is a Normal prior"),
    ({"params": [{"params": "0", "lr": -1}]}, "lr must be at least 0"),
]
OWN = [
    ("map", {"betas": (0.9, 1.0)}, "betas must be below 1"),
    ("map", {"eps": 0}, "eps must be above 0"),
    ("map", {"params": [{"params": "0", "betas": (1.0, 0.9)}]}, "betas must be below 1"),
    ("bbb", {"init_std": 0}, "init_std must be above 0"),
    ("bbb", {"kl": "exakt"}, "Did you mean 'exact'"),
    ("bbb", {"kl": "exact", "prior": priors.Laplace()}, "needs a Normal prior"),
    ("bbb", {"kl_weight": -1}, "kl_weight must be at least 0"),
    ("bbb", {"family": "cauchy"}, "family"),
    ("bbb", {"family": distributions.Cauchy(0.0, 1.0)}, "finite variance"),
    ("sgld", {"temperature": -1}, "temperature must be at least 0"),
    ("sgld", {"burn_in": -1}, "burn_in must be at least 0"),
    ("sgld", {"thin": 0}, "thin must be at least 1"),
    ("sgld", {"max_draws": 0}, "max_draws must be at least 1"),
    ("sghmc", {"friction": 1.5}, "friction must be at most 1"),
    ("sghmc", {"gradient_variance": -1}, "gradient_variance must be at least 0"),
]


def everything(model, optimizer):
    return copy.deepcopy((model.state_dict(), optimizer.state_dict()))


@every_method
@pytest.mark.parametrize(("options", "message"), SHARED)
def test_a_bad_shared_argument_is_named(method, options, message):
    with pytest.raises(InputError, match=message):
        build(method, make_task().model, **options)


@pytest.mark.parametrize(("method", "options", "message"), OWN)
def test_a_bad_argument_is_named_and_the_model_is_left_alone(method, options, message):
    task = make_task()
    before = task.loss()
    with pytest.raises(InputError, match=message):
        build(method, task.model, **options)
    assert task.loss() == before


@every_method
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(2, 2).parameters(), "takes the module itself"),
        (lambda: nn.Linear(2, 2).requires_grad_(False), "nothing to train"),
        (lambda: nn.LazyLinear(2), "no shape yet"),
        (lambda: nn.Linear(2, 2, dtype=torch.complex64), "real numbers"),
        (lambda: nn.Linear(2, 2, device="meta"), "on meta"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused(method, make, message):
    with pytest.raises(InputError, match=message):
        build(method, make())


@every_method
def test_a_bad_value_set_during_the_run_is_refused(method):
    task = make_task()
    optimizer = build(method, task.model)
    with pytest.raises(InputError, match="num_data must be at least 1"):
        optimizer.num_data = 0
    optimizer.param_groups[0]["lr"] = -1.0
    with pytest.raises(InputError, match="lr must be at least 0"):
        train(optimizer, task.loss)
    assert optimizer.steps == 0


@every_method
@both_paths
@pytest.mark.parametrize(("value", "fault"), [(math.nan, "NaN"), (-math.inf, "inf"), (1e30, "too large")])
def test_a_bad_gradient_is_refused_and_the_run_goes_on_unchanged(method, value, fault, fused):
    task, reference = make_task(), make_task()
    optimizer = build(method, task.model, fused=fused, max_grad_norm=1.0)
    train(optimizer, task.loss, 2)
    before = everything(task.model, optimizer)
    task.loss().backward()
    task.model[2].bias.grad[-1] = value
    with pytest.raises(DivergenceError, match=rf"Step 3 .*'2\.bias'.*{fault}") as caught:
        optimizer.step()
    assert (caught.value.step, caught.value.tensor) == (3, "2.bias")
    assert_identical(everything(task.model, optimizer), before)

    train(optimizer, task.loss, 2)
    train(undisturbed := build(method, reference.model, fused=fused, max_grad_norm=1.0), reference.loss, 4)
    assert_identical(everything(task.model, optimizer), everything(reference.model, undisturbed))


@every_method
def test_nan_in_the_batch_is_refused(method):
    task = make_task()
    optimizer, before = build(method, task.model), saved_weights(task.model)
    task.x[3, 1] = math.nan
    with pytest.raises(DivergenceError, match="NaN in the batch"):
        train(optimizer, task.loss)
    assert_identical(saved_weights(task.model), before)


@every_method
def test_a_prior_without_a_density_at_the_weights_is_refused(method):
    model = Vector(-torch.ones(3))
    with pytest.raises(DivergenceError, match="the prior's gradient for 'weight'"):
        train(build(method, model, prior=lambda w: w.sqrt()), lambda: model().sum())
    assert_identical(saved_weights(model), {"weight": -torch.ones(3)})


@every_sampler
@both_paths
@pytest.mark.parametrize(("curvature", "prior_std"), [(1e3, 1.0), (0.0, 1e-2), (0.0, 1e-12)])
def test_a_diverging_chain_stops_while_its_weights_are_finite(method, curvature, prior_std, fused):
    model = Vector(torch.ones(3))
    optimizer = build(method, model, lr=1.0, num_data=1, prior=priors.Normal(prior_std), fused=fused)
    with pytest.raises(DivergenceError, match=r"'weight'.*lower lr"):
        for _ in range(100):
            before = everything(model, optimizer)
            train(optimizer, lambda: curvature * model().square().sum())
    assert model.weight.isfinite().all()
    assert_identical(everything(model, optimizer), before)


def test_accumulate_needs_a_gradient():
    with pytest.raises(StateError, match=r"after backward\(\)"):
        build("bbb", make_task().model).accumulate()


@every_method
def test_a_foreign_state_is_refused_and_changes_nothing(method):
    task = make_task()
    optimizer = build(method, task.model)
    train(optimizer, task.loss)
    before, own = everything(task.model, optimizer), optimizer.state_dict()
    foreign = {
        "another optimizer": torch.optim.Adam(task.model.parameters()).state_dict(),
        f"not of {method}": build("sgld" if method == "map" else "map", make_task().model).state_dict(),
        "shapes": build(method, make_task("cnn").model).state_dict(),
        "newer version": own | {"dither": own["dither"] | {"version": 10**6}},
    }
    for message, state in foreign.items():
        with pytest.raises(InputError, match=message):
            optimizer.load_state_dict(state)
    assert_identical(everything(task.model, optimizer), before)
