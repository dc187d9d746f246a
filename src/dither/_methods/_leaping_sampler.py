"""How SGLD and SGHMC take their steps in the compiled loop. `_leap.py` says what a leap is."""

import math
from typing import Any

import numpy as np

from dither._kernels import Log
from dither._methods._adaptation import rate_at
from dither._methods._sampler import Sampler
from dither._optim import (
    LARGEST_GRADIENT,
    LARGEST_WEIGHTS,
    READINGS,
    Loop,
    Work,
    check_weights,
    first_change,
    multiples,
)
from dither.schedules import Cyclical


class LeapingSampler(Sampler):
    def _prepare_leaps(self, steps: int, leap: int) -> None:
        sampling = steps - self._burn_in
        if cycle := self._cycle():
            # A long stride could fall in the exploring part every time.
            sampling = int(sampling * (1 - cycle.exploration))
        else:
            self._gibbs_stride = max(self._gibbs_stride, leap)
        self._thermometer.read_at_most_every(sampling // READINGS)

    def _try_leap(self, loop: Loop, most: int) -> int:
        if self._steps < self._burn_in:
            most = min(most, self._burn_in - self._steps)
        if self._cycle() and not self._tuned:
            most = first_change([self._explores(self._steps + step) for step in range(most)])
        batch = self._gather() if self._tuned else self._gather_ahead(most)
        if not self._tuned:
            steps = self._plain_leap(loop, batch, most)
        elif self._descending:
            ahead = np.arange(min(most, self._descent_steps - self._steps))
            share = rate_at(self._steps + ahead, self._descent_steps)
            queue = self._descent_updates(batch, share, 1.0, ahead)
            steps = loop.run(self._steps, len(ahead), queue, LARGEST_GRADIENT).steps
        else:
            steps = self._tuned_leap(loop, batch, most)
        if multiples(self._gibbs_stride, self._steps - 1, steps):
            self._update_scales()
        return self._land(batch, steps)

    def _plain_leap(self, loop: Loop, batch: list[Work], most: int) -> int:
        rates = np.broadcast_to(batch[0].group["lr"], most)
        if not (self._last_move < LARGEST_WEIGHTS and rates.all()):
            return 0
        temperature = 0.0 if self._explores(self._steps) else self._temperature
        queue = self._langevin_updates(batch, 1.0, temperature, np.arange(most))
        longest = min(LARGEST_GRADIENT, LARGEST_WEIGHTS / rates.max())
        log = loop.run(self._steps, most, queue, longest, self._taped(most))
        if log.steps:
            if not log.sums.sum(1).max() < LARGEST_WEIGHTS**2:
                check_weights(batch, self._steps + log.steps + 1)
            self._last_move = math.sqrt(log.sums[-1].sum())
            lengths = np.sqrt(rates[: log.steps] / self._num_data)
            self._read_leap(batch, log, lengths, log.sums / lengths[:, None] ** 2, rates)
        return log.steps

    def _tuned_leap(self, loop: Loop, batch: list[Work], most: int) -> int:
        settled, moving, queue = self._steps >= self._burn_in, True, list[Any]()
        if not settled:
            quiet, moving = self._tuner.quiet_steps()
            # The last step of burn-in is an ordinary one, which puts the tuner away.
            if not (most := min(most, quiet, self._burn_in - self._steps - 1)):
                return 0
            queue += self._tuner.measurements(batch, self._num_data)
        self._recovery.before_step(batch, [0.0] * len(batch), self._buffers)
        if moving:
            queue += [self._preconditioned_update(work, 1.0, np.arange(most)) for work in batch]
        taped = self._taped(most) if settled else self._tuner.visits_in(most)
        if not (log := loop.run(self._steps, most, queue, LARGEST_GRADIENT, taped)).steps:
            return 0
        self._recovery.after_leap(batch, log.norms.max(0).tolist())
        if not settled:
            self._tuner.observe_leap(batch, log)
        if moving and not self._stayed_calm(batch, batch, log.sums[:, -len(batch) :].max(0).tolist()):
            return 1  # the others are taken again, so that a blow-up costs no more than on the general path
        self._recovery.count(log.steps - 1)
        self._read_leap(batch, log, np.ones(most), log.sums, np.ones(most))
        return log.steps

    def _taped(self, steps: int) -> list[int]:
        if not self._sampling():
            return []
        return [*self._thermometer.readings_in(steps), *(step + 1 for step in self._store.wanted_in(steps))]

    def _read_leap(
        self, batch: list[Work], log: Log, lengths: np.ndarray, squares: np.ndarray, step_sizes: np.ndarray
    ) -> None:
        """`squares` has each step's sums of squared momenta."""
        if self._sampling():
            self._thermometer.replay(batch, log, self._num_data, lengths)
            for work, total in zip(batch, squares.sum(0).tolist(), strict=True):
                self._thermometer.after_step(work, total, log.steps)
            self._offer_leap(batch, log, step_sizes)

    def _cycle(self) -> Cyclical | None:
        return next((one for one in self._schedules.values() if isinstance(one, Cyclical)), None)
