"""Which of a chain's steps are kept, with what weight, and where."""

import gc
import io
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from optim.architectures import Vector, make_task
from optim.methods import SAMPLERS, assert_identical, build, every_sampler, saved_weights, train
from torch import nn

from dither import priors, schedules
from dither.errors import StateError


def chain(method, steps, **options):
    """The optimizer, and the weights after each step, from step 0."""
    model = Vector(torch.zeros(3))
    optimizer, path = build(method, model, prior=priors.Flat(), **options), [model().detach()]
    for _ in range(steps):
        train(optimizer, lambda: (model() - 1).square().sum() / 100)
        path.append(model().detach())
    return optimizer, torch.stack(path)


def kept_steps(optimizer, path):
    draws = optimizer.posterior().sample(None)["weight"]
    return [(path == draw).all(1).nonzero().item() for draw in draws]


@every_sampler
def test_draws_start_after_the_burn_in_and_are_thinned(method):
    assert kept_steps(*chain(method, 20, burn_in=5, thin=4)) == [9, 13, 17]


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    method=st.sampled_from(SAMPLERS),
    burn_in=st.integers(0, 5),
    thin=st.integers(1, 4),
    max_draws=st.integers(1, 9),
    steps=st.integers(4, 90),
)
def test_draws_are_bounded_and_evenly_spread(method, burn_in, thin, max_draws, steps):
    kept = kept_steps(*chain(method, burn_in + steps, burn_in=burn_in, thin=thin, max_draws=max_draws))
    stride = kept[0] - burn_in
    assert kept == list(range(burn_in + stride, burn_in + steps + 1, stride))
    assert stride % thin == 0
    assert min(max_draws / 2, steps // thin) <= len(kept) <= max_draws


@every_sampler
def test_draws_are_weighted_by_their_step_size(method):
    schedule = schedules.Polynomial(0.5)
    optimizer, path = chain(method, 50, lr=schedule, burn_in=3, thin=2, max_draws=6)
    kept, posterior = kept_steps(optimizer, path), optimizer.posterior()
    shares = torch.tensor([schedule(step - 1) for step in kept], dtype=torch.float64)
    shares /= shares.sum()
    mean = shares @ path[kept].double()
    torch.testing.assert_close(posterior.draw_weights(None), shares)
    torch.testing.assert_close(posterior.mean["weight"], mean.float())
    torch.testing.assert_close(posterior.std["weight"], (shares @ (path[kept] - mean) ** 2).sqrt().float())


@every_sampler
def test_a_cyclical_chain_explores_without_noise_or_draws(method):
    schedule = schedules.Cyclical(0.5, period=10, exploration=0.7)
    optimizer, path = chain(method, 25, lr=schedule)
    assert kept_steps(optimizer, path) == [8, 9, 10, 18, 19, 20]
    cold = chain(method, 8, lr=schedule, temperature=0)[1]
    assert_identical(path[:8], cold[:8])
    assert not torch.equal(path[8], cold[8])


@every_sampler
@pytest.mark.parametrize(("lr", "first_draw"), [(0.1, 9), (schedules.Cyclical(0.1, 10, 0.8), 19)])
def test_an_early_posterior_says_how_many_steps_remain(method, lr, first_draw):
    options = {"lr": lr, "burn_in": 6, "thin": 3}
    for steps in 0, 7, first_draw - 1:
        with pytest.raises(StateError, match=f": {first_draw - steps} more step"):
            chain(method, steps, **options)[0].posterior()
    assert chain(method, first_draw, **options)[0].posterior().num_draws == 1


@every_sampler
@pytest.mark.parametrize("on_disk", [False, True])
def test_each_draw_keeps_its_own_batch_norm_statistics(method, on_disk, tmp_path):
    task, expected = make_task("cnn"), []
    optimizer = build(method, task.model, draws_dir=tmp_path if on_disk else None)
    for _ in range(3):
        task.model.train()
        train(optimizer, task.loss)
        expected.append(task.model.eval()(task.x).detach())
    torch.testing.assert_close(optimizer.posterior().outputs(task.x, None), torch.stack(expected))


@every_sampler
def test_a_constant_buffer_is_stored_once_even_after_a_resume(method):
    task = make_task()
    task.model.register_buffer("mask", torch.ones(100_000))
    optimizer, successor = build(method, task.model), build(method, task.model)
    train(optimizer, task.loss, 5)
    successor.load_state_dict(optimizer.state_dict())
    train(successor, task.loss, 5)
    file = io.BytesIO()
    torch.save(successor.state_dict(), file)
    assert task.model.mask.nbytes < file.tell() < 2 * task.model.mask.nbytes


class GraphLayer(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("adjacency", torch.eye(3).flip(0).to_sparse())

    def forward(self, x):
        return self.adjacency @ super().forward(x)


@every_sampler
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_sparse_buffer_is_kept_with_the_draws(method, on_disk, tmp_path):
    model, x, expected = GraphLayer(), torch.randn(3, 2), []
    optimizer = build(method, model, draws_dir=tmp_path if on_disk else None)
    for factor in 1, 1, 2:
        model.adjacency = factor * model.adjacency
        train(optimizer, lambda: model(x).square().mean())
        expected.append(model(x).detach())
    torch.testing.assert_close(optimizer.posterior().outputs(x, None), torch.stack(expected))


@every_sampler
def test_draws_on_disk_equal_those_in_memory_through_a_resume(method, tmp_path):
    results = []
    for folder in None, tmp_path / "new" / "draws":
        task, file = make_task("cnn"), io.BytesIO()
        optimizer = build(method, task.model, max_draws=4, draws_dir=folder)
        train(optimizer, task.loss, 7)
        torch.save(optimizer.state_dict(), file)
        file.seek(0)
        optimizer = build(method, task.model, max_draws=4, draws_dir=folder)
        optimizer.load_state_dict(torch.load(file, weights_only=True))
        early = optimizer.posterior()
        train(optimizer, task.loss, 10)
        results.append([early.sample(None), optimizer.posterior().outputs(task.x), saved_weights(task.model)])
    assert_identical(*results)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's table of mapped files")
def test_draws_on_disk_are_mapped_and_leave_nothing_behind(tmp_path):
    def mapped_files():
        gc.collect()
        return sum(str(tmp_path) in line for line in Path("/proc/self/maps").read_text().splitlines())

    optimizer, _ = chain("sgld", 16, max_draws=4, draws_dir=tmp_path)
    assert mapped_files() == 4
    del optimizer
    assert mapped_files() == 0
    assert not list(tmp_path.iterdir())
