"""No action, and no kind of context, is given up for ever."""

import numpy as np
import pytest
from scipy import stats

import dither
from dither.bandits import GreedyAgent, ThompsonAgent, play
from dither.bandits._network import _retries
from dither.bandits._network._buffer import ReplayBuffer
from dither.bandits._scaling import Scaling


def stubborn_play(contexts, rewards, drawn, choices=None):
    """The actions taken when every draw, whatever the evidence, gives the values `drawn`."""
    (steps, features), num_actions = contexts.shape, rewards.shape[1]
    buffer, scaling = ReplayBuffer(features, steps), Scaling(features, num_actions, contexts=True)
    retries = _retries.Retries(buffer, scaling, np.random.default_rng(0))
    choices = np.arange(num_actions) if choices is None else np.array(choices)
    counts, actions = np.zeros(num_actions, np.int64), np.zeros(steps, np.int64)
    for step in range(steps):
        if step:
            actions[step] = retries.choose(contexts[step], choices, drawn[step], counts)
        counts[actions[step]] += 1
        scaling.add(contexts[[step]], actions[[step]], rewards[step, actions[[step]]])
        buffer.add(contexts[[step]], actions[[step]], rewards[step, actions[[step]]])
        if step % 50 == 0:
            scaling.refresh(counts)
    return actions


def test_a_bad_action_is_tried_ever_more_seldom_and_only_if_available():
    rewards = np.tile([3.0, 2.0, 1.0], (4000, 1))
    actions = stubborn_play(np.zeros((4000, 1)), rewards, rewards, choices=[0, 2])
    early, late = (np.count_nonzero(half == 2) for half in np.split(actions, 2))
    assert early > 4 * late > 0
    assert 1 not in actions


@pytest.mark.parametrize("jitter", [0.0, 0.1], ids=["repeated contexts", "continuous contexts"])
def test_retries_go_to_the_kind_of_context_that_is_wrongly_passed_over(jitter):
    rng = np.random.default_rng(0)
    kinds = rng.choice(3, 4000, p=[0.48, 0.48, 0.04])
    kinds[:200] %= 2  # the rare kind comes late
    # Action 1 is better in the first kind and the rare one, but is drawn as better only in the first.
    rewards, drawn = (np.c_[np.zeros(4000), np.array(pay)[kinds]] for pay in ([1, -1, 1], [1, -1, -1]))
    drawn[:200:5, 1] = 1  # early exploration
    contexts = np.eye(3)[kinds] + rng.normal(0, jitter, (4000, 3))
    retried = kinds[(stubborn_play(contexts, rewards, drawn) == 1) & (drawn[:, 1] < 0)]
    # Blind retries would fall on it once in 13 times.
    assert stats.binomtest(int((retried == 2).sum()), len(retried), 1 / 13, "greater").pvalue < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_rare_large_rewards_are_found(seed):
    rng = np.random.default_rng(seed)
    # The last action is worst 9 times in 10, and by far the best on average.
    rewards = np.c_[rng.normal([-200, -205], 1, (3000, 2)), -210 + 400 * (rng.random(3000) < 0.1)]
    actions = play(ThompsonAgent(4, 3, seed=seed), rng.random((3000, 4)), rewards).actions
    assert np.mean(actions[2000:] == 2) > 0.5


def test_a_greedy_agent_never_retries():
    agent = GreedyAgent(1, 2, seed=0, warm_up=0)
    agent.update(np.zeros((41, 1)), [0] * 40 + [1], [1] * 40 + [0])
    assert len({agent.act([0]) for _ in range(100)}) == 1


def test_a_loaded_agent_makes_the_same_retries(tmp_path, monkeypatch):
    monkeypatch.setattr(_retries, "_FIRST", 0)
    rng, agent = np.random.default_rng(0), ThompsonAgent(2, 3, seed=0, steps=2)
    contexts, rewards = rng.normal(size=(2, 80, 2)), rng.normal(size=(2, 80, 3))
    play(agent, contexts[0], rewards[0])
    agent.save(tmp_path / "agent")
    games = [play(one, contexts[1], rewards[1]) for one in (agent, dither.load(tmp_path / "agent"))]
    assert games[0].actions.tolist() == games[1].actions.tolist()
