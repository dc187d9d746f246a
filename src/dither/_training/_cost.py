"""How much arithmetic a model does. Counted, not timed, so that the defaults are the same everywhere."""

import threading

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from dither._model import Source, copy_sharing_parameters

_LOSS_AND_INDEXING = 50
# Counting installs global hooks, which would keep another thread's fit from being compiled.
counting = threading.RLock()


def cost_of_a_row(model: nn.Module, source: Source) -> float:
    """Multiply-adds in the forward pass. The counter misses some layers, so it is at least one a weight."""
    module, (x, y) = copy_sharing_parameters(model).eval(), source.head(2)
    weights = list(module.parameters())
    with counting, torch.no_grad(), FlopCounterMode(display=False) as counter:
        x.to(weights[0]).call(module)
    return (
        max(counter.get_total_flops() / 2 / len(y), sum(tensor.numel() for tensor in weights))
        + _LOSS_AND_INDEXING
    )
