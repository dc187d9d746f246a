"""A normal distribution for each layer, whose precision is G ⊗ A plus that of the prior."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dither import _random
from dither._model import Values
from dither._posterior._distributions._distribution import WeightDistribution


@dataclass(frozen=True)
class Kronecker(WeightDistribution, kind="kronecker"):
    """A layer is a matrix of outputs by inputs, with any bias as its last column. Its draw is

        mean + output_axes · (std ∘ ε) · input_axesᵀ

    Each of `layers` has those three and the `names` of its tensors. Axes of None are the identity.
    """

    fixed: Values
    mean: Values
    layers: list[dict[str, Any]]
    is_linear: bool  # whether the model's outputs are linear in these weights

    # The layers were linearised under the model's own.
    shares_statistics = False

    @property
    def varying(self) -> Values:
        return self.mean

    @property
    def is_linearised(self) -> bool:
        return not self.is_linear

    def sample(self, count: int, key: int) -> Iterator[Values]:
        """In opposite pairs, so that the mean of the outputs is the trained model's."""
        generator = _random.generator(key)
        for position in range(count):
            if position % 2 == 0:
                offsets: Values = {}
                for layer in self.layers:
                    std = layer["std"]
                    noise = torch.randn(std.shape, generator=generator, dtype=std.dtype, device="cpu")
                    matrix = _turned(layer["output_axes"], std * noise.to(std.device), layer["input_axes"])
                    offsets |= self._tensors(layer, matrix)
            sign = -1 if position % 2 else 1
            yield self.fixed | {
                name: mean + sign * offsets[name].to(mean) for name, mean in self.mean.items()
            }

    def varying_moments(self, name: str) -> tuple[Tensor, Tensor]:
        layer = next(one for one in self.layers if name in one["names"])
        factors = (layer[key] for key in ("output_axes", "std", "input_axes"))
        variances = _turned(*(None if one is None else one.cpu().double() ** 2 for one in factors))
        return self.mean[name].cpu().double(), self._tensors(layer, variances)[name]

    def _tensors(self, layer: dict[str, Any], matrix: Tensor) -> Values:
        means = [self.mean[name] for name in layer["names"]]
        columns = matrix.split([one[0].numel() for one in means], 1)
        pairs = zip(layer["names"], columns, means, strict=True)
        return {name: own.reshape(mean.shape) for name, own, mean in pairs}


def _turned(left: Tensor | None, matrix: Any, right: Tensor | None) -> Tensor:
    matrix = matrix if left is None else left @ matrix
    return matrix if right is None else matrix @ right.T
