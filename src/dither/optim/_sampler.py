"""What SGLD and SGHMC share. SGLD is SGHMC with a friction of 1, which leaves no velocity to keep."""

import math
import os
from typing import Any

from torch import nn

from dither import _checks
from dither.errors import StateError
from dither.kernels import _jobs as jobs
from dither.kernels._run import run
from dither.optim._base import PosteriorOptimizer, Schedule, copies
from dither.optim._draw_store import DrawStore, default_max_draws
from dither.optim._screen import DIVERGED, LARGEST_WEIGHTS, Work, check_weights, refusal
from dither.posterior._components import Draws
from dither.schedules import Cyclical


class Sampler(PosteriorOptimizer):
    def __init__(
        self,
        model: nn.Module,
        *,
        lr: float | Schedule,
        temperature: float,
        burn_in: int,
        thin: int,
        max_draws: int | None,
        draws_dir: str | os.PathLike[str] | None,
        friction: float,
        gradient_variance: float,
        **shared: Any,
    ) -> None:
        self.temperature = temperature
        self._last_move = 0.0
        self._burn_in = _checks.count("burn_in", burn_in, at_least=0)
        self._friction = _checks.number("friction", friction, at_least=0, at_most=1)
        self._gradient_variance = _checks.number("gradient_variance", gradient_variance, at_least=0)
        super().__init__(model, defaults={"lr": lr}, **shared)
        if max_draws is None:
            max_draws = default_max_draws(
                sum(slot.weights().nbytes for slot in self._slots if not self._is_point(slot))
            )
        self._store = DrawStore(thin, max_draws, draws_dir)

    @property
    def temperature(self) -> float:
        """T. Only 1 gives the Bayesian posterior. It can be changed."""
        return self._temperature

    @temperature.setter
    def temperature(self, value: float) -> None:
        self._temperature = _checks.number("temperature", value, at_least=0)

    def _update(self, batch: list[Work], norms: list[float], clip: float) -> None:
        if not self._last_move < LARGEST_WEIGHTS:
            check_weights(batch, self._steps + 1)
        for work, norm in zip(batch, norms, strict=True):
            if (length := work.group["lr"] * clip * norm) > LARGEST_WEIGHTS:
                raise refusal(
                    self._steps + 1,
                    work.slot,
                    f"it would move {{}} by {length:.1e}",
                    DIVERGED,
                )
        temperature = 0.0 if self._explores(self._steps) else self._temperature
        moves = run([self._job(work, clip, temperature) for work in batch], fused=self._fused)
        self._last_move = math.sqrt(sum(moves))
        self._count(batch, clip)

    def _job(self, work: Work, clip: float, temperature: float) -> jobs.Langevin:
        lr, num_data = work.group["lr"] * clip, self._num_data
        from_gradient = lr * num_data * self._gradient_variance / 2
        heat = 0.0 if work.group["point"] else max(self._friction * temperature - from_gradient, 0.0)
        return jobs.Langevin(
            weights=work.weights,
            gradient=work.gradient,
            velocity=None if self._friction == 1 else work.slot.buffer("velocity"),
            prior=work.prior,
            prior_scale=1 / num_data,
            lr=lr,
            friction=self._friction,
            noise=jobs.Noise(jobs.NORMAL, self._key, work.slot.index, self._steps),
            noise_std=math.sqrt(2 * heat * lr / num_data),
        )

    def _finish(self, batch: list[Work]) -> None:
        step_size = next((float(work.group["lr"]) for work in batch if not work.group["point"]), 1.0)
        sampling = self._steps >= self._burn_in and not self._explores(self._steps)
        super()._finish(batch)
        if sampling and self._store.offer():
            random = [slot for slot in self._slots if not self._is_point(slot)]
            self._store.add(self._values(random), self._buffers(), step_size)

    def _explores(self, step: int) -> bool:
        return any(
            isinstance(schedule, Cyclical) and schedule.explores(step)
            for schedule in self._schedules.values()
        )

    def _component(self) -> Draws:
        store = self._store
        if not store.draws:
            step, offered = max(self._steps, self._burn_in), store.offered
            while offered < store.stride:
                offered += not self._explores(step)
                step += 1
            raise StateError(
                f"There is no draw yet: {step - self._steps} more steps are needed (burn_in={self._burn_in}, "
                f"thin={store.stride}, and {self._steps} steps have been taken)."
            )
        return store.component(copies(self._values([slot for slot in self._slots if self._is_point(slot)])))

    def _admit(self, slots: list[Any]) -> None:
        store = getattr(self, "_store", None)
        if store is not None:
            # The draws so far are of a posterior that held these weights fixed.
            store.load({"stride": store.stride, "offered": 0, "draws": [], "weights": []})

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"temperature": self._temperature, "burn_in": self._burn_in}

    def _own_state(self) -> dict[str, Any]:
        return super()._own_state() | {"temperature": self._temperature, "store": self._store.state()}

    def _load_own_state(self, own: dict[str, Any]) -> None:
        super()._load_own_state(own)
        self._temperature = own["temperature"]
        self._store.load(own["store"])
