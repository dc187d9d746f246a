"""An optimizer's `state_dict`, from which a run goes on exactly."""

from typing import Any

from dither._model import MODEL
from dither._optim._method import Method
from dither._optim._trained import TrainedParameters
from dither.errors import InputError

_STATE_VERSION = 1


def with_own_state(saved: dict[str, Any], method: Method) -> dict[str, Any]:
    """`saved` is what torch makes of the optimizer."""
    trained = method.trained
    saved["state"] = {index: dict(state) for index, state in saved["state"].items()}
    for group in saved["param_groups"]:
        del group["prior"]
    own = {"version": _STATE_VERSION, "method": trained.traits.name, "shapes": _shapes(trained)}
    if trained.sharding is None:
        return saved | {"dither": own | method.state()}
    # torch.distributed.checkpoint saves one rank's value for each key, and does not look inside a tuple.
    return saved | {"state": {}, "dither": own | {_shard_name(trained): (saved["state"], method.state())}}


def checked_state(saved: dict[str, Any], method: Method) -> tuple[dict[int, Any], dict[str, Any]]:
    """This rank's part: each tensor's state, and the method's own."""
    states, own, trained = saved["state"], saved.get("dither", {}), method.trained
    if own.get("version", 0) > _STATE_VERSION:
        raise InputError("This optimizer state comes from a newer version of dither. Upgrade dither.")
    if own.get("method") != (name := trained.traits.name):
        raise InputError(f"This is the state of {own.get('method', 'another optimizer')}, not of {name}.")
    held, shard = [name for name in own if name.startswith("shard ")], _shard_name(trained)
    if shard not in (held or ["an unsharded model"]):
        raise InputError(
            f"This optimizer state is for {' and '.join(held) or 'an unsharded model'}, not for {shard}. "
            "Under FSDP2 each rank saves and loads its own. To change the number of ranks, pass the run's "
            "posterior as start=."
        )
    if held:
        states, own = own[shard][0], own | own[shard][1]
    if own["shapes"] != (shapes := _shapes(trained)):
        raise InputError(f"This optimizer state is for parameters of shapes {own['shapes']}, not {shapes}.")
    method.check_state(own)
    return states, own


def _shard_name(trained: TrainedParameters) -> str:
    ranks = None if trained.sharding is None else trained.sharding.ranks
    return "an unsharded model" if ranks is None else f"shard {ranks.own} of {ranks.count}"


def _shapes(trained: TrainedParameters) -> list[list[int] | None]:
    """None for a likelihood's parameter, which may take its shape from the first batch."""
    return [list(param.tensor.shape) if param.name.startswith(MODEL) else None for param in trained.params]
