"""What the callbacks of both libraries do to an optimizer."""

from typing import Any

from dither.errors import InputError
from dither.integrations._trainers import check_supported, optimizers_of


def missing(extra: str) -> ImportError:
    return ImportError(
        f"dither.integrations.{extra} needs the {extra} extra. Install it from dither's folder with "
        f'`pip install ".[{extra}]"`.'
    )


def adopt(library: str, trainer: Any) -> Any:
    """The trainer's dither optimizer, which from now on leaves the trainer's settings to the callback."""
    optimizers = optimizers_of(library, trainer)
    ours = [optimizer for optimizer in optimizers if hasattr(optimizer, "trainer_watch")]
    if len(ours) != 1:
        names = ", ".join(type(optimizer).__name__ for optimizer in optimizers)
        raise InputError(
            f"DitherCallback needs the Trainer to have one dither optimizer, but it has {names}."
        )
    check_supported(library, trainer, ours[0])
    ours[0].trainer_watch.has_callback = True
    return ours[0]


def clip_inside(optimizer: Any, setting: str, threshold: float) -> None:
    if optimizer.max_grad_norm not in (None, threshold):
        raise InputError(
            f"The Trainer has {setting}={threshold}, and the optimizer has "
            f"max_grad_norm={optimizer.max_grad_norm}. Keep one of them."
        )
    optimizer.max_grad_norm = float(threshold)


def put_mean_in_place(optimizer: Any) -> None:
    """For code that reads the parameters without calling a module."""
    if swap := optimizer and optimizer.method.swap:
        swap.end_passes()
        swap.hold_mean()
