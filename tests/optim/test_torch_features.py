"""The parts of torch that expect an ordinary optimizer."""

import copy

import pytest
import torch
from integrations import problem
from optim.architectures import make_task
from optim.methods import METHODS, assert_identical, build, every_method, live_weights, saved_weights, train
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from dither import schedules
from dither.errors import DivergenceError, StateError


def plain_run(method, steps, **options):
    task = make_task()
    optimizer = build(method, task.model, **options)
    train(optimizer, task.loss, steps)
    return saved_weights(task.model)


def scaled_step(task, optimizer, scaler, factor=1.0, unscale=False):
    optimizer.zero_grad()
    scaler.scale(factor * task.loss()).backward()
    if unscale:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()


@every_method
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_torch_scheduler_and_a_schedule_set_the_same_rates(method):
    task = make_task()
    optimizer = build(method, task.model, lr=0.02)
    scheduler = lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)
    for _ in range(5):
        train(optimizer, task.loss)
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.005
    assert_identical(saved_weights(task.model), plain_run(method, 5, lr=lambda t: 0.02 * 0.5 ** (t // 2)))
    assert not torch.equal(task.model[0].weight, plain_run(method, 5, lr=0.02)["0.weight"])


@every_method
def test_a_run_under_one_cycle_resumes(method):
    def start():
        task = make_task()
        optimizer = build(method, task.model)
        cycles = "betas" in optimizer.defaults
        return (
            task,
            optimizer,
            lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=10, cycle_momentum=cycles),
        )

    def advance(task, optimizer, scheduler):
        for _ in range(3):
            train(optimizer, task.loss)
            scheduler.step()

    first, second = start(), start()
    advance(*first)
    for target, source in zip((second[0].model, *second[1:]), (first[0].model, *first[1:]), strict=True):
        target.load_state_dict(source.state_dict())
    advance(*first)
    advance(*second)
    assert_identical(saved_weights(second[0].model), saved_weights(first[0].model))


@every_method
def test_the_rate_of_a_schedule_is_a_number_in_the_group(method):
    task, schedule = make_task(), schedules.Polynomial(0.01)
    optimizer = build(method, task.model, lr=schedule)
    for step in range(3):
        assert optimizer.param_groups[0]["lr"] == schedule(step)
        train(optimizer, task.loss)


def test_the_kl_weight_follows_its_schedule():
    task, schedule = make_task(), schedules.GeometricKL(3)
    optimizer = build("bbb", task.model, num_data=10)
    for step in range(4):
        optimizer.kl_weight = schedule(step)
        train(optimizer, task.loss)
    assert_identical(saved_weights(task.model), plain_run("bbb", 4, num_data=10, kl_weight=schedule))


@every_method
def test_step_hooks_run_until_they_are_removed(method):
    task, calls = make_task(), []
    optimizer = build(method, task.model)
    with (
        optimizer.register_step_pre_hook(lambda *_: calls.append(("pre", optimizer.steps))),
        optimizer.register_step_post_hook(lambda *_: calls.append(("post", optimizer.steps))),
    ):
        train(optimizer, task.loss)
    with register_optimizer_step_post_hook(lambda *_: calls.append(("global", optimizer.steps))):
        train(optimizer, task.loss)
    train(optimizer, task.loss)
    assert calls == [("pre", 0), ("post", 1), ("global", 2)]


@every_method
def test_a_closure_and_gradients_zeroed_in_place_give_the_same_run(method):
    task = make_task()
    optimizer, losses = build(method, task.model), []

    def closure():
        optimizer.zero_grad(set_to_none=False)
        losses.append(task.loss())
        losses[-1].backward()
        return losses[-1]

    for _ in range(3):
        assert optimizer.step(closure) is losses[-1]
    assert_identical(saved_weights(task.model), plain_run(method, 3))


@every_method
def test_a_step_without_any_gradient_does_nothing(method):
    task = make_task()
    optimizer, before = build(method, task.model), saved_weights(task.model)
    optimizer.step()
    assert optimizer.steps == 0
    assert_identical(saved_weights(task.model), before)


@every_method
@pytest.mark.parametrize("unscale", [False, True])
def test_grad_scaler_does_not_change_the_run(method, unscale):
    task, scaler = make_task(), torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=2)
    optimizer = build(method, task.model, max_grad_norm=0.5)
    for _ in range(4):
        scaled_step(task, optimizer, scaler, unscale=unscale)
    assert_identical(saved_weights(task.model), plain_run(method, 4, max_grad_norm=0.5))


@every_method
def test_an_overflow_under_grad_scaler_skips_the_step_and_redraws(method):
    task, scaler = make_task(), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer = build(method, task.model)
    scaled_step(task, optimizer, scaler)
    saved, before = saved_weights(task.model), task.loss().item()
    scaled_step(task, optimizer, scaler, factor=torch.inf)
    assert (optimizer.steps, scaler.get_scale()) == (1, 512)
    assert_identical(saved_weights(task.model), saved)
    assert (task.loss().item() == before) == (method not in ("bbb", "ivon", "vadamw"))


@every_method
@pytest.mark.parametrize("unscale", [False, True])
def test_a_step_refused_under_grad_scaler_leaves_no_trace(method, unscale):
    task, scaler = make_task(), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer = build(method, task.model)
    scaled_step(task, optimizer, scaler, unscale=unscale)
    # Finite, so the scaler lets it through.
    with pytest.raises(DivergenceError, match="too large"):
        scaled_step(task, optimizer, scaler, factor=1e25, unscale=unscale)
    scaler.update()
    scaled_step(task, optimizer, scaler, unscale=unscale)
    train(optimizer, task.loss)
    assert_identical(saved_weights(task.model), plain_run(method, 3))


def test_accumulate_under_grad_scaler_is_refused():
    """The scale is unknown until step(), and by then it has been mixed with the prior's gradient."""
    task, scaler = make_task(), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer, before = build("bbb", task.model), saved_weights(task.model)
    scaler.scale(task.loss()).backward()
    optimizer.accumulate()
    with pytest.raises(StateError, match="GradScaler"):
        scaled_step(task, optimizer, scaler)
    assert_identical(saved_weights(task.model), before)


@every_method
def test_one_long_autocast_block_sees_every_update(method):
    results = []
    for cache in True, False:
        task = make_task()
        optimizer = build(method, task.model)
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=cache):
            losses = train(optimizer, task.loss, 4)
            results.append((losses, task.model.eval()(task.x)))
    assert_identical(*results)


def test_draws_inside_one_autocast_block_differ():
    task = make_task()
    optimizer, outputs = build("bbb", task.model, init_std=0.1), []
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(2):
            with optimizer.sampled():
                outputs.append(task.model(task.x))
    assert not torch.equal(*outputs)


@pytest.mark.parametrize(
    ("method", "backend"), [*((method, "eager") for method in METHODS), ("bbb", "aot_eager")]
)
def test_a_compiled_model_trains_and_validates_like_the_plain_one(method, backend):
    torch.compiler.reset()
    results = []
    for compiles in False, True:
        task, seen = make_task(), []
        optimizer = build(method, task.model)
        called = task._replace(model=torch.compile(task.model, backend=backend)) if compiles else task
        for _ in range(3):
            called.model.train()
            seen += train(optimizer, called.loss, 2)
            with torch.no_grad():
                seen += [called.model.eval()(task.x), called.model(task.x)]
        results.append((seen, live_weights(copy.deepcopy(task.model)), optimizer.posterior().std))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("has_run", [False, True])
def test_bbb_takes_a_model_that_is_already_compiled(in_place, has_run):
    torch.compiler.reset()
    task, plain = make_task("partly_used"), make_task("partly_used")
    if in_place:
        task.model.compile(backend="eager")
    else:
        task = task._replace(model=torch.compile(task.model, backend="eager"))
    if has_run:
        # Code compiled before there were hooks must not be reused without them.
        task.loss(), task.model.eval()(task.x), task.model.train()
    results = []
    for one in task, plain:
        optimizer = build("bbb", one.model)
        train(optimizer, one.loss, 3)
        twin = copy.deepcopy(one.model)
        train(optimizer, one.loss)
        results.append((one.model.eval()(one.x), twin(one.x), optimizer.posterior().outputs(one.x, 2)))
    torch.testing.assert_close(*results)


def test_bbb_is_not_compiled_again_at_each_step_or_swap():
    torch.compiler.reset()
    task, graphs, counts = make_task(), [], []
    optimizer = build("bbb", task.model)
    task = task._replace(model=torch.compile(task.model, backend=lambda graph, _: graphs.append(1) or graph))
    for _ in range(4):
        task.model.train()
        train(optimizer, task.loss, 2)
        task.model.eval()(task.x)
        counts.append(len(graphs))
    assert 0 < counts[1] == counts[-1]


def test_bbb_compiles_to_one_graph_inside_its_contexts():
    torch.compiler.reset()
    task = make_task()
    optimizer = build("bbb", task.model)
    whole = task._replace(model=torch.compile(task.model, backend="eager", fullgraph=True))
    for _ in range(2):
        with optimizer.sampled():
            torch.testing.assert_close(whole.loss(), task.loss())
            train(optimizer, whole.loss)
        with optimizer.mean():
            torch.testing.assert_close(whole.loss(), task.loss())


@pytest.mark.parametrize("method", ["bbb", "sghmc"])
def test_a_compiled_training_step_may_include_the_optimizer(method):
    torch.compiler.reset()
    task = make_task()
    torch.compile(train, backend="eager")(build(method, task.model), task.loss, 3)
    assert_identical(saved_weights(task.model), plain_run(method, 3))


FEATURES = ["accumulation", "bfloat16", "scaler", "compiled"]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("method", "features"),
    [
        *((method, feature) for method in ("bbb", "sghmc") for feature in FEATURES),
        *((method, "accumulation+scaler+compiled") for method in problem.METHODS),
    ],
)
def test_the_posterior_is_the_exact_one(method, features, device):
    torch.compiler.reset()
    model, x, y = problem.Regressions().to(device), problem.X.to(device), problem.Y.to(device)
    optimizer, steps = problem.build(method, model), problem.steps_for(method)
    decays = method in ("map", "bbb")
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 1 - decays * step / steps)
    called = torch.compile(model, backend="aot_eager") if "compiled" in features else model
    # The scale doubles so often that it keeps overflowing.
    scaler = torch.amp.GradScaler(device, growth_interval=10, enabled="scaler" in features)
    dtype = torch.float16 if "scaler" in features else torch.bfloat16
    halved, tries = "scaler" in features or "bfloat16" in features, 0
    while optimizer.steps < steps:
        optimizer.zero_grad()
        batches = torch.randperm(problem.ROWS).chunk(3 if "accumulation" in features else 1)
        for rows in batches:
            with torch.autocast(device, dtype, enabled=halved):
                loss = problem.nll(called(x[rows]), y[rows]) / len(batches)
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        tries += 1
        if scheduler.last_epoch < optimizer.steps:
            scheduler.step()
    assert (tries > steps) == ("scaler" in features)
    problem.assert_exact_posterior(method, *(values.cpu() for values in problem.moments(optimizer)))
