"""Which rows to label next, as a batch.

A row is a vector f with an entry for each draw: how far that draw's answer is from the mean, in units of the
label's noise. So f·g is the covariance of two rows' answers, and a label for f takes

    Σ (f·g)² / (1 + f·f)

off the variance of the rows g of the pool (Cohn et al. 1996). The best row is taken, what it tells is
projected out of all the others, and so on.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dither import _checks, _random
from dither.errors import InputError, StateError

_ROWS_AT_ONCE, _POWER_STEPS = 4096, 8
_SAME = 1e-3  # of a row's length. Rounding depends on its place in a batch


def select_from(batches: Iterable[tuple[list[Any], Tensor | None]], k: int) -> Tensor:
    """A batch is a prediction for each output, and any mask of the rows that have their labels.

    Only the best `k` rows so far and the latest ones are kept.
    """
    k, rows, unranked, choices = _checks.count("k", k), 0, 0, 0
    kept: list[tuple[Tensor, Tensor]] = []
    covariance = torch.zeros((), dtype=torch.float64)
    for predictions, labelled in batches:
        vectors = _vectors(predictions)
        covariance = covariance + vectors.T @ vectors
        free = torch.arange(len(vectors)) if labelled is None else (~labelled.cpu()).nonzero()[:, 0]
        kept.append((rows + free, vectors[free]))
        rows, choices = rows + len(vectors), choices + len(free)
        if (unranked := unranked + len(vectors)) >= max(_ROWS_AT_ONCE, k):
            kept, unranked = [_best(kept, covariance, k)], 0
    if choices < k:
        raise InputError(f"k is {k:,}, but the pool has only {choices:,} rows to choose from.")
    return _best(kept, covariance, k)[0]


def _vectors(predictions: list[Any]) -> Tensor:
    """A row with several targets gets the direction in which they vary most, and their total length."""
    shares = predictions[0].draw_weights.cpu().double()
    if len(shares) < 2:
        raise StateError("select() needs draws that can disagree, and there is only one. Use another method.")
    if not all(hasattr(one, "_answers") for one in predictions):
        raise StateError("select() needs a likelihood with a distribution(), and this one has only nll().")
    answers = torch.cat(
        [torch.atleast_3d(one._answers()).flatten(2).cpu() for one in predictions], 2
    ).double()
    if not answers.isfinite().all():
        raise InputError("Some predictions for the pool are not finite, so its rows cannot be ranked.")
    offsets = ((answers - torch.tensordot(shares, answers, 1)) * shares.sqrt()[:, None, None]).transpose(0, 1)
    direction = torch.randn(len(shares), 1, generator=_random.generator(0), dtype=torch.float64)
    for _ in range(_POWER_STEPS if offsets.shape[2] > 1 else 1):
        direction = torch.nn.functional.normalize(offsets @ (offsets.mT @ direction), dim=1, eps=1e-300)
    return direction[..., 0] * offsets.flatten(1).norm(dim=1, keepdim=True)


def _best(kept: list[tuple[Tensor, Tensor]], covariance: Tensor, k: int) -> tuple[Tensor, Tensor]:
    numbers, vectors = (torch.cat(part) for part in zip(*kept, strict=True))
    lengths = vectors.norm(dim=1).clamp(min=1e-300)
    novelty = torch.ones_like(
        lengths
    )  # the distance to the nearest row that is taken, in a row's own lengths
    chosen: list[int] = []
    for step in range(min(k, len(vectors))):
        # The draws span few directions. When half are used up, the rows start again, by their novelty.
        if step % max(len(covariance) // 2, 1) == 0:
            rest, pulls, shares = vectors.clone(), vectors @ covariance, novelty.square()
        gains = shares * (pulls * rest).sum(1) / (1 + rest.square().sum(1))
        gains = gains.clamp(min=0).masked_fill(novelty <= _SAME, -1)
        gains[chosen] = -torch.inf
        chosen.append(best := int(gains.argmax()))
        novelty = novelty.minimum((vectors - vectors[best]).norm(dim=1) / lengths)
        known = torch.nn.functional.normalize(rest[best], dim=0, eps=1e-300)
        along = (rest @ known)[:, None]
        rest -= along * known
        pulls -= along * (known @ covariance)
    return numbers[chosen], vectors[chosen]
