"""Runs jobs: fused on a CPU, in plain torch elsewhere."""

from collections.abc import Sequence
from typing import Any

import torch

from dither.kernels import _plain


def run(jobs: Sequence[Any], *, fused: bool = True) -> list[list[float]]:
    """Carries out the jobs in place, and returns the sums that each reports."""
    batches: dict[tuple[type, torch.device, torch.dtype], list[int]] = {}
    for position, job in enumerate(jobs):
        batches.setdefault((type(job), job.weights.device, job.weights.dtype), []).append(position)

    sums: list[list[float]] = [[]] * len(jobs)
    for (_, device, _), positions in batches.items():
        batch = [jobs[position] for position in positions]
        if fused and device.type == "cpu":
            # Imported here so that Numba loads at the first step, and never for a GPU model.
            from dither.kernels.fused._launch import launch

            results = launch(batch)
        else:
            results = _run_plain(batch)
        for position, result in zip(positions, results, strict=True):
            sums[position] = result
    return sums


@torch.no_grad()
def _run_plain(batch: Sequence[Any]) -> list[list[float]]:
    rule = _plain.RULES[type(batch[0])]
    reported = [torch.stack(sums) for job in batch if (sums := rule(job))]
    # One transfer for the whole batch, so the host waits on the device once.
    return torch.stack(reported).tolist() if reported else [[]] * len(batch)
