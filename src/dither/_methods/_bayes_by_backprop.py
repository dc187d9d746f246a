"""Mean-field variational inference, after Blundell et al. (2015), "Weight uncertainty in neural networks"."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import distributions, nn

from dither import _checks, _updates
from dither._kernels import inverse_softplus, log_softplus, run, softplus
from dither._methods._adaptation import Trace
from dither._methods._swapping import SwappingOptimizer
from dither._model import LIKELIHOOD
from dither._optim import (
    LARGEST_GRADIENT,
    READINGS,
    Ahead,
    BoundPrior,
    Loop,
    Schedule,
    Slot,
    Work,
    adam_defaults,
    adam_update,
    copies,
    describe,
    multiples,
    next_rates,
    squares_of,
    stand_down,
    stand_in,
    totals,
)
from dither._posterior import Family, MeanField
from dither._traits import Traits
from dither.errors import InputError, StateError
from dither.schedules import GeometricKL

_STEPS_BETWEEN_SCALE_FITS = 20
# Fitted to weights that have not yet learned anything, the scales would hold them there.
_STEPS_BEFORE_SCALE_FITS = 500
# A reading divides the gradient by the KL weight, and must stay within float32.
_LEAST_KL_WEIGHT_READ = 1e-12


class Objective(NamedTuple):
    """`total` = `data` + `kl`, each in nats a row."""

    data: float
    kl: float
    total: float


class BayesByBackprop(SwappingOptimizer):
    """Fits w = μ + σ·ε, with σ = softplus(ρ), by minimising E[mean NLL] + k·KL(q‖p)/N.

    With the sampled KL and h = g - k·∇log p(w)/N, Adam follows

        ∂μ = h        ∂ρ = (h·ε - k/(N·σ))·sigmoid(ρ)

    The means start from the module's weights. A pass in training mode sees a draw, and at all other times
    the module holds the mean. A likelihood's parameters are points.

    Args:
        init_std: The starting σ.
        kl: "sampled" works with any prior, "exact" needs a normal one, and "auto" is exact where it can be.
        kl_weight: k, a number or a schedule. Only 1 gives the Bayesian posterior.
        family: The shape of ε: "normal", "laplace" or a scalar torch distribution, which is standardised.

    The other arguments are those of `MAP`.
    """

    traits = Traits("bbb", "Bayes by Backprop", "density")

    def __init__(
        self,
        model: nn.Module,
        *,
        num_data: float,
        lr: float | Schedule = 1e-3,
        prior: Any = None,
        seed: int | None = None,
        max_grad_norm: float | None = None,
        likelihood: Any = None,
        params: Any = None,
        start: Any = None,
        init_std: float = 0.01,
        kl: str = "auto",
        kl_weight: float | Schedule = 1.0,
        family: str | distributions.Distribution = "normal",
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        fused: bool = True,
    ) -> None:
        init_std = _checks.number("init_std", init_std, above=0)
        self._init_rho = inverse_softplus(torch.tensor(init_std, dtype=torch.float64)).item()
        self._kl = _checks.one_of("kl", kl, ["auto", "sampled", "exact"])
        self.kl_weight = kl_weight
        self._accumulated = 0
        self._trace = Trace(stride=50)
        noise = Family(family)
        try:
            super().__init__(
                model,
                noise,
                num_data=num_data,
                prior=prior,
                seed=seed,
                max_grad_norm=max_grad_norm,
                likelihood=likelihood,
                params=params,
                start=start,
                fused=fused,
                defaults={"lr": lr, **adam_defaults(betas, eps)},
            )
            self._current_kl_weight()
            for slot, bound in self._random():
                self._uses_exact_kl(slot, bound.is_normal, bound.is_flat)
        except BaseException:
            self.release()
            raise

    @torch.no_grad()
    def accumulate(self) -> None:
        """For several draws a step: call it after each `backward()` but the last, then call `step()`.

        It files the gradient with its own ε, clears it, and makes a fresh draw. The step takes the mean.
        """
        if all(slot.parameter.grad is None for slot in self._slots):
            raise StateError("accumulate() found no gradient. Call it after backward().")
        self._peers.before_gradient()
        try:
            batch = self._gather()
            self._apply(batch, self._screen(batch)[1], draws=0)
        except BaseException:
            stand_down(self._slots)
            self._swap.end_passes()
            raise
        self._accumulated += 1
        stand_down(self._slots)
        self._swap.note_step()
        self.zero_grad()

    @torch.no_grad()
    def kl_divergence(self) -> float:
        """KL(q‖p) in nats: exact for a normal prior, otherwise estimated from the current draw."""
        self._swap.read_mean()
        random = self._random()
        return sum(totals([slot for slot, _ in random], [self._kl_of(*pair) for pair in random]))

    def objective(self, nll: Any) -> Objective:
        """What is being minimised, given the batch's mean NLL: the data term, and k·KL/N."""
        data, kl = (
            _checks.number("nll", nll),
            self._current_kl_weight() * self.kl_divergence() / self._num_data,
        )
        return Objective(data, kl, data + kl)

    def _admit(self, slots: list[Slot]) -> None:
        random = [slot for slot in slots if not self._is_point(slot)]
        for slot in random:
            slot.buffer("mean")
            slot.buffer("rho", self._init_rho)
            if slot.name in self._start.rho:
                rho = slot.take(self._start.rho[slot.name])
                slot.state["rho"].copy_(rho.nan_to_num(neginf=self._init_rho))
        self._swap.add(random)

    def _is_point(self, slot: Slot) -> bool:
        own = self.likelihood.parameters() if isinstance(self.likelihood, nn.Module) else ()
        return (
            super()._is_point(slot)
            or slot.name.startswith(LIKELIHOOD)
            or any(p is slot.parameter for p in own)
        )

    def _random(self) -> list[tuple[Slot, BoundPrior]]:
        return [
            (slot, prior)
            for slot, prior in zip(self._slots, self._priors, strict=True)
            if "rho" in slot.state
        ]

    def _kl_of(self, slot: Slot, prior: BoundPrior) -> float:
        """Of a sharded tensor, this rank's share."""
        mean, rho = slot.state["mean"], slot.state["rho"]
        if prior.is_normal:
            expected = prior.log_prob(mean) - 0.5 * (prior.precision() * softplus(rho) ** 2).sum()
        else:
            update = self._swap.draw_update(slot, torch.empty_like(mean))
            run([update], fused=self._fused)
            expected = prior.log_prob(update.weights)
        return -float(log_softplus(rho).sum() + expected) - rho.numel() * self._swap.family.entropy()

    @torch.no_grad()
    def _evidence(self) -> dict[str, Any]:
        tensors = self._trace.stationarity()
        for slot, prior in self._random():
            state = slot.state
            # Staying at a prior that is centred on trained weights is no collapse.
            can_collapse = not prior.is_flat and "prior_center" not in state
            if can_collapse and state.get("had_gradient") and slot.parameter.ndim > 1:
                signal = state["mean"].abs() / softplus(state["rho"])
                tensors.setdefault(slot.label, {}).update(
                    strongest_signal=float(slot.whole(signal).max()),
                    kl_a_weight=slot.total(self._kl_of(slot, prior)) / slot.size,
                )
        return {"tensors": tensors}

    def _current_kl_weight(self) -> float:
        weight = self.kl_weight(self._steps) if callable(self.kl_weight) else self.kl_weight
        return _checks.number("kl_weight", weight, at_least=0)

    def _uses_exact_kl(self, slot: Slot, normal: bool, flat: bool) -> bool:
        if self._kl == "exact" and not (normal or flat):
            prior = describe(self.param_groups[slot.group]["prior"])
            raise InputError(
                f'kl="exact" needs a Normal prior, but {slot.label!r} has {prior}. Use kl="sampled".'
            )
        return normal and self._kl != "sampled"

    def _gather(self) -> list[Work]:
        if self._accumulated and hasattr(self, "grad_scale"):
            self._drop_sums()
            raise StateError(
                "accumulate() cannot be used with a GradScaler, whose scale it does not see. Take one draw "
                "a step, or use bfloat16 autocast, which needs no scaler."
            )
        return super()._gather()

    def _screen(self, batch: list[Work]) -> tuple[list[float], float]:
        try:
            return super()._screen(batch)
        except BaseException:
            self._drop_sums()
            raise

    def _idle(self) -> None:
        if self._accumulated:
            raise StateError(
                "step() found no gradient after accumulate(). Call accumulate() after each backward() but "
                "the last."
            )

    def _skip(self) -> None:
        # The same draw would overflow again.
        self._drop_sums()
        self._swap.move_on()

    def _update(self, batch: list[Work], norms: list[float], clip: float) -> None:
        if self._trace.is_due(self._steps) and self._takes_readings:
            self._take_reading(batch)
        self._apply(batch, clip, draws=self._accumulated + 1)
        self._drop_sums()
        if self._steps % _STEPS_BETWEEN_SCALE_FITS == 0:
            self._fit_scales()

    def _take_reading(self, batch: list[Work]) -> None:
        # A fit settles at the mean of weights that swing within each epoch.
        weight = 1.0 if isinstance(self.kl_weight, GeometricKL) else self._current_kl_weight()
        if weight >= _LEAST_KL_WEIGHT_READ:
            random = [work for work in batch if "rho" in work.slot.state]
            self._trace.record(random, self._num_data / weight, origin="mean")

    def _fit_scales(self) -> None:
        learned = self._learned_scales()
        means = [scales.slot.state["mean"] for scales in learned]
        if self._steps < _STEPS_BEFORE_SCALE_FITS:
            for scales, squares in zip(learned, squares_of(learned, means), strict=True):
                scales.keep_broad(squares)
            return
        stds = (softplus(scales.slot.state["rho"]) for scales in learned)
        for scales, squares in zip(learned, squares_of(learned, means, stds), strict=True):
            scales.fit(squares)

    def _prepare_leaps(self, steps: int, leap: int) -> None:
        # The loop works on the parameters' addresses.
        self._swap.stay_in_place()
        # Only the later half of the trace is read.
        self._trace.stride = max(self._trace.stride, steps // (2 * READINGS))

    def _try_leap(self, loop: Loop, most: int) -> int:
        self._swap.hold_draw()
        if not (count := min(most, -self._steps % self._trace.stride)):
            return 0
        batch, ahead, weight = self._gather_ahead(count), np.arange(count), self.kl_weight
        weights = self._scheduled("kl_weight", weight, count) if callable(weight) else weight
        prior_scale: Any = weights / self._num_data
        queue = [
            self._variational_update(work, prior_scale, 1.0, 1, ahead)
            if "rho" in work.slot.state
            else adam_update(work, work.group, prior_scale, 1.0, ahead)
            for work in batch
        ]
        steps = loop.run(self._steps, count, queue, LARGEST_GRADIENT).steps
        self._swap.tick += max(steps - 1, 0)
        if multiples(_STEPS_BETWEEN_SCALE_FITS, self._steps - 1, steps):
            self._fit_scales()
        return self._land(batch, steps)

    def _publish(self, batch: list[Work]) -> None:
        if len(self._slots) > len(self._swap.slots):
            super()._publish([work for work in batch if "rho" not in work.slot.state])
        self._swap.note_step()

    def _apply(self, batch: list[Work], clip: float, *, draws: int) -> None:
        """With `draws` = 0 the gradients are only added to the sums."""
        prior_scale = self._current_kl_weight() / self._num_data
        kept = self._swap.slots if self._swap.keeps_draw else []
        frozen = [slot for slot in kept if not slot.parameter.requires_grad]
        stand_in(frozen)
        queue: list[Any] = [self._swap.draw_update(slot, slot.weights(), 1) for slot in frozen]
        for work in batch:
            if "rho" in work.slot.state:
                queue.append(self._variational_update(work, prior_scale, clip, draws))
            elif draws == 1:
                queue.append(adam_update(work, work.group, prior_scale, clip))
            else:
                total = work.slot.buffer("mean_sum")
                if work.gradient is not None:
                    total.add_(work.gradient, alpha=clip)
                if draws:
                    queue.append(
                        adam_update(
                            work._replace(gradient=total / draws), work.group, clip * prior_scale, 1.0
                        )
                    )
        run(queue, fused=self._fused)
        self._count(batch, clip)

    def _variational_update(
        self, work: Work, prior_scale: float, clip: float, draws: int, ahead: Ahead = 0
    ) -> _updates.Variational:
        slot, kind, swap = work.slot, work.prior.kind, self._swap
        return _updates.Variational(
            weights=work.weights,
            gradient=work.gradient,
            mean=slot.state["mean"],
            rho=slot.state["rho"],
            mean_first=slot.buffer("first"),
            mean_second=slot.buffer("second"),
            rho_first=slot.buffer("rho_first"),
            rho_second=slot.buffer("rho_second"),
            mean_sum=None if draws == 1 else slot.buffer("mean_sum"),
            rho_sum=None if draws == 1 else slot.buffer("rho_sum"),
            prior=work.prior,
            prior_scale=prior_scale,
            exact_kl=self._uses_exact_kl(slot, kind == _updates.NORMAL, kind == _updates.FLAT),
            clip=clip,
            draws=draws,
            rates=next_rates(work, work.group, ahead) if draws else _updates.STANDSTILL,
            noise=swap.noise(slot, work.weights, ahead),
            # Otherwise the next pass makes its own draw, from a mean that may be edited until then.
            next_noise=swap.noise(slot, work.weights, ahead + 1) if swap.keeps_draw else _updates.NO_NOISE,
        )

    def _drop_sums(self) -> None:
        if self._accumulated:
            self._accumulated = 0
            for slot in self._slots:
                slot.state.pop("mean_sum", None)
                slot.state.pop("rho_sum", None)

    def _component(self) -> MeanField:
        self._settle()
        random = self._swap.slots
        rho = {slot.name: slot.state["rho"].clone() for slot in random}
        for slot in random:
            if slot.padding is not None:
                slot.padding.put(rho[slot.name], -math.inf)
        return MeanField(
            fixed=copies(
                self._values([slot for slot in self._slots if "rho" not in slot.state]) | self._buffers()
            ),
            mean={slot.name: slot.state["mean"].clone() for slot in random},
            rho=rho,
            family=self._swap.family,
        )

    def _settings(self) -> dict[str, Any]:
        weight, family = self.kl_weight, self._swap.family.source
        shown = describe(weight) if callable(weight) else float(weight)
        return super()._settings() | {"kl_weight": shown, "kl": self._kl, "family": str(family)}

    def _own_state(self) -> dict[str, Any]:
        return super()._own_state() | {"accumulated": self._accumulated, "trace": self._trace.state()}

    def _load_own_state(self, own: dict[str, Any]) -> None:
        super()._load_own_state(own)
        self._accumulated = own["accumulated"]
        self._trace.load(own["trace"])
