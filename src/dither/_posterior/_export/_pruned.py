"""A pruned dense stack for a graph: each draw's compact matrices and biases are worked out beforehand."""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dither._model import MODEL, Values
from dither._posterior._pruning import CompactNetwork, _Layer

# On a CPU a weight costs about four times as much in torch's sparse product as in its dense one.
_DENSEST_SPARSE, _SMALLEST_SPARSE = 1 / 8, 50_000


def precompute(model: nn.Module, draws: Iterable[Values], *, sparse: bool) -> Iterable[Values]:
    """Gives any `CompactNetwork` in `model` ready-made layers, and returns the draws with their values."""
    for name, stack in model.named_modules():
        if isinstance(stack, CompactNetwork):
            layers = [layer for layer in stack.layers if isinstance(layer, _Layer)]
            ready = [_ReadyLayer(layer, sparse=sparse) for layer in layers]
            stack.layers = nn.ModuleList(ready)
            return _ready_draws(f"{MODEL}{name}.layers.", layers, ready, draws)
    return draws


class _ReadyLayer(nn.Module):
    """`weight` is a matrix, or for a sparse product its entries at `places`."""

    starts: Tensor
    columns: Tensor

    def __init__(self, layer: _Layer, *, sparse: bool) -> None:
        super().__init__()
        self.activations, (height, breadth) = layer.activations, layer.shape
        self.is_sparse = (
            sparse
            and not layer.is_whole
            and max(len(layer.places) / _DENSEST_SPARSE, _SMALLEST_SPARSE) < height * breadth
        )
        if self.is_sparse:
            places = layer.places.cpu()
            self.register_buffer("starts", torch.searchsorted(places, torch.arange(height) * breadth).int())
            self.register_buffer("columns", (places % breadth).int())
        shape = layer.places.shape if self.is_sparse else layer.shape
        self.weight = nn.Parameter(layer.weight.new_zeros(shape), requires_grad=False)
        self.bias = nn.Parameter(layer.weight.new_zeros(height), requires_grad=False)

    def forward(self, hidden: Tensor, constants: None) -> tuple[Tensor, None]:
        if self.is_sparse:
            # A unit is a weighted bag of its inputs. Unlike a sparse tensor, that can be exported.
            inputs = hidden.T.contiguous()
            sums = F.embedding_bag(
                self.columns, inputs, self.starts, mode="sum", per_sample_weights=self.weight
            )
            hidden = sums.T + self.bias
        else:
            hidden = F.linear(hidden, self.weight, self.bias)
        for activation in self.activations:
            hidden = activation(hidden)
        return hidden, None


def _ready_draws(
    prefix: str, layers: list[_Layer], ready: list[_ReadyLayer], draws: Iterable[Values]
) -> Iterator[Values]:
    for draw in draws:
        values, constants = dict(draw), None
        for index, (layer, new) in enumerate(zip(layers, ready, strict=True)):
            for name, parameter in layer.named_parameters():
                parameter.data = draw.get(f"{prefix}{index}.{name}", parameter.data).to(parameter)
            matrix, biases = layer.matrix(), layer.biases(constants)
            values[f"{prefix}{index}.weight"] = matrix.flatten()[layer.places] if new.is_sparse else matrix
            values[f"{prefix}{index}.bias"] = biases[layer.units]
            constants = layer.activate(biases)
        yield values
