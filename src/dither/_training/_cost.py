"""How much arithmetic a model does. Counted, not timed, so that the defaults are the same everywhere."""

import threading

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode, _FlopCounterMode

from dither._model import Source, copy_sharing_parameters, like_of

_LOSS_AND_INDEXING = 50
# Counting installs global hooks, which would keep another thread's fit from being compiled.
counting = threading.RLock()


def cost_of_a_row(model: nn.Module, source: Source) -> float:
    """Multiply-adds in the forward pass. The counter misses some layers, so it is at least one a weight."""
    module = copy_sharing_parameters(model).eval()
    x, y = source.head(2 if source.can_be_cut else source.own_batch_size or source.rows)
    weights = list(module.parameters())
    counter = FlopCounterMode(display=False)
    # Without the hooks by which it tells modules apart, which fail on a derivative inside `forward`.
    with counting, torch.no_grad(), _FlopCounterMode(counter):
        x.to(like_of(module)).copy().call(module)
    return (
        max(counter.get_total_flops() / 2 / len(y), sum(tensor.numel() for tensor in weights))
        + _LOSS_AND_INDEXING
    )
