"""The shared promises, kept by the self-tuned samplers through descent, adaptation and sampling."""

import copy
import io
import math

import pytest
import torch
from optim.architectures import ARCHITECTURES, make_task
from optim.methods import BURN_IN, SELF_TUNED, assert_identical, build, saved_weights, train
from torch import nn

import dither
from dither.errors import DivergenceError

pytestmark = [
    pytest.mark.parametrize("method", SELF_TUNED),
    pytest.mark.filterwarnings("error::dither.errors.DitherWarning"),
    pytest.mark.filterwarnings("ignore:The model has half-precision"),
]
STEPS = BURN_IN + 12  # past a Gibbs step after burn-in


def saved(model, optimizer):
    file = io.BytesIO()
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def resumed(method, state, architecture=(), **options):
    task = make_task(*architecture)
    optimizer = build(method, task.model, seed=99, **options)
    task.model.load_state_dict(state[0])
    optimizer.load_state_dict(state[1])
    return task, optimizer


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_it_learns_predicts_and_resumes(method, architecture):
    task = make_task(architecture)
    before, optimizer = saved_weights(task.model), build(method, task.model)
    losses = train(optimizer, task.loss, BURN_IN - 6)
    other, successor = resumed(method, saved(task.model, optimizer), [architecture])
    losses += train(optimizer, task.loss, 9)
    train(successor, other.loss, 9)
    assert_identical(saved(other.model, successor), saved(task.model, optimizer))

    assert losses[-1] < losses[0]
    posterior, after = optimizer.posterior("categorical"), task.model.state_dict()
    for name, parameter in task.model.named_parameters():
        if parameter.numel():
            assert torch.equal(after[name], before[name]) != parameter.requires_grad
            assert not parameter.requires_grad or posterior.std[name].any()
    assert posterior.predict(task.x).probs.isfinite().all()


def test_fused_and_plain_agree(method):
    results = []
    for fused in True, False:
        task = make_task()
        task = task._replace(model=task.model.double(), x=task.x.double())
        optimizer = build(method, task.model, fused=fused)
        train(optimizer, task.loss, STEPS)
        lengths = [state["length"] for state in optimizer.state.values()]
        results.append((optimizer.posterior().sample(None), lengths))
    # The two make their noise in float32.
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-7)


def test_a_resume_at_any_step_is_bit_exact(method):
    task = make_task()
    optimizer, states = build(method, task.model), []
    for _ in range(STEPS + 1):
        states.append(saved(task.model, optimizer))
        train(optimizer, task.loss)
    # The whole state is compared, so one step from each shows what a longer run would.
    for step in range(STEPS):
        other, successor = resumed(method, states[step])
        train(successor, other.loss)
        assert_identical(saved(other.model, successor), states[step + 1])


def test_a_resume_is_bit_exact_while_the_friction_adapts_and_the_thermometer_reads(method):
    task, other = make_task(), make_task()
    optimizer, successor = (build(method, one.model, burn_in=700) for one in (task, other))
    for _ in range(34):
        train(optimizer, task.loss, 23)
        train(successor, other.loss, 23)
        other, successor = resumed(method, saved(other.model, successor), burn_in=700)
    assert_identical(saved(other.model, successor), saved(task.model, optimizer))
    assert successor.posterior().settings == optimizer.posterior().settings
    assert optimizer.posterior().settings["friction"] != 0.05


@pytest.mark.parametrize("steps", [5, 20, BURN_IN + 2])
def test_a_copy_continues_alike(method, steps):
    task = make_task("cnn")
    optimizer = build(method, task.model)
    train(optimizer, task.loss, steps)
    twin, twin_optimizer = copy.deepcopy((task, optimizer))
    train(optimizer, task.loss, STEPS - steps)
    train(twin_optimizer, twin.loss, STEPS - steps)
    assert_identical(saved(twin.model, twin_optimizer), saved(task.model, optimizer))


def test_the_thread_count_does_not_change_a_run(method):
    results = []
    for threads in 1, 2:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        model = nn.Linear(301, 333)
        optimizer = build(method, model, thin=6)
        torch.set_num_threads(threads)
        for _ in range(STEPS):
            for parameter in model.parameters():
                parameter.grad = torch.randn_like(parameter)
            optimizer.step()
        results.append(saved_weights(model))
    assert_identical(*results)


def test_a_bad_batch_is_refused_at_any_step_and_changes_nothing(method):
    task = make_task()
    optimizer = build(method, task.model)
    for _ in range(STEPS):
        before = saved(task.model, optimizer)
        with pytest.raises(DivergenceError, match="NaN in the batch"):
            train(optimizer, lambda: task.loss() * math.nan)
        assert_identical(saved(task.model, optimizer), before)
        train(optimizer, task.loss)


def test_a_group_added_after_burn_in_is_refused(method):
    model = nn.Linear(2, 1)
    optimizer = build(method, model, params="weight", burn_in=5)
    train(optimizer, lambda: model(torch.ones(2)).square().sum(), 5)
    with pytest.raises(dither.errors.StateError, match="Burn-in is over"):
        optimizer.add_param_group({"params": "bias"})
    assert len(optimizer.param_groups) == 1
