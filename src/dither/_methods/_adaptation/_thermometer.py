"""Measures a sampler's temperatures and gradient noise after burn-in."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from dither._kernels import Log
from dither._methods._adaptation._trace import Trace, some_of_each
from dither._optim import ParameterStep, at_snapshot, multiples


class Thermometer:
    def __init__(self, stride: int) -> None:
        self._trace = Trace(stride)
        self._steps = 0
        self._kinetic: dict[str, list[float]] = {}  # the sum of p², and how many terms it has
        self._noise: dict[str, list[float]] = {}
        self._curve: dict[str, Tensor] = {}

    def read_at_most_every(self, steps: int) -> None:
        self._trace.stride = max(self._trace.stride, steps)

    def before_step(self, parts: Sequence[ParameterStep], num_data: float, lengths: Sequence[float]) -> None:
        """A tensor's step length sqrt(lr/N) is its entry in `lengths`, times any tuned lengths it has."""
        self._steps += 1
        phase = self._steps % self._trace.stride
        if phase == 0:
            self._trace.record(parts, num_data)
        if not 1 <= phase <= 3:
            return
        # The second difference of three gradients in a row has 6 times their noise and little else.
        sampled = some_of_each([(part.gradient, part.param.state.get("length")) for part in parts])
        for part, length, (gradient, tuned) in zip(parts, lengths, sampled, strict=True):
            name = part.param.label
            if gradient is None or (phase > 1 and name not in self._curve):
                self._curve.pop(name, None)
                continue
            if phase == 1:
                self._curve[name] = gradient.clone()
            elif phase == 2:
                self._curve[name] = self._curve[name].to(gradient).sub(gradient, alpha=2)
            else:
                kick = self._curve.pop(name).to(gradient) + gradient
                if tuned is not None:
                    kick *= tuned
                _add(self._noise, name, float(kick.dot(kick)) * (length * num_data) ** 2 / 6, len(kick))

    def after_step(self, part: ParameterStep, momentum_squares: float, steps: int = 1) -> None:
        _add(self._kinetic, part.param.label, momentum_squares, steps * part.param.size)

    def readings_in(self, steps: int) -> list[int]:
        """The steps of a block that `before_step` needs to see."""
        stride = self._trace.stride
        return sorted(step for phase in range(4) for step in multiples(stride, self._steps - phase, steps))

    def replay(self, parts: list[ParameterStep], log: Log, num_data: float, lengths: np.ndarray) -> None:
        """`before_step` for each step of a block. `lengths` has an entry for each step."""
        before = self._steps
        for step in self.readings_in(log.steps):
            self._steps = before + step
            self.before_step(at_snapshot(parts, log, step), num_data, [float(lengths[step])] * len(parts))
        self._steps = before + log.steps

    def readings(self, temperature: float, friction: float) -> dict[str, dict[str, float]]:
        """For each tensor. "gradient_noise" is its variance over that of the injected noise."""
        found = self._trace.temperatures()
        if not (friction and temperature):
            return {}
        for name, (total, terms) in self._kinetic.items():
            # With this factor, a normal mode's kinetic temperature is also the factor on its variance.
            kinetic = total / terms * (2 - friction) / 2
            error = max(kinetic, temperature) * math.sqrt(2 * (2 - friction) / (terms * friction))
            found.setdefault(name, {}).update(kinetic=kinetic, kinetic_error=error)
        for name, (total, terms) in self._noise.items():
            found.setdefault(name, {})["gradient_noise"] = total / terms / (2 * friction * temperature)
        return found

    def state(self) -> dict[str, Any]:
        sums = {"kinetic": dict(self._kinetic), "noise": dict(self._noise), "curve": dict(self._curve)}
        return {"trace": self._trace.state(), "steps": self._steps, **sums}

    def load(self, state: dict[str, Any]) -> None:
        self._trace.load(state["trace"])
        self._steps, self._curve = state["steps"], dict(state["curve"])
        self._kinetic, self._noise = dict(state["kinetic"]), dict(state["noise"])


def _add(sums: dict[str, list[float]], name: str, total: float, terms: int) -> None:
    before = sums.get(name, (0.0, 0))
    sums[name] = [before[0] + total, before[1] + terms]
