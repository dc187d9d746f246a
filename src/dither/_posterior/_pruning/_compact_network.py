"""Runs a pruned stack of linear layers without its dead units, and with sparse products where they win."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dither._posterior._distributions import Mask

# What a sparse product costs for each weight, for each input and to start, in dense weights. Measured.
_WEIGHT_COST, _INPUT_COST, _START_COST = 3, 40, 10_000


class Linear(NamedTuple):
    """A layer of the original network. `activations` work on each unit alone."""

    weight: Tensor
    bias: Tensor | None
    kept_weights: Mask | None
    kept_biases: Mask | None
    activations: list[Callable[[Tensor], Tensor]]


class CompactNetwork(nn.Module):
    """Its parameters hold the kept weights alone, as a pruned chain's `unmasked` gives them.

    A unit that no output depends on is left out. So is one that does not depend on the input: its value is
    the same for every row, and is added to the next layer's biases.
    """

    inputs: Tensor | None

    def __init__(self, layers: Sequence[Linear], *, sparse: bool) -> None:
        super().__init__()
        masks = [_mask(layer) for layer in layers]
        self.in_features = masks[0].shape[1]
        varying = [torch.ones(self.in_features, dtype=torch.bool)]
        for mask in masks:
            varying.append(mask[:, varying[-1]].any(1))
        needed = [torch.ones(len(masks[-1]), dtype=torch.bool)]
        for mask in reversed(masks):
            needed.insert(0, mask[needed[0]].any(0))
        live = [*(a & b for a, b in zip(varying[:-1], needed, strict=False)), needed[-1]]
        self.register_buffer("inputs", None if live[0].all() else live[0].nonzero()[:, 0], persistent=False)
        self.layers = nn.ModuleList(
            _Layer(layer, mask, live[at], live[at + 1], needed[at] & ~varying[at], sparse=sparse)
            for at, (layer, mask) in enumerate(zip(layers, masks, strict=True))
        )
        self.to(layers[0].weight.device)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise RuntimeError(f"the first layer takes {self.in_features} inputs, not {x.shape[-1]}")
        hidden, constants = x.reshape(-1, self.in_features), None
        if self.inputs is not None:
            hidden = hidden.index_select(1, self.inputs)
        for layer in self.layers:
            hidden, constants = layer(hidden, constants)
        return hidden.contiguous().reshape(*x.shape[:-1], hidden.shape[1])


class _Layer(nn.Module):
    units: Tensor
    order: Tensor
    places: Tensor
    starts: Tensor
    columns: Tensor
    constant_order: Tensor
    constant_units: Tensor
    constant_inputs: Tensor
    bias_places: Tensor

    def __init__(
        self, layer: Linear, mask: Tensor, inputs: Tensor, units: Tensor, constants: Tensor, *, sparse: bool
    ) -> None:
        """`inputs` and `units` mark the live ones, and `constants` the inputs that go into the biases."""
        super().__init__()
        self.weight = _parameter(layer.weight, layer.kept_weights)
        self.bias = None if layer.bias is None else _parameter(layer.bias, layer.kept_biases)
        self.activations, self.width = list(layer.activations), len(mask)
        self.shape = height, breadth = int(units.sum()), int(inputs.sum())

        rows, columns = mask.nonzero().unbind(1)
        order, constant = (units[rows] & inputs[columns]).nonzero()[:, 0], constants[columns].nonzero()[:, 0]
        new_rows, new_columns = (units.cumsum(0) - 1)[rows[order]], (inputs.cumsum(0) - 1)[columns[order]]
        self.is_whole = len(order) == mask.numel()
        sparse_cost = _WEIGHT_COST * len(order) + _INPUT_COST * breadth + _START_COST
        self.allows_sparse, self.is_sparse = sparse, sparse and sparse_cost < height * breadth
        indices = {
            "units": units.nonzero()[:, 0],
            "constant_order": constant,
            "constant_units": rows[constant],
            "constant_inputs": columns[constant],
            "bias_places": torch.arange(len(mask)) if layer.kept_biases is None else layer.kept_biases.index,
        }
        if self.is_sparse:
            starts = torch.searchsorted(new_rows, torch.arange(height + 1))
            indices |= {"order": order, "starts": starts, "columns": new_columns}
        elif not self.is_whole:
            indices |= {"order": order, "places": new_rows * breadth + new_columns}
        for name, value in indices.items():
            self.register_buffer(name, value, persistent=False)

    def forward(self, hidden: Tensor, constants: Tensor | None) -> tuple[Tensor, Tensor]:
        """Also takes and gives a value for every original unit, which is right for the constant ones."""
        biases = self.biases(constants)
        bias = biases.index_select(0, self.units)
        if self.is_sparse:
            # Imported here so that Numba loads only where it is needed.
            from dither._kernels.fused import sparse_linear

            hidden = hidden.to(self.weight) if hidden.is_floating_point() else hidden  # after autocast
            hidden = sparse_linear(hidden, self.starts, self.columns, self._values(self.order), bias)
        elif self.allows_sparse and hidden.stride(0) == 1:
            # A sparse product's result is transposed. On that, `linear` into a few units is 5 times slower.
            hidden = torch.addmm(bias[:, None], self.matrix(), hidden.T).T
        else:
            hidden = F.linear(hidden, self.matrix(), bias)
        return self.activate(hidden), self.activate(biases)

    def activate(self, values: Tensor) -> Tensor:
        for activation in self.activations:
            values = activation(values)
        return values

    def biases(self, constants: Tensor | None) -> Tensor:
        biases = self.weight.new_zeros(self.width)
        if self.bias is not None:
            biases = biases.scatter(0, self.bias_places, self.bias)
        if constants is None or not len(self.constant_order):
            return biases
        terms = self._values(self.constant_order) * constants.index_select(0, self.constant_inputs)
        return biases.scatter_add(0, self.constant_units, terms)

    def matrix(self) -> Tensor:
        if self.is_whole:
            return self.weight.reshape(self.shape)
        flat = self.weight.new_zeros(self.shape[0] * self.shape[1])
        return flat.scatter(0, self.places, self._values(self.order)).reshape(self.shape)

    def _values(self, order: Tensor) -> Tensor:
        return self.weight.flatten().index_select(0, order)


def _mask(layer: Linear) -> Tensor:
    if layer.kept_weights is None:
        return torch.ones(layer.weight.shape, dtype=torch.bool)
    return layer.kept_weights.mask.cpu()


def _parameter(whole: Tensor, kept: Mask | None) -> nn.Parameter:
    return nn.Parameter(whole.detach() if kept is None else kept.take(whole.detach()), requires_grad=False)
