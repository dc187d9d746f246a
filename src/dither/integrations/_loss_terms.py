"""Warns where the Trainer's loss is not the mean NLL of `num_data` terms, which Adam would not notice."""

import warnings
from collections.abc import Sized
from typing import Any

from torch import Tensor

from dither._distributed import inner_module
from dither.errors import DitherWarning

_PADDING = -100


def check_num_data(trainer: Any, optimizer: Any, labels: float, rows: int) -> None:
    """For a loss that is known to be a mean over labels, of which some rows have so many."""
    data = trainer.train_dataset
    if labels > rows and isinstance(data, Sized) and optimizer.num_data == len(data):
        warnings.warn(
            f"num_data is the number of rows, {len(data)}, but the loss is a mean over labels, and the first "
            f"{rows} rows have {labels:.0f}. That widens the posterior. Count the labels (tokens) instead.",
            DitherWarning,
            stacklevel=2,
        )


def check_built_in_loss(trainer: Any, optimizer: Any, labels: Any) -> None:
    """After a forward pass, in which a transformers model chooses its loss. Each is a mean over labels."""
    model = inner_module(trainer.model)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    functions = type(model).forward, trainer.compute_loss
    built_in = all(str(getattr(one, "__module__", "")).startswith("transformers.") for one in functions)
    if not (built_in and trainer.compute_loss_func is None and isinstance(labels, Tensor) and labels.ndim):
        return
    problem = getattr(model.config, "problem_type", None)
    if problem == "regression" and not optimizer.traits.is_point:
        warnings.warn(
            "The model's loss is the mean squared error, which fixes the noise's standard deviation at 0.71 "
            "whatever the data's is, and the posterior's spread with it. Train on the nll() of a "
            "dither.likelihoods.Gaussian instead, in a compute_loss of your own.",
            DitherWarning,
            stacklevel=2,
        )
    elif problem != "single_label_classification":  # whose labels may be a row of probabilities
        check_num_data(trainer, optimizer, int((labels != _PADDING).sum()), len(labels))
