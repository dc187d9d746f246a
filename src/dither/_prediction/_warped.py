"""The moments and quantiles of many draws' `WarpedMixture`s, in blocks that stay in the processor's cache."""

import torch
from torch import Tensor

from dither._logistic_mixture import WarpedMixture
from dither._prediction._cdfs import Curves
from dither._prediction._quantiles import continuous_quantile

_BLOCK_VALUES = 2**16


def moments_in_blocks(parts: WarpedMixture) -> tuple[Tensor, Tensor]:
    """Each draw's means and variances. Single precision is finer than the quadrature, and much faster."""
    tensors = (one.flatten(0, -3).float() for one in (parts.centers, parts.spreads, parts.log_weights))
    size = max(_BLOCK_VALUES // parts.centers.shape[-2:].numel(), 1)
    blocks = zip(*(one.split(size) for one in tensors), strict=True)
    found = [
        (part.mean, part.variance) for part in (WarpedMixture(*one, scales=parts.scales) for one in blocks)
    ]
    means, variances = (torch.cat(one).double().view(parts.batch_shape) for one in zip(*found, strict=True))
    return means, variances


def latent_quantile(parts: WarpedMixture, weights: Tensor, level: Tensor) -> Tensor:
    """Of the mixture over the draws, which are on the first axis. There its cdf has no jumps."""
    shape = parts.batch_shape[1:]
    shares = parts.log_weights.exp() * weights.reshape(-1, *[1] * (parts.centers.ndim - 1))
    # A row for each target of each row, and a column for each logistic of each draw.
    centers, spreads, shares = (
        one.movedim((0, -2), (-2, -1)).reshape(shape.numel(), -1)
        for one in (parts.centers, parts.spreads, shares)
    )
    level = level.expand(shape).flatten()
    # The upper tail is the lower one of the mirror image, where a small probability keeps its digits.
    mirror, level = torch.where(level > 0.5, -1.0, 1.0), torch.minimum(level, 1 - level)
    centers, inverses = centers * mirror[:, None], spreads.reciprocal()
    own = centers + spreads * level.logit()[:, None]

    def evaluate(z: Tensor, which: Tensor) -> Curves:
        blocks, size = [], max(_BLOCK_VALUES // centers.shape[1], 16)
        for at, rows in zip(z.split(size), which.split(size), strict=True):
            inverse = inverses[rows]
            below = (at[:, None] - centers[rows]).mul_(inverse).sigmoid_()
            cdf = below * shares[rows]
            density = (1 - below).mul_(cdf).mul_(inverse)
            blocks.append(
                [cdf.sum(1), density.sum(1), below.mul_(-2).add_(1).mul_(density).mul_(inverse).sum(1)]
            )
        cdf, density, slope = (torch.cat(curve) for curve in zip(*blocks, strict=True))
        return cdf, density, slope

    start = own.amin(1), (own * shares).sum(1), own.amax(1)
    return (mirror * continuous_quantile(evaluate, level, start, spreads.amin(1))).reshape(shape)
