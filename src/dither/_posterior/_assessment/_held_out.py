"""Scores a posterior on held-out rows, to tell what pruning costs."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dither import _checks, metrics
from dither._model import Arguments, Batch, as_data, for_model
from dither._posterior._parts import HowMany, Parts
from dither._prediction import Classification, Regression

if TYPE_CHECKING:
    from dither._posterior._posterior import Posterior

_BATCH_SIZE = 1024


def read(parts: Parts, validation: Any) -> list[Batch]:
    """All the rows, in as few batches as their shapes allow, the largest first. Every trial needs them."""
    with torch.random.fork_rng(devices=[]):  # a loader draws a seed, and may shuffle
        source = as_data(validation, "validation", parts.likelihood).labelled(_BATCH_SIZE)
        source = for_model(source, parts.network.module)
        whole = source.in_memory()
        batches = [whole] if whole else list(source.batches(_BATCH_SIZE))
    alike: dict[Any, list[Batch]] = {}
    for index, (x, y) in enumerate(batches):
        alike.setdefault(_form(x, y) or index, []).append((x, y))
    return sorted(map(_joined, alike.values()), key=lambda batch: -batch[0].rows)


def scores(posterior: "Posterior", rows: list[Batch], draws: HowMany, seed: int) -> dict[str, float]:
    """The NLL of a row, and the error: its rate, the RMSE, or NaN if there is no point prediction."""
    nll, total, errors = 0.0, sum(x.rows for x, _ in rows), []
    for x, y in rows:
        outputs = posterior._runner.outputs(x, draws, seed, _BATCH_SIZE)
        # Pruning can leave a model dividing by a norm of zero. A logit of -inf only rules out a class.
        if not (outputs < math.inf).all():
            return {"nll": math.nan, "error": math.nan}
        prediction = posterior._runner.predict(outputs, draws)
        nll += metrics.nll(prediction, y) * (x.rows / total)
        errors.append(_errors(prediction, y))
    error = float(torch.cat(errors).mean())
    return {"nll": nll, "error": math.sqrt(error) if isinstance(prediction, Regression) else error}


def _errors(prediction: Any, y: Tensor) -> Tensor:
    """For each target: whether its label is wrong, or its squared error."""
    if isinstance(prediction, Classification):
        probs, labels = metrics._classes(prediction, y)
        return (probs.argmax(1) != labels).double()
    if isinstance(prediction, Regression):
        mean = prediction.mean.cpu().double()
        return (mean - _checks.matched(y, mean.shape).cpu()).square().flatten()
    return torch.tensor([math.nan])


def _form(x: Arguments, y: Tensor) -> tuple[Any, ...] | None:
    """What batches must have in common to be joined. None if an argument is not one tensor of rows."""
    values = *x.positional, *x.named.values(), y
    if x.time_first or not all(
        isinstance(value, Tensor) and value.shape[:1] == (x.rows,) for value in values
    ):
        return None
    return *x.named, *((value.shape[1:], value.dtype) for value in values)


def _joined(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    return Arguments.join([x for x, _ in batches]), torch.cat([y for _, y in batches])
