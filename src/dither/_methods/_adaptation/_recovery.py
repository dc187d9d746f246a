"""Lets a self-tuned chain that blows up go back to where it was last calm."""

import math
from typing import Any

import torch
from torch import Tensor

from dither._optim import ParameterStep

_STEPS_BETWEEN_SAVES = 50
_MOST_IN_A_ROW = 30
_GRADIENT_GROWTH, _SLOW_GRADIENT_GROWTH = 10.0, 1.5
_COOLING = 0.998


class Recovery:
    """The saved weights are in each parameter's state, as "calm"."""

    def __init__(self) -> None:
        self._since_save = 0
        self._in_a_row = 0
        self._heat = self._temperature = 0.0
        self._buffers: dict[str, Tensor] = {}

    @property
    def can_go_back(self) -> bool:
        return self._in_a_row < _MOST_IN_A_ROW

    @property
    def steps_since_calm(self) -> int:
        return self._since_save

    @property
    def is_warm(self) -> bool:
        """Whether a bad gradient would be the chain's own doing, rather than a bad batch."""
        return self._heat > 0.25

    def before_step(self, parts: list[ParameterStep], norms: list[float], buffers: Any) -> None:
        """`buffers` is a function that gives the model's, which a blow-up would spoil too."""
        due = self._since_save >= _STEPS_BETWEEN_SAVES
        saving = []
        for part, norm in zip(parts, norms, strict=True):
            state = part.param.state
            if due or "calm" not in state:
                saving.append(part)
                state["calm_norm"], state["peak_norm"] = max(state.get("peak_norm", 0.0), norm), 0.0
            state["peak_norm"] = max(state["peak_norm"], norm)
        if saving:
            torch._foreach_copy_(
                [part.param.buffer("calm") for part in saving], [part.weights for part in saving]
            )
        if due or not self._since_save:
            self._buffers = {name: value.clone() for name, value in buffers().items()}
        if due:
            self._since_save = self._in_a_row = 0
        self._since_save += 1

    def after_block(self, parts: list[ParameterStep], largest_norms: list[float]) -> None:
        """A block is watched as one long step, by the extremes of its steps."""
        for part, norm in zip(parts, largest_norms, strict=True):
            part.param.state["peak_norm"] = max(part.param.state["peak_norm"], norm)

    def count(self, steps: int) -> None:
        """Those of a calm block, beyond the first."""
        self._since_save += steps

    def culprit(
        self, parts: list[ParameterStep], squares: list[float], temperature: float, *, settled: bool
    ) -> ParameterStep | None:
        """The tensor that has blown up in this step, if any, given the sums of its squared momenta.

        `temperature` is what one squared momentum should average.
        """
        # A chain takes a while to cool after its temperature is lowered.
        temperature = self._temperature = max(temperature, _COOLING * self._temperature)
        # In equilibrium a sum is about T times the tensor's size; 1 on this scale is far beyond chance.
        heats = [
            total / (temperature * (10 * part.param.size + 200))
            for part, total in zip(parts, squares, strict=True)
        ]
        self._heat = max(heats, default=0.0)
        for part, heat, total in zip(parts, heats, squares, strict=True):
            state = part.param.state
            # A chain that is still running downhill is hot too, but its gradient is falling.
            climbing = state["peak_norm"] > _GRADIENT_GROWTH * state["calm_norm"]
            if not heat < (1 if climbing else 100 if settled else 1e12):
                return part
            if settled and _runs_hot(part, total / temperature):
                return part
        return None

    def go_back(self, parts: list[ParameterStep], buffers: dict[str, Tensor], shrink: float) -> None:
        for part in parts:
            state = part.param.state
            if "calm" in state:
                part.weights.copy_(state["calm"])
                state["peak_norm"] = 0.0
            if "length" in state:
                state["length"].mul_(shrink)
            if "momentum" in state:
                state["momentum"].zero_()
        for name, value in self._buffers.items():
            buffers[name].copy_(value)
        self._since_save, self._heat = 1, 0.0
        self._in_a_row += 1

    def state(self) -> dict[str, Any]:
        return dict(vars(self))

    def load(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def _runs_hot(part: ParameterStep, squares: float) -> bool:
    """A loss whose gradient is bounded turns an unstable step into steady heat instead of a blow-up."""
    state, size = part.param.state, part.param.size
    steeper = state["peak_norm"] > _SLOW_GRADIENT_GROWTH * state.setdefault(
        "settled_norm", state["calm_norm"]
    )
    return steeper and squares > 1.3 * size + 8 * math.sqrt(2 * size) + 50
