"""A likelihood that is part of a new model has no shape for its noise level until its first batch."""

from collections.abc import Mapping, Sequence

from torch import nn

from dither._model._network import MODEL
from dither.likelihoods import Likelihood


def unshaped_noise_levels(model: nn.Module) -> dict[str, nn.Parameter]:
    return {
        MODEL + name: parameter
        for prefix, part in model.named_modules()
        if isinstance(part, Likelihood)
        for name, parameter in part.named_parameters(prefix)
        if not parameter.numel()
    }


def shape_noise_levels(model: nn.Module, shapes: Mapping[str, Sequence[int]]) -> None:
    """Makes room for an earlier posterior's values."""
    for name, parameter in unshaped_noise_levels(model).items():
        if name in shapes:
            parameter.data = parameter.new_zeros(tuple(shapes[name]))
