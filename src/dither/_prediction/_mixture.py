"""The predictive distribution of a real-valued target: a weighted mixture over the draws."""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, distributions

from dither._logistic_mixture import WarpedMixture
from dither._prediction._cdfs import Bell, Curves, NormalBell, StudentBell
from dither._prediction._quantiles import continuous_quantile, count_quantile
from dither._prediction._tracking import is_mapped, is_tracked, outside_transforms, plain
from dither._prediction._warped import latent_quantile, moments_in_blocks
from dither._random import DrawingFrom
from dither.errors import InputError

_BISECTIONS = 48
_QUADRATURE_NODES = 24
_MOST_COUNTS = 2048
# A block of draws and rows this large stays in the processor's cache.
_BLOCK_VALUES = 2**16
# A scale that has underflowed to 0 still needs a finite inverse.
_NARROWEST = 1e-100
_DF_STEP = 1e-5  # relative, for a central difference

# One for each draw, or one in float64 on the CPU that has the draws on its first axis.
PerDraw = Sequence[distributions.Distribution] | distributions.Distribution


class Mixture:
    """Works in float64 on the CPU. `parts` has the draws on its first axis."""

    def __init__(self, per_draw: PerDraw, weights: Tensor) -> None:
        self.parts = _stack(per_draw) if isinstance(per_draw, Sequence) else per_draw
        # Asked now, since a distribution keeps the alternatives that it works out later.
        self._names = _argument_names(self.parts)
        self.shape = self.parts.batch_shape[1:] + self.parts.event_shape
        self._weights = weights.cpu().double()
        self._discrete = bool(getattr(self.parts.support, "is_discrete", False))

    def average(self, values: Tensor) -> Tensor:
        return torch.tensordot(self._weights, values, dims=1)

    @functools.cached_property
    def of_each_draw(self) -> tuple[Tensor, Tensor]:
        """The means and the variances."""
        return _means_and_variances(self.parts)

    @functools.cached_property
    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the mean of the parts' variances, and the variance of their means."""
        means, variances = self.of_each_draw
        mean = self.average(means)
        return mean, self.average(variances), self.average((means - mean).square())

    def cdf(self, y: Tensor) -> Tensor:
        if self._plain is None and not (y.requires_grad or is_tracked(y)):
            return self.average(part_cdfs(self.parts, y))
        if is_mapped(y):
            raise InputError("vmap cannot map a cdf. Pass all rows at once.")
        with outside_transforms():
            found = (self._plain or self).cdf(plain(y))
        if self._discrete:
            return found
        rise = self.average(_differentiable_cdfs(self.parts, y))
        return found + (rise - rise.detach()).nan_to_num(0.0)

    def sample(self, draws: Tensor, generator: torch.Generator) -> Tensor:
        """One value for each target from each of the parts that `draws` numbers."""
        arguments = {name: getattr(self.parts, name)[draws] for name in self._names}
        chosen = remade(self.parts, arguments)
        with DrawingFrom(generator):
            return chosen.sample()

    def quantile(self, q: float | Tensor) -> Tensor:
        if self._plain is None:
            return self._search(q)
        with outside_transforms():
            found = self._plain._search(q)
            density = self._plain.average(self._plain.parts.log_prob(found).exp())
        if self._discrete:  # a step function of the parameters
            return found
        # F(y, θ) stays at the level, so dy = -dF / density.
        rise = self.average(_differentiable_cdfs(self.parts, found))
        return found - (rise - rise.detach()) / density.clamp(min=_NARROWEST)

    @functools.cached_property
    def _plain(self) -> "Mixture | None":
        """A twin for the searches, which autograd cannot follow. None if it is not following this one."""
        arguments = {name: getattr(self.parts, name) for name in self._names}
        if not any(
            value.requires_grad or is_tracked(value) for value in [self._weights, *arguments.values()]
        ):
            return None
        if any(map(is_mapped, arguments.values())):
            raise InputError("vmap cannot map quantiles or a cdf. Pass all rows at once.")
        twin = copy.copy(self)
        for cached in "moments", "of_each_draw":
            vars(twin).pop(cached, None)
        with outside_transforms():
            values: dict[str, Any] = {name: plain(value) for name, value in arguments.items()}
            twin.parts = remade(self.parts, values)
        twin._weights, twin._plain = plain(self._weights), None
        return twin

    def _search(self, q: float | Tensor) -> Tensor:
        if isinstance(self.parts, WarpedMixture) and self.shape.numel():
            level = torch.as_tensor(q, dtype=torch.float64)
            return self.parts.scale.observed(latent_quantile(self.parts, self._weights, level))
        mean, within, between = self.moments
        std, level = (within + between).sqrt(), torch.as_tensor(q, dtype=torch.float64)
        if not mean.numel():
            return mean
        if isinstance(self.parts, distributions.NegativeBinomial | distributions.Poisson):
            counts = self._count_quantile(level.expand(self.shape).flatten(), mean.flatten(), std.flatten())
            # Their variance is finite unless a wild input made it overflow, which should cost that row alone.
            return torch.where(std.isfinite(), counts, mean * math.inf)
        if not std.isfinite().all():
            raise InputError("Quantiles need a likelihood whose distribution has a finite variance.")
        if self._bells:
            columns = [self._bell_quantile(level, target) for target in range(len(self._bells))]
            return torch.stack(columns, dim=1).reshape(self.shape)
        low, high = bracket(mean, std, level)
        low, high = low - int(self._discrete), high + int(self._discrete)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            reached = self.cdf(middle) >= level
            low, high = torch.where(reached, low, middle), torch.where(reached, middle, high)
        return high.floor() if self._discrete else high

    @functools.cached_property
    def _bells(self) -> list[Bell]:
        """One for all targets, or one for each. None has a quick cdf if, say, df varies from row to row."""
        if type(self.parts) is distributions.Normal:
            return [NormalBell()]
        if type(self.parts) is not distributions.StudentT:
            return []
        df = self.parts.df.reshape(len(self._weights), self.shape[0], -1)
        if not (df == df[:, :1]).all():
            return []
        shared = (df[:, 0] == df[:, 0, :1]).all()
        return [StudentBell(one) for one in df[:, 0, : 1 if shared else None].T]

    def _bell_quantile(self, level: Tensor, target: int) -> Tensor:
        bell, parts = self._bells[target], cast(distributions.Normal, self.parts)

        def own(values: Tensor, *draws: int) -> Tensor:
            return values.reshape(*draws, -1, len(self._bells))[..., target]

        loc, scale = own(parts.loc, len(self._weights)), own(parts.scale, len(self._weights))
        mean, within, between = map(own, self.moments)
        level = own(level) if level.ndim else level
        # The upper tail is the lower one of the mirror image, where a small probability keeps its digits.
        mirror, level = torch.where(level > 0.5, -1.0, 1.0).expand_as(mean), torch.minimum(level, 1 - level)
        low, high = bracket(mirror * mean, (within + between).sqrt(), level)
        guess = mirror * mean + bell.rough_quantile(level) * (self.average(scale.square()) + between).sqrt()

        def evaluate(y: Tensor, which: Tensor) -> Curves:
            sign, size = mirror[which], max(_BLOCK_VALUES * torch.get_num_threads() // len(loc), 16)
            blocks = []
            for first in range(0, len(y), size):
                block = slice(first, first + size)
                rows = block if len(y) == len(mean) else which[block]
                inverse = scale[:, rows].clamp(min=_NARROWEST).reciprocal_()
                z = torch.addcmul(y[block], loc[:, rows], -sign[block]).mul_(inverse)
                cdf, density, slope = bell.curves(z)
                curves = cdf, density.mul_(inverse), slope.mul_(inverse.square_())
                blocks.append([self._weights @ curve for curve in curves])
            cdf, density, slope = (torch.cat(curve) for curve in zip(*blocks, strict=True))
            return cdf, density, slope

        start = low, guess.clamp(low, high), high
        return mirror * continuous_quantile(evaluate, level.expand_as(mean), start, scale.amin(0))

    def _count_quantile(self, level: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        arguments = {name: getattr(self.parts, name).flatten(1) for name in self._names}

        def evaluate(y: Tensor, which: Tensor) -> tuple[Tensor, Tensor]:
            chosen = {name: values[:, which] for name, values in arguments.items()}
            parts = type(self.parts)(**chosen, validate_args=False)
            return self.average(part_cdfs(parts, y)), self.average(parts.log_prob(y).exp())

        low, high = bracket(mean, std, level)
        low, high = (low.floor() - 1).clamp(min=-1), high.ceil()
        # Wilson and Hilferty's approximation to the gamma distribution with these moments.
        third = std / mean / 3
        guess = (mean * (1 - third**2 + torch.special.ndtri(level) * third) ** 3).nan_to_num(0.0).round()
        return count_quantile(evaluate, level, (low, guess.clamp(low + 1, high), high)).reshape(self.shape)

    def crps(self, y: Tensor) -> Tensor:
        if not y.numel():
            return y
        if self._plain is not None:
            with outside_transforms():
                return self._plain.crps(plain(y))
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


def bracket(mean: Tensor, std: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
    """Cantelli's inequality brackets the quantile of any distribution."""
    odds = (level / (1 - level)).sqrt()
    return mean - std / odds, mean + std * odds


def _means_and_variances(parts: distributions.Distribution) -> tuple[Tensor, Tensor]:
    if type(parts) is distributions.StudentT and parts.df.numel() and parts.df.min() > 2:
        # torch's own formulas are many times slower, as they mask the moments that do not exist.
        return parts.loc, parts.scale.square().mul_(parts.df).div_(parts.df - 2)
    if isinstance(parts, WarpedMixture):
        return moments_in_blocks(parts)
    return parts.mean, parts.variance


def _mean_absolute(mean: Tensor, std: Tensor) -> Tensor:
    z = mean / std
    return std * math.sqrt(2 / math.pi) * torch.exp(-(z**2) / 2) + mean * torch.erf(z / math.sqrt(2))


def _argument_names(part: distributions.Distribution) -> list[str]:
    # Of alternatives such as probs and logits, only the one given is in the instance's dict.
    return [name for name in part.arg_constraints if name in vars(part)] or list(part.arg_constraints)


def remade(part: distributions.Distribution, arguments: dict[str, Any]) -> distributions.Distribution:
    """One of the same kind, with other tensors."""
    constants = {"scales": part.scales} if isinstance(part, WarpedMixture) else {}
    return type(part)(**arguments, **constants, validate_args=False)  # type: ignore[arg-type]


def _stack(per_draw: Sequence[distributions.Distribution]) -> distributions.Distribution:
    first = per_draw[0]
    names = _argument_names(first)
    try:
        arguments = {
            name: torch.stack([getattr(part, name) for part in per_draw]).cpu().double() for name in names
        }
        return remade(first, arguments)
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"Predictions cannot mix draws of a {type(first).__name__}. Have distribution() return a basic "
            "one from torch.distributions, such as Normal, Laplace, Gamma or Poisson."
        ) from error


def _differentiable_cdfs(parts: distributions.Distribution, y: Tensor) -> Tensor:
    """Only their gradients are those of the cdfs: torch has no cdf of Student's t."""
    if not isinstance(parts, distributions.StudentT):
        return parts.cdf(y)
    from scipy import special

    z = (y - parts.loc) / parts.scale
    with outside_transforms():
        df, at = plain(parts.df), plain(z)
        above, below = (special.stdtr(df.numpy() * (1 + step), at.numpy()) for step in (_DF_STEP, -_DF_STEP))
        by_df = torch.as_tensor(above - below) / (2 * _DF_STEP * df)
        by_z = distributions.StudentT(df, validate_args=False).log_prob(at).exp()
    return by_z * z + by_df * parts.df


def part_cdfs(parts: distributions.Distribution, y: Tensor) -> Tensor:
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
        raise InputError(
            f"Quantiles and probabilities need a cdf, and {type(parts).__name__} has none."
        ) from None
