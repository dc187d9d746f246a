"""Holds a likelihood to the model: which axis of the outputs it reads, and whether they can be logits."""

import contextlib
import copy
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dither import _random
from dither._model import Arguments, copy_sharing_parameters
from dither.errors import InputError
from dither.likelihoods import Bernoulli, Categorical, _OverAxis

TRIAL_ROWS = 8
# The spreads of trial weights. The larger ones take any unbounded output far from [0, 1].
_TRIAL_STDS = [3.0**power for power in range(8)]


def settled(likelihood: Any, model: nn.Module, x: Arguments, y: Tensor) -> Any:
    """The likelihood to train with, given a few rows. It is a copy unless it is part of the model.

    The model is left as it is, and so is torch's generator.
    """
    if not (isinstance(likelihood, _OverAxis) or takes_logits(likelihood)):
        return likelihood
    if not any(part is likelihood for part in model.modules()):
        likelihood = copy.deepcopy(likelihood)
    with _trial_copy(model) as module:
        outputs = _call(module, x)
        if outputs is not None and needs_axis(likelihood, outputs.ndim):
            likelihood._find_axis(outputs, y.shape)
    if outputs is not None and takes_logits(likelihood) and within_unit_range(outputs):
        check_logits(likelihood, model, x)
    return likelihood


def takes_logits(likelihood: Any) -> bool:
    """A subclass may take anything."""
    return type(likelihood) in (Categorical, Bernoulli)


def needs_axis(likelihood: Any, ndim: int) -> bool:
    return isinstance(likelihood, _OverAxis) and likelihood.dim is None and ndim > 2


def within_unit_range(outputs: Tensor) -> bool:
    return not ((outputs < 0) | (outputs > 1 + torch.finfo(torch.bfloat16).eps)).any()


def find_axis(likelihood: _OverAxis, model: nn.Module, trained: Collection[str], x: Arguments) -> None:
    """For a likelihood that has seen no targets."""
    with _trial_copy(model, trained) as module:
        outputs = _call(module, _few_rows(module, x))
    if outputs is not None:
        likelihood._find_axis(outputs)


def check_logits(likelihood: Any, model: nn.Module, x: Arguments) -> None:
    """Refuses a model whose outputs stay between 0 and 1 whatever its weights, however it is written."""
    generator, highest = torch.Generator().manual_seed(0), 0.0
    with _trial_copy(model) as module, torch.no_grad():
        x = _few_rows(module, x)
        weights = [one for one in module.parameters() if one.is_floating_point()]
        # Biases and gains nearly always decide it, and spare a large model a copy of its matrices.
        for chosen in ([one for one in weights if one.ndim < 2], weights):
            for std in _TRIAL_STDS:
                for one in chosen:
                    one.data = std * torch.randn(one.shape, generator=generator, device="cpu").to(one)
                outputs = _call(module, x)
                if outputs is None or not outputs.numel() or not within_unit_range(outputs):
                    return
                highest = max(highest, float(outputs.nan_to_num(0.0).max()))
    if highest > 0:
        layer, loss = ("Softmax", "cross_entropy")
        if type(likelihood) is Bernoulli:
            layer, loss = ("Sigmoid", "binary_cross_entropy_with_logits")
        raise InputError(
            f"The model's outputs are probabilities: they stay between 0 and 1 whatever its weights. A "
            f"{type(likelihood).__name__} likelihood takes logits. Remove the final {layer}, or whatever "
            f"does its work, and in your own loop use {loss}."
        )


@contextlib.contextmanager
def _trial_copy(model: nn.Module, trained: Collection[str] | None = None) -> Iterator[nn.Module]:
    """In eval mode, and it leaves a graph."""
    devices = {one.device for one in model.parameters() if one.is_cuda}
    with torch.inference_mode(False), torch.enable_grad(), _random.rewinding(devices):
        own = {name: one for name, one in model.named_parameters() if one.is_inference()}
        module = copy_sharing_parameters(model, own).eval()
        for name, one in module.named_parameters():
            one.requires_grad_(one.requires_grad or name in (trained or ()))
        yield module


def _few_rows(module: nn.Module, x: Arguments) -> Arguments:
    """Two at least, since a model that ends in squeeze() drops the axis of one. A graph must stay whole."""
    if not x.rows:
        return x
    few = x.take(slice(0, TRIAL_ROWS) if x.rows > 1 else torch.zeros(2, dtype=torch.int64))
    return x if _call(module, few) is None else few


def _call(module: nn.Module, x: Arguments) -> Tensor | None:
    """None if the model fails. If the fault is not the trial's, the real pass will report it."""
    like = next((one for one in module.parameters() if one.is_floating_point()), torch.empty(0))
    torch.clear_autocast_cache()
    try:
        return x.detach().to(like).copy().call(module)
    except Exception:
        return None
