"""Lightning: return a dither optimizer from `configure_optimizers`, and add `DitherCallback()`."""

import contextlib
import importlib
import warnings
from typing import Any

import torch

from dither.errors import DitherWarning
from dither.integrations._shared import adopt, clip_inside, missing, put_mean_in_place
from dither.integrations._trainers import LIGHTNING

__all__ = ["DitherCallback"]


def _callback_classes() -> list[Any]:
    """Lightning comes under two names, and the Trainer of each takes only its own kind of callback."""
    classes = []
    for package in "lightning.pytorch", "pytorch_lightning":
        with contextlib.suppress(ModuleNotFoundError):
            classes.append(importlib.import_module(package).Callback)
    if not classes:
        raise missing(LIGHTNING)
    return classes


class DitherCallback(*_callback_classes()):  # type: ignore[misc]
    """Keeps the posterior right under Lightning's Trainer.

    - `gradient_clip_val` becomes the optimizer's `max_grad_norm`.
    - The last step of an epoch takes the mean of its batches, however few they are.
    - Training steps see a draw, even with a module left in eval mode, and all else sees the mean.
    - A checkpoint that is loaded to validate, test or predict brings its σ or draws with it.
    - On one device, a run resumed from an epoch's end goes on with the same shuffling and dropout.
    """

    def __init__(self) -> None:
        self._optimizer: Any = None
        self._clip_value: float | None = None
        self._backward_passes = 0
        self._generators: dict[str, torch.Tensor] = {}
        self._drawing = contextlib.ExitStack()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._optimizer, self._backward_passes = adopt(LIGHTNING, trainer), 0
        if trainer.gradient_clip_val:
            clip_inside(self._optimizer, "gradient_clip_val", trainer.gradient_clip_val)
            self._clip_value, trainer.gradient_clip_val = trainer.gradient_clip_val, None
        # Building the optimizer drew from the generator, and the loader is about to.
        self._restore_generators(pl_module)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # A checkpoint from the end of validation resumes with the end of that epoch, and a spare loader.
        self._restore_generators(pl_module)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._generators = {}
        if swap := self._optimizer.method.swap:
            if swap.model.training:
                swap.begin_pass()
                self._drawing.callback(swap.end_passes)
            else:
                self._drawing.enter_context(self._optimizer.sampled())

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        self._backward_passes += 1
        if pl_module.automatic_optimization:
            self._drawing.close()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        passes, self._backward_passes = self._backward_passes, 0
        if 0 < passes < trainer.accumulate_grad_batches:
            parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
            if gradients := [parameter.grad for parameter in parameters if parameter.grad is not None]:
                torch._foreach_mul_(gradients, trainer.accumulate_grad_batches / passes)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_batch: Any) -> None:
        self._drawing.close()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._drawing.close()
        put_mean_in_place(self._optimizer)

    on_test_start = on_predict_start = on_validation_start

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.on_validation_start(trainer, pl_module)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._generators = {}
        if self._clip_value:
            trainer.gradient_clip_val, self._clip_value = self._clip_value, None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_fit_end(trainer, pl_module)
        self.on_train_end(trainer, pl_module)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # With several processes only the first one's would be saved, and all would then draw alike.
        if trainer.world_size == 1:
            checkpoint["dither_generators"] = {
                device_type: _generator_module(device_type).get_rng_state(*_place(device_type, pl_module))
                for device_type in ("cpu", pl_module.device.type)
            }

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            saved = checkpoint.get("dither_generators", {}) if trainer.world_size == 1 else {}
            usable = "cpu", trainer.strategy.root_device.type
            self._generators = {device_type: saved[device_type] for device_type in saved.keys() & usable}
        elif self._optimizer is not None and self._trains_part_of(pl_module):
            for state in checkpoint.get("optimizer_states", []):
                if "dither" in state:
                    self._load(state)

    def _restore_generators(self, pl_module: Any) -> None:
        for device_type, state in self._generators.items():
            _generator_module(device_type).set_rng_state(state.cpu(), *_place(device_type, pl_module))

    def _trains_part_of(self, pl_module: Any) -> bool:
        return any(module is self._optimizer.method.trained.model for module in pl_module.modules())

    def _load(self, state: dict[str, Any]) -> None:
        optimizer = self._optimizer
        if optimizer.traits.is_sampler and not (
            optimizer.method.awaits_a_draw() or state["dither"]["store"]["draws"]
        ):
            warnings.warn(
                f"The loaded checkpoint is from step {state['dither']['steps']}, before the sampler's first "
                "draw, so posterior() keeps the draws of the whole run.",
                DitherWarning,
                stacklevel=2,
            )
        else:
            optimizer.load_state_dict(state)
        optimizer.trainer_watch.both_loaded()

    def __getstate__(self) -> dict[str, Any]:
        # Lightning pickles the callbacks for the processes that it spawns, and each builds its own optimizer.
        return dict(vars(DitherCallback()))


def _generator_module(device_type: str) -> Any:
    return torch if device_type == "cpu" else torch.get_device_module(device_type)


def _place(device_type: str, pl_module: Any) -> tuple[torch.device, ...]:
    return () if device_type == "cpu" else (pl_module.device,)
