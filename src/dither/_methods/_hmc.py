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

from dither import _checks, priors
from dither._kernels import pull, run
from dither._methods._adaptation import (
    descent_steps,
    descent_updates,
    forget_descent,
    rate_at,
    size,
    slow_the_noise,
)
from dither._methods._draw_keeper import DrawKeeper
from dither._methods._mass import Mass, estimate_mass
from dither._optim import (
    Method,
    ParameterStep,
    PosteriorOptimizer,
    Stepper,
    free_padding,
    publish,
    squares_of,
)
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


class HMC(PosteriorOptimizer):
    """`burn_in` counts gradients and `thin` trajectories.

    With one leapfrog step it is the corrected Langevin algorithm.
    """

    traits = Traits("hmc", "HMC", "draws", needs_loss=True)
    learns_scales = True
    method: "_Hamiltonian"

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
        super().__init__(
            _Hamiltonian,
            model,
            {"lr": 1.0},
            num_data=num_data,
            prior=prior,
            seed=seed,
            likelihood=likelihood,
            params=params,
            start=start,
            leapfrog_steps=leapfrog_steps,
            temperature=temperature,
            burn_in=_checks.count("burn_in", burn_in),
            thin=thin,
            max_draws=max_draws,
            draws_dir=draws_dir,
        )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """The closure runs the backward pass on all the data, and returns the mean NLL."""
        if closure is None:
            raise InputError("HMC needs the loss as well as its gradient: pass a closure to step().")
        try:
            self.method.nll = float(closure())
        except ValueError as error:
            self.method.abandon(error)
            with torch.no_grad():
                self.method.step()
        else:
            super().step()
        return self.method.nll


class _Hamiltonian(Method):
    def __init__(
        self, stepper: Stepper, *, leapfrog_steps: int | None, temperature: float, **keeping: Any
    ) -> None:
        super().__init__(stepper)
        self._leapfrog_steps = (
            None if leapfrog_steps is None else _checks.count("leapfrog_steps", leapfrog_steps)
        )
        self.temperature = _checks.number("temperature", temperature, above=0)
        self.draws = DrawKeeper(stepper, **keeping)
        self.nll = math.nan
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

    def default_prior(self) -> Any:
        return priors.Hierarchical()

    def begin(self) -> None:
        if any(group["point"] or group["lr"] != 1 for group in self.trained.groups):
            raise InputError(
                'method="hmc" samples every trained weight alike: its groups take no point= or lr=.'
            )
        self.draws.begin()

    @torch.no_grad()
    def abandon(self, error: ValueError) -> None:
        """torch.distributions raises where there is no density. A trajectory that gets there is rejected."""
        if isinstance(error, DitherError) or "position" not in self._chain:
            raise error
        params = [param for param in self.trained.params if param.tensor.requires_grad]
        free_padding(params)
        _fill([param.weights() for param in params], self._chain["start"][0])
        publish(params)
        self.nll = math.nan

    def step(self) -> None:
        try:
            parts = self.stepper.gather()
        except ValueError as error:
            self.abandon(error)
            parts = self.stepper.gather()
        if "position" not in self._chain:
            self.stepper.check(parts)
        if self.stepper.steps < (descent := descent_steps(self.draws.burn_in)):
            if not self.stepper.steps:
                slow_the_noise(parts, self.trained.likelihood, self.stepper.num_data, descent)
            run(descent_updates(parts, rate_at(self.stepper.steps, descent), self.stepper.num_data))
            learned = self.trained.learned_scales()
            for scales, squares in zip(learned, squares_of(learned), strict=True):
                scales.note_descent(squares, self.stepper.num_data)
        else:
            self._advance(parts)
        self.stepper.count(parts, 1.0)
        self.finish(parts)

    def _advance(self, parts: list[ParameterStep]) -> None:
        chain, scale = self._chain, self.stepper.num_data / self.temperature
        gradients = [
            torch.zeros_like(part.weights) if part.gradient is None else part.gradient for part in parts
        ]
        data: list[Any] = [scale * self.nll, scale * _flat(gradients)]
        if "position" not in chain:
            chain["position"] = _flat([part.weights for part in parts])
            chain["mass"] = (_FIRST_WIDTH * _flat([size(part) for part in parts])) ** -2
            chain["start"] = [chain["position"], *data]
            for part in parts:
                forget_descent(part)
        else:
            force = data[1] + self._prior_force(parts)
            chain["left"] -= 1
            momentum = chain["momentum"] - chain["length"] / 2 * force
            kinetic = float(momentum @ self._current_mass(parts).velocity(momentum)) / 2
            lost = (
                not kinetic + abs(data[0]) < chain["kinetic"] + abs(chain["start"][1]) + 1e3 * _DIVERGENT_RISE
            )
            if chain["left"] and not lost:
                self._drift(parts, momentum, force)
                return
            rise = math.inf if lost else data[0] + self._prior_energy(parts) + kinetic - chain["energy"]
            self._decide(parts, rise, data)
        self._set_out(parts)

    def _decide(self, parts: list[ParameterStep], rise: float, data: list[Any]) -> None:
        chain = self._chain
        chance = math.exp(-max(rise, 0.0)) if math.isfinite(rise) else 0.0
        if chain["uniform"] < chance:
            chain["start"] = [chain["position"], *data]
        self._move_to(parts, chain["start"][0])
        if self.draws.is_burning_in:
            self._adapt(parts, chance)
            return
        chain["chances"] = [chain["chances"][0] + chance, chain["chances"][1] + 1]
        if not rise < _DIVERGENT_RISE:
            self.draws.note_divergence("")
        # A draw is read from the module, which may still hold a rejected proposal.
        params = [part.param for part in parts]
        publish(params)
        self.draws.offer(1.0)
        free_padding(params)

    def _adapt(self, parts: list[ParameterStep], chance: float) -> None:
        chain = self._chain
        chain["tried"] += 1
        chain["step"] *= math.exp((chance - _TARGET_ACCEPTANCE) * 2 / chain["tried"] ** 0.6)
        if chain["window"] == len(_WINDOW_ENDS):
            return
        state = torch.stack([chain["start"][0], chain["start"][2] + self._prior_force(parts)])
        chain["states"] = [*chain["states"][-_MOST_STATES_IN_A_WINDOW:], state]
        if (
            self.stepper.steps >= _WINDOW_ENDS[chain["window"]] * self.draws.burn_in
            and len(chain["states"]) >= 8
        ):
            positions, forces = torch.stack(chain["states"], dim=1)
            chain["mass"], chain["width"] = estimate_mass(positions, forces, chain["mass"])
            chain["step"] = (
                min(chain["step"], 0.5) if chain["window"] else 0.5 / len(chain["position"]) ** 0.25
            )
            chain.update(window=chain["window"] + 1, states=[], tried=0)
            self._mass = None

    def _set_out(self, parts: list[ParameterStep]) -> None:
        """Starts a trajectory from the accepted state, which the module holds."""
        chain, rng = self._chain, self.stepper.rng()
        learned = self.trained.learned_scales()
        cold = self.draws.is_burning_in
        for scales, squares in zip(learned, squares_of(learned), strict=True):
            scales.gibbs(squares, rng, self.temperature, scales.cold_variance() if cold else 0.0)
            self._mass = None
        noise = torch.from_numpy(rng.standard_normal(len(chain["position"])))
        # Random lengths, so that no period of the posterior can bring every trajectory back to its start.
        chain["length"] = chain["step"] * rng.uniform(0.7, 1.3)
        quarter_turn = min(math.pi / 2 * chain["width"] / chain["step"], self._longest_trajectory())
        chain["left"] = self._leapfrog_steps or max(math.ceil(quarter_turn * rng.uniform(0.5, 1.5)), 1)
        chain["uniform"], chain["kinetic"] = float(rng.random()), float(noise @ noise) / 2
        chain["energy"] = chain["start"][1] + self._prior_energy(parts) + chain["kinetic"]
        self._drift(
            parts, self._current_mass(parts).momentum(noise), chain["start"][2] + self._prior_force(parts)
        )

    def _longest_trajectory(self) -> float:
        if self._chain["window"] == len(_WINDOW_ENDS) or not self.draws.is_burning_in:
            return _MOST_LEAPFROG_STEPS
        # Estimating the mass takes many states more than it takes distant ones.
        return min(max(self.draws.burn_in / 500, 3), _MOST_LEAPFROG_STEPS)

    def _drift(self, parts: list[ParameterStep], momentum: Tensor, force: Tensor) -> None:
        chain = self._chain
        chain["momentum"] = momentum - chain["length"] / 2 * force
        self._move_to(
            parts, chain["position"] + chain["length"] * self._current_mass(parts).velocity(chain["momentum"])
        )

    def _move_to(self, parts: list[ParameterStep], position: Tensor) -> None:
        self._chain["position"] = position
        _fill([part.weights for part in parts], position)

    def _prior_energy(self, parts: list[ParameterStep]) -> float:
        return -sum(float(part.param.prior.log_prob(part.weights)) for part in parts) / self.temperature

    def _prior_force(self, parts: list[ParameterStep]) -> Tensor:
        return (
            _flat([pull(part.param.prior.pull(part.weights), part.weights) for part in parts])
            / self.temperature
        )

    def _current_mass(self, parts: list[ParameterStep]) -> Mass:
        if self._mass is None:
            precisions = [
                torch.zeros_like(weights) if prior.scales is None else prior.precision().expand_as(weights)
                for prior, weights in ((part.param.prior, part.weights) for part in parts)
            ]
            self._mass = Mass(self._chain["mass"], _flat(precisions) / self.temperature)
        return self._mass

    def distribution(self) -> Draws:
        store, steps = self.draws.store, self.stepper.steps
        if not store.draws:
            needed = max(self.draws.burn_in - steps, 0) + max(self._chain["left"], 1) * (
                store.stride - store.offered
            )
            raise StateError(
                f"The run ended before its first draw, which needs about {needed} more gradients than its "
                f"{steps}: raise epochs, or lower burn_in, thin or leapfrog_steps."
            )
        return self.draws.distribution()

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"temperature": self.temperature, "burn_in": self.draws.burn_in}

    def evidence(self) -> dict[str, Any]:
        total, trajectories = self._chain["chances"]
        own = {"acceptance": total / max(trajectories, 1), "trajectories": trajectories}
        return super().evidence() | self.draws.evidence() | own

    def state(self) -> dict[str, Any]:
        return (
            super().state()
            | self.draws.state()
            | {"temperature": self.temperature, "chain": dict(self._chain)}
        )

    def load(self, own: dict[str, Any]) -> None:
        super().load(own)
        self.draws.load(own)
        self.temperature, self._chain, self._mass = own["temperature"], dict(own["chain"]), None


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors]).cpu().double()


def _fill(tensors: list[Tensor], values: Tensor) -> None:
    for tensor, part in zip(tensors, values.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))
