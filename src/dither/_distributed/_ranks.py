"""The few collectives that dither needs. Every rank of the group must make each call."""

import io
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist


def in_a_job() -> bool:
    return dist.is_available() and dist.is_initialized()


class Ranks:
    def __init__(self, group: Any, device: torch.device | str) -> None:
        """The group's backend must be able to send tensors from `device`."""
        self.group, self.device = group, device
        self.own, self.count = dist.get_rank(group), dist.get_world_size(group)

    def total(self, values: Tensor) -> Tensor:
        summed = values.to(self.device, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(summed, group=self.group)
        return summed.to(values.device)

    def joined(self, values: Tensor) -> Tensor:
        """Along the first axis. They must have the same shape on every rank."""
        whole = values.new_empty((self.count, *values.shape), device=self.device)
        dist.all_gather(list(whole), values.to(self.device).contiguous(), group=self.group)
        return whole.flatten(0, 1).to(values.device)

    def each(self, own: Any) -> list[Any]:
        """Every rank's small object, in order."""
        found: list[Any] = [None] * self.count
        dist.all_gather_object(found, own, group=self.group)
        return found

    def sent_by(self, rank: int, tree: Any) -> Any:
        """A copy of that rank's object, with its tensors on the CPU."""
        packed: list[Any] = [None]
        if rank == self.own:
            torch.save(tree, buffer := io.BytesIO())
            packed[0] = buffer.getvalue()
        dist.broadcast_object_list(packed, group_src=rank, group=self.group)
        # Like torch's own object collectives, this trusts the job's other ranks.
        return torch.load(io.BytesIO(packed[0]), map_location="cpu", weights_only=False)


def differences(views: list[dict[str, Any]], unshown: tuple[str, ...] = ()) -> str:
    """In words, what the ranks do not agree on. The values under `unshown` would tell a reader nothing."""
    found = []
    for key in dict.fromkeys(key for view in views for key in view):
        values = [view.get(key) for view in views]
        if rank := next((rank for rank, value in enumerate(values) if value != values[0]), 0):
            found.append(
                f"ranks 0 and {rank} have different {key}"
                if key in unshown
                else f"{key} is {values[0]} on rank 0 and {values[rank]} on rank {rank}"
            )
    return "; ".join(found)
