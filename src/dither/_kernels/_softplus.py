"""σ = softplus(ρ) and its relatives, accurate for any ρ."""

import torch
from torch import Tensor

# Below this, softplus(ρ) equals exp(ρ) to the last digit of a float64.
_EXPONENTIAL = -40.0


def softplus(rho: Tensor) -> Tensor:
    return rho.clamp(min=0) + torch.log1p(torch.exp(-rho.abs()))


def inverse_softplus(std: Tensor) -> Tensor:
    return std + torch.log(-torch.expm1(-std))


def log_softplus(rho: Tensor) -> Tensor:
    return torch.where(rho < _EXPONENTIAL, rho, softplus(rho).log())


def log_softplus_slope(rho: Tensor) -> Tensor:
    """sigmoid(ρ)/σ, which tends to 1 where both underflow."""
    rho = rho.clamp(min=_EXPONENTIAL)
    return torch.sigmoid(rho) / softplus(rho)
