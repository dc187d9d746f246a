"""Bayes by Backprop's module holds the mean whenever no training pass is under way."""

import copy

import pytest
import torch
import torch.nn.functional as F
from optim.architectures import ARCHITECTURES, Checkpointed, make_task
from optim.methods import assert_identical, both_paths, build, live_weights, saved_weights, train
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

from dither.errors import DitherWarning, DivergenceError

pytestmark = pytest.mark.filterwarnings("ignore:The model has half-precision")


def running(architecture="mlp", **options):
    task = make_task(architecture)
    optimizer = build("bbb", task.model, init_std=0.3, **options)
    train(optimizer, task.loss, 2)
    return task, optimizer


def trained(weights, optimizer):
    return {name: weights[name] for name in optimizer.posterior().mean}


def result(optimizer):
    posterior = optimizer.posterior()
    return posterior.mean, posterior.std


def assert_trains_as_under_a_held_draw(run, make_model=None):
    """The reference shows a draw from start to end, so it cannot depend on when a pass begins or ends."""
    results = []
    for held in False, True:
        task = make_task("cnn")
        task = task._replace(model=make_model() if make_model else task.model)
        optimizer = build("bbb", task.model, init_std=0.3)
        optimizer.method.swap.override = held or None
        for _ in range(3):
            optimizer.zero_grad()
            run(task, optimizer)
            optimizer.step()
        live = live_weights(task.model)
        results.append(result(optimizer))
        if not held:
            assert_identical(live, results[0][0])
    assert_identical(*results)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_parameters_and_a_kept_state_dict_are_the_mean(architecture):
    task, optimizer = running(architecture)
    kept = task.model.state_dict()
    train(optimizer, task.loss)
    seen = [live_weights(task.model), copy.deepcopy(kept)]
    loss = task.loss()
    seen.append(copy.deepcopy(kept))
    loss.backward()
    seen.append(live_weights(task.model))
    for weights in seen:
        assert_identical(trained(weights, optimizer), optimizer.posterior().mean)


def test_a_weight_average_is_of_the_means():
    task, optimizer = running()
    average, means = AveragedModel(task.model), []
    for _ in range(4):
        train(optimizer, task.loss)
        average.update_parameters(task.model)
        means.append(optimizer.posterior().mean["0.weight"])
    torch.testing.assert_close(average.module[0].weight, torch.stack(means).mean(0))


def test_merged_adapters_are_the_means():
    peft = pytest.importorskip("peft")
    task = make_task()
    task = task._replace(model=peft.get_peft_model(task.model, peft.LoraConfig(r=2, target_modules=["0"])))
    optimizer = build("bbb", task.model, init_std=0.3)
    train(optimizer, task.loss, 3)
    expected = copy.deepcopy(task.model).eval()(task.x)
    task.loss()
    torch.testing.assert_close(task.model.merge_and_unload()(task.x), expected)


def without_a_graph(task, _optimizer):
    with torch.no_grad():
        return task.loss()


def with_a_failure(task, _optimizer):
    with pytest.raises(RuntimeError) as failure:
        task.model(task.x[:, :2])
    return failure


def with_a_refused_step(task, optimizer):
    (loss := task.loss() * torch.nan).backward(retain_graph=True)
    with pytest.raises(DivergenceError):
        optimizer.step()
    return loss


def inside_sampled(task, optimizer):
    with optimizer.sampled():
        train(optimizer, task.loss, 2)


PASSES = {
    "no graph": without_a_graph,
    "dropped": lambda task, _: task.loss().item(),
    "failed": with_a_failure,
    "refused": with_a_refused_step,
    "sampled": inside_sampled,
    "eval": lambda task, _: (task.loss(), task.model.eval()),
    "input gradient": lambda task, _: (loss := task.loss(), torch.autograd.grad(loss, task.x)),
    "accumulated": lambda task, optimizer: (task.loss().backward(), optimizer.accumulate()),
}


@pytest.mark.parametrize("ending", PASSES)
def test_every_end_of_a_pass_leaves_the_mean(ending):
    task, optimizer = running()
    task.x.requires_grad_()
    _kept = PASSES[ending](task, optimizer)
    assert_identical(live_weights(task.model), optimizer.posterior().mean)


EDITS = {
    "in place": lambda weight: nn.init.constant_(weight, 2),
    "data": lambda weight: weight.data.fill_(2),
    "new data": lambda weight: setattr(weight, "data", torch.full_like(weight, 2)),
}


@pytest.mark.parametrize("architecture", ["mlp", "bfloat16", "strided"])
@pytest.mark.parametrize("before_the_step", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_lasts_and_the_next_draw_is_around_it(edit, before_the_step, architecture):
    task, optimizer = running(architecture, lr=0.0)
    weight, seen = task.model[0].weight, []
    if before_the_step:
        task.loss().backward()
    EDITS[edit](weight)
    if before_the_step:
        optimizer.step()
    task.model[0].register_forward_hook(lambda *_: seen.append(weight.detach().clone()))
    train(optimizer, task.loss)
    assert_identical(optimizer.posterior().mean["0.weight"], torch.full_like(weight, 2))
    assert 0 < (seen[0] - 2).abs().max() < 5 * 0.3


def compiled_model(task, optimizer):
    compiled = task._replace(model=torch.compile(task.model, backend="aot_eager"))
    return lambda: train(optimizer, compiled.loss)


def compiled_step(task, optimizer):
    return lambda: torch.compile(train, backend="eager")(optimizer, task.loss)


def with_a_closure(task, optimizer):
    return lambda: optimizer.step(lambda: (optimizer.zero_grad(), task.loss().backward()))


@pytest.mark.parametrize("make_step", [compiled_model, compiled_step, with_a_closure])
def test_other_kinds_of_step_leave_the_mean_and_keep_edits(make_step):
    torch.compiler.reset()
    task, optimizer = running(lr=0.0)
    step, weight = make_step(task, optimizer), task.model[0].weight
    for value in range(3):
        weight.data.fill_(value)
        step()
        assert (weight == value).all()
    assert optimizer.steps == 5


def two_graphs(task, _optimizer):
    for loss in task.loss(), task.loss().square():
        loss.backward()


def one_graph_twice(task, _optimizer):
    loss = task.loss()
    loss.backward(retain_graph=True)
    loss.backward()


def weight_read_after_the_call(task, _optimizer):
    (task.loss() * task.model[0].weight.square().sum()).backward()


def features_from_a_hook(task, _optimizer):
    features = []
    with task.model[1].register_forward_hook(lambda _module, _x, outputs: features.append(outputs)):
        task.model(task.x)
    features[0].pow(3).mean().backward()


def gradient_penalty(task, _optimizer):
    x = task.x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(task.model(x).square().sum(), x, create_graph=True)
    slope.square().mean().backward()


def looks_before_backward(task, optimizer):
    loss = task.loss()
    copy.deepcopy(task.model)
    with torch.no_grad():
        task.model.eval()(task.x)
    task.model.train()
    loss.backward()


def layer_by_layer(task, _optimizer):
    hidden = checkpoint(task.model[0], task.x.clone().requires_grad_(), use_reentrant=True)
    F.cross_entropy(task.model[1:](hidden), task.y).backward()


def assigned_gradients(task, _optimizer):
    weights = list(task.model.parameters())
    for weight, gradient in zip(weights, torch.autograd.grad(task.loss(), weights), strict=True):
        weight.grad = gradient


def under_a_transform(task, _optimizer):
    head = task.model[4]
    torch.func.jacrev(lambda x: head(x).tanh())(torch.ones(16)).square().sum().backward()


@pytest.mark.parametrize(
    "run",
    [
        two_graphs,
        one_graph_twice,
        weight_read_after_the_call,
        features_from_a_hook,
        gradient_penalty,
        looks_before_backward,
        layer_by_layer,
        assigned_gradients,
        under_a_transform,
    ],
)
def test_every_part_of_a_pass_sees_the_draw(run):
    assert_trains_as_under_a_held_draw(run)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_runs_again_on_the_draw(reentrant):
    def run(task, _optimizer):
        for part in task.x.flatten(1)[:, :4].chunk(2):
            task.model(part).square().mean().backward()

    assert_trains_as_under_a_held_draw(run, lambda: Checkpointed(reentrant))


@both_paths
def test_a_draw_made_with_the_step_is_the_one_made_with_the_pass(fused):
    results = []
    for override in None, True:
        task = make_task()
        optimizer = build("bbb", task.model.train(not override), fused=fused)
        optimizer.method.swap.override = override
        results.append((train(optimizer, task.loss, 4), result(optimizer)))
    assert_identical(*results)


def test_a_graph_at_the_mean_cannot_be_run_back_under_a_draw():
    task, optimizer = running("cnn")
    with optimizer.mean():
        at_mean = task.loss()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (at_mean + task.loss()).backward()


def test_a_penalty_may_have_a_backward_pass_of_its_own():
    task, optimizer = running()
    task.loss().backward()
    task.model[0].weight.abs().sum().backward()
    optimizer.step()
    assert optimizer.steps == 3


def test_a_model_converted_during_a_pass_keeps_its_mean():
    task, optimizer = running(lr=0.0)
    mean, _loss = saved_weights(task.model), task.loss()
    task.model.double()
    train(optimizer, task._replace(x=task.x.double()).loss)
    assert_identical(live_weights(task.model), {name: value.double() for name, value in mean.items()})


class Positioned(nn.Module):
    def __init__(self, where):
        super().__init__()
        self.position, self.layer, self.where = nn.Parameter(torch.zeros(4)), nn.Linear(4, 4), where

    def forward(self, x):
        first = self.layer(x) if self.where == "after" else x
        self.seen = self.position + 0
        return self.layer(x + self.seen) if self.where == "before" else self.layer(first) + self.seen


@pytest.mark.parametrize("where", ["before", "beside"])
def test_a_weight_that_is_read_before_any_call_gets_its_draws(where):
    model, x = Positioned(where), torch.randn(6, 4)
    optimizer = build("bbb", model, lr=0.0)
    with pytest.warns(DitherWarning, match="'position' before it calls any module"):
        train(optimizer, lambda: model.forward(x).sum())
    for _ in range(2):
        train(optimizer, lambda: model.forward(x).sum())
        assert model.seen.all()
        assert not model.eval().position.any()
        model.train()


@pytest.mark.parametrize(("where", "call"), [("after", "forward"), ("before", "__call__")])
def test_a_weight_that_is_read_after_a_call_needs_nothing_more(where, call):
    model, x = Positioned(where), torch.randn(6, 4)
    train(build("bbb", model, lr=0.0), lambda: getattr(model, call)(x).sum(), 3)
    assert model.seen.all()
    assert not model.position.any()


def test_gradients_of_detached_weights_are_taken_at_draws():
    model, x = Positioned("before"), torch.randn(6, 4)
    optimizer = build("bbb", model, lr=0.0)
    weights = {name: value.detach() for name, value in model.named_parameters()}

    def loss(values):
        return torch.func.functional_call(model, values, (x,)).sum(), values["position"] + 0

    for step in range(3):
        gradients, seen = torch.func.grad(loss, has_aux=True)(weights)
        for name, parameter in model.named_parameters():
            parameter.grad = gradients[name]
        optimizer.step()
        assert seen.all() or not step


def test_a_step_without_a_backward_pass_does_not_leave_draws_for_good():
    task, optimizer = running()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    train(optimizer, task.loss)
    assert_identical(live_weights(task.model), optimizer.posterior().mean)
