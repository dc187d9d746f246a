"""What every agent shares: its calls, their checks and its file."""

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from dither import _archive, _checks
from dither._optim import fresh_seed
from dither._replacing import PathLike
from dither.bandits import _inputs
from dither.errors import InputError

KIND = "bandit agent"


class Agent:
    """A kind of agent supplies `_draw` and `_learn`. All its randomness comes from `_rng`."""

    _name: ClassVar[str]  # in its file

    def __init__(self, num_features: int, num_actions: int, seed: int | None) -> None:
        self._num_features = _checks.count("num_features", num_features)
        self._num_actions = _checks.count("num_actions", num_actions)
        self._seed = fresh_seed() if seed is None else _checks.count("seed", seed, at_least=0)
        self._rng = np.random.Generator(np.random.PCG64(self._seed))
        self._counts = np.zeros(self._num_actions, np.int64)

    @property
    def num_features(self) -> int:
        """The length of a context."""
        return self._num_features

    @property
    def num_actions(self) -> int:
        """Actions are numbered from 0."""
        return self._num_actions

    @property
    def num_data(self) -> int:
        """How many rewards the agent has been given, counting those that have left its buffer."""
        return int(self._counts.sum())

    def act(self, context: Any, available: Any = None) -> int:
        """Chooses an action.

        Args:
            context: A list, array or tensor of `num_features` numbers.
            available: The actions to choose from, or a boolean for each action. By default all.
        """
        rows = np.atleast_2d(_inputs.contexts(context, self._num_features))
        if len(rows) != 1:
            raise InputError(f"act() takes one context, got {len(rows)}. Call it once for each.")
        choices = (
            np.arange(self._num_actions)
            if available is None
            else _inputs.available(available, self._num_actions)
        )
        self._check_contexts(rows)
        if self._acts_at_random():
            return int(choices[self._rng.integers(len(choices))])
        return self._choose(rows[0], choices, self._values_to_act_on(rows)[0])

    def update(self, context: Any, action: Any, reward: Any) -> None:
        """Learns from one reward, or from a batch: a row of `context` for each action and reward.

        Rewards may come at any time after their actions and in any order, or from another policy's log.
        If any row is refused, none is taken.
        """
        rows, actions, rewards = _inputs.interactions(
            context, action, reward, self._num_features, self._num_actions
        )
        if len(rows):
            self._check_contexts(rows)
            self._counts += np.bincount(actions, minlength=self._num_actions)
            self._learn(rows, actions, rewards)

    def sample_rewards(self, context: Any, draws: int = 32) -> Tensor:
        """Draws of each action's expected reward, in float64. Their spread is the agent's uncertainty.

        The shape is (draws, actions), or (draws, rows, actions) for several contexts. The agent is left as
        it was, so the same call gives the same draws until it next acts or learns.
        """
        contexts, draws = _inputs.contexts(context, self._num_features), _checks.count("draws", draws)
        rows = np.atleast_2d(contexts)
        with self._restoring():
            values = np.stack([self._draw(rows) for _ in range(draws)])
        return torch.from_numpy(values if contexts.ndim == 2 else values[:, 0])

    def save(self, path: PathLike) -> None:
        """Writes all that `dither.load` needs to go on exactly as this agent would."""
        _archive.write(path, KIND, self._tree())

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(num_features={self._num_features}, num_actions={self._num_actions}) "
            f"after {self.num_data:,} rewards"
        )

    def _draw(self, rows: np.ndarray) -> np.ndarray:
        """Each row's expected rewards under a fresh draw."""
        raise NotImplementedError

    def _learn(self, rows: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> None:
        """They have been checked and counted."""
        raise NotImplementedError

    def _check_contexts(self, rows: np.ndarray) -> None:
        """The last chance to refuse them before anything changes."""

    def _acts_at_random(self) -> bool:
        return False

    def _choose(self, context: np.ndarray, choices: np.ndarray, values: np.ndarray) -> int:
        return int(choices[values[choices].argmax()])

    def _values_to_act_on(self, rows: np.ndarray) -> np.ndarray:
        return self._draw(rows)

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        """Undoes what `_draw` changes."""
        state = self._rng.bit_generator.state
        try:
            yield
        finally:
            self._rng.bit_generator.state = state

    def _tree(self) -> dict[str, Any]:
        return {"agent": self._name, "arguments": self._arguments(), "state": self._state()}

    def _arguments(self) -> dict[str, Any]:
        """The constructor's, as plain data."""
        return {"num_features": self._num_features, "num_actions": self._num_actions, "seed": self._seed}

    def _state(self) -> dict[str, Any]:
        return {"generator": self._rng.bit_generator.state, "counts": self._counts.tolist()}

    def _load_state(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state["generator"]
        self._counts = np.array(state["counts"], np.int64).reshape(self._num_actions)
