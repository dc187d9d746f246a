"""What SGLD and SGHMC share. SGLD is SGHMC with a friction of 1, which leaves no velocity to keep.

Without an `lr`, a run has three parts: a descent to the mode, the adaptation of each weight's step, and
sampling with the steps frozen, so that the chain has the right target.
"""

import math
from typing import Any

from torch import nn

from dither import _checks, _updates
from dither._kernels import run
from dither._methods._adaptation import (
    PACES,
    Recovery,
    Thermometer,
    Tuner,
    descent_steps,
    descent_updates,
    is_cold,
    rate_at,
    slow_the_noise,
)
from dither._methods._drawing import EARLY_DRAWS, DrawingOptimizer
from dither._optim import (
    DIVERGED,
    LARGEST_WEIGHTS,
    Ahead,
    Schedule,
    Work,
    check_weights,
    over_ranks,
    refusal,
    squares_of,
)
from dither.errors import DivergenceError, InputError, StateError
from dither.schedules import Cyclical

_FRICTION, _BURN_IN = 0.1, 2000
_STEPS_BETWEEN_GIBBS = 20
_FEWEST_STEPS_BETWEEN_READINGS = 20
_SHRINK_IN_BURN_IN, _SHRINK_AFTER = 0.3, 0.7
_POINT_RATE = 0.05  # of the descent's peak


class Sampler(DrawingOptimizer):
    def __init__(
        self,
        model: nn.Module,
        *,
        lr: float | Schedule | None,
        friction: float | None,
        gradient_variance: float,
        pace: str,
        burn_in: int | None,
        **shared: Any,
    ) -> None:
        self._tuned = lr is None
        self._pace = _checks.one_of("pace", pace, PACES)
        if not self._tuned and pace != "careful":
            raise InputError(f"pace={pace!r} is for a sampler that tunes itself. Leave out lr.")
        if friction is not None or not self._tuned:
            friction = _checks.number(
                "friction", _FRICTION if friction is None else friction, at_least=0, at_most=1
            )
        self._gradient_variance = _checks.number("gradient_variance", gradient_variance, at_least=0)
        usual = _BURN_IN if burn_in is None else burn_in
        super().__init__(model, defaults={"lr": 1.0 if lr is None else lr}, burn_in=usual, **shared)
        if burn_in is None:
            self._early = self._store.empty_twin(EARLY_DRAWS)
        self._last_move = 0.0
        self._descent_steps = descent_steps(self._burn_in, PACES[pace].longest_descent)
        self._tuned_for, self._gibbs_stride = self._num_data, _STEPS_BETWEEN_GIBBS
        self._tuner, self._recovery = Tuner(friction, PACES[pace], fused=self._fused), Recovery()
        stride = max(self._store.stride, _FEWEST_STEPS_BETWEEN_READINGS)
        self._thermometer = Thermometer(stride)
        if self._tuned:
            self._check_tunable()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._tuned and self._steps and self._steps >= self._burn_in:
            raise StateError(
                "Burn-in is over, so the steps of a new group could not be tuned. Build a new sampler on all "
                "the parameters."
            )
        super().add_param_group(param_group)

    def _check_tunable(self) -> None:
        for broken, cause in (
            (not self._burn_in, "burn_in=0 leaves no steps to tune in"),
            (not self._temperature, "at temperature=0 there is no noise to tune the step against"),
            (not self._friction, "at friction=0 there is no noise to tune the step against"),
            (self._gradient_variance, "the tuner measures the gradient's variance itself"),
        ):
            if broken:
                raise InputError(
                    f"{type(self).__name__} tunes itself when it has no lr, but {cause}. Pass lr=."
                )

    @property
    def _friction(self) -> float:
        return self._tuner.friction

    @property
    def _descending(self) -> bool:
        return self._steps < self._descent_steps

    def _step(self) -> None:
        batch = self._gather()
        try:
            norms, clip = self._screen(batch)
        except DivergenceError as error:
            if not (self._recovery.is_warm and self._recovery.can_go_back):
                raise
            self._go_back(batch, error.tensor)
        else:
            self._update(batch, norms, clip)
        self._finish(batch)

    def _update(self, batch: list[Work], norms: list[float], clip: float) -> None:
        if not self._tuned:
            self._plain_step(batch, norms, clip)
        elif self._descending:
            self._descend(batch, rate_at(self._steps, self._descent_steps), clip)
        else:
            self._tuned_step(batch, norms, clip)
        self._count(batch, clip)

    def _plain_step(self, batch: list[Work], norms: list[float], clip: float) -> None:
        if not self._last_move < LARGEST_WEIGHTS:
            check_weights(batch, self._steps + 1)
        for work, norm in zip(batch, norms, strict=True):
            if (length := work.group["lr"] * clip * norm) > LARGEST_WEIGHTS:
                raise refusal(self._steps + 1, work.slot, f"it would move {{}} by {length:.1e}", DIVERGED)
        temperature = 0.0 if self._explores(self._steps) else self._temperature
        watched = (
            [work for work in batch if not work.group["point"] and work.group["lr"]]
            if self._sampling()
            else []
        )
        lengths = [math.sqrt(work.group["lr"] * clip / self._num_data) for work in watched]
        if watched and self._takes_readings:
            self._thermometer.before_step(watched, self._num_data, lengths)
        moves = run(self._langevin_updates(batch, clip, temperature), fused=self._fused)
        moves = over_ranks(batch, moves)
        self._last_move = math.sqrt(sum(moves))
        by_slot = {work.slot: move for work, move in zip(batch, moves, strict=True)}
        for work, length in zip(watched, lengths, strict=True):
            self._thermometer.after_step(work, by_slot[work.slot] / length**2)

    def _langevin_updates(
        self, batch: list[Work], clip: float, temperature: float, ahead: Ahead = 0
    ) -> list[_updates.Langevin]:
        friction, prior_scale, tick = self._friction, 1 / self._num_data, self._steps + ahead
        queue, last_group = [], None
        for slot, group, weights, gradient, prior in batch:
            if group is not last_group:
                last_group, lr = group, group["lr"] * clip
                from_gradient = lr * self._num_data * self._gradient_variance / 2
                spare = 0.0 if group["point"] else friction * temperature - from_gradient
                heat = (spare + abs(spare)) / 2  # max(spare, 0), for an array too
                noise_std = (2 * heat * lr / self._num_data) ** 0.5
            velocity = None if friction == 1 else slot.buffer("velocity")
            noise = _updates.Noise(_updates.NORMAL, self._key, slot.index, tick)
            queue.append(
                _updates.Langevin(
                    weights, gradient, velocity, prior, prior_scale, lr, friction, noise, noise_std
                )
            )
        return queue

    def _descend(self, batch: list[Work], share: float, clip: float) -> None:
        run(self._descent_updates(batch, share, clip), fused=self._fused)

    def _descent_updates(
        self, batch: list[Work], share: float, clip: float, ahead: Ahead = 0
    ) -> list[_updates.Adam]:
        if self._descending and not self._steps:
            slow_the_noise(batch, self.likelihood, self._num_data, self._descent_steps)
        return descent_updates(batch, share, self._num_data, clip, ahead)

    def _tuned_step(self, batch: list[Work], norms: list[float], clip: float) -> None:
        if not self._temperature:
            self._check_tunable()
        random = [work for work in batch if not work.group["point"] and work.group["lr"]]
        settled = self._steps >= self._burn_in
        self._recovery.before_step(batch, norms, self._buffers)
        self._tuner.begin(random, self._num_data)
        if settled:
            # More data means more curvature.
            share = clip * min(self._tuned_for / self._num_data, 1.0)
            stretches = [math.sqrt(share * work.group["lr"]) for work in random]
            if self._takes_readings:
                self._thermometer.before_step(random, self._num_data, stretches)
        else:
            self._tuned_for, stretches = self._num_data, [math.sqrt(clip)] * len(random)
            last = self._steps + 1 == self._burn_in
            if random and not self._tuner.observe(random, self._num_data, self._temperature, last=last):
                return
        queue = [self._preconditioned_update(*pair) for pair in zip(random, stretches, strict=True)]
        squares = over_ranks(random, run(queue, fused=self._fused))
        if len(random) < len(batch):
            self._descend([work for work in batch if work.group["point"]], _POINT_RATE, clip)

        if self._stayed_calm(batch, random, squares) and settled:
            for work, total in zip(random, squares, strict=True):
                self._thermometer.after_step(work, total)

    def _stayed_calm(self, batch: list[Work], random: list[Work], squares: list[float]) -> bool:
        """If not, the chain goes back."""
        expected = 2 * self._temperature / (2 - self._friction)
        culprit = self._recovery.culprit(random, squares, expected, settled=self._steps >= self._burn_in)
        if culprit is None:
            return True
        exhausted = not self._recovery.can_go_back
        self._go_back(batch, culprit.slot.label)
        if exhausted:
            self._publish(batch)
            advice = "The weights are back where the chain was last calm."
            raise refusal(self._steps + 1, culprit.slot, "{} blows up however short the step", advice)
        return False

    def _preconditioned_update(self, work: Work, stretch: float, ahead: Ahead = 0) -> _updates.Preconditioned:
        return _updates.Preconditioned(
            weights=work.weights,
            gradient=work.gradient,
            momentum=None if self._friction == 1 else work.slot.buffer("momentum"),
            length=work.slot.state["length"],
            prior=work.prior,
            prior_scale=1 / self._num_data,
            stretch=stretch,
            friction=self._friction,
            noise=_updates.Noise(_updates.NORMAL, self._key, work.slot.index, self._steps + ahead),
            noise_std=math.sqrt(2 * self._friction * self._temperature),
        )

    def _go_back(self, batch: list[Work], tensor: str) -> None:
        self._note_divergence(tensor)
        for store in self._stores():
            store.take_back(self._recovery.steps_since_calm)
        self._recovery.go_back(
            batch, self._buffers(), _SHRINK_IN_BURN_IN if self._steps < self._burn_in else _SHRINK_AFTER
        )
        self._tuner.restart_window()

    def _finish(self, batch: list[Work]) -> None:
        step_size = next((float(work.group["lr"]) for work in batch if not work.group["point"]), 1.0)
        sampling, explores = self._sampling(), self._explores(self._steps)
        if self._steps % self._gibbs_stride == 0:
            self._update_scales()
        super()._finish(batch)
        if sampling:
            self._offer_draw(step_size)
        if not explores:
            self._offer_early_draw(step_size)

    def _update_scales(self) -> None:
        learned = self._learned_scales()
        if not learned or not self._temperature or self._explores(self._steps):
            return
        rng = self._rng()
        for scales, squares in zip(learned, squares_of(learned), strict=True):
            if self._descending:
                scales.note_descent(squares, self._num_data)
                continue
            # A given lr is unstable under a variance much below lr/N. A tuned step shortens instead.
            least: Any = 0.0 if self._tuned else self._highest_rate(scales.slot.group) / self._num_data
            if is_cold(self._steps, self._burn_in, self._descent_steps):
                least = scales.cold_variance().clip(min=max(least, scales.given_start))
            scales.gibbs(squares, rng, self._temperature, least)

    def _highest_rate(self, group: int) -> float:
        """Until the next Gibbs step. A cycle jumps back to its peak, and takes none while it explores."""
        schedule = self._schedules.get(group)
        return schedule.peak if isinstance(schedule, Cyclical) else self.param_groups[group]["lr"]

    def _sampling(self) -> bool:
        return self._steps >= self._burn_in and not self._explores(self._steps)

    def _explores(self, step: int) -> bool:
        schedules = () if self._tuned else self._schedules.values()
        return any(isinstance(schedule, Cyclical) and schedule.explores(step) for schedule in schedules)

    def _steps_to_first_draw(self) -> int:
        store = self._stores()[-1]
        step, offered = max(self._steps, 0 if self._early else self._burn_in), store.offered
        while offered < store.stride:
            offered += not self._explores(step)
            step += 1
        return step - self._steps

    def _settings(self) -> dict[str, Any]:
        tuning = {"self_tuned": self._tuned, "friction": self._friction}
        return super()._settings() | tuning | ({"pace": self._pace} if self._tuned else {})

    def _evidence(self) -> dict[str, Any]:
        tensors = self._thermometer.readings(self._temperature, self._friction)
        # The thermometer's figure includes some curvature. The tuner's has none, but misses later changes.
        for slot in self._slots:
            if "gradient_noise" in slot.state and "gradient_noise" in tensors.get(slot.label, {}):
                tensors[slot.label]["gradient_noise"] = (
                    slot.state["gradient_noise"] * self.param_groups[slot.group]["lr"]
                )
        return super()._evidence() | {"tensors": tensors}

    def _parts(self) -> dict[str, Any]:
        return {"tuner": self._tuner, "recovery": self._recovery, "thermometer": self._thermometer}

    def _check_state(self, own: dict[str, Any]) -> None:
        super()._check_state(own)
        if own["tuned"] != self._tuned:
            raise InputError(
                f"This state is of a sampler {'without' if own['tuned'] else 'with'} an lr, unlike this one."
            )

    def _own_state(self) -> dict[str, Any]:
        own = {"tuned": self._tuned, "tuned_for": self._tuned_for, "last_move": self._last_move}
        return super()._own_state() | own | {name: part.state() for name, part in self._parts().items()}

    def _load_own_state(self, own: dict[str, Any]) -> None:
        super()._load_own_state(own)
        self._tuned_for, self._last_move = own["tuned_for"], own["last_move"]
        for name, part in self._parts().items():
            part.load(own[name])
