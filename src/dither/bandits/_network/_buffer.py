"""The replay buffer."""

from typing import Any

import numpy as np
import torch

_WIDEST = {"contexts": np.float64, "actions": np.int64, "rewards": np.float64}


class ReplayBuffer:
    """The last `capacity` interactions. It takes memory as it fills."""

    def __init__(self, num_features: int, capacity: int) -> None:
        self._capacity, self._added = capacity, 0
        contexts = np.empty((0, num_features), np.float32)
        self._columns: list[np.ndarray] = [contexts, np.empty(0, np.int64), np.empty(0)]

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def add(self, contexts: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> None:
        # Categories and pixels fit in half the memory, but a timestamp would lose its seconds.
        if self._columns[0].dtype == np.float32 and (contexts.astype(np.float32) != contexts).any():
            self._columns[0] = self._columns[0].astype(np.float64)
        end, kept = self._added + len(actions), min(len(actions), self._capacity)
        if (room := len(self._columns[0])) < min(end, self._capacity):
            more = min(max(2 * room, end), self._capacity) - room
            self._columns = [
                np.concatenate([column, np.zeros((more, *column.shape[1:]), column.dtype)])
                for column in self._columns
            ]
        places = np.arange(end - kept, end) % self._capacity
        for column, values in zip(self._columns, (contexts, actions, rewards), strict=True):
            column[places] = values[-kept:]
        self._added = end

    @property
    def actions(self) -> np.ndarray:
        return self._columns[1][: len(self)]

    @property
    def rewards(self) -> np.ndarray:
        return self._columns[2][: len(self)]

    def latest(self, count: int) -> np.ndarray:
        """The places of at most this many rows."""
        return np.arange(self._added - min(count, len(self)), self._added) % self._capacity

    def squared_distances(self, places: np.ndarray, context: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """From the contexts at these places, with each feature multiplied by its factor."""
        offsets = self._columns[0][places]
        offsets -= context.astype(offsets.dtype)
        with np.errstate(over="ignore"):  # a wild context is just very far
            offsets *= factors.astype(offsets.dtype)
            return np.einsum("ij,ij->i", offsets, offsets).clip(max=1e30).astype(np.float64)

    def sample(self, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Copies of contexts, actions and rewards, in random order.

        One row comes from each of `count` equal stretches, which is less noisy than independent draws.
        """
        places = (np.arange(count) * len(self) + rng.integers(len(self), size=count)) // count
        rng.shuffle(places)
        return [column.take(places, axis=0) for column in self._columns]

    def state(self) -> dict[str, Any]:
        contexts, actions, rewards = (torch.from_numpy(column[: len(self)]) for column in self._columns)
        return {"added": self._added, "contexts": contexts, "actions": actions, "rewards": rewards}

    def load(self, state: dict[str, Any]) -> None:
        self._added = state["added"]
        for index, (name, widest) in enumerate(_WIDEST.items()):
            values, like = state[name].numpy().copy(), self._columns[index]
            if values.shape != (len(self), *like.shape[1:]) or values.dtype not in (like.dtype, widest):
                raise ValueError(f"the buffer's {name} are {values.dtype} of shape {values.shape}")
            self._columns[index] = values
