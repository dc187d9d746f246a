"""Noise that is a pure function of its name, so it never has to be stored."""

import math

import numpy as np
import torch
from torch import Tensor

from dither.kernels import _jobs as jobs


def derive_key(*parts: int) -> int:
    """63 well-mixed bits from a seed and whatever tells its uses apart."""
    # The length goes first because SeedSequence ignores trailing zeros.
    words = [len(parts), *(word for part in parts for word in divmod(part % 2**64, 2**32))]
    return int(np.random.SeedSequence(words).generate_state(1, np.uint64)[0]) >> 1


def noise_like(like: Tensor, noise: jobs.Noise) -> Tensor:
    """On a CPU this is the fused kernels' stream; other devices use their own generator."""
    if noise.values is not None:
        return noise.values
    values = torch.empty_like(like)
    if like.is_cpu:
        from dither.kernels.fused._launch import launch

        launch([jobs.Fill(values, noise)])
        return values
    return fill_from_generator(values, noise)


def fill_from_generator(values: Tensor, noise: jobs.Noise) -> Tensor:
    generator = torch.Generator(values.device).manual_seed(derive_key(noise.key, noise.tensor, noise.tick))
    if noise.kind == jobs.NORMAL:
        return values.normal_(generator=generator)
    other = torch.empty_like(values).exponential_(generator=generator)
    return values.exponential_(generator=generator).sub_(other).mul_(math.sqrt(0.5))
