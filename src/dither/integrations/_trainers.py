"""Notices that Lightning or transformers' Trainer drives an optimizer, and refuses what would spoil the run.

Neither tells an optimizer about its settings, so the trainer is looked for among the callers, once a run.
The callbacks in `dither.integrations` put those settings right before that.
"""

import inspect
import math
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import Tensor, nn

from dither._model import Hook, PlainCopies
from dither.errors import InputError, StateError

LIGHTNING, TRANSFORMERS = "lightning", "transformers"
_TRAINERS = {
    "lightning.pytorch.trainer.trainer": LIGHTNING,
    "pytorch_lightning.trainer.trainer": LIGHTNING,
    "transformers.trainer": TRANSFORMERS,
}
# Losing this share of the gradient widens the posterior by half as much.
_NEGLIGIBLE_SHORTFALL = 0.01
_CLIPS = "clips the gradient outside the optimizer, which weakens the data against the prior and the noise"


class TrainerWatch:
    def __init__(self) -> None:
        self.has_callback = False
        self._looked = False
        self._library: str | None = None
        # 1 after weights were loaded without the optimizer's state, and -1 after the state without weights.
        self._unmatched = 0

    def before_step(self, optimizer: Any) -> None:
        self._unmatched = 0
        if self._looked:
            return
        for library, trainer in calling_trainers():
            if any(one is optimizer for one in optimizers_of(library, trainer)):
                self._check(library, trainer, optimizer)
        self._looked = True

    def state_loaded(self) -> None:
        self._looked = False
        self._unmatched = max(self._unmatched - 1, -1)

    def both_loaded(self) -> None:
        self._unmatched = 0

    def check_posterior(self) -> None:
        if self._unmatched > 0:
            raise StateError(
                "Weights were loaded into the model without the optimizer's state, as loading the best "
                "checkpoint does, so the posterior would mix two steps. Load that checkpoint's optimizer "
                f"state with optimizer.load_state_dict. {_add_callback(self._library)} It does so for every "
                "checkpoint that holds more than weights."
            )

    def follow_loads(self, library: str, optimizer: Any) -> None:
        """A point estimate is all in the weights, so it cannot be mixed."""
        if self._library is None and not optimizer.traits.is_point:
            self._library, model = library, optimizer.method.trained.model
            handle = model.register_load_state_dict_pre_hook(Hook(self._weights_loaded))
            PlainCopies.install(model, self._before_copy, [handle])
            weakref.finalize(optimizer, _unhook, weakref.ref(model), self._before_copy).atexit = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(TrainerWatch())

    def _weights_loaded(self, model: nn.Module, loaded: dict[str, Any], prefix: str, *_others: Any) -> None:
        pairs = ((loaded.get(name), current) for name, current in model.named_parameters(prefix.rstrip(".")))
        changed = any(new is not None and not current.equal(new.to(current)) for new, current in pairs)
        if changed or self._unmatched < 0:
            self._unmatched = min(self._unmatched + 1, 1)

    def _before_copy(self) -> None:
        pass

    def _check(self, library: str, trainer: Any, optimizer: Any) -> None:
        check_supported(library, trainer, optimizer)
        if not (self.has_callback or _in_a_trial()):
            find = _lightning_hazards if library == LIGHTNING else _transformers_hazards
            if hazards := find(trainer, optimizer):
                listed = "".join(f"\n- {hazard}." for hazard in hazards)
                raise InputError(
                    f"These settings of the Trainer would give a wrong posterior:{listed}\n"
                    f"{_add_callback(library)} It puts them right."
                )
        self.follow_loads(library, optimizer)


def calling_trainers() -> list[tuple[str, Any]]:
    """Each trainer with a method in progress, the innermost first, beside the name of its library."""
    found = {}
    for frame in _callers():
        if frame.f_code.co_varnames[:1] == ("self",):
            caller = frame.f_locals.get("self")
            for kind in type(caller).__mro__:
                if kind.__name__ == "Trainer" and kind.__module__ in _TRAINERS:
                    found[id(caller)] = _TRAINERS[kind.__module__], caller
    return list(found.values())


def optimizers_of(library: str, trainer: Any) -> list[Any]:
    return [_unwrapped(one) for one in (trainer.optimizers if library == LIGHTNING else [trainer.optimizer])]


def check_supported(library: str, trainer: Any, optimizer: Any) -> None:
    """Refuses what the callback cannot put right either."""
    if library == LIGHTNING:
        _check_lightning(trainer, optimizer)
    else:
        _check_transformers(trainer, optimizer)
    model = trainer.lightning_module if library == LIGHTNING else trainer.model
    known = {id(parameter) for parameter in model.parameters()}
    trained: list[tuple[str, Tensor]] = [
        (param.label, param.tensor) for param in optimizer.method.trained.params
    ]
    if outside := [label for label, parameter in trained if id(parameter) not in known]:
        raise InputError(
            f"The optimizer trains {outside[0]!r}, which is not part of the Trainer's model, so checkpoints "
            "would leave it out. Make it part of the model, as in `self.likelihood = Gaussian()`."
        )


def is_linear_decay(factor: Any) -> bool:
    """Whether one of a scheduler's `lr_lambdas` is transformers' default."""
    return "linear_schedule" in getattr(getattr(factor, "func", None), "__name__", "")


def _check_lightning(trainer: Any, optimizer: Any) -> None:
    if not _names(trainer.strategy) & {"SingleDeviceStrategy", "DDPStrategy"} or (
        _names(trainer.strategy) & {"DeepSpeedStrategy", "XLAStrategy", "SingleDeviceXLAStrategy"}
    ):
        raise InputError(
            f"dither supports Lightning on one device or with DDP, got {type(trainer.strategy).__name__}."
        )
    if trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value":
        raise InputError(f'gradient_clip_algorithm="value" {_CLIPS}. Clip by "norm".')
    for callback in trainer.callbacks:
        if (
            _names(callback) & {"StochasticWeightAveraging", "WeightAveraging"}
            and not optimizer.traits.is_point
        ):
            raise InputError(
                f"{type(callback).__name__} replaces the weights with an average that is no part of the "
                "posterior. Leave it out, and use posterior.mean."
            )


def _check_transformers(trainer: Any, optimizer: Any) -> None:
    args = trainer.args
    for used, name in (
        (trainer.is_deepspeed_enabled, "DeepSpeed"),
        (trainer.is_fsdp_enabled, "FSDP"),
        (args.device.type == "xla", "XLA"),
        (args.n_gpu > 1, "DataParallel, which it uses when one process sees several GPUs"),
    ):
        if used:
            raise InputError(
                f"dither supports the Trainer on one device or with DDP under torchrun, not with {name}."
            )
    if trainer.state.global_step and not optimizer.steps and trainer.accelerator.scaler is None:
        raise InputError(
            f"The Trainer resumed at step {trainer.state.global_step} from a checkpoint without the "
            "optimizer's state, which holds the posterior. Leave save_only_model off."
        )
    if args.load_best_model_at_end and args.save_only_model and not optimizer.traits.is_point:
        raise InputError(
            "load_best_model_at_end needs the optimizer's state, which holds the posterior, but "
            "save_only_model leaves that out of the checkpoints."
        )


def _lightning_hazards(trainer: Any, optimizer: Any) -> list[str]:
    hazards = []
    if trainer.gradient_clip_val:
        hazards.append(f"gradient_clip_val={trainer.gradient_clip_val} {_CLIPS}")
    batches, group = trainer.num_training_batches, trainer.accumulate_grad_batches
    if math.isfinite(batches) and -batches % group > _NEGLIGIBLE_SHORTFALL * batches:
        hazards.append(
            f"accumulate_grad_batches={group} divides the loss by {group} even in the last step of an "
            f"epoch, which has only {batches % group} of the {batches} batches"
        )
    return hazards


def _transformers_hazards(trainer: Any, optimizer: Any) -> list[str]:
    args, hazards = trainer.args, []
    if args.max_grad_norm:
        hazards.append(f"max_grad_norm={args.max_grad_norm} {_CLIPS}")
    if optimizer.method.stepper.schedules:
        hazards.append("Its LR scheduler overwrites the schedule that the optimizer was given as lr=")
    elif optimizer.traits.is_sampler and any(
        map(is_linear_decay, getattr(trainer.lr_scheduler, "lr_lambdas", []))
    ):
        hazards.append('lr_scheduler_type="linear" takes the step to zero, which freezes a sampler')
    if args.load_best_model_at_end and not optimizer.traits.is_point:
        hazards.append("load_best_model_at_end loads the best weights, but not their spread or draws")
    counts_items = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
    if counts_items and args.gradient_accumulation_steps * args.world_size > 1:
        hazards.append(
            "It adds up the losses of a step's batches, trusting each to be divided by num_items_in_batch, "
            "which many models accept and ignore"
        )
    return hazards


def _unwrapped(optimizer: Any) -> Any:
    """DeepSpeed adds a wrapper, and accelerate one at each call of train()."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _in_a_trial() -> bool:
    """Lightning's Tuner sets the callbacks aside for its trial steps, and undoes those afterwards."""
    tuners = "lightning.pytorch.tuner.", "pytorch_lightning.tuner."
    return any(frame.f_globals.get("__name__", "").startswith(tuners) for frame in _callers())


def _add_callback(library: str | None) -> str:
    return f"Give the Trainer callbacks=[DitherCallback()], from dither.integrations.{library}."


def _names(instance: Any) -> set[str]:
    return {kind.__name__ for kind in type(instance).__mro__}


def _unhook(reference: "weakref.ref[nn.Module]", owner: Any) -> None:
    if (model := reference()) is not None:
        PlainCopies.uninstall(model, owner)
