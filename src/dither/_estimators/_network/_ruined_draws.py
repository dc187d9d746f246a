"""Leaves out the draws that a chain took while it had blown up.

A brisk chain runs near the edge of stability. Now and then it crosses it unnoticed, and may stay out for
good. Such draws fit the training rows far worse than the posterior's own scatter allows.
"""

import torch
from torch import Tensor

from dither._posterior import Posterior, parts_of, rebuilt

_FEWEST_DRAWS = 20
_DEVIATIONS, _NORMAL_MEDIAN_DEVIATION = 5, 0.6745


def without_ruined_draws(posterior: Posterior, losses: Tensor) -> Posterior:
    """`losses` has each stored draw's NLL, chain after chain. A chain that is mostly ruined goes whole."""
    chains, record = parts_of(posterior).chains, parts_of(posterior).record
    if len(losses) < _FEWEST_DRAWS:
        return posterior
    excess = losses.nan_to_num(torch.inf) - losses.nanmedian()
    sound = excess <= _DEVIATIONS * excess.abs().median() / _NORMAL_MEDIAN_DEVIATION
    of_chains = sound.split([chain.size for chain in chains])
    kept = {
        index: chains[index].with_draws(own.nonzero()[:, 0].tolist())
        for index, own in enumerate(of_chains)
        if 2 * own.sum() >= len(own)
    }
    if not kept:
        return posterior
    places = {index: place for place, index in enumerate(kept)}
    record = record | {
        "evidence": [record["evidence"][index] for index in kept],
        "history": [
            one | {"chain": places[one["chain"]]} for one in record["history"] if one["chain"] in kept
        ],
    }
    return rebuilt(posterior, chains=list(kept.values()), record=record)
