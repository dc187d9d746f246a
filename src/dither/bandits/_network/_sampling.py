"""A sampler whose step length follows a posterior that never stops changing."""

import contextlib
import math
from typing import Any

import numpy as np
import torch

from dither.bandits._network._learner import NEVER, PROBED_ROWS, Learner
from dither.bandits._network._noise import chosen
from dither.errors import DivergenceError

# The minibatches' noise may add this much to the temperature, on average over the weights.
_HEAT = 0.1
# That noise falls in the few directions that move the predictions. In a network with more weights than this,
# their number is taken to grow as the root.
_MANY_WEIGHTS = 700
_WEIGHT_OF_A_PROBE = 0.2
# A round that multiplies the squared residuals by this much is taken back.
_BLOW_UP = 20.0
_SHRINK, _REGROW, _ATTEMPTS = 0.25, 1.1, 20


class SamplingLearner(Learner):
    """For SGLD and SGHMC. The chain's present state is the draw.

    The samplers' own tuning ends with burn-in, so here each round gets a plain `lr` from the curvature.
    """

    _sensitivity = 0.0  # the mean of |∂value/∂w|² over rows
    _caution = 1.0  # multiplies lr, and falls when a round blows up

    def state(self) -> dict[str, Any]:
        return super().state() | {"sensitivity": self._sensitivity, "caution": self._caution}

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        self._sensitivity, self._caution = state["sensitivity"], state["caution"]

    def _optimizer_options(self) -> dict[str, Any]:
        return self._settings.options | {"burn_in": 0, "thin": NEVER}

    def _probe(self) -> np.ndarray:
        """Also measures the sensitivity. Under random signs, the rows' gradients add up in squares."""
        targets = self._targets[:PROBED_ROWS].to(self._like.device)
        with self._running(training=True, drawn=True):
            values = chosen(self._outputs(self._contexts[:PROBED_ROWS]), targets)
            signs = torch.from_numpy(2.0 * self._rng.integers(2, size=len(targets)) - 1).to(values)
            gradients = torch.autograd.grad(values, self._trained, signs, materialize_grads=True)
        norms = [float(torch.linalg.vector_norm(part.to_dense().float())) for part in gradients]
        if math.isfinite(found := math.hypot(*norms) ** 2 / len(targets)):
            self._sensitivity += (found - self._sensitivity) * (
                _WEIGHT_OF_A_PROBE if self._sensitivity else 1
            )
        return (values.detach() - targets[:, 1]).cpu().double().numpy()

    def _rate(self, counts: np.ndarray) -> float:
        """The trace of the Gauss-Newton matrix bounds every direction's curvature, so 1/trace is stable.

        It is also a batch's gradient variance times its size, which heats the chain by lr·N·Var(g)/2 beside
        the friction's own share. Holding that down makes lr fall as 1/N, and so the draws keep narrowing.
        """
        optimizer, settings, rows = self._optimizer, self._settings, counts.sum()
        pulls = [param.prior.pull(param.tensor) for param in optimizer.method.trained.params]
        precision = max(p.strength + p.extra if p.values is None else float(p.values.max()) for p in pulls)
        trace = self._sensitivity * (counts @ self.noise.std**-2) / rows + precision / optimizer.num_data
        weights, friction = sum(map(torch.numel, self._trained)), settings.options.get("friction", 1.0)
        directions = min(weights, math.sqrt(_MANY_WEIGHTS * weights))
        return min(1.0, _HEAT * directions * 2 * friction * settings.batch_size / rows) / (trace or 1.0)

    def _round(self, residuals: np.ndarray, counts: np.ndarray) -> None:
        rate, caution = self._settings.lr or self._rate(counts), self._caution
        tensors = [*(tensor.detach() for tensor in self._trained), *self.module.buffers()]
        calm = [tensor.clone() for tensor in tensors]
        worst = _BLOW_UP * (np.mean(residuals**2) + self.noise.std.max() ** 2 + 1)
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(DivergenceError):
                self._take_steps(caution * rate)
                if np.mean(self._residuals() ** 2) < worst:
                    self._caution = min(caution * _REGROW, 1.0)
                    return
            caution *= _SHRINK
            for tensor, value in zip(tensors, calm, strict=True):
                tensor.copy_(value)
            self._optimizer.method.come_to_rest()
        raise DivergenceError(
            "The agent's network blows up however short the step. It has kept the rewards, and its weights "
            "are as they were. Look for an output or a gradient that is not finite, or pass "
            "scale_contexts=True."
        )
