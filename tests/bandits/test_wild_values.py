"""A wild reward or context does no lasting harm, and a large one that keeps coming is believed."""

import numpy as np
import pytest

from dither.bandits import ThompsonAgent
from dither.bandits._scaling import Scaling

ROWS = 300


def logged():
    """Action 0 pays the first feature, and action 1 its opposite."""
    rng = np.random.default_rng(0)
    contexts, actions = rng.uniform(-1, 1, (ROWS, 3)), rng.integers(2, size=ROWS)
    return contexts, actions, rng.normal(contexts[:, 0] * (1 - 2 * actions), 0.1)


def error_after(contexts, actions, rewards, offset=0.0):
    """The root mean square. Knowing nothing gives 0.58."""
    agent, points = ThompsonAgent(3, 2, seed=0), np.random.default_rng(1).uniform(-1, 1, (100, 3))
    for part in np.split(np.arange(ROWS), 30):
        agent.update(contexts[part] + offset, actions[part], rewards[part])
    values = agent.sample_rewards(points + offset, 8).mean(0).numpy()
    return np.sqrt(np.mean((values - points[:, :1] * [1, -1]) ** 2))


# A wild value counts as one at the range's edge, so it is off by 2 at most. Among an action's 150 rows that
# moves the fit by about 2·√4/150 = 0.03, and the noise moves it by 0.02.
TOLERANCE = 0.1


@pytest.mark.parametrize(("row", "wild"), [(0, 1e12), (100, -1e6), (100, 40.0), (ROWS - 1, 1e4)])
def test_a_wild_reward_leaves_the_fit_as_good(row, wild):
    contexts, actions, rewards = logged()
    rewards[row] = wild
    assert error_after(contexts, actions, rewards) < TOLERANCE


def test_a_wild_context_leaves_the_fit_as_good():
    contexts, actions, rewards = logged()
    contexts[50, 0] = 1e9
    assert error_after(contexts, actions, rewards) < TOLERANCE


def test_a_large_offset_does_not_round_the_contexts_away():
    assert error_after(*logged(), offset=1.7e9) < TOLERANCE


@pytest.mark.parametrize(("large", "believed"), [(1, False), (3, False), (20, True)])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_large_reward_is_believed_once_it_keeps_coming(large, believed, sign):
    rewards, scaling = np.random.default_rng(0).random(2000), Scaling(1, 1, contexts=False)
    rewards[:: 2000 // large + 1] = sign * 500
    for part in np.split(rewards, 200):
        scaling.add(np.zeros((10, 1)), np.zeros(10, np.int64), part)
    scaling.refresh(np.array([2000]))
    assert scaling.reward_center == pytest.approx(rewards.mean() if believed else 0.5, abs=0.03)
    assert scaling.promising(np.array([2000])).item() == (sign > 0 and not believed)
