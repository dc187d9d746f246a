"""The predictive distribution of a real-valued target: a weighted mixture over the draws."""

import functools
import math
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, distributions

from dither._prediction._tracking import is_mapped, is_tracked, outside_transforms, plain
from dither._random import DrawingFrom
from dither.errors import InputError

_BISECTIONS, _QUADRATURE_NODES = 48, 24
_MOST_COUNTS = 2048
# A scale that has underflowed to 0 still needs a finite inverse.
NARROWEST = 1e-100


class Mixture:
    """Of any distribution with a cdf. `parts` has the draws on its first axis. Subclasses are quicker."""

    def __init__(self, parts: Any, weights: Tensor) -> None:
        self.parts, self._weights = parts, weights
        # Asked now, since a distribution keeps the alternatives that it works out later.
        self.arguments = arguments_of(parts)
        self.shape = parts.batch_shape[1:] + parts.event_shape
        self._discrete = bool(getattr(parts.support, "is_discrete", False))

    @staticmethod
    def remade(part: Any, arguments: dict[str, Tensor]) -> Any:
        """A distribution of the same kind, with other tensors."""
        return type(part)(**arguments, validate_args=False)

    def like(self, arguments: dict[str, Tensor], weights: Tensor) -> Self:
        return type(self)(self.remade(self.parts, arguments), weights)

    def average(self, values: Tensor) -> Tensor:
        return torch.tensordot(self._weights, values, dims=1)

    @functools.cached_property
    def of_each_draw(self) -> tuple[Tensor, Tensor]:
        """The means and the variances."""
        return self.parts.mean, self.parts.variance

    @functools.cached_property
    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the mean of the parts' variances, and the variance of their means."""
        means, variances = self.of_each_draw
        mean = self.average(means)
        return mean, self.average(variances), self.average((means - mean).square())

    def cdf(self, y: Tensor) -> Tensor:
        if self._plain is None and not (y.requires_grad or is_tracked(y)):
            return self.average(self.part_cdfs(y))
        if is_mapped(y):
            raise InputError("vmap cannot map a cdf. Pass all rows at once.")
        with outside_transforms():
            found = (self._plain or self).cdf(plain(y))
        if self._discrete:
            return found
        rise = self.average(self._differentiable_cdfs(y))
        return found + (rise - rise.detach()).nan_to_num(0.0)

    def tie_width(self) -> Tensor:
        """Far enough under a value to leave out its own probability, and too near to leave out any other."""
        return (1e-6 * (self.moments[1] + self.moments[2]).sqrt()).clamp(max=0.5)

    def part_cdfs(self, y: Tensor) -> Tensor:
        try:
            # Below the support the formulas give NaN, or the mirror image of the cdf.
            below = y < getattr(self.parts.support, "lower_bound", -math.inf)
            return torch.where(below, 0.0, self.parts.cdf(y).nan_to_num(0.0).clamp(0, 1))
        except NotImplementedError:
            name = type(self.parts).__name__
            raise InputError(f"Quantiles and probabilities need a cdf, and {name} has none.") from None

    def _differentiable_cdfs(self, y: Tensor) -> Tensor:
        """Only their gradients need be those of the cdfs."""
        return self.parts.cdf(y)

    def has_unit(self, y: Tensor) -> Tensor | bool:
        """Where `log_prob` depends on the targets' scale."""
        return True

    def sample(self, draws: Tensor, generator: torch.Generator) -> Tensor:
        """One value for each target from each of the parts that `draws` numbers."""
        chosen = self.remade(self.parts, {name: value[draws] for name, value in self.arguments.items()})
        with DrawingFrom(generator):
            return chosen.sample()

    def quantile(self, q: float | Tensor) -> Tensor:
        if not self.shape.numel():
            return self.moments[0]
        if self._plain is None:
            return self._quantile(torch.as_tensor(q, dtype=torch.float64)).reshape(self.shape)
        with outside_transforms():
            found = self._plain.quantile(q)
            density = self._plain.average(self._plain.parts.log_prob(found).exp())
        if self._discrete:  # a step function of the parameters
            return found
        # F(y, θ) stays at the level, so dy = -dF / density.
        rise = self.average(self._differentiable_cdfs(found))
        return found - (rise - rise.detach()) / density.clamp(min=NARROWEST)

    @functools.cached_property
    def _plain(self) -> "Mixture | None":
        """A twin for the searches, which autograd cannot follow. None if it is not following this one."""
        if not any(one.requires_grad or is_tracked(one) for one in [self._weights, *self.arguments.values()]):
            return None
        if any(map(is_mapped, self.arguments.values())):
            raise InputError("vmap cannot map quantiles or a cdf. Pass all rows at once.")
        with outside_transforms():
            twin = self.like(
                {name: plain(value) for name, value in self.arguments.items()}, plain(self._weights)
            )
        twin._plain = None
        return twin

    def _mean_and_std(self) -> tuple[Tensor, Tensor]:
        mean, within, between = self.moments
        if not (std := (within + between).sqrt()).isfinite().all():
            raise InputError("Quantiles need a likelihood whose distribution has a finite variance.")
        return mean, std

    def bracket(self, mean: Tensor, std: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
        """Cantelli's inequality brackets the quantile of any distribution."""
        odds = (level / (1 - level)).sqrt()
        return mean - std / odds, mean + std * odds

    def latent_cdfs(self, z: Tensor) -> Tensor:
        """On the scale of `bracket`, which `observed` turns into that of the targets."""
        return self.part_cdfs(z)

    def observed(self, z: Tensor) -> Tensor:
        return z

    def _quantile(self, level: Tensor) -> Tensor:
        """Nothing tells how quickly the density changes, and `search` bisects two or three times slower."""
        low, high = self.bracket(*self._mean_and_std(), level)
        low, high = low - int(self._discrete), high + int(self._discrete)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            reached = self.cdf(middle) >= level
            low, high = torch.where(reached, low, middle), torch.where(reached, middle, high)
        return high.floor() if self._discrete else high

    def crps(self, y: Tensor) -> Tensor:
        if self._plain is None:
            return self._crps(y) if y.numel() else y
        with outside_transforms():
            return self._plain.crps(plain(y))

    def _crps(self, y: Tensor) -> Tensor:
        if self._discrete and (last := int(max(self.quantile(1 - 1e-6).max(), y.max()))) < _MOST_COUNTS:
            counts = (torch.full_like(y, count) for count in range(last + 1))
            return sum(((self.cdf(k) - (k >= y).double()) ** 2 for k in counts), torch.zeros_like(y))
        # Twice the pinball loss, integrated over levels on each side of its kink.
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


def arguments_of(part: distributions.Distribution) -> dict[str, Tensor]:
    # Of alternatives such as probs and logits, only the one given is in the instance's dict.
    given = [name for name in part.arg_constraints if name in vars(part)]
    return {name: getattr(part, name) for name in given or part.arg_constraints}
