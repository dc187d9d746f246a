"""What every method promises, on every kind of network."""

import copy
import io
import math
import tracemalloc

import pytest
import torch
from optim.architectures import ARCHITECTURES, CLASSES, ROWS, Vector, make_task
from optim.methods import METHODS, RANDOM, assert_identical, build, live_weights, saved_weights, train
from torch import nn
from torch.profiler import ProfilerActivity, profile

from dither import priors, schedules
from dither.errors import DitherWarning

pytestmark = [
    pytest.mark.parametrize("method", METHODS),
    pytest.mark.filterwarnings("error::dither.errors.DitherWarning"),
    pytest.mark.filterwarnings("ignore:The model has half-precision"),
    pytest.mark.filterwarnings("ignore:This posterior's draws share BatchNorm"),
]
every_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def outcome(task, optimizer):
    return saved_weights(task.model), optimizer.posterior().sample(4), optimizer.posterior().std


@every_architecture
def test_it_learns_and_predicts(method, architecture):
    task = make_task(architecture)
    before, parameters = saved_weights(task.model), list(task.model.parameters())
    layouts = [(p.dtype, p.stride()) for p in parameters]
    optimizer = build(method, task.model)
    losses = train(optimizer, task.loss, 40)
    assert losses[-1] < 0.9 * losses[0]

    posterior, after = optimizer.posterior("categorical"), task.model.state_dict()
    trainable = {name for name, p in task.model.named_parameters() if p.requires_grad}
    assert posterior.mean.keys() == trainable
    for name, parameter in task.model.named_parameters():
        if parameter.numel():
            assert torch.equal(after[name], before[name]) == (name not in trainable)
        if parameter.numel() and name in trainable:
            assert bool(posterior.std[name].any()) == (method in RANDOM)
    assert after.keys() == before.keys()
    assert [id(p) for p in task.model.parameters()] == [id(p) for p in parameters]
    assert [(p.dtype, p.stride()) for p in parameters] == layouts
    probs = posterior.predict(task.x, draws=4).probs
    assert probs.shape == (ROWS, CLASSES)
    assert probs.isfinite().all()


@every_architecture
def test_fused_and_plain_agree(method, architecture):
    states = []
    for fused in True, False:
        task = make_task(architecture)
        optimizer = build(method, task.model, prior=priors.ScaleMixture(0.5, 1.0, 0.1), fused=fused)
        for step in range(3):
            optimizer.zero_grad()
            task.loss().backward()
            # Equal gradients, since Adam would blow up the rounding of one that should be zero.
            torch.manual_seed(step)
            for parameter in task.model.parameters():
                if parameter.grad is not None:
                    parameter.grad = torch.randn(parameter.shape, dtype=parameter.dtype)
            optimizer.step()
        states.append((saved_weights(task.model), optimizer.posterior().std))
    torch.testing.assert_close(*states)


@every_architecture
@pytest.mark.parametrize("optimizer_first", [False, True])
def test_stop_and_resume_is_bit_exact(method, architecture, optimizer_first):
    options = {
        "prior": priors.Normal(0.1, center="current"),
        "lr": schedules.Polynomial(0.02),
        "max_grad_norm": 1,
    }
    whole = make_task(architecture)
    optimizer = build(method, whole.model, **options)
    train(optimizer, whole.loss, 3)
    weights, state = through_a_file((whole.model.state_dict(), optimizer.state_dict()))
    train(optimizer, whole.loss, 3)

    resumed = make_task(architecture)
    successor = build(method, resumed.model, **options, seed=99)
    train(successor, resumed.loss)
    loads = [(resumed.model, weights), (successor, state)]
    for target, saved in reversed(loads) if optimizer_first else loads:
        target.load_state_dict(saved)
    train(successor, resumed.loss, 3)
    assert_identical(outcome(resumed, successor), outcome(whole, optimizer))
    assert (successor.steps, successor.clipped_fraction) == (6, optimizer.clipped_fraction)


@every_architecture
def test_looking_at_a_run_does_not_change_it(method, architecture):
    results = []
    for looks in False, True:
        task = make_task(architecture)
        optimizer = build(method, task.model)
        for _ in range(3):
            train(optimizer, task.loss)
            if looks:
                with torch.inference_mode():
                    task.model.eval()(task.x)
                task.model.train()
                optimizer.state_dict(), optimizer.posterior().outputs(task.x, 2), copy.deepcopy(task.model)
        results.append(outcome(task, optimizer))
    assert_identical(*results)


def test_a_loaded_state_shares_no_memory_with_its_source(method):
    task, other = make_task(), make_task()
    source, target = build(method, task.model), build(method, other.model)
    train(source, task.loss, 2)
    before = copy.deepcopy(source.state_dict())
    target.load_state_dict(source.state_dict())
    train(target, other.loss, 2)
    assert_identical(source.state_dict(), before)


def test_a_copy_of_model_and_optimizer_continues_alike(method):
    task = make_task()
    optimizer = build(method, task.model)
    train(optimizer, task.loss, 2)
    twin, twin_optimizer = copy.deepcopy((task, optimizer))
    train(optimizer, task.loss, 2)
    train(twin_optimizer, twin.loss, 2)
    assert_identical(outcome(twin, twin_optimizer), outcome(task, optimizer))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(method, reentrant):
    results = []
    for setting in None, reentrant:
        task = make_task("checkpointed")
        task.model.reentrant = setting
        optimizer = build(method, task.model)
        train(optimizer, task.loss, 3)
        results.append(outcome(task, optimizer))
    assert_identical(*results)


def test_a_tied_tensor_is_trained_once(method):
    alone, tied = Vector(torch.ones(5)), Vector(torch.ones(5))
    tied.again = tied.weight
    for model in alone, tied:
        optimizer = build(method, model, num_data=2)
        train(optimizer, lambda model=model: model().sin().sum(), 3)
        assert list(optimizer.posterior().mean) == ["weight"]
    assert_identical(tied.state_dict(), dict.fromkeys(["weight", "again"], alone.state_dict()["weight"]))


def test_an_unused_parameter_moves_as_if_its_gradient_were_zero(method):
    results = []
    for used in False, True:
        task = make_task("partly_used")
        optimizer = build(method, task.model)
        train(
            optimizer,
            lambda t=task, used=used: t.loss() + (0 * t.model.unused.weight.sum() if used else 0),
            3,
        )
        results.append(outcome(task, optimizer))
    assert_identical(*results)


def test_a_parameter_frozen_during_the_run_stays_put(method):
    task = make_task()
    optimizer = build(method, task.model)
    train(optimizer, task.loss, 2)
    before = saved_weights(task.model[0].requires_grad_(False))
    train(optimizer, task.loss, 2)
    assert_identical(saved_weights(task.model[0]), before)


def test_updates_below_the_resolution_of_bfloat16_add_up(method):
    results = []
    for dtype in torch.float32, torch.bfloat16:
        model = Vector(torch.ones(64, dtype=dtype))
        optimizer = build(method, model, lr=1e-4 * METHODS[method][0].rate_unit, prior=priors.Flat())
        train(optimizer, lambda model=model: model().sum(), 100)
        results.append(model.state_dict()["weight"].bfloat16())
    assert (results[0] < 1).any()
    assert_identical(*results)


def test_half_precision_parameters_bring_a_warning(method):
    with pytest.warns(DitherWarning, match="half-precision"):
        build(method, make_task("bfloat16").model)


def test_the_model_can_be_converted_during_the_run(method):
    task, reference = make_task("cnn"), make_task("cnn")
    optimizer, unconverted = build(method, task.model), build(method, reference.model)
    train(optimizer, task.loss, 2)
    task.model.share_memory()
    train(optimizer, task.loss, 2)
    train(unconverted, reference.loss, 4)
    assert_identical(saved_weights(task.model), saved_weights(reference.model))

    task.model.to(torch.float64, memory_format=torch.contiguous_format)
    optimizer.param_groups[0]["lr"] = 0.0
    before = saved_weights(task.model)["0.weight"]
    torch.testing.assert_close(before, reference.model.state_dict()["0.weight"].double(), rtol=0, atol=0)
    train(optimizer, task._replace(x=task.x.double()).loss)
    # Only a velocity still acts when the rate is zero.
    coasting = optimizer.state[task.model[0].weight].get("velocity", 0)
    torch.testing.assert_close(task.model.state_dict()["0.weight"], before + coasting)


def test_the_seed_decides_the_run(method):
    def run(seed, torch_seed):
        task = make_task()
        torch.manual_seed(torch_seed)
        optimizer = build(method, task.model, seed=seed)
        train(optimizer, task.loss, 2)
        return task.model.state_dict()["0.weight"]

    assert torch.equal(run(5, 0), run(5, 1))
    assert torch.equal(run(None, 0), run(None, 0))
    assert torch.equal(run(5, 0), run(6, 0)) == (method not in RANDOM)
    assert torch.equal(run(None, 0), run(None, 1)) == (method not in RANDOM)


def test_the_thread_count_does_not_change_an_update(method):
    results = []
    for threads in 1, 2, 3:
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        model = nn.Linear(301, 333)
        optimizer = build(method, model, prior=priors.ScaleMixture(), max_grad_norm=1.0)
        for _ in range(3):
            model(torch.zeros(301))
            for parameter in model.parameters():
                parameter.grad = torch.randn_like(parameter)
            optimizer.step()
        assert torch.get_num_threads() == threads
        results.append((live_weights(model), saved_weights(model)))
    assert_identical(results[1:], results[:1] * 2)


def test_a_posterior_is_a_snapshot(method):
    task = make_task("cnn")
    optimizer = build(method, task.model)
    train(optimizer, task.loss, 3)
    posterior = optimizer.posterior()
    before = posterior.outputs(task.x, 3)
    train(optimizer, task.loss, 3)
    assert_identical(posterior.outputs(task.x, 3), before)


def test_autograd_notices_a_step_between_forward_and_backward(method):
    task = make_task()
    optimizer = build(method, task.model)
    stale = task.loss()
    train(optimizer, task.loss)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_step_makes_no_large_temporary_and_keeps_six_floats_a_weight_at_most(method):
    model = nn.Linear(512, 512, bias=False)
    options = {"burn_in": 100} if "burn_in" in METHODS[method][1] else {}
    optimizer = build(method, model, prior=priors.ScaleMixture(), max_grad_norm=1.0, **options)
    train(optimizer, lambda: model(torch.randn(512)).square().mean(), 2)
    model(torch.randn(512)).square().mean().backward()

    # The profiler sees torch's allocations, and tracemalloc those of NumPy and Numba.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        optimizer.step()
    model(torch.randn(512)).square().mean().backward()
    tracemalloc.start()
    try:
        optimizer.step()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in recorded.events())
    # Whitening is made of matrix products, which no single pass over memory can do.
    assert (peak if method == "vadamw" else allocated + peak) < model.weight.nbytes / 8

    kept = [value for value in optimizer.state[model.weight].values() if isinstance(value, torch.Tensor)]
    assert sum(math.prod(value.shape) for value in kept) <= 6 * model.weight.numel()
