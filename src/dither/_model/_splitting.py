"""Cuts inputs into batches along their first axis, where that leaves the outputs as they are.

No shape tells whether it does: the axis may be time, or a graph's nodes. So the model is tried on it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from dither import _random
from dither._model._arguments import Arguments, spread_rows, take_rows
from dither.errors import InputError

Model = Callable[[Arguments], Tensor]


def split(x: Arguments, batch_size: int) -> list[Arguments]:
    return [x.take(slice(at, at + batch_size)) for at in range(0, x.rows, batch_size)]


def in_batches(each_draw: Model, first_draw: Model, x: Arguments, batch_size: int | None) -> Tensor | None:
    """The outputs with the draws on a leading axis, or None if `x` has to run whole."""
    if not batch_size or x.rows <= batch_size:
        return None
    try:
        batches = split(x, batch_size)
        outputs = joined([each_draw(batch) for batch in batches], [batch.rows for batch in batches])
    except torch.OutOfMemoryError:
        raise
    except Exception:  # If the cut was not the cause, the whole of x will meet the same error.
        return None
    try:
        return outputs if _rows_stand_alone(first_draw, x, outputs[0], max(batch_size, 2)) else None
    except torch.OutOfMemoryError:
        raise
    except Exception:  # The model minds which rows are together, or it takes only one at a time.
        return outputs if batch_size == 1 else None


def joined(parts: list[Tensor], rows: list[int]) -> Tensor:
    """Each part has the draws on its first axis."""
    if len(parts) == 1:
        return parts[0]
    if not parts:
        raise InputError("x has no rows.")
    if any(part.shape[1:2] != (count,) for part, count in zip(parts, rows, strict=True)):
        raise InputError(
            "The model's outputs do not have one row for each input row, so those of several batches "
            "cannot be joined. Predict each batch on its own."
        )
    if len(shapes := dict.fromkeys(tuple(part.shape[2:]) for part in parts)) > 1:
        raise InputError(
            "A row's outputs have shape {} in one batch and {} in another. Pad all batches to one length, "
            "or predict each on its own.".format(*shapes)
        )
    return torch.cat(parts, 1)


def with_row_axis(outputs: Tensor, rows: int, batch_size: int | None) -> Tensor:
    """A model that ends in squeeze() drops the axis when a batch has one row."""
    return outputs[None] if batch_size and rows == 1 and outputs.shape[:1] != (1,) else outputs


def _rows_stand_alone(model: Model, x: Arguments, outputs: Tensor, size: int) -> bool:
    """Whether rows from all over `x` give the same outputs in other places and beside other neighbours.

    The trial batch has the usual size, so that it meets the same kernels and the same rounding.
    """
    devices = [outputs.device] if outputs.is_cuda else []

    def trial(index: Tensor) -> Tensor:
        with _random.rewinding(devices):
            return model(x.take(index))

    spread = _trial_rows(x.rows, size)
    with _random.rewinding(devices):
        found = model(x.take(spread))
        if _agree(found, take_rows(outputs, spread)):
            return True
        if _agree(found, model(x.take(spread))):
            return False
    # The model draws random numbers. With the same ones, every other row keeps its place and its outputs.
    mixed = torch.where(torch.arange(size) % 2 == 0, spread, (spread + x.rows // 2) % x.rows)
    return _agree(trial(mixed)[::2], found[::2])


def _trial_rows(rows: int, size: int) -> Tensor:
    """Up to half are on either side of a cut, where it shows even in a series that is flat elsewhere."""
    cuts = torch.arange(size, rows, size)
    cuts = cuts[spread_rows(len(cuts), size // 4)]
    return torch.cat([cuts - 1, cuts, spread_rows(rows, size - 2 * len(cuts))]).sort().values


def _agree(found: Tensor, wanted: Tensor) -> bool:
    """Up to rounding: the last digits of a value, or less than half of the digits of the values' spread."""
    if found.shape != wanted.shape or not wanted.is_floating_point():
        return torch.equal(found, wanted)
    # A GPU may multiply in TF32, which has the digits of half precision.
    coarse = wanted.is_cuda and wanted.dtype == torch.float32
    precisions = [torch.float16 if coarse else wanted.dtype]
    if torch.is_autocast_enabled(wanted.device.type):
        precisions.append(torch.get_autocast_dtype(wanted.device.type))
    found, wanted = found.cpu().double(), wanted.cpu().double()
    finite, eps = wanted[wanted.isfinite()], max(torch.finfo(one).eps for one in precisions)
    spread = float((finite - finite.mean()).abs().mean().nan_to_num())
    return torch.allclose(found, wanted, rtol=4 * eps, atol=eps**0.6 * spread, equal_nan=True)
