"""HMC's mass: a vector for a diagonal one, or a full matrix when there are few weights."""

import torch
from torch import Tensor

_MOST_FOR_A_MATRIX = 64


class Mass:
    def __init__(self, values: Tensor, prior_precision: Tensor) -> None:
        """A learned prior scale can shrink at any time, so no weight is lighter than its prior makes it."""
        self._dense = values.ndim == 2
        if self._dense:
            self._root = torch.linalg.cholesky(
                values + (prior_precision - values.diagonal()).clamp(min=0).diag()
            )
            self._inverse = torch.cholesky_inverse(self._root)
        else:
            self._root = values.maximum(prior_precision).sqrt()
            self._inverse = self._root**-2

    def momentum(self, noise: Tensor) -> Tensor:
        return self._root @ noise if self._dense else self._root * noise

    def velocity(self, momentum: Tensor) -> Tensor:
        return self._inverse @ momentum if self._dense else self._inverse * momentum


def estimate_mass(positions: Tensor, forces: Tensor, previous: Tensor) -> tuple[Tensor, float]:
    """The mass, and the width of the posterior in its units, from states and the energy's gradient at each.

    For a normal posterior the gradients' covariance is the precision and the positions' is its inverse.
    Their geometric mean is exact even for a chain that has hardly moved.
    """
    diagonal = forces.std(0) / positions.std(0)
    usable = diagonal.isfinite() & (diagonal > 0)
    diagonal = torch.where(usable, diagonal, previous.diagonal() if previous.ndim == 2 else previous)
    root, weights = diagonal.sqrt(), len(diagonal)
    width = float((positions.std(0) * root).sort().values[int(0.9 * weights)])
    if not (
        usable.all() and 1 < weights <= _MOST_FOR_A_MATRIX and len(positions.unique(dim=0)) > 2 * weights + 5
    ):
        return diagonal, max(width, 1.0)
    spread = _power(torch.cov((positions * root).T), 0.5)
    inverse = torch.linalg.inv(spread)
    dense = inverse @ _power(spread @ torch.cov((forces / root).T) @ spread, 0.5) @ inverse
    width = float(torch.linalg.eigvalsh(spread @ dense @ spread).mean().sqrt())
    return root[:, None] * _power(dense, 1.0) * root, max(width, 1.0)


def _power(matrix: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh((matrix + matrix.T) / 2)
    return vectors * values.clamp(min=1e-9 * float(values.max())) ** exponent @ vectors.T
