"""Bayes by Backprop holds a draw in the user's module. Nothing else may notice."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from optim.architectures import Vector, make_task
from optim.methods import assert_identical, build, every_method, live_weights, saved_weights, train
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from dither.errors import DitherWarning, StateError


def running(architecture="mlp", **options):
    """Two steps in."""
    task = make_task(architecture)
    optimizer = build("bbb", task.model, **options)
    train(optimizer, task.loss, 2)
    return task, optimizer


def outputs_at_the_mean(task, architecture="mlp"):
    plain = make_task(architecture).model
    plain.load_state_dict(task.model.state_dict())
    return plain.eval()(task.x)


def hooks(model):
    kinds = "_forward_pre_hooks", "_forward_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks"
    own = sum(len(getattr(module, kind)) for module in model.modules() for kind in kinds)
    return own + ("train" in vars(model))


def test_weights_set_after_the_constructor_become_the_mean():
    model = Vector(torch.zeros(5))
    optimizer = build("bbb", model, lr=0.0)
    assert not model.weight.any()
    model.weight.data.fill_(3)  # as a broadcast does
    train(optimizer, lambda: model().sum())
    assert_identical(optimizer.posterior().mean["weight"], torch.full((5,), 3.0))


@pytest.mark.parametrize("part", ["", "0"])
def test_weights_loaded_over_a_draw_become_the_mean(part):
    task, optimizer = running(lr=0.0)
    _loss = task.loss()
    module, untouched = task.model.get_submodule(part), saved_weights(task.model[2])
    loaded = {name: value + 1 for name, value in module.state_dict().items()}
    module.load_state_dict(loaded)
    train(optimizer, task.loss)
    assert_identical(saved_weights(module), loaded)
    assert torch.equal(task.model.state_dict()["2.bias"], untouched["bias"]) == bool(part)


@pytest.mark.parametrize("architecture", ["mlp", "cnn", "lstm", "transformer", "bfloat16"])
@pytest.mark.filterwarnings("ignore:The model has half-precision")
def test_training_sees_a_draw_and_eval_and_the_state_dict_see_the_mean(architecture):
    task, optimizer = running(architecture, init_std=0.1)
    loss = task.loss()
    drawn, saved = live_weights(task.model), saved_weights(task.model)
    expected = outputs_at_the_mean(task, architecture)
    assert not any(torch.equal(drawn[name], saved[name]) for name in drawn)
    assert_identical(live_weights(task.model), drawn)
    assert_identical(task.model.eval()(task.x), expected)
    assert_identical({name: saved[name] for name in drawn}, optimizer.posterior().mean)
    again = task._replace(model=task.model.train()).loss()
    assert_identical((live_weights(task.model), again), (drawn, loss))


@pytest.mark.parametrize("call", [lambda m, x: m.forward(x), lambda m, x: m[2](m[1](m[0](x)))])
def test_the_mode_is_followed_when_the_root_is_not_called(call):
    task, optimizer = running()
    drawn = task.model(task.x)
    assert_identical(call(task.model.eval(), task.x), outputs_at_the_mean(task))
    assert_identical(call(task.model.train(), task.x), drawn)
    assert optimizer.steps == 2


def test_a_submodule_kept_in_eval_mode_still_trains_on_draws():
    task, optimizer = running("cnn")
    task.model[1].eval()
    train(optimizer, task.loss)
    _loss = task.loss()
    assert not torch.equal(task.model[1].weight, task.model.state_dict()["1.weight"])


def test_keep_vars_gives_the_parameters_holding_the_mean():
    task, optimizer = running()
    _loss = task.loss()
    state = task.model.state_dict(keep_vars=True)
    assert state["0.weight"] is task.model[0].weight
    assert_identical(
        {name: value.detach().clone() for name, value in state.items()}, optimizer.posterior().mean
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("architecture", ["mlp", "lstm", "transformer"])
def test_a_copy_is_a_plain_independent_model_at_the_mean(architecture, duplicate):
    task, optimizer = running(architecture)
    expected = outputs_at_the_mean(task, architecture)
    _loss = task.loss()
    twin = duplicate(task.model)
    train(optimizer, task.loss)
    assert_identical(twin(task.x), expected)
    assert hooks(twin) == 0
    assert b"dither" not in pickle.dumps(twin)


def test_a_copy_of_a_parametrized_module_is_at_the_mean():
    model, x = weight_norm(nn.Linear(3, 2)), torch.randn(4, 3)
    optimizer = build("bbb", model)
    train(optimizer, lambda: model(x).sum())
    mean = saved_weights(model)
    twin = copy.deepcopy(model)
    train(optimizer, lambda: model(x).sum())
    twin.train()(x)
    assert_identical(live_weights(twin), mean)


def test_a_step_in_eval_mode_is_refused_and_names_the_cause():
    task = make_task()
    optimizer, before = build("bbb", task.model.eval()), saved_weights(task.model)
    with pytest.raises(StateError, match=r"eval mode.*model\.train\(\)"):
        train(optimizer, task.loss)
    assert_identical(saved_weights(task.model), before)
    assert optimizer.steps == 0


def test_a_gradient_from_the_mean_is_refused_even_after_a_later_draw():
    task, optimizer = running()
    optimizer.zero_grad()
    with optimizer.mean():
        task.loss().backward()
    task.loss()
    with pytest.raises(StateError, match="taken at the mean"):
        optimizer.step()


def test_a_gradient_that_bypassed_the_module_is_refused():
    model = Vector(torch.ones(3))
    with pytest.raises(StateError, match="without calling the module"):
        train(build("bbb", model), lambda: model.weight.sum())


def test_validation_between_backward_and_step_changes_nothing():
    results = []
    for validates in False, True:
        task, optimizer = running()
        optimizer.zero_grad()
        task.loss().backward()
        if validates:
            task.model.eval()(task.x)
        optimizer.step()
        results.append(optimizer.posterior().std)
    assert_identical(*results)


def test_sampled_trains_in_eval_mode_and_leaves_the_mean():
    task, optimizer = running()
    task.model.eval()(task.x)
    with optimizer.sampled():
        optimizer.zero_grad()
        task.loss().backward()
        assert not torch.equal(task.model(task.x), outputs_at_the_mean(task))
    optimizer.step()
    assert optimizer.steps == 3
    assert_identical(live_weights(task.model), optimizer.posterior().mean)


def test_each_sampled_block_has_a_fresh_draw_unless_a_gradient_waits():
    model = Vector(torch.zeros(5)).eval()
    optimizer, seen = build("bbb", model), []
    for backward in False, True, False:
        with optimizer.sampled():
            seen.append(model())
            if backward:
                seen[-1].sum().backward()
    assert not torch.equal(seen[0], seen[1])
    assert torch.equal(seen[1], seen[2])


def test_edits_inside_mean_are_kept():
    task, optimizer = running(lr=0.0)
    with optimizer.mean(), torch.no_grad():
        assert_identical(task.model(task.x), outputs_at_the_mean(task))
        task.model[0].bias.fill_(2)
    train(optimizer, task.loss)
    assert_identical(optimizer.posterior().mean["0.bias"], torch.full((8,), 2.0))


@pytest.mark.parametrize("action", ["step", "state_dict", "eval", "posterior"])
def test_writing_over_a_draw_is_an_error(action):
    task, optimizer = running()
    mean = saved_weights(task.model)
    _loss = task.loss()
    nn.init.zeros_(task.model[2].bias)
    actions = {
        "step": lambda: train(optimizer, task.loss),
        "state_dict": task.model.state_dict,
        "eval": lambda: task.model.eval()(task.x),
        "posterior": optimizer.posterior,
    }
    with pytest.raises(StateError, match=r"'2\.bias' was written to"):
        actions[action]()
    assert_identical(live_weights(task.model), mean)


def test_micro_batches_share_one_draw():
    results = []
    for parts in 1, 4:
        task, optimizer = running("float64")
        optimizer.zero_grad()
        for x, y in zip(task.x.chunk(parts), task.y.chunk(parts), strict=True):
            (task._replace(x=x, y=y).loss() / parts).backward()
        optimizer.step()
        results.append((optimizer.posterior().mean, optimizer.posterior().std))
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-12)


def test_a_step_straight_after_accumulate_is_an_error():
    task, optimizer = running()
    optimizer.zero_grad()
    task.loss().backward()
    optimizer.accumulate()
    with pytest.raises(StateError, match=r"accumulate\(\)"):
        optimizer.step()


@pytest.mark.parametrize("context", ["sampled", "mean"])
def test_an_exception_leaves_the_mean_in_the_module(context):
    task, optimizer = running()
    mean = saved_weights(task.model)
    with pytest.raises(KeyboardInterrupt), getattr(optimizer, context)():
        task.loss()
        raise KeyboardInterrupt
    assert_identical(live_weights(task.model), mean)
    train(optimizer, task.loss)
    assert optimizer.steps == 3


@pytest.mark.parametrize("how", ["release", "delete", "replace"])
def test_letting_go_leaves_a_plain_model_at_the_mean(how):
    task, optimizer = running()
    mean, _loss = saved_weights(task.model), task.loss()
    if how == "delete":
        del optimizer
        gc.collect()
    else:
        optimizer.release() if how == "release" else build("map", task.model)
        assert_identical(optimizer.posterior().mean, mean)
        with pytest.raises(StateError, match="let go"):
            train(optimizer, task.loss)
    task.loss()
    assert_identical(live_weights(task.model), mean)
    assert hooks(task.model) == 0


def test_a_group_cannot_be_added_after_letting_go():
    task, optimizer = running(params="0")
    optimizer.release()
    with pytest.raises(StateError, match="let go"):
        optimizer.add_param_group({"params": "2"})
    assert hooks(task.model) == 0


def test_a_model_that_refers_to_its_optimizer_can_be_freed():
    task, optimizer = running()
    task.model.optimizer = optimizer  # as a trainer's module does
    weight = weakref.ref(task.model[0].weight)
    del task, optimizer
    gc.collect()
    assert weight() is None


def test_two_optimizers_can_share_a_model():
    task = make_task()
    optimizers = [build("bbb", task.model, params=part) for part in ("0", "2")]
    task.loss().backward()
    for optimizer in optimizers:
        optimizer.step()
    saved, twin = saved_weights(task.model), copy.deepcopy(task.model)
    assert_identical(saved, optimizers[0].posterior().mean | optimizers[1].posterior().mean)
    assert_identical(live_weights(twin), saved)
    assert hooks(twin) == 0


ACTIONS = {
    "train": lambda task, _: task.model.train()(task.x),
    "eval": lambda task, _: task.model.eval()(task.x),
    "copy": lambda task, _: copy.deepcopy(task.model),
    "reload": lambda task, _: task.model.load_state_dict(task.model.state_dict()),
    "reload optimizer": lambda _, optimizer: optimizer.load_state_dict(optimizer.state_dict()),
    "kl": lambda _, optimizer: optimizer.kl_divergence(),
    "posterior": lambda _, optimizer: optimizer.posterior(),
}


@pytest.mark.parametrize("architecture", ["mlp", "bfloat16"])
@pytest.mark.filterwarnings("ignore:The model has half-precision")
@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(actions=st.lists(st.sampled_from(list(ACTIONS)), max_size=6))
def test_no_sequence_of_reads_changes_the_run(architecture, actions):
    results = []
    for chosen in [], actions:
        task, optimizer = running(architecture)
        for action in chosen:
            ACTIONS[action](task, optimizer)
        task.model.train()
        train(optimizer, task.loss)
        results.append(optimizer.posterior().sample(1))
        results.append(optimizer.state[task.model[0].weight]["mean"])
    assert_identical(results[:2], results[2:])


@pytest.mark.parametrize("method", ["bbb", "sgld", "sghmc"])
def test_outside_clipping_brings_one_warning(method):
    task = make_task()
    optimizer = build(method, task.model, lr=1e-3)
    with pytest.warns(DitherWarning, match="max_grad_norm=") as caught:
        for _ in range(20):
            optimizer.zero_grad()
            task.loss().backward()
            nn.utils.clip_grad_norm_(task.model.parameters(), 0.1)
            optimizer.step()
    assert len(caught) == 1


@every_method
@pytest.mark.parametrize("architecture", ["mlp", "strided"])
def test_a_steady_gradient_is_not_taken_for_clipping(method, architecture):
    model = make_task(architecture).model
    optimizer = build(method, model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(optimizer, lambda: model[0](torch.ones(4)).sum() + model[2].bias.sum(), 20)
    assert not caught
