"""Which axis of the outputs a likelihood reads."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dither import _checks
from dither.errors import InputError
from dither.likelihoods._base import Likelihood
from dither.likelihoods._last_layer import units_of


class _OverAxis(Likelihood):
    """Reads several outputs for each target, along one axis: `dim`, or else the one that it finds."""

    _holds: str
    _found_dim: int | None = None

    def __init__(self, dim: int | None) -> None:
        super().__init__()
        self.dim = _checked_dim(dim)

    def _axis(self, shape: Sequence[int]) -> int:
        found = self._found_dim if len(shape) > 2 else None
        return _axis_in(shape, self.dim or found or -1)

    def _axis_of(self, outputs: Tensor) -> int:
        """`distribution` may come before any target or prediction. Then only the last layer can tell."""
        if outputs.ndim > 2 and not (self.dim or self._found_dim) and units_of(outputs).axis == 1:
            return 1
        return self._axis(outputs.shape)

    def _target_shape(self, shape: Sequence[int], axis: int) -> tuple[int, ...] | None:
        """None if outputs of this shape cannot be read along this axis."""
        raise NotImplementedError

    def _find_axis(self, outputs: Tensor, targets: Sequence[int] | None = None) -> None:
        """By the targets' shape. If that leaves a choice, by an earlier batch, or else by the last layer."""
        if self.dim is not None or outputs.ndim <= 2:
            return
        shape = tuple(outputs.shape)
        fitting = {dim: wanted for dim in (1, -1) if (wanted := self._target_shape(shape, dim % len(shape)))}
        dims = [dim for dim, wanted in fitting.items() if targets is None or _fits(targets, wanted)]
        if not dims or self._found_dim in dims:  # with none, the check of the shapes will say what is wrong
            return
        if targets is None or len(dims) > 1:
            axis = units_of(outputs).axis
            dims = [dim for dim in dims if dim % len(shape) == axis]
        if not dims:
            name = type(self).__name__
            raise InputError(
                f"Nothing tells which axis of outputs of shape {shape} holds {self._holds}. Pass "
                f"likelihood=dither.likelihoods.{name}(dim=1) for axis 1, as after a convolution, or "
                f"{name}(dim=-1) for the last axis."
            )
        self._found_dim = dims[0]

    def _checked_outputs(self, outputs: Tensor, y: Tensor) -> Tensor:
        outputs = super()._checked_outputs(outputs, y)
        if outputs.ndim > 2:
            self._find_axis(outputs, _checks.tensor("y", y).shape)
        return outputs

    def _arguments(self) -> dict[str, Any]:
        return {} if self.dim is None else {"dim": self.dim}


def _width(outputs: Tensor, from_end: int) -> int:
    return outputs.shape[-from_end] if outputs.ndim > 1 else 1


def _fits(targets: Sequence[int], wanted: tuple[int, ...]) -> bool:
    """But for the number of rows, which says nothing about an axis."""
    shape = (wanted[0], *targets[1:])
    return shape == wanted or _checks.spare_axis(shape, wanted) is not None


def _checked_dim(dim: Any) -> int | None:
    if dim is not None and (isinstance(dim, bool) or not hasattr(dim, "__index__") or dim == 0):
        raise InputError(f"dim must be an axis other than 0, which is that of the rows, got {dim!r}.")
    return None if dim is None else int(dim)


def _axis_in(shape: Sequence[int], dim: int) -> int:
    if abs(dim) >= len(shape):
        raise InputError(f"dim={dim} is no axis of a row, in outputs of shape {tuple(shape)}.")
    return dim % len(shape)
