"""Hamiltonian Monte Carlo on the full batch, with the Metropolis correction: the exact reference.

Only `fit` uses it. Each `step` takes one gradient and makes one leapfrog step, so a trajectory spans
several, and a run is counted, shown and resumed like any other method's.
"""

import math
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dither import _checks
from dither._kernels import pull, run
from dither._methods._adaptation import (
    descent_steps,
    descent_updates,
    forget_descent,
    rate_at,
    size,
    slow_the_noise,
)
from dither._methods._drawing import DrawingOptimizer
from dither._methods._mass import Mass, estimate_mass
from dither._optim import Work, publish, squares_of, stand_in
from dither._posterior import Draws
from dither._traits import Traits
from dither.errors import DitherError, InputError, StateError

_MOST_LEAPFROG_STEPS = 128
_TARGET_ACCEPTANCE = 0.8
_DIVERGENT_RISE = 1000.0
_FIRST_WIDTH = 1e-4  # as a share of a weight's size
# Shares of the burn-in at which the mass is estimated again. After the last, only the step adapts.
_WINDOW_ENDS = (0.42, 0.44, 0.46, 0.48, 0.51, 0.55, 0.62, 0.8)
_MOST_STATES_IN_A_WINDOW = 400


class HMC(DrawingOptimizer):
    """`burn_in` counts gradients and `thin` trajectories.

    With one leapfrog step it is the corrected Langevin algorithm.
    """

    traits = Traits("hmc", "HMC", "draws", needs_loss=True)

    def __init__(
        self,
        model: nn.Module,
        *,
        num_data: float,
        prior: Any = None,
        seed: int | None = None,
        likelihood: Any = None,
        params: Any = None,
        start: Any = None,
        leapfrog_steps: int | None = None,
        temperature: float = 1.0,
        burn_in: int = 2000,
        thin: int = 1,
        max_draws: int | None = None,
        draws_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._leapfrog_steps = (
            None if leapfrog_steps is None else _checks.count("leapfrog_steps", leapfrog_steps)
        )
        super().__init__(
            model,
            num_data=num_data,
            prior=prior,
            seed=seed,
            max_grad_norm=None,
            likelihood=likelihood,
            params=params,
            start=start,
            fused=True,
            defaults={"lr": 1.0},
            temperature=_checks.number("temperature", temperature, above=0),
            burn_in=_checks.count("burn_in", burn_in),
            thin=thin,
            max_draws=max_draws,
            draws_dir=draws_dir,
        )
        if any(group["point"] or group["lr"] != 1 for group in self.param_groups):
            raise InputError(
                'method="hmc" samples every trained weight alike: its groups take no point= or lr=.'
            )
        self._nll = math.nan
        self._mass: Mass | None = None
        # Vectors span all weights, in float64 on the CPU. "data" is the data's energy and its gradient.
        self._chain: dict[str, Any] = {
            "step": 1.0,
            "width": 1.0,
            "left": 0,
            "window": 0,
            "states": [],
            "chances": [0.0, 0],
            "tried": 0,
        }

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """The closure runs the backward pass on all the data, and returns the mean NLL."""
        if closure is None:
            raise InputError("HMC needs the loss as well as its gradient: pass a closure to step().")
        try:
            self._nll = float(closure())
        except ValueError as error:
            self._abandon(error)
            with torch.no_grad():
                self._step()
        else:
            super().step()
        return self._nll

    @torch.no_grad()
    def _abandon(self, error: ValueError) -> None:
        """torch.distributions raises where there is no density. A trajectory that gets there is rejected."""
        if isinstance(error, DitherError) or "position" not in self._chain:
            raise error
        slots = [slot for slot in self._slots if slot.parameter.requires_grad]
        stand_in(slots)
        _fill([slot.weights() for slot in slots], self._chain["start"][0])
        publish(slots)
        self._nll = math.nan

    def _step(self) -> None:
        try:
            batch = self._gather()
        except ValueError as error:
            self._abandon(error)
            batch = self._gather()
        if "position" not in self._chain:
            self._screen(batch)
        if self._steps < (descent := descent_steps(self._burn_in)):
            if not self._steps:
                slow_the_noise(batch, self.likelihood, self._num_data, descent)
            run(descent_updates(batch, rate_at(self._steps, descent), self._num_data))
            learned = self._learned_scales()
            for scales, squares in zip(learned, squares_of(learned), strict=True):
                scales.note_descent(squares, self._num_data)
        else:
            self._advance(batch)
        self._count(batch, 1.0)
        self._finish(batch)

    def _advance(self, batch: list[Work]) -> None:
        chain, scale = self._chain, self._num_data / self._temperature
        gradients = [
            torch.zeros_like(work.weights) if work.gradient is None else work.gradient for work in batch
        ]
        data: list[Any] = [scale * self._nll, scale * _flat(gradients)]
        if "position" not in chain:
            chain["position"] = _flat([work.weights for work in batch])
            chain["mass"] = (_FIRST_WIDTH * _flat([size(work) for work in batch])) ** -2
            chain["start"] = [chain["position"], *data]
            for work in batch:
                forget_descent(work)
        else:
            force = data[1] + self._prior_force(batch)
            chain["left"] -= 1
            momentum = chain["momentum"] - chain["length"] / 2 * force
            kinetic = float(momentum @ self._current_mass(batch).velocity(momentum)) / 2
            lost = (
                not kinetic + abs(data[0]) < chain["kinetic"] + abs(chain["start"][1]) + 1e3 * _DIVERGENT_RISE
            )
            if chain["left"] and not lost:
                self._leap(batch, momentum, force)
                return
            rise = math.inf if lost else data[0] + self._prior_energy(batch) + kinetic - chain["energy"]
            self._decide(batch, rise, data)
        self._set_out(batch)

    def _decide(self, batch: list[Work], rise: float, data: list[Any]) -> None:
        chain = self._chain
        chance = math.exp(-max(rise, 0.0)) if math.isfinite(rise) else 0.0
        if chain["uniform"] < chance:
            chain["start"] = [chain["position"], *data]
        self._move_to(batch, chain["start"][0])
        if self._steps < self._burn_in:
            self._adapt(batch, chance)
            return
        chain["chances"] = [chain["chances"][0] + chance, chain["chances"][1] + 1]
        if not rise < _DIVERGENT_RISE:
            self._note_divergence("")
        # A draw is read from the module, which may still hold a rejected proposal.
        slots = [work.slot for work in batch]
        publish(slots)
        self._offer_draw(1.0)
        stand_in(slots)

    def _adapt(self, batch: list[Work], chance: float) -> None:
        chain = self._chain
        chain["tried"] += 1
        chain["step"] *= math.exp((chance - _TARGET_ACCEPTANCE) * 2 / chain["tried"] ** 0.6)
        if chain["window"] == len(_WINDOW_ENDS):
            return
        state = torch.stack([chain["start"][0], chain["start"][2] + self._prior_force(batch)])
        chain["states"] = [*chain["states"][-_MOST_STATES_IN_A_WINDOW:], state]
        if self._steps >= _WINDOW_ENDS[chain["window"]] * self._burn_in and len(chain["states"]) >= 8:
            positions, forces = torch.stack(chain["states"], dim=1)
            chain["mass"], chain["width"] = estimate_mass(positions, forces, chain["mass"])
            chain["step"] = (
                min(chain["step"], 0.5) if chain["window"] else 0.5 / len(chain["position"]) ** 0.25
            )
            chain.update(window=chain["window"] + 1, states=[], tried=0)
            self._mass = None

    def _set_out(self, batch: list[Work]) -> None:
        """Starts a trajectory from the accepted state, which the module holds."""
        chain, rng = self._chain, self._rng()
        learned = self._learned_scales()
        cold = self._steps < self._burn_in
        for scales, squares in zip(learned, squares_of(learned), strict=True):
            scales.gibbs(squares, rng, self._temperature, scales.cold_variance() if cold else 0.0)
            self._mass = None
        noise = torch.from_numpy(rng.standard_normal(len(chain["position"])))
        # Random lengths, so that no period of the posterior can bring every trajectory back to its start.
        chain["length"] = chain["step"] * rng.uniform(0.7, 1.3)
        quarter_turn = min(math.pi / 2 * chain["width"] / chain["step"], self._longest_trajectory())
        chain["left"] = self._leapfrog_steps or max(math.ceil(quarter_turn * rng.uniform(0.5, 1.5)), 1)
        chain["uniform"], chain["kinetic"] = float(rng.random()), float(noise @ noise) / 2
        chain["energy"] = chain["start"][1] + self._prior_energy(batch) + chain["kinetic"]
        self._leap(
            batch, self._current_mass(batch).momentum(noise), chain["start"][2] + self._prior_force(batch)
        )

    def _longest_trajectory(self) -> float:
        if self._chain["window"] == len(_WINDOW_ENDS) or self._steps >= self._burn_in:
            return _MOST_LEAPFROG_STEPS
        # Estimating the mass takes many states more than it takes distant ones.
        return min(max(self._burn_in / 500, 3), _MOST_LEAPFROG_STEPS)

    def _leap(self, batch: list[Work], momentum: Tensor, force: Tensor) -> None:
        chain = self._chain
        chain["momentum"] = momentum - chain["length"] / 2 * force
        self._move_to(
            batch, chain["position"] + chain["length"] * self._current_mass(batch).velocity(chain["momentum"])
        )

    def _move_to(self, batch: list[Work], position: Tensor) -> None:
        self._chain["position"] = position
        _fill([work.weights for work in batch], position)

    def _bound_priors(self, batch: list[Work]) -> list[tuple[Any, Tensor]]:
        by_slot = dict(zip(self._slots, self._priors, strict=True))
        return [(by_slot[work.slot], work.weights) for work in batch]

    def _prior_energy(self, batch: list[Work]) -> float:
        return (
            -sum(float(prior.log_prob(weights)) for prior, weights in self._bound_priors(batch))
            / self._temperature
        )

    def _prior_force(self, batch: list[Work]) -> Tensor:
        pulls = [pull(prior.pull(weights), weights) for prior, weights in self._bound_priors(batch)]
        return _flat(pulls) / self._temperature

    def _current_mass(self, batch: list[Work]) -> Mass:
        if self._mass is None:
            precisions = [
                torch.zeros_like(weights) if prior.scales is None else prior.precision().expand_as(weights)
                for prior, weights in self._bound_priors(batch)
            ]
            self._mass = Mass(self._chain["mass"], _flat(precisions) / self._temperature)
        return self._mass

    def _component(self) -> Draws:
        if not self._store.draws:
            raise StateError(
                f"The run ended before its first draw, which needs about {self._steps_to_first_draw()} more "
                f"gradients than its {self._steps}: raise epochs, or lower burn_in, thin or leapfrog_steps."
            )
        return super()._component()

    def _steps_to_first_draw(self) -> int:
        return max(self._burn_in - self._steps, 0) + max(self._chain["left"], 1) * (
            self._store.stride - self._store.offered
        )

    def _evidence(self) -> dict[str, Any]:
        total, trajectories = self._chain["chances"]
        return super()._evidence() | {
            "acceptance": total / max(trajectories, 1),
            "trajectories": trajectories,
        }

    def _own_state(self) -> dict[str, Any]:
        return super()._own_state() | {"chain": dict(self._chain)}

    def _load_own_state(self, own: dict[str, Any]) -> None:
        super()._load_own_state(own)
        self._chain, self._mass = dict(own["chain"]), None


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors]).cpu().double()


def _fill(tensors: list[Tensor], values: Tensor) -> None:
    for tensor, part in zip(tensors, values.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))
