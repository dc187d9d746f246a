"""A model under FSDP2, in which each rank holds some rows of every sharded tensor."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dither._distributed._ranks import Ranks, in_a_job
from dither.errors import InputError, StateError

_SUPPORTED = "dither supports fully_shard over a one-dimensional mesh, with its default placement Shard(0)."


def is_sharded(model: nn.Module) -> bool:
    """Under either version of FSDP. The parameters would not tell: they are whole after a forward pass."""
    return in_a_job() and any(map(_is_managed, model.modules()))


def sharding_of(model: nn.Module) -> "Sharding | None":
    if not in_a_job():
        return None
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
    from torch.distributed.tensor import DTensor, Shard

    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    inside = {id(part) for unit in units for part in unit.modules()}
    for module in model.modules():
        if isinstance(module, FullyShardedDataParallel) or "_flat_param" in dir(module):
            raise InputError(f"The model is wrapped in FullyShardedDataParallel (FSDP1). {_SUPPORTED}")
        if _is_managed(module) and id(module) not in inside:
            raise InputError(
                "The optimizer was given only a part of a sharded module. Give it the module that went to "
                "fully_shard, and choose the part with params=."
            )
    for unit in units:
        unit.reshard()

    mesh = None
    for name, parameter in model.named_parameters():
        if not isinstance(parameter, DTensor):
            continue
        mesh = parameter.device_mesh if mesh is None else mesh
        if not _is_managed(model.get_submodule(name.rpartition(".")[0])):
            raise InputError(f"{name!r} is a DTensor that fully_shard did not make. {_SUPPORTED}")
        if not parameter.numel():
            raise InputError(
                f"{name!r} has no shape yet, so it cannot be sharded. Keep a likelihood that learns its "
                "noise level outside the model, or among fully_shard's ignored_params."
            )
        if parameter.placements != (Shard(0),) or parameter.device_mesh != mesh:
            raise InputError(
                f"{name!r} has the placements {parameter.placements} on {parameter.device_mesh}. {_SUPPORTED}"
            )
    return None if mesh is None else Sharding(units, mesh)


class Sharding:
    def __init__(self, units: list[Any], mesh: Any) -> None:
        self._units, self._mesh = units, mesh
        self.ranks = Ranks(mesh.get_group(), mesh.device_type)

    @staticmethod
    def covers(parameter: Tensor) -> bool:
        """A likelihood's parameters, and those that fully_shard ignores, are whole on every rank."""
        return hasattr(parameter, "_local_tensor")

    def reshard(self) -> None:
        """Drops the whole copies that a forward pass has left, which the next one would use again."""
        for unit in self._units:
            unit.reshard()

    def check_between_passes(self) -> None:
        if any(unit._get_fsdp_state()._training_state.name == "FORWARD" for unit in self._units):
            raise StateError(
                "The draw and the mean cannot be swapped once FSDP has begun to gather the weights. Call "
                "a method other than forward inside optimizer.sampled() or optimizer.mean()."
            )

    def own_rows(self, whole: Tensor) -> Tensor:
        rows = self._most_rows(whole.shape)
        return whole[self.ranks.own * rows : (self.ranks.own + 1) * rows]

    def whole(self, shard: Tensor, shape: torch.Size) -> Tensor:
        padded = shard.new_zeros((self._most_rows(shape), *shape[1:]))
        padded[: len(shard)] = shard.detach()
        return self.ranks.joined(padded)[: shape[0]].clone()

    def like_parameter(self, shard: Tensor, parameter: Any) -> Tensor:
        return type(parameter).from_local(
            shard.to(parameter._local_tensor),
            self._mesh,
            parameter.placements,
            shape=parameter.shape,
            stride=parameter.stride(),
        )

    def distributed(
        self, values: Mapping[str, Tensor], parameters: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Whole tensors, in the form that can be copied into the parameters of those names."""
        return dict(values) | {
            name: self.like_parameter(self.own_rows(values[name]), parameter)
            for name, parameter in parameters.items()
            if self.covers(parameter) and name in values and values[name].shape == parameter.shape
        }

    def _most_rows(self, shape: torch.Size) -> int:
        """The last ranks may have fewer, or none."""
        return -(-shape[0] // self.ranks.count)


def _is_managed(module: nn.Module) -> bool:
    return "_is_fsdp_managed_module" in vars(module)
