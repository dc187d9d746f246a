"""The bytes of tensors, a piece at a time, since a posterior's draws may not fit in memory."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Stacked:
    """Stands for `torch.stack(rows)`, without the copy."""

    rows: list[Tensor]

    @property
    def dtype(self) -> torch.dtype:
        return self.rows[0].dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.rows[0].shape


def pieces(value: Tensor | Stacked) -> Iterator[memoryview]:
    """In row-major order."""
    for part in value.rows if isinstance(value, Stacked) else [value]:
        if part.numel():
            flat = part.detach().cpu().to_dense().flatten()
            if flat.stride(0) != 1:
                flat = flat.clone(memory_format=torch.contiguous_format)
            yield flat.view(torch.uint8).numpy().data


def fingerprint(values: Mapping[str, Tensor | Stacked]) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(values.items()):
        digest.update(f"{name} {value.dtype} {tuple(value.shape)}".encode())
        for piece in pieces(value):
            digest.update(piece)
    return digest.hexdigest()
