"""What every method that stores draws shares."""

import os
from typing import Any

import numpy as np
from torch import nn

from dither import _checks, priors
from dither._kernels import Log
from dither._methods._draw_store import DrawStore, default_max_draws
from dither._model import Values
from dither._optim import PosteriorOptimizer, Slot, Work, as_taped, copies
from dither._posterior import Draws
from dither.errors import StateError

EARLY_DRAWS = 128


class DrawingOptimizer(PosteriorOptimizer):
    def __init__(
        self,
        model: nn.Module,
        *,
        temperature: float,
        burn_in: int,
        thin: int,
        max_draws: int | None,
        draws_dir: str | os.PathLike[str] | None,
        **shared: Any,
    ) -> None:
        self.temperature = temperature
        self._burn_in = _checks.count("burn_in", burn_in, at_least=0)
        self._divergences: list[dict[str, Any]] = []
        # Draws from the first step on, in case the run ends too soon for the default burn-in.
        self._early: DrawStore | None = None
        super().__init__(model, **shared)
        if max_draws is None:
            max_draws = default_max_draws(
                sum(slot.size * slot.weights().element_size() for slot in self._random())
            )
        self._store = DrawStore(thin, max_draws, draws_dir)

    @property
    def temperature(self) -> float:
        """T. Only 1 gives the Bayesian posterior. It can be changed."""
        return self._temperature

    @temperature.setter
    def temperature(self, value: float) -> None:
        self._temperature = _checks.number("temperature", value, at_least=0)

    def _default_prior(self) -> Any:
        return priors.Hierarchical()

    def _random(self) -> list[Slot]:
        return [slot for slot in self._slots if not self._is_point(slot)]

    def _rng(self) -> np.random.Generator:
        """For this step's few random choices. Its key is not one that the kernels' noise uses."""
        return np.random.Generator(np.random.Philox(key=[self._key, self._steps]))

    def _offer_draw(self, step_size: float) -> None:
        if self._store.offer():
            self._store.add(self._values(self._random()), self._buffers(), step_size)

    def _offer_early_draw(self, step_size: float) -> None:
        if self._early is None:
            return
        if 2 * len(self._store.draws) >= self._early.max_draws:
            self._early = None
        elif self._early.offer():
            self._early.add(self._values(self._random()), self._buffers(), step_size)

    def _stores(self) -> list[DrawStore]:
        """The last is the one that a posterior comes from."""
        return [self._store] if self._early is None else [self._store, self._early]

    def _offer_leap(self, batch: list[Work], log: Log, step_sizes: np.ndarray) -> None:
        """The tape must have the weights after each step of `wanted_in`."""
        store, before = self._store, self._store.offered
        for step in store.wanted_in(log.steps):
            store.offered = before + step
            if store.offer():
                drawn = {work.slot.name: work.weights for work in as_taped(batch, log, step + 1)}
                store.add(drawn, {}, float(step_sizes[step]))
        store.offered = before + log.steps

    def _note_divergence(self, tensor: str) -> None:
        self._divergences.append(
            {"step": self._steps + 1, "tensor": tensor, "in_burn_in": self._steps < self._burn_in}
        )

    def _steps_to_first_draw(self) -> int:
        raise NotImplementedError

    def _component(self) -> Draws:
        store = self._stores()[-1]
        if not store.draws:
            raise StateError(
                f"There is no draw yet: {self._steps_to_first_draw()} more steps are needed (burn_in="
                f"{self._discarded_steps()}, thin={store.stride}, and {self._steps} steps taken)."
            )
        fixed = copies(self._values([slot for slot in self._slots if self._is_point(slot)]))
        return store.component(fixed, skipped=len(store.draws) // 2 if self._early else 0)

    def _discarded_steps(self) -> int:
        return self._steps // 2 if self._early else self._burn_in

    def _kept_draw(self, values: Values) -> Values:
        return self._store._keep(values)

    def _admit(self, slots: list[Slot]) -> None:
        # The draws so far are of a posterior that held these weights fixed.
        for store in self._stores() if hasattr(self, "_store") else ():
            store.clear()

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"temperature": self._temperature, "burn_in": self._discarded_steps()}

    def _evidence(self) -> dict[str, Any]:
        return {"divergences": list(self._divergences)}

    def _own_state(self) -> dict[str, Any]:
        own = {
            "temperature": self._temperature,
            "store": self._store.state(),
            "early": self._early and self._early.state(),
            "divergences": list(self._divergences),
        }
        return super()._own_state() | own

    def _load_own_state(self, own: dict[str, Any]) -> None:
        super()._load_own_state(own)
        self._temperature, self._divergences = own["temperature"], list(own["divergences"])
        self._store.load(own["store"])
        self._early = self._store.empty_twin(EARLY_DRAWS) if own.get("early") else None
        if self._early:
            self._early.load(own["early"])
