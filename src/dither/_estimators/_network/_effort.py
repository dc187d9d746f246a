"""How an estimator's network is trained: priors, batches, and a length that follows the data's size."""

import math
from typing import Any

import pandas as pd
from torch import Tensor, nn

from dither import priors
from dither._methods import METHODS, keywords_of
from dither._traits import Traits
from dither.schedules import Cosine

_CHAINS = 4
_MOST_ROWS_IN_A_WHOLE_BATCH, _BATCH_SIZE = 1200, 512
# Few rows need as many steps as many do: their posterior is wider, and a step is no longer.
_FEWEST_STEPS, _USUAL_STEPS, _STEPS_A_ROOT_ROW = 2000, 12_000, 240
_FEWEST_AT_LOW_EFFORT = 1000
# A short run's share of those steps, the parts of it that are compared, and the fall that rejects it.
_SHORT, _COMPARED, _LEAST_FALL = 0.25, ((0.35, 0.6), (0.75, 1.0)), 0.02
# Weights times rows. Dearer steps, as on a very wide table, are fewer.
_DEAR_STEP = 3e6
# A point estimate's noise level follows its residuals down, so it must stop long before it has converged.
_SHARE_FOR_MAP, _FEWEST_FOR_MAP = 0.05, 200
# Friction is low so that a chain coasts far. The noise of batches needs more, or would force the step down.
_FRICTION, _FRICTION_WITH_BATCHES = 0.002, 0.003
# A chain takes 1/friction steps to warm up, and a short burn-in must still hold some of those.
_WARMINGS, _MOST_FRICTION = 6, 0.1
_BURN_IN, _BURN_IN_WITH_BATCHES = 0.3, 0.5
# A large network's draws cost more to run, and its data leaves less doubt for them to cover.
_DRAWS, _DRAWS_OF_A_LARGE_NETWORK, _LARGE_NETWORK = 200, 100, 2000


def runs(
    method: str, rows: int, network: nn.Module, chains: int | None, effort: float, *, logits: bool
) -> list[dict[str, Any]]:
    """The keywords of `fit` for a short run, and for the full one that is made unless that settles.

    The second starts afresh. From the first's weights, its opening descent would overfit.
    """
    short, full = (
        run_settings(method, rows, network, chains, share * effort, logits=logits) for share in (_SHORT, 1)
    )
    return (
        [short, full]
        if METHODS[method].traits.is_sampler and 2 * short["epochs"] <= full["epochs"]
        else [full]
    )


def has_settled(history: list[dict[str, float]], targets: int | None) -> bool:
    """Whether the training error has stopped falling, by a margin of the chains' standard error.

    That of classes is the NLL itself. For real `targets` a fall of 0.02 in each one's NLL is 2% of its error.
    """
    entries = pd.DataFrame(history)
    progress = entries["step"] / entries["step"].max()
    middle, end = (entries[progress.between(*part)].groupby("chain")["nll"].mean() for part in _COMPARED)
    falls = middle - end
    return bool(falls.mean() + (falls.sem() if len(falls) > 1 else 0) < _LEAST_FALL * (targets or end.mean()))


def run_settings(
    method: str, rows: int, network: nn.Module, chains: int | None, effort: float, *, logits: bool
) -> dict[str, Any]:
    """The keywords of `fit`."""
    weights, chains = sum(tensor.numel() for tensor in network.parameters()), chains or _CHAINS
    traits, whole = METHODS[method].traits, rows <= _MOST_ROWS_IN_A_WHOLE_BATCH
    batch_size = rows if whole else _BATCH_SIZE
    batches = math.ceil(rows / batch_size)
    wanted = max(_USUAL_STEPS, _STEPS_A_ROOT_ROW * math.sqrt(rows))
    wanted = max(wanted * min(_DEAR_STEP / (weights * batch_size), 1) ** 0.5, _FEWEST_STEPS)
    wanted = max(wanted * effort, _FEWEST_AT_LOW_EFFORT)
    if traits.is_point:
        wanted = max(wanted * _SHARE_FOR_MAP, _FEWEST_FOR_MAP)
    epochs = math.ceil(wanted / batches)
    groups = [
        {"params": [name], "prior": _prior(traits, tensor, first=not index)}
        for index, (name, tensor) in enumerate(network.named_parameters())
    ]
    if logits and traits.is_sampler and len(groups) > 2:
        # A standardised target is about 1, but the logits of classes that hardly overlap are about 10.
        groups[-2]["prior"] = priors.Hierarchical(3.0, init_std=2.0)
    settings: dict[str, Any] = {
        "epochs": epochs,
        "batch_size": batch_size,
        "chains": chains,
        "params": groups,
    }
    if not traits.is_sampler:
        return settings | {"lr": Cosine(1e-2 * METHODS[method].rate_unit, epochs * batches)}
    draws = _DRAWS if weights <= _LARGE_NETWORK else _DRAWS_OF_A_LARGE_NETWORK
    burn_in = int((_BURN_IN if whole else _BURN_IN_WITH_BATCHES) * epochs * batches)
    if "friction" in keywords_of(method):
        least = min(_WARMINGS / burn_in, _MOST_FRICTION)
        settings["friction"] = max(_FRICTION if whole else _FRICTION_WITH_BATCHES, least)
    return settings | {"pace": "brisk", "burn_in": burn_in, "max_draws": math.ceil(draws / chains)}


def _prior(traits: Traits, tensor: Tensor, *, first: bool) -> Any:
    inputs = tensor.shape[-1]
    if not traits.is_sampler:
        return priors.Normal(inputs**-0.5 if tensor.ndim > 1 else 1.0)
    if tensor.ndim == 1:
        return priors.Hierarchical()
    if not first:
        return priors.Hierarchical(0.3, init_std=2 * inputs**-0.5)
    # The more inputs, the fewer are expected to matter. Their scales start small, since the data raises
    # one quickly, while one that it leaves alone falls only by a slow random walk.
    return priors.Hierarchical(1 / inputs, per_input=True, init_std=0.3 * inputs**-0.5)
