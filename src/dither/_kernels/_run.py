"""Runs updates: fused on a CPU, and elsewhere in plain torch on flat buckets."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from dither._kernels import _transfer
from dither._kernels._buckets import run_in_buckets


def run(updates: Sequence[Any], *, fused: bool = True) -> list[float]:
    """Carries out the updates in place, and returns the sum that each reports, or 0."""
    kinds = [
        (type(update), update.weights.dtype, update.weights.is_cpu or update.weights.device)
        for update in updates
    ]
    distinct = set(kinds)
    if len(distinct) == 1:
        fuses = fused and _transfer.is_on_host(updates[0].weights)
        return _fused_launcher()(updates) if fuses else run_in_buckets(updates)
    sums = {
        kind: iter(
            run([update for update, own in zip(updates, kinds, strict=True) if own == kind], fused=fused)
        )
        for kind in distinct
    }
    return [next(sums[kind]) for kind in kinds]


@functools.cache
def _fused_launcher() -> Callable[[Sequence[Any]], list[float]]:
    # Imported here so that Numba loads at the first step, and never for a GPU model.
    from dither._kernels.fused import launch

    return launch
