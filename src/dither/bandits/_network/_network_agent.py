"""What the agents with a network share: the buffer, the scaling, and when to train."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from dither._posterior import parameter_shapes
from dither.bandits._agent import Agent
from dither.bandits._network._buffer import ReplayBuffer
from dither.bandits._network._learner import Learner
from dither.bandits._network._networks import (
    default_leak,
    default_network,
    default_temperature,
    own_copy,
    prior_groups,
    saved_leak,
)
from dither.bandits._network._retries import Retries
from dither.bandits._network._sampling import SamplingLearner
from dither.bandits._network._settings import Settings
from dither.bandits._scaling import Scaling
from dither.errors import InputError, StateError

# Until each action has paid a few times, the rewards' scale, and so the prior's, may be far too small.
_WARM_UP_AN_ACTION = 10
# By default a round of training comes when the data has grown by this share, or after this many rewards.
_GROWTH, _LONGEST_WAIT = 0.02, 16
_ROWS_CHECKED_AT_ONCE = 1024


class NetworkAgent(Agent):
    def __init__(
        self,
        num_features: int,
        num_actions: int,
        *,
        model: nn.Module | None = None,
        method: str = "sghmc",
        seed: int | None = None,
        prior: Any = None,
        noise_std: float | None = None,
        temperature: float | None = None,
        draws: int = 1,
        warm_up: int | None = None,
        buffer_size: int = 100_000,
        train_every: int | None = None,
        steps: int = 32,
        batch_size: int = 32,
        lr: float | None = None,
        scale_contexts: bool | None = None,
        compiled: bool | None = None,
        **options: float,
    ) -> None:
        super().__init__(num_features, num_actions, seed)
        if temperature is None:
            temperature = default_temperature(self._num_features) if noise_std is None else 1.0
        self._settings = settings = Settings(
            method=method,
            options=options,
            prior=prior,
            noise_std=noise_std,
            temperature=temperature,
            lr=lr,
            draws=draws,
            buffer_size=buffer_size,
            batch_size=batch_size,
            steps=steps,
            train_every=train_every,
            warm_up=_WARM_UP_AN_ACTION * self._num_actions if warm_up is None else warm_up,
            scale_contexts=model is None if scale_contexts is None else scale_contexts,
            compiled=compiled,
        )
        self._buffer = ReplayBuffer(self._num_features, settings.buffer_size)
        self._scaling = Scaling(self._num_features, self._num_actions, contexts=settings.scale_contexts)
        self._retries = Retries(self._buffer, self._scaling, self._rng)
        self._rounds_owed, self._decisions_on_draw = 0.0, 0
        self._given_model, self._leak = model is not None, default_leak(self._num_features)
        self._learner = self._new_learner(model)

    @property
    def compiled(self) -> bool:
        """Whether the agent trains in the compiled loop."""
        return self._learner.compiled

    @torch.inference_mode(False)
    def _new_learner(self, model: nn.Module | None) -> Learner:
        settings, shape = self._settings, (self._num_features, self._num_actions)
        module = default_network(*shape, self._leak, self._rng) if model is None else own_copy(model)
        # Without a sampler's noise, a prior around zero erases the network before there is data to hold it
        # up, and it never recovers.
        centered = self._given_model or not settings.traits.is_sampler
        groups = prior_groups(module, shape[0], centered=centered) if settings.prior is None else None
        kind = SamplingLearner if settings.traits.is_sampler else Learner
        return kind(module, groups, shape, settings, self._rng)

    def _acts_at_random(self) -> bool:
        return self.num_data < max(self._settings.warm_up, 1)

    def _choose(self, context: np.ndarray, choices: np.ndarray, values: np.ndarray) -> int:
        if self._settings.traits.is_point:
            return super()._choose(context, choices, values)
        return self._retries.choose(context, choices, values, self._counts)

    def _values_to_act_on(self, rows: np.ndarray) -> np.ndarray:
        # While rewards are late a chain must still move, or every decision would come from one draw.
        if self._settings.traits.is_sampler and self._decisions_on_draw >= self._wait(self.num_data):
            self._train()
        self._decisions_on_draw += 1
        values = self._expected_rewards(rows)
        return sum((self._draw(rows) for _ in range(self._settings.draws - 1)), values)

    def _draw(self, rows: np.ndarray) -> np.ndarray:
        if not self.num_data:
            raise StateError("The agent has had no reward yet, so it knows nothing of their scale.")
        if self._settings.traits.is_sampler:
            self._train()
        return self._expected_rewards(rows)

    def _expected_rewards(self, rows: np.ndarray) -> np.ndarray:
        scaling = self._scaling
        return scaling.reward_center + scaling.reward_scale * self._learner.values(scaling.scale_new(rows))

    def _check_contexts(self, rows: np.ndarray) -> None:
        """One stored context that the model cannot take would spoil every later round."""
        if not self._given_model:
            return
        for start in range(0, len(rows), _ROWS_CHECKED_AT_ONCE):
            contexts = self._scaling.scale_new(rows[start : start + _ROWS_CHECKED_AT_ONCE])
            if not (finite := np.isfinite(self._learner.values(contexts, fresh=False)).all(1)).all():
                context = np.array2string(rows[start + finite.argmin()], threshold=10)
                raise InputError(f"The model's output is not finite for the context {context}.")

    def _learn(self, rows: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> None:
        self._buffer.add(rows, actions, rewards)
        self._scaling.add(rows, actions, rewards)
        # As much training as the rows that were kept would have had one by one.
        total, kept = self.num_data, min(len(rows), self._settings.buffer_size)
        self._rounds_owed += sum(1 / self._wait(count + 1) for count in range(total - kept, total))
        rounds = int(self._rounds_owed + 1e-9)  # ten tenths fall short of 1
        self._rounds_owed -= rounds
        for _ in range(rounds):
            self._train()

    def _wait(self, num_data: int) -> int:
        """Rewards between rounds."""
        return self._settings.train_every or min(max(int(_GROWTH * num_data), 1), _LONGEST_WAIT)

    def _train(self) -> None:
        settings, scaling = self._settings, self._scaling
        scaling.refresh(self._counts)
        contexts, actions, rewards = self._buffer.sample(settings.steps * settings.batch_size, self._rng)
        contexts = scaling.scale_stored(contexts)
        targets = np.stack([actions, scaling.scale_rewards(rewards, self._counts)], axis=1)
        noise_std = settings.noise_std and settings.noise_std / scaling.reward_scale
        self._learner.train(contexts, targets, self._counts, scaling.reward_span, noise_std)
        self._decisions_on_draw = 0

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        state = copy.deepcopy(self._training_state())
        try:
            with super()._restoring():
                yield
        finally:
            self._load_training_state(state)

    def _tree(self) -> dict[str, Any]:
        module = self._learner.module
        trained = [name for name, value in module.named_parameters() if value.requires_grad]
        about = {"given_model": self._given_model, "shapes": parameter_shapes(module), "trained": trained}
        return super()._tree() | about

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | self._settings.as_arguments()

    def _state(self) -> dict[str, Any]:
        history = {"buffer": self._buffer.state(), "retries": self._retries.state()}
        return super()._state() | self._training_state() | history | {"leak": self._leak}

    def _load_state(self, state: dict[str, Any]) -> None:
        if not self._given_model and (leak := saved_leak(state, self._num_features)) != self._leak:
            # From the seed again, since a prior may be centred on the starting weights.
            self._leak, self._rng.bit_generator.state = leak, np.random.PCG64(self._seed).state
            self._learner = self._new_learner(None)
        super()._load_state(state)
        self._load_training_state(state)
        self._buffer.load(state["buffer"])
        if "retries" in state:  # version 0.1.0 had none
            self._retries.load(state["retries"])

    def _training_state(self) -> dict[str, Any]:
        return {
            "learner": self._learner.state(),
            "scaling": self._scaling.state(),
            "rounds_owed": self._rounds_owed,
            "decisions_on_draw": self._decisions_on_draw,
        }

    def _load_training_state(self, state: dict[str, Any]) -> None:
        self._learner.load(state["learner"])
        self._scaling.load(state["scaling"])
        self._rounds_owed, self._decisions_on_draw = state["rounds_owed"], state["decisions_on_draw"]
