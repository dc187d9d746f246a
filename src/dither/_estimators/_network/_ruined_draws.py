"""Leaves out the draws that a chain took while it had blown up.

A brisk chain runs near the edge of stability. Now and then it crosses it unnoticed, and may stay out for
good. Such draws fit the training rows far worse than the posterior's own scatter allows.
"""

from dataclasses import replace

import torch
from torch import Tensor

from dither._posterior import Draws, Posterior

_FEWEST_DRAWS = 20
_DEVIATIONS, _NORMAL_MEDIAN_DEVIATION = 5, 0.6745


def without_ruined_draws(posterior: Posterior, losses: Tensor) -> Posterior:
    """`losses` has each stored draw's NLL, chain after chain. A chain that is mostly ruined goes whole."""
    chains = [chain for chain in posterior._components if isinstance(chain, Draws)]
    if not chains or len(losses) < _FEWEST_DRAWS:
        return posterior
    excess = losses.nan_to_num(torch.inf) - losses.nanmedian()
    sound = excess <= _DEVIATIONS * excess.abs().median() / _NORMAL_MEDIAN_DEVIATION
    kept = {
        index: replace(
            chain,
            draws=[draw for draw, keep in zip(chain.draws, own, strict=True) if keep],
            weights=[weight for weight, keep in zip(chain.weights, own, strict=True) if keep],
        )
        for index, (chain, own) in enumerate(
            zip(chains, sound.split([len(c.draws) for c in chains]), strict=True)
        )
        if 2 * own.sum() >= len(own)
    }
    if not kept:
        return posterior
    record, places = posterior._record, {index: place for place, index in enumerate(kept)}
    record = record | {
        "evidence": [record["evidence"][index] for index in kept],
        "history": [
            one | {"chain": places[one["chain"]]} for one in record["history"] if one["chain"] in kept
        ],
    }
    return Posterior(posterior._network, posterior._likelihood, list(kept.values()), record)
