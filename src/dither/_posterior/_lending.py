"""A module that holds one draw, for the user's own methods."""

import itertools

import torch
from torch import nn

from dither import _checks
from dither._model import read_for
from dither._posterior._parts import HowMany, Parts
from dither.errors import InputError, StateError


@torch.inference_mode(False)
@torch.no_grad()
def lent_module(parts: Parts, draw: int, draws: HowMany, seed: int, *, copy_frozen: bool) -> nn.Module:
    if parts.chains[0].is_linearised:
        raise StateError(
            "This posterior predicts through the linearised model, and its draws fit far worse in the module "
            "itself. Use laplace() on the last layer alone, or fit() for these weights."
        )
    if _checks.count("draw", draw, at_least=0) >= (count := len(parts.shares(draws))):
        stored, more = parts.stored_draws, " Pass a larger draws=."
        raise InputError(
            f"There is no draw {draw}: they run from 0 to {count - 1}.{more * (stored != count)}"
        )
    values, network = next(itertools.islice(parts.draws(draws, seed), int(draw), None)), parts.network
    module = network.holding(values | network.frozen if copy_frozen else values, {}).eval()
    read_for(module, None)
    return module
