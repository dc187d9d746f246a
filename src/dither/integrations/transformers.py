"""Hugging Face's Trainer: pass `optimizers=(optimizer, None)` and `callbacks=[DitherCallback()]`."""

import functools
from pathlib import Path
from typing import Any

import torch

from dither.errors import StateError
from dither.integrations._loss_scale import watch_loss_scale
from dither.integrations._shared import adopt, clip_inside, missing, put_mean_in_place
from dither.integrations._trainers import TRANSFORMERS, calling_trainers, is_linear_decay

try:
    from transformers import TrainerCallback, TrainingArguments
except ModuleNotFoundError as error:
    raise missing(TRANSFORMERS) from error

__all__ = ["DitherCallback"]

# Kept on the arguments, where the next run finds it even if this one ends in an exception.
_SET_ASIDE = "_dither_max_grad_norm"


class DitherCallback(TrainerCallback):
    """Keeps the posterior right under transformers' Trainer.

    - The default clipping at 1.0 is turned off. Any other `max_grad_norm` becomes the optimizer's.
    - A sampler's rate stays level after the warm-up, where the default would take it to zero. A schedule
      given to the optimizer as `lr=` takes the place of the Trainer's.
    - A step's gradient is the mean over its batches, even if the model ignores `num_items_in_batch`.
    - `load_best_model_at_end` also loads that checkpoint's σ or draws, and passes over burn-in.
    - It warns if `num_data` counts rows where the loss is a mean over labels, or the loss is a squared error.
    """

    def __init__(self) -> None:
        self._optimizer: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_others: Any) -> None:
        trainer = _calling_trainer(state)
        self._optimizer = optimizer = adopt(TRANSFORMERS, trainer)
        threshold = vars(args).get(_SET_ASIDE, args.max_grad_norm)
        if threshold and threshold != TrainingArguments.max_grad_norm:
            clip_inside(optimizer, "max_grad_norm", threshold)
        vars(args).update({_SET_ASIDE: threshold, "max_grad_norm": 0.0})
        factors = getattr(trainer.lr_scheduler, "lr_lambdas", [])
        if optimizer.traits.is_sampler:
            factors[:] = [functools.partial(_level, one) if is_linear_decay(one) else one for one in factors]
        watch_loss_scale(trainer, optimizer)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_others: Any) -> None:
        optimizer = self._optimizer
        optimizer.method.stepper.follow_schedules()
        if args.load_best_model_at_end and optimizer.method.awaits_a_draw():
            # Burn-in passes the mode, which often scores best, but its checkpoints have no posterior.
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None

    def on_train_end(self, args: Any, state: Any, control: Any, **_others: Any) -> None:
        args.max_grad_norm = vars(args).pop(_SET_ASIDE)
        self._optimizer.trainer_watch.has_callback = False
        put_mean_in_place(self._optimizer)
        if args.load_best_model_at_end and state.best_model_checkpoint and not args.save_only_model:
            # The first process may still be writing the file.
            _calling_trainer(state).accelerator.wait_for_everyone()
            path = Path(state.best_model_checkpoint, "optimizer.pt")
            self._optimizer.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
            self._optimizer.trainer_watch.both_loaded()


def _calling_trainer(state: Any) -> Any:
    """A callback is given the Trainer's parts, but not the Trainer."""
    for _, trainer in calling_trainers():
        if trainer.state is state:
            return trainer
    raise StateError("DitherCallback works only when it is called by a transformers.Trainer.")


def _level(linear_decay: Any, step: int) -> float:
    return linear_decay(min(step, linear_decay.keywords["num_warmup_steps"]))
