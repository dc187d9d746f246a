"""Draws in ArviZ's format."""

import functools
from typing import Any

import torch

from dither._model import LIKELIHOOD, MODEL, Replay, checked_inputs
from dither._posterior._parts import Parts
from dither.errors import StateError


def to_datatree(parts: Parts, count: int, x: Any) -> Any:
    try:
        from arviz_base import from_dict
    except ImportError as error:
        raise StateError(
            "to_arviz() needs the arviz-base package. Install it, or dither's `arviz` extra."
        ) from error

    network, chains = parts.network, []
    for key, chain in enumerate(parts.chains):
        draws = [
            {
                name.removeprefix(MODEL): value.cpu().clone()
                for name, value in values.items()
                if name in network.trained or name.startswith(LIKELIHOOD)
            }
            for values in chain.sample(count, key)
        ]
        chains.append({name: torch.stack([draw[name] for draw in draws]) for name in draws[0]})
    groups = {"posterior": {name: _array([chain[name] for chain in chains]) for name in chains[0]}}
    if x is not None:
        arguments = checked_inputs(x)
        outputs = [
            network.run(Replay(functools.partial(chain.sample, count, key)), arguments, 1024)
            for key, chain in enumerate(parts.chains)
        ]
        groups["predictions"] = {"outputs": _array(outputs)}
    return from_dict(groups, check_conventions=False)


def _array(chains: list[torch.Tensor]) -> Any:
    stacked = torch.stack(chains).cpu()
    return (stacked.float() if stacked.element_size() < 4 else stacked).numpy()
