"""What the optimizers share: the checks before a step, its bookkeeping, and the posterior."""

import copy
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dither import _checks
from dither._distributed import inner_module
from dither._kernels import derive_key
from dither._model import MODEL, Network, Values
from dither._optim._blocks import Loop
from dither._optim._callers import StackWatch
from dither._optim._gradient_checks import OutsideClipping, Work, gradient_norms, unscaled
from dither._optim._groups import Schedule
from dither._optim._parameter_state import Slot, publish, stand_down
from dither._optim._replicas import Peers, whole_component, whole_modules
from dither._optim._resuming import ResumableOptimizer
from dither._optim._step_hooks import instrumented_on_demand
from dither._posterior import Draws, MeanField, Posterior, WeightDistribution, wrapped
from dither.errors import InputError


class PosteriorOptimizer(ResumableOptimizer):
    """A method supplies `_update` and `_component`. docs/optimizers.md describes the shared keywords."""

    # GradScaler then calls step() even when it overflowed, and leaves the unscaling to us.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        model: nn.Module,
        *,
        num_data: float,
        prior: Any,
        seed: int | None,
        max_grad_norm: float | None,
        likelihood: Any,
        params: Any,
        start: Any,
        fused: bool,
        defaults: dict[str, Any],
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(
                f"{type(self).__name__} takes the module itself, not its parameters: got a "
                f"{type(model).__name__}. To train only some of them, add params=."
            )
        self._fused = fused
        self.num_data = num_data
        self.max_grad_norm = (
            None if max_grad_norm is None else _checks.number("max_grad_norm", max_grad_norm, above=0)
        )
        self._key = derive_key(fresh_seed() if seed is None else _checks.count("seed", seed, at_least=0))
        self._screened = self._clipped = 0
        self._recent_norm = self._last_norm = 0.0
        self._outside_clipping, self._stack = OutsideClipping(), StackWatch()
        super().__init__(
            inner_module(model),
            prior=prior,
            likelihood=likelihood,
            params=params,
            start=start,
            defaults=defaults,
        )
        if self._sharding is not None:
            self._key = self._sharding.ranks.sent_by(0, self._key)
        self._peers = Peers(self)

    @property
    def num_data(self) -> float:
        """N: how many terms the loss's mean would run over on the whole data set. It can be changed."""
        return self._num_data

    @num_data.setter
    def num_data(self, value: float) -> None:
        self._num_data = _checks.number("num_data", value, at_least=1)

    @property
    def steps(self) -> int:
        """The number of steps taken."""
        return self._steps

    @property
    def clipped_fraction(self) -> float:
        """The share of gradients that `max_grad_norm` has shortened."""
        return self._clipped / max(self._screened, 1)

    @instrumented_on_demand
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies the prior, the noise and the update, given the gradient of the batch's mean NLL."""
        try:
            self._stack.before_step(self)
            loss = None
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            with torch.no_grad():
                self._use_gradient()
        except BaseException:
            # GradScaler removes these only if step() returns, and multiplies the next scale by a leftover.
            if vars(self).pop("found_inf", None) is not None:
                vars(self).pop("grad_scale", None)
            raise
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch, whose own version spends longer on its profiler hooks than on the work."""
        if not set_to_none:
            super().zero_grad(set_to_none)
            return
        for slot in self._slots:
            slot.parameter.grad = None

    def posterior(self, likelihood: Any = None) -> Posterior:
        """A snapshot of the posterior so far. `predict` needs a likelihood, given here or at the start.

        Under FSDP2 every rank must call it, and each gets the whole posterior.
        """
        self._stack.check_posterior()
        self._reshard()
        likelihood = self._trained_likelihood(likelihood)
        with torch.no_grad():
            model, component = self._model, self._component()
            record: dict[str, Any] = {
                "settings": self._settings(),
                "evidence": [self._evidence() | self._of_the_loop()],
            }
            record["traits"] = self.traits._asdict()
            if self._sharding is not None:
                component = whole_component(component, self._slots, self._kept_draw)
                model, likelihood = whole_modules(self._sharding, model, likelihood)
                record = self._sharding.ranks.sent_by(0, record)
        kept = {slot.name: slot.kept for slot in self._slots if slot.kept is not None}
        network = Network(model, {slot.name for slot in self._slots})
        chain = self._with_statistics(network, wrapped(component, kept))
        return Posterior(network, copy.deepcopy(likelihood), [chain], record)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Into an optimizer built with the same arguments. Load the model's state as well."""
        super().load_state_dict(state_dict)
        self._stack.state_loaded()

    def __getstate__(self) -> dict[str, Any]:
        # An LR scheduler puts a wrapper of step() on the instance.
        return {name: value for name, value in vars(self).items() if name not in ("step", "_peers")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_slots" in state:  # load_state_dict comes here too
            self._peers = Peers(self)

    @property
    def _takes_readings(self) -> bool:
        """`diagnose` follows a few weights of each tensor. Only rank 0's shard is sure to have any."""
        return self._sharding is None or self._sharding.ranks.own == 0

    def _update(self, batch: list[Work], norms: list[float], clip: float) -> None:
        raise NotImplementedError

    def _component(self) -> Draws | MeanField:
        raise NotImplementedError

    def _with_statistics(self, network: Network, component: WeightDistribution) -> WeightDistribution:
        """For a method whose running BatchNorm statistics fit none of its draws."""
        return component

    def _evidence(self) -> dict[str, Any]:
        """What `diagnose` should know of the run, as plain data."""
        return {}

    def _of_the_loop(self) -> dict[str, float]:
        """What the gradients tell of the loop that made them."""
        outside = self._outside_clipping.steps / max(self._screened, 1)
        return {"gradient_norm": self._recent_norm, "clipped_outside": outside}

    def _kept_draw(self, values: Values) -> Values:
        """A draw gathered from the shards, stored as the method stores its own."""
        return values

    def _settle(self) -> None:
        """Has the module hold the weights that the state describes, and not a passing draw."""

    def _noise_position(self) -> tuple[int, ...]:
        """Replicas with the same one get the same noise."""
        return (self._key,)

    def _hidden_draw(self) -> tuple[int, ...]:
        """Names the draw that the gradient was taken at, if the parameters may no longer show it."""
        return ()

    def _prepare_shared_draw(self) -> bool:
        """Before a forward pass that all replicas make. Says whether it will see noise."""
        return False

    def _idle(self) -> None:
        """When step() finds no gradient."""

    def _skip(self) -> None:
        """When GradScaler found an overflow."""

    def _use_gradient(self) -> None:
        if getattr(self, "found_inf", None):
            self._skip()
        elif any(slot.parameter.grad is not None for slot in self._slots):
            shared = self._peers.before_gradient()
            try:
                self._step()
            except BaseException:
                stand_down(self._slots)
                raise
            if shared:
                self._peers.after_shared_step()
        else:
            self._peers.check_parameters()
            self._idle()

    def _step(self) -> None:
        batch = self._gather()
        self._update(batch, *self._screen(batch))
        self._finish(batch)

    def _prepare_leaps(self, steps: int, leap: int) -> None:
        """Before a run of at least this many steps is made in a compiled loop, `leap` at a time."""

    @torch.no_grad()
    def _take_steps(self, loop: Loop, most: int) -> None:
        """Takes from 1 to `most` steps in a compiled loop. All groups must share their `lr`."""
        if not self._try_leap(loop, most):
            loop.run(self._steps, 1, [], math.inf)
            self._step()

    def _try_leap(self, loop: Loop, most: int) -> int:
        """How many steps it took: none if the next needs more than the kernels, or must be refused."""
        raise NotImplementedError

    def _gather_ahead(self, steps: int) -> list[Work]:
        """With a scheduled `lr` as an array."""
        batch = self._gather()
        if not self._schedules:
            return batch
        rates = self._scheduled("lr", self._schedules[0], steps)
        return [work._replace(group=work.group | {"lr": rates}) for work in batch]

    def _scheduled(self, name: str, schedule: Schedule, steps: int) -> np.ndarray:
        values = np.array([schedule(step) for step in range(self._steps, self._steps + steps)], np.float64)
        for extreme in (values.min(), values.max()):
            _checks.number(name, extreme, at_least=0)
        return values

    def _land(self, batch: list[Work], steps: int) -> int:
        """Counts the steps of a leap."""
        if steps:
            self._steps, self._screened = self._steps + steps - 1, self._screened + steps - 1
            self._count(batch, 1.0)
            PosteriorOptimizer._finish(self, batch)
        return steps

    def _gather(self) -> list[Work]:
        return self._gather_at({})

    def _gather_at(self, elsewhere: dict[Slot, Tensor]) -> list[Work]:
        """`elsewhere` has the weights at which the gradient was taken, where they are not the slot's."""
        batch = []
        for position, slot in enumerate(self._slots):
            if not (slot.parameter.requires_grad and slot.size):
                continue
            group, (weights, gradient) = self.param_groups[slot.group], slot.read_with_gradient()
            weights = elsewhere.get(slot, weights)
            if not 0 <= group["lr"] < math.inf:
                _checks.number("lr", group["lr"], at_least=0)
            if self._priors[position].source is not group["prior"]:
                self._priors[position] = self._bind(group["prior"], slot, slot.state.get("mean", weights))
            if slot.padding is not None:
                slot.padding.stand_in(weights)
                if gradient is not None:
                    slot.padding.put(gradient, 0.0)  # a tied layer gives the row one
            batch.append(Work(slot, group, weights, gradient, self._priors[position].pull(weights)))
        scale = getattr(self, "grad_scale", None)
        return batch if scale is None else unscaled(batch, scale)

    def _screen(self, batch: list[Work]) -> tuple[list[float], float]:
        """Each tensor's gradient norm, and the factor by which to shorten the step."""
        norms = gradient_norms(batch, self._steps + 1, fused=self._fused)
        norm = math.hypot(*norms)
        pairs = zip(batch, norms, strict=True)
        self._last_norm = math.hypot(*(one for work, one in pairs if work.slot.name.startswith(MODEL)))
        if not self.traits.is_point:
            self._outside_clipping.watch(batch, norm)
        return (
            norms,
            1.0 if self.max_grad_norm is None or norm <= self.max_grad_norm else self.max_grad_norm / norm,
        )

    def _count(self, batch: list[Work], clip: float) -> None:
        self._screened += 1
        self._clipped += clip < 1
        if own := self._last_norm:  # only now, since a refused step must change nothing
            # A geometric mean, which soon forgets the large gradients of the start.
            self._recent_norm, self._last_norm = (self._recent_norm or own) ** 0.95 * own**0.05, 0.0
        for work in batch:
            if work.gradient is not None:
                work.slot.state["had_gradient"] = True

    def _finish(self, batch: list[Work]) -> None:
        self._publish(batch)
        self._steps += 1
        for position, schedule in self._schedules.items():
            self.param_groups[position]["lr"] = float(schedule(self._steps))

    def _publish(self, batch: list[Work]) -> None:
        publish([work.slot for work in batch])

    def _settings(self) -> dict[str, Any]:
        groups = {slot.group for slot in self._slots if slot.name.startswith(MODEL)}
        described = dict.fromkeys(describe(self.param_groups[group]["prior"]) for group in sorted(groups))
        settings = {
            "method": self.traits.name,
            "num_data": self._num_data,
            "prior": ", ".join(described),
            "steps": self._steps,
        }
        if scales := self._learned_scales():
            settings["prior_scales"] = {scale.slot.label: scale.shown() for scale in scales}
        if self.max_grad_norm is not None:
            settings |= {"max_grad_norm": self.max_grad_norm, "clipped_fraction": self.clipped_fraction}
        elif self._clipped:
            # A callback set the threshold, and this optimizer has only loaded the run's state.
            settings["clipped_fraction"] = self.clipped_fraction
        return settings

    def _own_state(self) -> dict[str, Any]:
        return {
            "key": self._key,
            "steps": self._steps,
            "screened": self._screened,
            "clipped": self._clipped,
            "recent_norm": self._recent_norm,
            "num_data": self._num_data,
        }

    def _load_own_state(self, own: dict[str, Any]) -> None:
        self._key, self._steps, self._num_data = own["key"], own["steps"], own["num_data"]
        self._screened, self._clipped = own["screened"], own["clipped"]
        self._recent_norm = own.get("recent_norm", 0.0)


def fresh_seed() -> int:
    """From torch's generator, so that `torch.manual_seed` governs it."""
    return int(torch.randint(2**53, (), device="cpu"))


def describe(setting: Any) -> str:
    """A setting in words, without a memory address, so that it is the same in the next process."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", getattr(setting, "__name__", None) or repr(setting))


def copies(values: Values) -> Values:
    return {name: value.clone() for name, value in values.items()}
