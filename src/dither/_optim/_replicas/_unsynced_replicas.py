"""Notices replicas whose gradients are averaged by something that dither cannot see, such as a user's loop.

Their mark is the same gradient, bit for bit, at different weights. It is looked for in the job's key-value
store, where no rank waits for another, so an optimizer that only one rank has is not held up.
"""

import warnings

import torch
from torch import distributed as dist

from dither._optim._parameter_state import ParameterState
from dither._optim._replicas._replica_check import digests
from dither.errors import DitherWarning


def warn_if_unsynced(params: list[ParameterState], step: int, noise: tuple[int, ...]) -> bool:
    """`noise` names the draw, which the parameters may no longer show."""
    used = [param.tensor for param in params if param.tensor.grad is not None]
    gradients = digests(parameter.grad for parameter in used if parameter.grad is not None)
    if not any(gradients):
        return False
    rank, weights = str(dist.get_rank()), str(hash((*digests(used), *noise)))
    try:
        first = dist.group.WORLD.get_group_store().compare_set(  # type: ignore[union-attr]
            f"dither/{step}/{hash(tuple(gradients))}", "", f"{rank} {weights}"
        )
    except torch.distributed.DistError:  # the rank that held the store has finished
        return False
    other, theirs = first.decode().split()
    if other == rank or theirs == weights:
        return False
    warnings.warn(
        f"Ranks {other} and {rank} have the same gradient at different weights, so they are replicas that "
        "have drifted apart, and the posterior will be wrong. Call the model through "
        "DistributedDataParallel, or give every rank the same first weights and the same seed=.",
        DitherWarning,
        stacklevel=2,
    )
    return True
