"""The cdf, density and slope of the normal and of Student's t, for many draws and rows at once.

Each takes standard scores of shape (draws, rows), which it may overwrite.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

Curves = tuple[Tensor, Tensor, Tensor]
_TERMS = 22
# Beyond this score the tail may underflow, and its asymptotic series has converged.
_FAR, _FAR_TERMS = 30.0, 12


class NormalCdf:
    def curves(self, z: Tensor) -> Curves:
        density = z.square().mul_(-0.5).sub_(0.5 * math.log(2 * math.pi)).exp_()
        return (z * -math.sqrt(0.5)).erfc_().mul_(0.5), density, z.mul_(density).neg_()

    def rough_quantile(self, level: Tensor) -> Tensor:
        return torch.special.ndtri(level)


class StudentCdf:
    """`df` has one value for each draw. The cdf is good to twelve digits, in the far tail too.

    With w = z/√df, the tail beyond |z| is (1 + w²)^(-df/2) times a smooth function of s = |w|/√(1 + w²).
    That function is replaced by its Chebyshev interpolant, which is many times faster than scipy's stdtr.
    """

    def __init__(self, df: Tensor) -> None:
        from scipy import special

        self._df = df[:, None]
        nu = self._df.numpy()
        peak = special.poch(nu / 2, 0.5) / np.sqrt(nu * math.pi)
        # For a large df all the change is near s = 0. The map u = s(1 + knee)/(s + knee) spreads it out.
        knee = 4 / np.sqrt(nu)
        nodes, to_chebyshev, to_powers = _interpolation()
        u = (nodes + 1) / 2
        s = u * knee / (1 + knee - u)
        z = s * np.sqrt(nu / (1 - s**2))
        near = np.minimum(z, _FAR)
        smooth = special.stdtr(nu, -near) * np.exp(nu / 2 * np.log1p(near**2 / nu))
        series = term = np.ones_like(z)
        for n in range(_FAR_TERMS):
            term = -term * (n + 0.5) / (nu / 2 + 1 + n) * nu / np.maximum(z, _FAR) ** 2
            series = series + term
        smooth = np.where(z > _FAR, peak / np.sqrt(nu) * series / s, smooth)
        self._powers = torch.from_numpy(smooth @ to_chebyshev @ to_powers).T[..., None].contiguous().unbind()
        self._peak, self._knee = torch.from_numpy(peak), torch.from_numpy(knee)

    def curves(self, z: Tensor) -> Curves:
        df, knee = self._df, self._knee
        w = z.mul_(df.rsqrt())
        square = w.square()
        decay = square.log1p().mul_(-df / 2).exp_()
        root = square.add_(1).rsqrt_()
        signed = w.mul_(root)
        # This is 2u - 1.
        x = torch.addcdiv(1 + 2 * knee, -2 * knee * (1 + knee), signed.abs().add_(knee))
        tail = torch.addcmul(self._powers[-2], x, self._powers[-1])
        for coefficient in self._powers[-3::-1]:
            torch.addcmul(coefficient, tail, x, out=tail)
        sign = torch.copysign(x.new_ones(()), signed, out=x)
        cdf = tail.mul_(decay).mul_(sign).neg_().add_(sign.clamp_(min=0))
        density = decay.mul_(root).mul_(self._peak)
        return cdf, density, signed.mul_(root).mul_(density).mul_(-(df + 1) / df.sqrt())

    def rough_quantile(self, level: Tensor) -> Tensor:
        from scipy import special

        return torch.as_tensor(special.stdtrit(1 / float((1 / self._df).mean()), level.numpy()))


@functools.cache
def _interpolation() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The nodes; the matrix from values there to Chebyshev coefficients; and from those to powers."""
    chebyshev = np.polynomial.chebyshev
    nodes = chebyshev.chebpts1(_TERMS)
    to_powers = [np.pad(chebyshev.cheb2poly([0] * n + [1]), (0, _TERMS - 1 - n)) for n in range(_TERMS)]
    return nodes, np.linalg.inv(chebyshev.chebvander(nodes, _TERMS - 1)).T, np.array(to_powers)
