"""Agents with a network: the two paths, scales, late rewards and hard data."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from dither.bandits import ThompsonAgent, play
from dither.bandits._network._buffer import ReplayBuffer
from dither.bandits._scaling import Moments
from dither.errors import DivergenceError, InputError, StateError

METHODS = ["sghmc", "sgld", "bbb", "map"]


def crosswise(steps, seed=0):
    """Action 0 pays where the signs agree, and action 1 elsewhere. No linear policy beats chance by much."""
    rng = np.random.default_rng(seed)
    contexts = rng.normal(size=(steps, 2))
    expected = np.eye(3)[(contexts.prod(1) < 0).astype(int)]
    return contexts, rng.normal(expected, 0.2), expected


def late_share_of_mistakes(agent, contexts, rewards, expected, **keywords):
    regret = play(agent, contexts, rewards, expected_rewards=expected, **keywords).regret
    return np.diff(regret)[len(regret) // 2 :].mean()


@pytest.mark.parametrize("method", METHODS)
def test_both_paths_take_the_same_steps(method):
    contexts, rewards, _ = crosswise(8)
    found = []
    for compiled in (None, False):
        agent = ThompsonAgent(2, 3, method=method, seed=0, steps=3, compiled=compiled)
        assert agent.compiled == (compiled is None)
        agent.update(contexts, np.arange(8) % 3, rewards[:, 0])
        found.append(agent.sample_rewards(contexts, 2))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_a_round_of_one_step_reads_its_own_rows():
    contexts, rewards, _ = crosswise(8)
    agents = [ThompsonAgent(2, 3, seed=0, steps=1, compiled=compiled) for compiled in (True, False)]
    for agent in agents:
        agent.update(contexts, np.arange(8) % 3, rewards[:, 0])
    torch.testing.assert_close(*(agent.sample_rewards(contexts, 1) for agent in agents), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "update_every"), [("sghmc", 1), ("sghmc", 100), ("sgld", 1), ("bbb", 1)])
def test_it_learns_a_nonlinear_policy(method, update_every):
    agent = ThompsonAgent(2, 3, method=method, seed=0)
    # Chance makes 67% mistakes, and the best fixed action 50%.
    assert late_share_of_mistakes(agent, *crosswise(800), update_every=update_every) < 0.25


@pytest.mark.parametrize(
    ("factor", "offset", "context_factors", "context_offset"),
    [
        (1e3, 0, 1, 0),
        (1e-30, 0, 1, 0),
        (1e30, 0, 1, 0),
        (1, 1e9, 1, 0),
        (1, 0, [1e-12, 1e12], 0),
        (1, 0, 1, 100),
    ],
)
def test_units_do_not_matter(factor, offset, context_factors, context_offset):
    contexts, rewards, _ = crosswise(12)
    plain, other = ThompsonAgent(2, 3, seed=0, steps=4), ThompsonAgent(2, 3, seed=0, steps=4)
    moved = contexts * context_factors + context_offset
    plain.update(contexts, np.arange(12) % 3, rewards[:, 0])
    other.update(moved, np.arange(12) % 3, rewards[:, 0] * factor + offset)
    found = (other.sample_rewards(moved, 2) - offset) / factor
    torch.testing.assert_close(found, plain.sample_rewards(contexts, 2), rtol=0, atol=1e-3)


@pytest.mark.parametrize("method", METHODS[:3])
def test_it_explores_while_rewards_are_late(method):
    agent = ThompsonAgent(2, 3, method=method, seed=0, warm_up=0)
    assert {agent.act([1, 0]) for _ in range(40)} == {0, 1, 2}
    agent.update([[0, 1], [1, 1]] * 3, [0, 0, 1, 1, 2, 2], [0, 1] * 3)
    assert len({agent.act([1, 0]) for _ in range(40)}) > 1


HARD = {
    "constant": lambda x, r: (0 * x + 0.1, 0 * r + 0.1),
    "one huge reward": lambda x, r: (x, np.where(np.arange(len(r))[:, None] == 20, 1e15, r)),
    "one huge context": lambda x, r: (np.where(np.arange(len(x))[:, None] == 35, 1e30, x), r),
    "heavy tails": lambda x, r: (np.exp(8 * x), np.exp(20 * r)),
}


@pytest.mark.parametrize("name", HARD)
def test_the_default_stays_finite(name):
    contexts, rewards = HARD[name](*crosswise(40)[:2])
    agent = ThompsonAgent(2, 3, seed=0)
    play(agent, contexts, rewards)
    assert (agent.sample_rewards(contexts, 1).abs() <= 100 * (abs(rewards).max() + 1)).all()


@pytest.mark.parametrize("keywords", [{"lr": 1e4}, {"model": nn.Linear(2, 3)}], ids=["lr", "raw contexts"])
def test_a_step_that_is_too_long_is_shortened(keywords):
    contexts, rewards, _ = crosswise(30)
    agent = ThompsonAgent(2, 3, seed=0, **keywords)
    agent.update(1000 * contexts, np.arange(30) % 3, rewards[:, 0])
    assert agent.sample_rewards(1000 * contexts, 1).square().mean().sqrt() < 1000


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.unused = nn.Embedding(4, 3).double(), nn.Linear(1, 1)

    def forward(self, contexts):
        return self.table(contexts[:, 0].long()) + contexts[:, 1:].log1p()


def test_a_given_module_sees_the_contexts_as_they_are_and_can_refuse_them():
    agent, items = ThompsonAgent(2, 3, model=Lookup(), seed=0, steps=8), np.arange(48) % 4
    actions = np.arange(48) // 4 % 3
    agent.update(np.c_[items, np.zeros(48)], actions, actions == items % 3)
    twin = copy.deepcopy(agent)
    with pytest.raises(InputError, match="not finite for the context"):
        agent.update([1, -2], 0, 1)
    with pytest.raises(IndexError):
        agent.update([4, 0], 0, 1)
    assert torch.equal(agent.sample_rewards([1, 0], 1), twin.sample_rewards([1, 0], 1))
    assert [agent.act([item, 0]) for item in range(4)] == [0, 1, 2, 0]


def test_frozen_weights_stay():
    model = nn.Sequential(nn.Linear(2, 5).requires_grad_(False), nn.Tanh(), nn.Linear(5, 3))
    agent = ThompsonAgent(2, 3, model=model, seed=0, compiled=True)
    agent.update([[0, 1], [1, 0]], [0, 1], [0, 1])
    same = [
        torch.equal(*pair)
        for pair in zip(agent._learner.module.parameters(), model.parameters(), strict=True)
    ]
    assert same == [True, True, False, False]


def test_a_gradient_that_is_never_finite_is_an_error_that_spares_the_weights():
    class Kinked(nn.Linear):
        def forward(self, contexts):
            return super().forward(contexts) + (0 * self.bias).sqrt()

    model = Kinked(2, 3)
    agent = ThompsonAgent(2, 3, model=model, seed=0)
    with pytest.raises(DivergenceError, match="however short"):
        agent.update([0, 1], 0, 1)
    assert torch.equal(agent._learner.module.weight, model.weight)


def test_there_are_no_draws_before_the_first_reward():
    with pytest.raises(StateError, match="no reward yet"):
        ThompsonAgent(2, 3).sample_rewards([0, 1])


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(1, 12), st.lists(st.integers(1, 20), min_size=1, max_size=6))
def test_the_buffer_holds_the_last_rows_and_samples_them_evenly(capacity, sizes):
    buffer, rows = ReplayBuffer(1, capacity), np.arange(sum(sizes))
    for part in np.split(rows, np.cumsum(sizes)[:-1]):
        buffer.add(part[:, None], part, -part)
    contexts, actions, rewards = buffer.sample(3 * len(buffer), np.random.default_rng(0))
    assert sorted(actions) == np.repeat(rows[-capacity:], 3).tolist()
    assert (contexts[:, 0] == actions).all() and (rewards == -actions).all()
    assert len(buffer._columns[0]) <= capacity


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=6))
def test_running_moments_are_those_of_all_the_rows(sizes):
    rng, moments = np.random.default_rng(0), Moments(2)
    rows, weights = rng.normal(1e6, 1, (sum(sizes), 2)), rng.uniform(0.1, 1, sum(sizes))
    for part in np.split(np.arange(len(rows)), np.cumsum(sizes)[:-1]):
        moments.add(rows[part], weights[part])
    mean = np.average(rows, 0, weights)
    np.testing.assert_allclose(moments.mean, mean, rtol=1e-14)
    np.testing.assert_allclose(moments.std() ** 2, np.average((rows - mean) ** 2, 0, weights), atol=1e-8)
