"""Which weights of a tensor pruning has kept. Only those are stored, drawn and trained, as a vector."""

import numpy as np
import torch
from torch import Tensor


class Mask:
    def __init__(self, mask: Tensor) -> None:
        self.mask = mask
        self.index = mask.flatten().nonzero()[:, 0]

    @classmethod
    def from_bits(cls, bits: Tensor, shape: list[int]) -> "Mask":
        flat = np.unpackbits(bits.numpy(), count=torch.Size(shape).numel())
        return cls(torch.from_numpy(flat).bool().reshape(shape))

    def bits(self) -> Tensor:
        return torch.from_numpy(np.packbits(self.mask.cpu().numpy()))

    def take(self, values: Tensor) -> Tensor:
        return values.take(self.index.to(values.device))

    def spread(self, values: Tensor) -> Tensor:
        """The whole tensor, with zeros for the pruned weights."""
        return values.new_zeros(self.mask.shape).put_(self.index.to(values.device), values)


def take_all(kept: dict[str, Mask], values: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: kept[name].take(value) if name in kept else value for name, value in values.items()}


def spread_all(kept: dict[str, Mask], values: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: kept[name].spread(value) if name in kept else value for name, value in values.items()}
