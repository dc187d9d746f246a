"""How much arithmetic a model does. Counted, not timed, so that the defaults are the same everywhere."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from dither._model import Source, copy_sharing_parameters, like_of

_LOSS_AND_INDEXING = 50


def cost_of_a_row(model: nn.Module, source: Source, *, fused_layers: bool = True) -> float:
    """Multiply-adds in the forward pass, and at least one a weight.

    A checkpoint of format 1 was planned without the `fused_layers`, such as an LSTM's.
    """
    module = copy_sharing_parameters(model).eval()
    x, y = source.head(2 if source.can_be_cut else source.own_batch_size or source.rows)
    with torch.no_grad(), _Counter() as counter:
        x.to(like_of(module)).copy().call(module)
    total = counter.known + counter.fused * fused_layers
    return max(total / len(y), sum(map(torch.numel, module.parameters()))) + _LOSS_AND_INDEXING


class _Counter(TorchDispatchMode):
    """An operator that torch has no formula for is taken to apply its matrices at each place of its input."""

    known = fused = 0.0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        if formula := flop_registry.get(getattr(operator, "overloadpacket", None)):
            self.known += formula(*args, **kwargs, out_val=result) / 2
        else:
            matrices = [one for one in tree_leaves(args) if isinstance(one, nn.Parameter) and one.ndim == 2]
            # One alone is looked up or added, as learned positions are.
            if len(matrices) > 1 and isinstance(x := args[0], Tensor):
                self.fused += sum(map(torch.numel, matrices)) * x.numel() / x.size(-1)
        return result
