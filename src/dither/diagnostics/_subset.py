"""Whether some rows are all of a fit's data, or only a sample of it.

A fit makes the gradients of its N rows cancel. Those of a sample of n do not: their sum has 1 - n/N times the
variance of a sum with random signs. A prior's pull, or a fit that is off its optimum, only adds to it. So a
sum that is too short puts a bound on N.
"""

import math

import torch
from torch import Tensor

_FALSE_ALARMS, _TRIALS = 1e-3, 20_000
_RATIOS = 1.1, 1.25, 1.5, 2, 3, 4, 6, 8, 16, 32  # of N to n
_ROUNDING = 1e-4


def paired_groups(y: Tensor, pairs: int) -> list[Tensor]:
    """Row numbers. The two groups of a pair have like targets.

    A sample that is stratified by its targets cancels in part, and their difference must cancel as much.
    """
    flat = y.reshape(len(y), -1).cpu().double()
    order = (flat @ torch.arange(1.0, flat.shape[1] + 1, dtype=flat.dtype, device="cpu")).argsort(stable=True)
    twins = order[: len(y) // 2 * 2].view(-1, 2)
    twins = twins.gather(1, torch.rand(twins.shape).argsort(1))[torch.randperm(len(twins))]
    groups = [group for part in twins.tensor_split(min(pairs, len(twins))) for group in part.unbind(1)]
    return [*groups[:-1], torch.cat([groups[-1], order[twins.numel() :]])]


def most_rows(gradients: Tensor, rows: int) -> float | None:
    """The most rows that the fit can have had, from the summed gradient of each of the `paired_groups`.

    Were the sum like the differences, any rotation that mixes them would be as likely as what was found.
    """
    if not (gradients.isfinite().all() and gradients.any()):
        return None
    differences = gradients[::2] - gradients[1::2]
    total = gradients.sum(0, keepdim=True) / math.sqrt(len(differences))
    rotations = torch.randn(_TRIALS, len(differences) + 1, dtype=gradients.dtype).square()
    for ratio in _RATIOS:
        vectors = torch.cat([total / math.sqrt(1 - 1 / ratio), differences])
        unit = vectors.norm(dim=0)
        vectors = vectors / unit.clamp(min=_ROUNDING * float(unit.max()))
        products = vectors @ vectors.T
        # Squared, so that the stiffest directions count most. They come to rest first.
        excess = torch.linalg.eigvalsh(products).square() - products[0].square().sum()
        if (rotations @ excess <= 0).sum() < _FALSE_ALARMS * _TRIALS:
            return ratio * rows
    return None
