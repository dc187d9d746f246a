"""The side of SGLD and SGHMC that their user sees, but for the keywords."""

from typing import Any

from torch import nn

from dither import _checks
from dither._methods._adaptation import PACES
from dither._methods._langevin import Langevin
from dither._methods._tuned_langevin import TunedLangevin
from dither._optim import PosteriorOptimizer, Schedule
from dither.errors import InputError


class Sampler(PosteriorOptimizer):
    compiles = learns_scales = True
    method: Langevin

    def __init__(self, model: nn.Module, *, lr: float | Schedule | None, pace: str, **options: Any) -> None:
        if lr is not None and _checks.one_of("pace", pace, PACES) != "careful":
            raise InputError(f"pace={pace!r} is for a sampler that tunes itself. Leave out lr.")
        kind, defaults = (TunedLangevin, {"lr": 1.0}) if lr is None else (Langevin, {"lr": lr})
        super().__init__(kind, model, defaults, pace=pace, **options)

    @property
    def temperature(self) -> float:
        """T. Only 1 gives the Bayesian posterior. It can be changed."""
        return self.method.temperature

    @temperature.setter
    def temperature(self, value: float) -> None:
        self.method.temperature = _checks.number("temperature", value, at_least=0)
