"""Reads what an agent is given, as lists, arrays or tensors, and refuses what it cannot use."""

import numbers
from collections.abc import Iterator, Set
from decimal import Decimal
from typing import Any

import numpy as np
from torch import Tensor

from dither.errors import InputError

# Contexts may be kept in float32, and the difference of two must fit. A reward's square must fit in float64.
_LARGEST = {"context": 1e37, "reward": 1e100}
_NUMBERS = (numbers.Real, np.bool_, Decimal)


def array(name: str, value: Any) -> np.ndarray:
    """Of booleans, integers or real numbers. It may share its memory with `value`."""
    if np.ma.is_masked(value):
        raise InputError(f"{name} has masked entries. Leave those out, or fill them in.")
    try:
        found = np.asarray(_dense(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be an array of numbers, with rows of one length: {error}") from error
    if found.dtype == object:
        # What a table with both boolean and float columns turns into, or a database's decimals.
        for place, item in np.ndenumerate(found):
            if not isinstance(item, _NUMBERS):
                raise InputError(f"{name} must be made of numbers, got {item!r:.80}{_at(place)}.")
        try:
            found = found.astype(np.float64)
        except (OverflowError, ValueError) as error:
            raise InputError(f"{name} must be made of finite numbers: {error}.") from error
    if found.dtype.kind not in "biuf":
        raise InputError(f"{name} must be made of numbers, got {value!r:.80}.")
    return found


def _dense(value: Any) -> Any:
    """In a form that NumPy reads."""
    if isinstance(value, Tensor):
        value = value.detach().cpu().to_dense()
        return value.double() if value.is_floating_point() else value
    if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
        return [_dense(item) for item in value]
    # SciPy's sparse matrices, which scikit-learn's encoders return.
    return value.toarray() if hasattr(value, "toarray") else value


def _at(place: tuple[int, ...]) -> str:
    return f" at index {', '.join(map(str, place))}" if place else ""


def reals(kind: str, value: Any, name: str | None = None) -> np.ndarray:
    """Contexts or rewards, in float64."""
    values = array(name or kind, value).astype(np.float64, copy=False)
    usable = np.abs(values) <= _LARGEST[kind]
    if not usable.all():
        place = tuple(np.argwhere(~usable)[0].tolist())
        rule = f"within ±{_LARGEST[kind]:g}" if np.isfinite(values[place]) else "finite"
        raise InputError(f"{name or kind} must be {rule}, got {values[place]}{_at(place)}.")
    return values


def contexts(value: Any, num_features: int) -> np.ndarray:
    """One context, or a row for each of several."""
    values = reals("context", value)
    if values.ndim not in (1, 2) or values.shape[-1] != num_features:
        got = f"length {len(values)}" if values.ndim == 1 else f"shape {values.shape}"
        raise InputError(f"A context must have length {num_features}, as num_features says. Got {got}.")
    return values


def actions(name: str, value: Any, num_actions: int) -> np.ndarray:
    values = array(name, value)
    known = (values >= 0) & (values < num_actions) & (values == np.floor(values))
    if not known.all():
        raise InputError(
            f"Unknown action {values[~known][0].item()!r} in {name}: there are {num_actions} actions, "
            f"numbered from 0 to {num_actions - 1}."
        )
    return values.astype(np.int64)


def available(value: Any, num_actions: int) -> np.ndarray:
    """The distinct actions, in order, from a collection of them or a mask."""
    values = array("available", list(value) if isinstance(value, Set | Iterator) else value)
    is_mask = values.dtype == bool
    if values.ndim != 1 or (is_mask and len(values) != num_actions):
        raise InputError(
            f"available must list actions, or have a boolean for each of the {num_actions}. "
            f"Got shape {values.shape}."
        )
    chosen = np.flatnonzero(values) if is_mask else np.unique(actions("available", values, num_actions))
    if not len(chosen):
        raise InputError("available leaves no action to choose.")
    if not is_mask and len(chosen) < len(values) == num_actions and chosen[-1] <= 1:
        raise InputError(
            f"available has a 0 or 1 for each of the {num_actions} actions, so it could be a mask or a list "
            "of actions. Give a mask as booleans, or list each action once."
        )
    return chosen


def interactions(
    context: Any, action: Any, reward: Any, num_features: int, num_actions: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One interaction or a batch, as a batch."""
    taken, rewards = actions("action", action, num_actions), reals("reward", reward)
    if not (taken.size or rewards.size or array("context", context).size):
        context = np.empty((0, num_features))
    rows = np.atleast_2d(contexts(context, num_features))
    for name, values in (("action", taken), ("reward", rewards)):
        if values.size != len(rows) or values.shape[1:] not in ((), (1,)):
            raise InputError(
                f"Each context needs one {name}, but there are {len(rows)} contexts and {name} has shape "
                f"{values.shape}."
            )
    return rows, taken.reshape(-1), rewards.reshape(-1)
