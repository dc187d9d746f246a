"""Where a chain starts: a working copy of the caller's module, and the weights put into it."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from dither.errors import InputError
from dither.optim._selection import as_groups, select
from dither.posterior._components import MeanField, Values
from dither.posterior._network import LIKELIHOOD, MODEL, copy_sharing_parameters, unprefixed
from dither.posterior._posterior import Posterior

# A tensor of equal values, such as zero biases, has no spread of its own to scatter it by.
_CONSTANT_SCATTER = 0.1


def named_groups(params: Any, model: nn.Module) -> list[dict[str, Any]]:
    """`params=` by name, so that it also fits a copy of the model."""
    names = {id(tensor): name for name, tensor in model.named_parameters()}
    groups = []
    for group in as_groups(params, model):
        tensors = select(group.get("params", []), model)
        if stranger := [tensor for tensor in tensors if id(tensor) not in names]:
            raise InputError(
                f"params holds a tensor of shape {tuple(stranger[0].shape)} that is not the model's."
            )
        groups.append(group | {"params": [names[id(tensor)] for tensor in tensors]})
    if not any(group["params"] for group in groups):
        raise InputError(
            "There is nothing to train: the model, or params=, has no parameter that requires grad."
        )
    return groups


def working_copy(model: nn.Module, trained: Values) -> nn.Module:
    """Owns a copy of the trained weights, and shares the rest."""
    module = copy_sharing_parameters(model, trained)
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name in trained)
    return module


def set_training_mode(module: nn.Module) -> None:
    """A frozen part stays in eval mode, so that its statistics and its features stay as they are."""
    module.train()
    for part in module.modules():
        parameters = list(part.parameters())
        if parameters and not any(parameter.requires_grad for parameter in parameters):
            part.eval()


@torch.no_grad()
def scatter(tensors: Collection[Tensor], amount: float) -> None:
    """Mixes noise into each tensor and keeps its mean and spread. At 1 nothing of the old values is left."""
    for tensor in tensors:
        noise, mean = torch.randn(tensor.shape).to(tensor), tensor.mean()
        std = float(tensor.std()) if tensor.numel() > 1 else 0.0
        tensor.copy_(
            mean + math.sqrt(1 - amount**2) * (tensor - mean) + amount * (std or _CONSTANT_SCATTER) * noise
        )


@torch.no_grad()
def continue_from(start: Posterior, chain: int, module: nn.Module, likelihood: Any) -> Values:
    """Puts a chain's last values into the module, and returns its ρ by parameter name if it has any."""
    component = start._components[chain % len(start._components)]
    values = component.fixed | (component.mean if isinstance(component, MeanField) else component.draws[-1])
    tensors = dict([*module.named_parameters(), *module.named_buffers()])
    for name, value in unprefixed(MODEL, values).items():
        if name not in tensors or tensors[name].shape != value.shape:
            raise InputError(
                f"start= is a posterior of another architecture: the model has no {name!r} of shape "
                f"{tuple(value.shape)}."
            )
        # Not in place: a frozen weight's memory is the caller's.
        tensors[name].data = torch.empty_like(tensors[name]).copy_(value)
    if isinstance(likelihood, nn.Module) and type(likelihood) is type(start._likelihood):
        learned = {name for name, tensor in likelihood.named_parameters() if tensor.requires_grad}
        saved, like = unprefixed(LIKELIHOOD, values), next(module.parameters())
        # A noise level that has no shape yet would also take the saved one's dtype.
        dtype = torch.promote_types(like.dtype, torch.float32)
        own = {
            name: saved[name].to(dtype) for name in learned & saved.keys() if saved[name].is_floating_point()
        }
        likelihood.load_state_dict(own, strict=False)
    return unprefixed(MODEL, component.rho) if isinstance(component, MeanField) else {}
