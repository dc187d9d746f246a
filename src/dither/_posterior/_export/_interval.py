"""A central interval of the mixture, by a search of fixed length that a graph can hold."""

import numpy as np
import torch
from scipy import special
from torch import Tensor, distributions, nn

from dither._prediction import Mixture, Regression
from dither.errors import InputError
from dither.likelihoods import HeteroscedasticT, StudentT

# Each round keeps one section of the bracket, and the last one interpolates within it.
_SECTIONS, _ROUNDS = 16, 4
# A table of Student's tail is even in log(1 + |z|). At this spacing it is as good as single precision.
_PER_UNIT, _UNITS, _LEAST_TAIL = 128, 10, 1e-30


class Interval(nn.Module):
    def __init__(self, level: float, sample: Regression) -> None:
        """`sample` is a prediction from all the draws."""
        super().__init__()
        self._tail = (1 - level) / 2
        mixture, likelihood = sample._mixture, type(sample._likelihoods[0])
        # ONNX has no incomplete beta or gamma function. Only dither's own t is sure to have one df a draw.
        student = isinstance(mixture.parts, distributions.StudentT)
        if mixture._discrete or (student and likelihood not in (StudentT, HeteroscedasticT)):
            raise InputError(
                f"A graph cannot hold the quantiles of a {likelihood.__name__} likelihood. "
                "Leave out interval=, and it still gives the mean and std."
            )
        sample.interval(level)  # refuses a distribution without a cdf or a variance
        self.tails = None
        if isinstance(mixture.parts, distributions.StudentT):
            self.tails = _Tails(mixture.parts.df.flatten(1)[:, 0].numpy(), sample.mean.dtype)
        elif type(mixture.parts) is distributions.Normal:
            # ONNX's erf has no digits left in a far tail, and runtimes lack it in double precision.
            self.tails = _Tails(np.array([np.inf]), sample.mean.dtype)

    def forward(self, mixture: Mixture, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        """The search's tensors have the axes (cut, end, draw, row, ...), or some of them."""
        ones = [1] * mean.ndim
        levels = torch.tensor([self._tail, 1 - self._tail], dtype=mean.dtype).reshape(2, *ones)
        # At the upper end the cdf is measured from 1, so that a small tail keeps its digits.
        origins = torch.arange(2, dtype=mean.dtype).reshape(2, 1, *ones)
        goals = torch.tensor([self._tail, -self._tail], dtype=mean.dtype).reshape(2, *ones)
        cuts = torch.arange(_SECTIONS + 1, dtype=mean.dtype).reshape(-1, 1, *ones)
        low, high = mixture.bracket(mean, std, levels)
        width, shares = high - low, mixture._weights.reshape(-1, *ones)
        for rounds_left in reversed(range(_ROUNDS)):
            width = width / _SECTIONS
            cdf = (self._cdfs(mixture, (low + width * cuts)[:, :, None], origins) * shares).sum(2)
            if rounds_left:
                passed = (cdf[1:-1] < goals).to(mean.dtype)
            else:
                passed = ((goals - cdf[:-1]) / (cdf[1:] - cdf[:-1]).clamp(min=_LEAST_TAIL)).clamp(0, 1)
            low = low + width * passed.sum(0)
        ends = mixture.observed(low)
        return ends[0], ends[1]

    def _cdfs(self, mixture: Mixture, y: Tensor, origins: Tensor) -> Tensor:
        if self.tails is None:
            return mixture.latent_cdfs(y) - origins
        z = (y - mixture.parts.loc) / mixture.parts.scale
        tail = self.tails(z)
        return torch.where(z < 0, tail - origins, (1 - origins) - tail)


class _Tails(nn.Module):
    """Student's probability beyond |z|, from a table of its logarithm for each distinct df."""

    table: Tensor
    starts: Tensor

    def __init__(self, df: np.ndarray, dtype: torch.dtype) -> None:
        super().__init__()
        distinct, which = np.unique(df, return_inverse=True)
        scores = np.expm1(np.arange(_UNITS * _PER_UNIT + 3) / _PER_UNIT)
        tails = special.stdtr(distinct[:, None], -scores).clip(min=_LEAST_TAIL)
        self.register_buffer("table", torch.tensor(np.log(tails), dtype=dtype).flatten())
        self.register_buffer("starts", torch.tensor(which * len(scores)))

    def forward(self, z: Tensor) -> Tensor:
        distance = (z.abs() + 1).log()
        # Not clamp(), which would let a NaN through to become an index.
        place = torch.where(distance < _UNITS, distance, _UNITS) * _PER_UNIT
        whole = place.floor()
        index = whole.long() + self.starts.reshape(-1, *[1] * (z.ndim - 3))
        first, second, third = (self.table[offset:][index] for offset in range(3))
        # Newton's parabola through the three.
        along, rise = place - whole, second - first
        return (first + along * (rise + (along - 1) / 2 * (third - second - rise))).exp()
