"""Gathers a sharded model and its posterior's values, so that they work without the process group."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from dither._distributed import Sharding
from dither._model import Values
from dither._optim._parameter_state import ParameterState
from dither._posterior import WeightDistribution

# Where the hooks and marks that a plain copy must not inherit were defined.
_FOREIGN = ("torch.distributed.", "dither._model._hooks")
_MARKS = ("__composable_api", "_is_fsdp_managed_module", "_fsdp_use_orig_params", "__getstate__")


def whole_distribution(
    own: WeightDistribution, params: list[ParameterState], keep: Callable[[Values], Values]
) -> WeightDistribution:
    """On the CPU, since the model may not fit on one device. `keep` stores a whole draw."""
    by_name = {param.name: param for param in params}

    def whole(values: Values) -> Values:
        # In one order on every rank, since each is a collective.
        gathered = {name: param.whole(values[name]) for name, param in by_name.items() if name in values}
        return {name: value.cpu() for name, value in (values | gathered).items()}

    return own.map_tensors(whole, store=keep)


def whole_modules(sharding: Sharding, model: nn.Module, likelihood: Any) -> tuple[nn.Module, Any]:
    """Copies on the CPU, as they would be had fully_shard never seen them. FSDP refuses `deepcopy`."""
    from torch.distributed.fsdp import FSDPModule

    memo: dict[int, Any] = {}
    for parameter in model.parameters():
        value: Any = parameter.detach()
        if sharding.covers(parameter):
            value = sharding.whole(value.to_local(), parameter.shape)
        memo[id(parameter)] = nn.Parameter(value.to("cpu"), parameter.requires_grad)
    for module in model.modules():
        # fully_shard gives a unit a class that derives from FSDPModule and from the unit's own.
        kind: Any = next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))
        memo[id(module)] = kind.__new__(kind)
        for value in (*vars(module).values(), *module.buffers(recurse=False)):
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach()
    for module in model.modules():
        vars(memo[id(module)]).update(copy.deepcopy(_own_attributes(module), memo))
    likelihood = copy.deepcopy(likelihood, memo)
    return memo[id(model)].cpu(), likelihood.cpu() if isinstance(likelihood, nn.Module) else likelihood


def _own_attributes(module: nn.Module) -> dict[str, Any]:
    attributes = {name: value for name, value in vars(module).items() if not name.startswith(_MARKS)}
    attributes.pop("_compiled_call_impl", None)
    if _is_foreign(attributes.get("train")):
        del attributes["train"]
    for name, hooks in attributes.items():
        if name.endswith("_hooks") and isinstance(hooks, dict):
            attributes[name] = type(hooks)(
                (key, hook) for key, hook in hooks.items() if not _is_foreign(hook)
            )
    return attributes


def _is_foreign(hook: Any) -> bool:
    # torch wraps the hooks of load_state_dict.
    return str(getattr(getattr(hook, "hook", hook), "__module__", "")).startswith(_FOREIGN)
