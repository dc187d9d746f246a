"""Keeps contexts and rewards near unit scale as they arrive."""

import copy
from typing import Any

import numpy as np
import torch

from dither.bandits._extremes import MOST_WAITING, Range, split

# No feature of a stored context lies farther from zero than this, once scaled, and none of a new one
# so far that the network's guess there would be absurd.
_REACH, _FAR = 8.0, 32.0
# Reward number t has the weight 1/(t + this) in the rewards' scale.
_EARLY = 20
_FIELDS = ("mean", "squares", "lowest", "highest")


class Moments:
    """Of all the values so far, column by column."""

    def __init__(self, columns: int) -> None:
        self.count = 0.0
        self.mean, self.squares = np.zeros(columns), np.zeros(columns)
        self.lowest, self.highest = np.full(columns, np.inf), np.full(columns, -np.inf)

    def add(self, rows: np.ndarray, weights: np.ndarray | None = None) -> None:
        if not len(rows):
            return
        weights = np.ones(len(rows)) if weights is None else weights
        if not self.count:
            self.mean[:] = rows[0]  # so that a constant column has a std of exactly 0
        # Welford's update, for a batch. Sums of raw squares would cancel under a large offset.
        self.count += float(weights.sum())
        offsets = rows - self.mean
        self.mean += weights @ offsets / self.count
        self.squares += weights @ (offsets * (rows - self.mean))
        self.lowest, self.highest = (
            np.minimum(self.lowest, rows.min(0)),
            np.maximum(self.highest, rows.max(0)),
        )

    def including(self, rows: np.ndarray, weights: np.ndarray | None = None) -> "Moments":
        """A copy with these added."""
        moments = copy.deepcopy(self)
        moments.add(rows, weights)
        return moments

    def std(self) -> np.ndarray:
        return np.sqrt(np.maximum(self.squares, 0) / (self.count or 1))

    def spread(self, reach: float) -> np.ndarray:
        """The std, or as much more as keeps every value within `reach` spreads of the mean."""
        farthest = np.maximum(self.highest - self.mean, self.mean - self.lowest)
        return np.maximum(self.std(), farthest / reach)

    def state(self) -> dict[str, Any]:
        return {"count": self.count} | {name: torch.from_numpy(getattr(self, name)) for name in _FIELDS}

    def load(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        for name in _FIELDS:
            getattr(self, name)[:] = state[name].numpy()


class Scaling:
    """The units that a network works in. They follow the data, but move only at `refresh`.

    The moments leave out the most extreme values, which join them only once they have been tamed.
    """

    def __init__(self, num_features: int, num_actions: int, *, contexts: bool) -> None:
        self._scales_contexts = contexts
        self._contexts, self._rewards, self._early = Moments(num_features), Moments(1), Moments(1)
        # Each feature is sorted by itself. A row of an action's ends is a reward and its early weight.
        self._context_ends = np.empty((0, num_features))
        self._reward_ends = [np.empty((0, 2)) for _ in range(num_actions)]
        self._center, self._factor = np.zeros(num_features), np.ones(num_features)
        self.reward_center, self.reward_scale = 0.0, 1.0
        self._reward_bounds = [0.0, 0.0]  # the lowest and the highest, once tamed

    @property
    def reward_span(self) -> float:
        """From the lowest reward to the highest, once scaled."""
        return (self._reward_bounds[1] - self._reward_bounds[0]) / self.reward_scale

    @property
    def context_factors(self) -> np.ndarray:
        """What each feature is multiplied by."""
        return self._factor

    def add(self, contexts: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> None:
        # As a policy settles, its rewards vary less than the actions do. A scale that followed them would
        # narrow the prior until an action that began badly was never tried again.
        earlier = self._rewards.count + sum(map(len, self._reward_ends))
        weighted = np.stack([rewards, 1 / (_EARLY + earlier + np.arange(len(rewards)))], axis=1)
        for action in set(actions.tolist()):
            rows = np.concatenate([self._reward_ends[action], weighted[actions == action]])
            if len(rows) > MOST_WAITING:
                rows, rest = split(rows[rows[:, 0].argsort(kind="stable")])
                self._rewards.add(rest[:, :1])
                self._early.add(rest[:, :1], rest[:, 1])
            self._reward_ends[action] = rows
        if self._scales_contexts:
            self._context_ends = np.concatenate([self._context_ends, contexts])
            if len(self._context_ends) > MOST_WAITING:
                self._context_ends, rest = split(np.sort(self._context_ends, axis=0))
                self._contexts.add(rest)

    def refresh(self, counts: np.ndarray) -> None:
        """`counts` has the number of rewards that each action has had."""
        ends = np.concatenate(self._reward_ends)
        tamed = self._reward_range(counts).tame(ends[:, :1])
        rewards, early = self._rewards.including(tamed), self._early.including(tamed, ends[:, 1])
        self.reward_center, self.reward_scale = rewards.mean.item(), early.std().item() or 1.0
        self._reward_bounds = [rewards.lowest.item(), rewards.highest.item()]
        if self._scales_contexts:
            contexts = self._contexts.including(self._context_range().tame(self._context_ends))
            # By its std alone, a rare category would be a huge input. A constant column becomes 0.
            spread = contexts.spread(_REACH)
            self._center[:] = contexts.mean
            self._factor[:] = np.divide(1, spread, np.zeros_like(spread), where=spread > 1e-37)

    def share_above(self, reward: float) -> float:
        """Of the rewards' range."""
        low, high = self._reward_bounds
        return float(np.clip((high - reward) / (high - low or 1.0), 0, 1))

    def promising(self, counts: np.ndarray) -> np.ndarray:
        """Whether each action has had a reward that is too high to be believed yet."""
        highest = np.array([ends[:, 0].max(initial=-np.inf) for ends in self._reward_ends])
        return self._reward_range(counts).tame(highest) < highest

    def scale_rewards(self, rewards: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """For those that were added before the last `refresh`."""
        return (self._reward_range(counts).tame(rewards) - self.reward_center) / self.reward_scale

    def scale_stored(self, contexts: np.ndarray) -> np.ndarray:
        """For those that were added before the last `refresh`."""
        if not self._scales_contexts:
            return contexts
        confirmed = self._context_range()
        if not np.array_equal(confirmed.tame(self._context_ends), self._context_ends):
            contexts = confirmed.tame(contexts)
        scaled = contexts - self._center
        scaled *= self._factor
        return scaled

    def scale_new(self, contexts: np.ndarray) -> np.ndarray:
        """A float32 copy, for any contexts."""
        if self._scales_contexts:
            contexts = ((contexts - self._center) * self._factor).clip(-_FAR, _FAR)
        return contexts.astype(np.float32)

    def state(self) -> dict[str, Any]:
        return {
            "contexts": self._contexts.state(),
            "rewards": self._rewards.state(),
            "early_rewards": self._early.state(),
            "extremes": [torch.from_numpy(ends) for ends in (self._context_ends, *self._reward_ends)],
            "context_units": [torch.from_numpy(self._center), torch.from_numpy(self._factor)],
            "reward_bounds": self._reward_bounds,
            "reward_units": [self.reward_center, self.reward_scale],
        }

    def load(self, state: dict[str, Any]) -> None:
        self._contexts.load(state["contexts"])
        self._rewards.load(state["rewards"])
        self._early.load(state["early_rewards"])
        if "extremes" in state:  # without them, the moments are of all the values
            self._reward_bounds = list(state["reward_bounds"])
            pairs = zip(state["extremes"], (self._context_ends, *self._reward_ends), strict=True)
            self._context_ends, *self._reward_ends = (
                saved.numpy().reshape(len(saved), like.shape[1]).copy() for saved, like in pairs
            )
        self._center[:], self._factor[:] = (values.numpy() for values in state["context_units"])
        self.reward_center, self.reward_scale = state["reward_units"]

    def _context_range(self) -> Range:
        moments, ends = self._contexts, self._context_ends
        return Range(moments.lowest, moments.highest).widened(ends, moments.count + len(ends))

    def _reward_range(self, counts: np.ndarray) -> Range:
        """Witnesses must be of one action, since accidents that befall different ones show no pattern."""
        confirmed = Range(self._rewards.lowest, self._rewards.highest)
        for ends, count in zip(self._reward_ends, counts, strict=True):
            confirmed = confirmed.widened(ends[:, :1], count)
        return confirmed
