"""Mixtures of normals and of Student's t."""

import functools
import math

import torch
from torch import Tensor, distributions

from dither._prediction._cdfs import Curves, NormalCdf, StudentCdf
from dither._prediction._mixture import NARROWEST, Mixture
from dither._prediction._quantiles import BLOCK_VALUES, Rows, mirrored, search
from dither._prediction._tracking import outside_transforms, plain

_DF_STEP = 1e-5  # relative, for a central difference


class _LocationScale(Mixture):
    @functools.cached_property
    def _cdfs(self) -> list[NormalCdf | StudentCdf]:
        """One for all targets, or one for each. None has a quick cdf if, say, df varies from row to row."""
        if type(self.parts) is distributions.Normal:
            return [NormalCdf()]
        if type(self.parts) is not distributions.StudentT:
            return []
        df = self.parts.df.reshape(len(self._weights), self.shape[0], -1)
        if not (df == df[:, :1]).all():
            return []
        shared = (df[:, 0] == df[:, 0, :1]).all()
        return [StudentCdf(one) for one in df[:, 0, : 1 if shared else None].T]

    def _quantile(self, level: Tensor) -> Tensor:
        self._mean_and_std()  # refuses an infinite variance
        if not self._cdfs:
            return super()._quantile(level)
        return torch.stack([self._quantile_of(target, level) for target in range(len(self._cdfs))], dim=1)

    def _quantile_of(self, target: int, level: Tensor) -> Tensor:
        def own(values: Tensor, *draws: int) -> Tensor:
            return values.reshape(*draws, -1, len(self._cdfs))[..., target]

        loc, scale = own(self.parts.loc, len(self._weights)), own(self.parts.scale, len(self._weights))
        (mean, within, between), standard = map(own, self.moments), self._cdfs[target]
        mirror, level = mirrored(own(level) if level.ndim else level)
        mirror, spread = mirror.expand_as(mean), (self.average(scale.square()) + between).sqrt()
        low, high = self.bracket(mirror * mean, (within + between).sqrt(), level)
        guess = (mirror * mean + standard.rough_quantile(level) * spread).clamp(low, high)

        def evaluate(y: Tensor, rows: Rows) -> Curves:
            inverse = scale[:, rows].clamp(min=NARROWEST).reciprocal_()
            cdf, density, slope = standard.curves(torch.addcmul(y, loc[:, rows], -mirror[rows]).mul_(inverse))
            weights = self._weights
            return weights @ cdf, weights @ density.mul_(inverse), weights @ slope.mul_(inverse.square_())

        block = max(BLOCK_VALUES * torch.get_num_threads() // len(loc), 16)
        return mirror * search(evaluate, level.expand_as(mean), (low, guess, high), scale.amin(0), block)


class Normals(_LocationScale):
    def _crps(self, y: Tensor) -> Tensor:
        """E|X - y| - E|X - X'|/2, in closed form."""
        means, stds, spread = self.parts.loc, self.parts.scale, torch.zeros_like(y)
        for weight, mean, std in zip(self._weights, means, stds, strict=True):
            spread += weight * self.average(_mean_absolute(means - mean, torch.hypot(stds, std)))
        return self.average(_mean_absolute(means - y, stds)) - spread / 2


def _mean_absolute(mean: Tensor, std: Tensor) -> Tensor:
    z = mean / std
    return std * math.sqrt(2 / math.pi) * torch.exp(-(z**2) / 2) + mean * torch.erf(z / math.sqrt(2))


class Students(_LocationScale):
    """torch has no cdf of Student's t."""

    @functools.cached_property
    def of_each_draw(self) -> tuple[Tensor, Tensor]:
        parts = self.parts
        if type(parts) is distributions.StudentT and parts.df.numel() and parts.df.min() > 2:
            # torch's own formulas are many times slower, as they mask the moments that do not exist.
            return parts.loc, parts.scale.square().mul_(parts.df).div_(parts.df - 2)
        return parts.mean, parts.variance

    def part_cdfs(self, y: Tensor) -> Tensor:
        from scipy import special

        z = (y - self.parts.loc) / self.parts.scale
        return torch.as_tensor(special.stdtr(self.parts.df.numpy(), z.numpy()))

    def _differentiable_cdfs(self, y: Tensor) -> Tensor:
        from scipy import special

        z = (y - self.parts.loc) / self.parts.scale
        with outside_transforms():
            df, at = plain(self.parts.df), plain(z)
            above, below = (special.stdtr(df.numpy() * (1 + by), at.numpy()) for by in (_DF_STEP, -_DF_STEP))
            by_df = torch.as_tensor(above - below) / (2 * _DF_STEP * df)
            by_z = distributions.StudentT(df, validate_args=False).log_prob(at).exp()
        return by_z * z + by_df * self.parts.df
