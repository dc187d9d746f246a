"""`fit(sample_weight=)`: the log-likelihood is Σ wᵢ·log p(yᵢ | xᵢ).

The optimizers take a mean over rows and `num_data`. So `num_data` is Σ wᵢ, and a row's NLL is multiplied by
its weight over the mean weight of all rows. Dividing by a batch's own mean would bias the gradient.
"""

import copy
from typing import Any

import torch
from torch import Tensor

from dither import _checks
from dither._model import Source
from dither.errors import InputError
from dither.likelihoods import Likelihood

_LARGEST_TOTAL = 1e15


def rows_that_count(source: Source, sample_weight: Any, *, relative: bool) -> tuple[Source, Tensor | None]:
    """The rows with a weight above 0, and those weights, or None if they are all 1.

    `relative` says that `num_data` was given, so that the weights' total does not matter.
    """
    if sample_weight is None:
        return source, None
    if (numbered := source.numbered()) is None:
        raise InputError(
            "sample_weight needs rows that have a number and come once an epoch, but this data is a stream, "
            "or has a sampler that repeats or skips rows at random. Pass a pair (x, y), a Dataset with a "
            "length, or a DataLoader of one with an ordinary sampler."
        )
    rows, numbers, count = numbered
    weights = _checked(sample_weight, count)[numbers]
    if not weights.any():
        raise InputError("sample_weight is zero in every row, which leaves no data. Give some row a weight.")
    if not weights.all():
        rows, weights = rows.subset(weights.nonzero()[:, 0]), weights[weights > 0]
    if relative:
        weights = weights / weights.mean()
    elif not 1 <= weights.sum() <= _LARGEST_TOTAL:
        raise InputError(
            f"sample_weight adds up to {float(weights.sum()):.9g}, but the weights count rows, so their "
            f"total must be from 1 to {_LARGEST_TOTAL:g}. If only their ratios matter, divide them by "
            "their mean."
        )
    rows = copy.copy(rows)
    rows.own_batch_size = source.own_batch_size
    return rows, None if (weights == 1).all() else weights


def _checked(sample_weight: Any, rows: int) -> Tensor:
    weights = _checks.tensor("sample_weight", sample_weight).detach().cpu()
    if weights.is_complex():
        raise InputError(f"sample_weight must hold real numbers, got {weights.dtype}.")
    if weights.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"sample_weight has shape {tuple(weights.shape)}, but the data has {rows} rows. Pass one weight "
            "for each row."
        )
    weights = _checks.finite("sample_weight", weights.double().flatten())
    if (negative := weights < 0).any():
        row = int(negative.nonzero()[0])
        raise InputError(
            f"sample_weight is {float(weights[row]):g} in row {row}, but a weight cannot be negative. Use 0 "
            "to leave a row out."
        )
    return weights


def mean_nll(likelihood: Any, outputs: Tensor, y: Tensor, factors: Tensor | None) -> Tensor:
    """The mean over rows of each one's NLL times its factor."""
    if factors is None:
        loss = likelihood.nll(outputs, y)
        return loss.mean() if loss.ndim else loss
    if getattr(likelihood.nll, "__func__", None) is Likelihood.nll:
        rows = likelihood._row_nlls(outputs, y)
        return (rows * factors.to(rows)).mean()
    # Another `nll` gives only a mean, so it is asked once for each distinct weight.
    distinct, repeats = factors.unique(return_counts=True)
    counts, shares = repeats.tolist(), (distinct * repeats / len(y)).tolist()
    order = factors.argsort(stable=True).to(outputs.device)
    parts = (
        zip(outputs[order].split(counts), y[order].split(counts), strict=True)
        if len(y) > 1
        else [(outputs, y)]
    )
    terms = [share * likelihood.nll(*part).mean() for share, part in zip(shares, parts, strict=True)]
    return torch.stack(terms).sum()
