"""Checks of arguments and data, with errors that name the value."""

import difflib
import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dither.errors import InputError

_NUMBERS = (numbers.Real, np.bool_)


def number(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, got {value!r}.")
    result = float(value)
    for broken, rule, bound in (
        (above is not None and result <= above, "above", above),
        (at_least is not None and result < at_least, "at least", at_least),
        (below is not None and result >= below, "below", below),
        (at_most is not None and result > at_most, "at most", at_most),
    ):
        if broken:
            raise InputError(f"{name} must be {rule} {bound:g}, got {value!r}.")
    return result


def count(name: str, value: Any, *, at_least: int = 1) -> int:
    if number(name, value, at_least=at_least) % 1:
        raise InputError(f"{name} must be a whole number, got {value!r}.")
    return int(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(repr(choice) for choice in choices)
        raise InputError(f"{name} must be one of {listed}, got {value!r}.{suggestion(value, choices)}")
    return value


def suggestion(value: Any, choices: Collection[str]) -> str:
    nearest = difflib.get_close_matches(str(value).lower(), choices, n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        # A copy, since torch takes neither read-only arrays nor negative strides.
        array = np.array(value, order="C")
        if array.dtype == object and array.size and all(isinstance(v, _NUMBERS) for v in array.flat):
            # What a table with both boolean and float columns turns into.
            array = array.astype(float)
        return torch.from_numpy(array)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} must be a tensor or an array of numbers, got a {type(value).__name__}: {error}"
        ) from error


def finite(name: str, values: Tensor) -> Tensor:
    # The sum is a cheap first look that needs no mask the size of the data.
    whole = torch.func.debug_unwrap(values)  # under vmap, `values` has no one sum
    if not values.is_floating_point() or math.isfinite(whole.detach().sum()):
        return values
    bad = torch.atleast_1d(~whole.isfinite())
    if bad.any():
        where = tuple(bad.nonzero()[0].tolist())
        kind = "NaN" if torch.atleast_1d(whole)[where].isnan() else "an infinite value"
        raise InputError(
            f"{name} has {kind} in row {where[0]} ({int(bad.sum())} of {bad.numel()} values are not "
            "finite). Drop or fill those rows."
        )
    return values


def matched(y: Any, shape: tuple[int, ...], against: str = "the outputs") -> Tensor:
    """`y` in the given shape. One axis of length 1 may come or go; nothing is ever broadcast."""
    y = tensor("y", y)
    have, want = tuple(y.shape), tuple(shape)
    if want == have:
        return y
    if spare_axis(have, want) is not None:
        return y.reshape(want)
    raise InputError(f"y has shape {have}, but {against} call for shape {want}.")


def spare_axis(one: Sequence[int], other: Sequence[int]) -> int | None:
    """Where one shape has an axis of length 1 that the other lacks, if that is all their difference."""
    short, long = sorted((tuple(one), tuple(other)), key=len)
    places = range(len(short), 0, -1) if short else [0]
    return next((at for at in places if long == (*short[:at], 1, *short[at:])), None)


def labels(y: Tensor, classes: int, *, padding: int | None = None) -> Tensor:
    """`y` as class indices."""
    if y.is_floating_point():
        fractional = finite("y", y) != y.round()
        if fractional.any():
            raise InputError(f"Labels must be whole numbers, got {y[fractional][0].item():g}.")
    y = y.long()
    real = y if padding is None else y[y != padding]
    if real.numel():
        low, high = (int(bound) for bound in torch.aminmax(real))
        if low < 0 or high >= classes:
            raise InputError(
                f"Label {low if low < 0 else high} is out of range: there are {classes} classes, so "
                f"labels run from 0 to {classes - 1}."
            )
    return y
