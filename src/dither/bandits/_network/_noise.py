"""The likelihood of a bandit's data: normal noise around the chosen action's value."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dither._kernels import Loss
from dither.likelihoods import _LOG_ROOT_TWO_PI

# A learned level has a floor, which is this share of the rewards' range, kept within these bounds in units
# of their scale. Once a policy avoids the contexts with rare large losses, its residuals are tiny. A level
# that followed them would make the posterior too sharp to move in, and their harmless neighbours would
# never be tried again.
_SHARE_OF_RANGE, _FLOOR_BOUNDS = 0.125, (0.2, 0.8)
# Even a given level must leave the gradients within float32.
_LEAST_GIVEN_STD = 1e-6
# An action starts with this many imagined residuals, each as large as the rewards' scale.
_PRIOR_ROWS = 4.0
# An action's level averages about this many of its latest residuals.
_MEMORY = 500


class ActionNoise:
    """A level for each action, estimated from the residuals between rounds of training."""

    def __init__(self, num_actions: int) -> None:
        self.log_std = nn.Parameter(torch.from_numpy(np.zeros(num_actions, np.float32)), requires_grad=False)
        self._mean_squares, self._rows = np.ones(num_actions), np.zeros(num_actions)

    @property
    def loss(self) -> Loss:
        return Loss("chosen_gaussian", self.log_std)

    @property
    def std(self) -> np.ndarray:
        return np.exp(self.log_std.numpy(), dtype=np.float64)

    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean over rows. A row of `targets` is an action and its reward."""
        log_std = self.log_std.to(outputs.device)[targets[:, 0].long()]
        z = (chosen(outputs, targets) - targets[:, 1]) / log_std.exp()
        return (0.5 * z**2 + log_std).mean() + _LOG_ROOT_TWO_PI

    def fix(self, std: float) -> None:
        self.log_std.numpy()[:] = np.log(max(std, _LEAST_GIVEN_STD))

    def observe(self, actions: np.ndarray, residuals: np.ndarray, counts: np.ndarray, span: float) -> None:
        """`counts` has the number of rewards that each action has had, and `span` is their range."""
        new, squares = (np.bincount(actions, weights, len(counts)) for weights in (None, residuals**2))
        # Residuals beyond an action's count are of the same rows under older weights.
        self._rows = np.minimum(self._rows, np.minimum(counts, _MEMORY)) + new
        self._mean_squares += (squares - new * self._mean_squares) / np.maximum(self._rows, 1)
        # An action whose large rewards are rare looks noiseless until the first one, and would be given up
        # too soon. So none counts as quieter than the average.
        variance = np.maximum(self._mean_squares, counts @ self._mean_squares / counts.sum())
        variance = (_PRIOR_ROWS + counts * variance) / (_PRIOR_ROWS + counts)
        floor = np.clip(_SHARE_OF_RANGE * span, *_FLOOR_BOUNDS)
        self.log_std.numpy()[:] = np.log(np.maximum(variance, floor**2)) / 2

    def state(self) -> dict[str, Any]:
        levels = {"mean_squares": self._mean_squares, "rows": self._rows, "log_std": self.log_std.numpy()}
        return {name: values.tolist() for name, values in levels.items()}

    def load(self, state: dict[str, Any]) -> None:
        self._mean_squares[:], self._rows[:] = state["mean_squares"], state["rows"]
        self.log_std.numpy()[:] = state["log_std"]


def chosen(outputs: Tensor, targets: Tensor) -> Tensor:
    """Each row's output for its action."""
    return outputs.gather(1, targets[:, :1].long())[:, 0]
