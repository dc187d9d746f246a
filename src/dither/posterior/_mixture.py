"""The predictive distribution of a real-valued target: a weighted mixture over the draws."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, distributions

from dither.errors import InputError

_BISECTIONS = 48
_QUADRATURE_NODES = 24
_MOST_COUNTS = 2048


class Mixture:
    """Works in float64 on the CPU. `parts` has the draws on its first axis."""

    def __init__(self, per_draw: Sequence[distributions.Distribution], weights: Tensor) -> None:
        self.parts = _stack(per_draw)
        self.shape = self.parts.batch_shape[1:] + self.parts.event_shape
        self._weights = weights.cpu().double()
        self._discrete = bool(getattr(self.parts.support, "is_discrete", False))

    def average(self, values: Tensor) -> Tensor:
        return torch.tensordot(self._weights, values, dims=1)

    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the mean of the parts' variances, and the variance of their means."""
        means = self.parts.mean
        mean = self.average(means)
        return mean, self.average(self.parts.variance), self.average((means - mean) ** 2)

    def cdf(self, y: Tensor) -> Tensor:
        return self.average(_cdf(self.parts, y))

    def quantile(self, q: float | Tensor) -> Tensor:
        mean, within, between = self.moments()
        std, level = (within + between).sqrt(), torch.as_tensor(q, dtype=torch.float64)
        if not std.isfinite().all():
            raise InputError("Quantiles need a likelihood whose distribution has a finite variance.")
        # Cantelli's inequality brackets the quantile of any distribution.
        low = mean - std * ((1 - level) / level).sqrt() - int(self._discrete)
        high = mean + std * (level / (1 - level)).sqrt() + int(self._discrete)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            reached = self.cdf(middle) >= level
            low, high = torch.where(reached, low, middle), torch.where(reached, middle, high)
        return high.floor() if self._discrete else high

    def crps(self, y: Tensor) -> Tensor:
        if not y.numel():
            return y
        if isinstance(self.parts, distributions.Normal):
            return self._normal_crps(self.parts.loc, self.parts.scale, y)
        if self._discrete and (last := int(max(self.quantile(1 - 1e-6).max(), y.max()))) < _MOST_COUNTS:
            counts = (torch.full_like(y, count) for count in range(last + 1))
            return sum(((self.cdf(k) - (k >= y).double()) ** 2 for k in counts), torch.zeros_like(y))
        return self._pinball_crps(y)

    def _normal_crps(self, means: Tensor, stds: Tensor, y: Tensor) -> Tensor:
        """E|X - y| - E|X - X'|/2, in closed form."""
        spread = torch.zeros_like(y)
        for weight, mean, std in zip(self._weights, means, stds, strict=True):
            spread += weight * self.average(_mean_absolute(means - mean, torch.hypot(stds, std)))
        return self.average(_mean_absolute(means - y, stds)) - spread / 2

    def _pinball_crps(self, y: Tensor) -> Tensor:
        """Twice the pinball loss, integrated over levels on each side of its kink."""
        kink, total = self.cdf(y).clamp(1e-9, 1 - 1e-9), torch.zeros_like(y)
        for node, weight in zip(*np.polynomial.legendre.leggauss(_QUADRATURE_NODES), strict=True):
            # The sine crowds the nodes towards the tails, where the quantile is steepest.
            angle = math.pi / 2 * float(node)
            along, step = (1 + math.sin(angle)) / 2, math.pi / 2 * math.cos(angle) * float(weight)
            for start, width in ((0.0, kink), (kink, 1 - kink)):
                level = start + width * along
                error = y - self.quantile(level)
                total += step * width * torch.maximum(level * error, (level - 1) * error)
        return total


def _mean_absolute(mean: Tensor, std: Tensor) -> Tensor:
    z = mean / std
    return std * math.sqrt(2 / math.pi) * torch.exp(-(z**2) / 2) + mean * torch.erf(z / math.sqrt(2))


def _stack(per_draw: Sequence[distributions.Distribution]) -> distributions.Distribution:
    first = per_draw[0]
    # Of alternatives such as probs and logits, only the one given is in the instance's dict.
    names = [name for name in first.arg_constraints if name in vars(first)] or list(first.arg_constraints)
    try:
        arguments = {
            name: torch.stack([getattr(part, name) for part in per_draw]).cpu().double() for name in names
        }
        return type(first)(**arguments, validate_args=False)  # type: ignore[arg-type]
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"Predictions cannot mix draws of a {type(first).__name__}. Have distribution() return a basic "
            "one from torch.distributions, such as Normal, Laplace, Gamma or Poisson."
        ) from error


def _cdf(parts: distributions.Distribution, y: Tensor) -> Tensor:
    from scipy import special

    if isinstance(parts, distributions.StudentT):
        return torch.as_tensor(special.stdtr(parts.df.numpy(), ((y - parts.loc) / parts.scale).numpy()))
    terms = y.floor().clamp(min=0) + 1
    if isinstance(parts, distributions.NegativeBinomial):
        failure = torch.sigmoid(-parts.logits).numpy()
        return torch.as_tensor(special.betainc(parts.total_count.numpy(), terms.numpy(), failure)) * (y >= 0)
    if isinstance(parts, distributions.Poisson):
        return torch.special.gammaincc(terms, parts.rate) * (y >= 0)
    try:
        # Below the support the formulas give NaN, or the mirror image of the cdf.
        below = y < getattr(parts.support, "lower_bound", -math.inf)
        return torch.where(below, 0.0, parts.cdf(y).nan_to_num(0.0).clamp(0, 1))
    except NotImplementedError:
        raise InputError(f"Quantiles need a cdf, and {type(parts).__name__} has none.") from None
