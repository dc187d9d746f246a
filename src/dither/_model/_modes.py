"""Which parts of a partly frozen model train. The others stay in eval mode, so that their features hold."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._pytree import tree_leaves

from dither._model._arguments import Arguments

_RANDOM = (nn.modules.dropout._DropoutNd, nn.MultiheadAttention, nn.RReLU)


def set_training_mode(module: nn.Module, eval_layers: Collection[str] = ()) -> None:
    """Frozen parts stay in eval mode, and so do those named in `eval_layers`."""
    module.train()
    for name, part in module.named_modules():
        if name in eval_layers or _trains(part) == {False}:
            part.eval()


def switch_off_randomness(module: nn.Module) -> None:
    """Any class but torch's may call dropout as a function, so only one with statistics goes on training."""
    for part in module.modules():
        has_state = any(True for _ in part.buffers(recurse=False)) and not list(part.children())
        is_steady = type(part).__module__.startswith("torch.nn.") and not isinstance(part, _RANDOM)
        part.training &= has_state or is_steady


def fed_by_frozen(module: nn.Module, x: Arguments) -> list[str]:
    """The layers without weights that only see frozen features, such as the dropout before a head.

    `module` is a copy, in which only the trained weights require grad.
    """
    if not (layers := dict(_layers_between(module, ""))):
        return []
    fed: dict[nn.Module, bool] = {}
    frozen_has_run = False

    def note_frozen(*_arguments: Any) -> None:
        nonlocal frozen_has_run
        frozen_has_run = True

    def note_layer(layer: nn.Module, args: Any, kwargs: Any) -> None:
        trained = any(
            value.requires_grad for value in tree_leaves([args, kwargs]) if isinstance(value, Tensor)
        )
        fed[layer] = fed.get(layer, True) and frozen_has_run and not trained

    hookable = [part for part in module.modules() if not isinstance(part, torch.jit.ScriptModule)]
    handles = [part.register_forward_hook(note_frozen) for part in hookable if _trains(part) == {False}]
    handles += [
        part.register_forward_pre_hook(note_layer, with_kwargs=True)
        for part in hookable
        if part in layers.values()
    ]
    try:
        with torch.enable_grad():
            x.copy().call(module.eval())
    finally:
        for handle in handles:
            handle.remove()
    return [name for name, layer in layers.items() if fed.get(layer)]


def switched_off(module: nn.Module) -> list[str]:
    """Dropout outside the trained parts that is in eval mode, as all of a pretrained model is when loaded."""
    layers = _layers_between(module, "")
    return [name for name, layer in layers if isinstance(layer, _DropoutNd) and not layer.training]


def _layers_between(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """Those without weights that belong neither to a wholly trained part nor to a wholly frozen one."""
    trains, children = _trains(module), list(module.named_children())
    if not trains and not children:
        yield name, module
    elif len(trains) != 1:
        for child_name, child in children:
            yield from _layers_between(child, f"{name}.{child_name}" if name else child_name)


def _trains(module: nn.Module) -> set[bool]:
    return {parameter.requires_grad for parameter in module.parameters()}
