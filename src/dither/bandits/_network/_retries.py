"""A floor under exploration that does not rest on the posterior.

A posterior can be sure and wrong: normal noise knows nothing of a large reward that has not come yet, and a
network extrapolates to contexts where an action was never tried. An action that is not taken brings no data
to correct either. So some decisions overrule the draw. After t rewards they number of order ln²t for each
action, so they never end, yet their share of all decisions vanishes.
"""

import math
from typing import Any

import numpy as np
import torch

from dither.bandits._network._buffer import ReplayBuffer
from dither.bandits._scaling import Scaling

# An action is owed this times ln²t tries, and twice that while it has a reward too high to be believed.
_TRIES = 1.5
_MOST = 0.25  # of the decisions go to tries that are owed
# These over √t are the chances of taking an action that is owed tries, and of rating a context's neglect.
_OWED_RATE, _RATING_RATE = 3.0, 12.0
# A context is retried if its rating is among the highest few in the later half of all so far. Whatever the
# contexts' geometry, that costs about log t tries, and a neglected kind can have several in a row.
_FEW = 4
# These first ratings only set the bar. The posterior is then still wide enough to explore by itself.
_FIRST = 600
# A context's neighbours are the nearest few among the latest rows.
_NEIGHBOURS, _ROWS = 8, 4096
# Even the highest reward so far may be beaten, by this share of the rewards' range.
_LEAST_GAIN = 0.02


class Retries:
    def __init__(self, buffer: ReplayBuffer, scaling: Scaling, rng: np.random.Generator) -> None:
        self._buffer, self._scaling, self._rng = buffer, scaling, rng
        self._rated, self._ratings = 0, np.empty(0)

    def choose(self, context: np.ndarray, choices: np.ndarray, values: np.ndarray, counts: np.ndarray) -> int:
        """Nearly always the one among `choices` with the highest of the drawn `values`."""
        best, total = int(choices[values[choices].argmax()]), counts.sum()
        if len(choices) == 1:
            return best
        if self._rng.random() < min(_OWED_RATE / math.sqrt(total), _MOST):
            owed = _TRIES * math.log(total + 1) ** 2 * (1 + self._scaling.promising(counts))
            owed = np.minimum(owed, _MOST * total / len(counts))
            if (paid := (counts / owed)[choices]).min() < 1:
                return int(choices[paid.argmin()])
        if self._rng.random() < _RATING_RATE / math.sqrt(total):
            others = choices[choices != best]
            ratings = self._rate(context, others, values[best])
            beaten = np.count_nonzero(self._ratings >= ratings.max())
            self._rated += 1
            self._ratings = np.append(self._ratings, ratings.max())[-math.ceil(self._rated / 2) :]
            if beaten < _FEW and self._rated > _FIRST:
                return int(others[ratings.argmax()])
        return best

    def state(self) -> dict[str, Any]:
        return {"rated": self._rated, "ratings": torch.from_numpy(self._ratings)}

    def load(self, state: dict[str, Any]) -> None:
        self._rated, self._ratings = int(state["rated"]), state["ratings"].numpy().copy()

    def _rate(self, context: np.ndarray, actions: np.ndarray, value: float) -> np.ndarray:
        """What there is to gain here, times how far from here each action has paid less than `value`.

        Tries that paid more are no reason to pass it over, so they leave its rating high.
        """
        buffer, factors = self._buffer, self._scaling.context_factors
        latest = buffer.latest(_ROWS)
        around = buffer.squared_distances(latest, context, factors)
        nearest = np.argpartition(around, min(_NEIGHBOURS, len(around)) - 1)[:_NEIGHBOURS]
        gain = self._scaling.share_above(np.median(buffer.rewards[latest[nearest]])) + _LEAST_GAIN
        # The unit of distance follows the density. Where contexts repeat, the neighbours are at no distance.
        unit = around[nearest].mean() + 1e-3 * around.mean() or 1.0
        worse = np.flatnonzero(buffer.rewards < value)
        taken, ratings = buffer.actions[worse], np.empty(len(actions))
        for index, action in enumerate(actions):
            tries = worse[taken == action]
            tries = tries[:: len(tries) * len(actions) // _ROWS + 1]  # to bound the time
            distances = np.append(buffer.squared_distances(tries, context, factors), around.max())
            # A soft minimum, so that many tries in one place count for more than one.
            ratings[index] = gain * np.sum((1 + distances / unit) ** -6.0) ** (-1 / 12)
        return ratings
