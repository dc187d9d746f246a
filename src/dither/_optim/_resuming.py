"""An optimizer's `state_dict`, from which a run goes on exactly."""

from typing import Any, ClassVar

from dither._model import MODEL
from dither._optim._groups import GroupedOptimizer
from dither._traits import Traits
from dither.errors import InputError

_STATE_VERSION = 1


class ResumableOptimizer(GroupedOptimizer):
    """A subclass adds what it keeps outside the slots to `_own_state` and `_load_own_state`."""

    traits: ClassVar[Traits]

    def state_dict(self) -> dict[str, Any]:
        """All that an exact resume needs besides the model's own. It loads with `weights_only=True`."""
        saved = super().state_dict()
        saved["state"] = {index: dict(state) for index, state in saved["state"].items()}
        for group in saved["param_groups"]:
            del group["prior"]
        own = {"version": _STATE_VERSION, "method": self.traits.name, "shapes": self._shapes()}
        if self._sharding is None:
            return saved | {"dither": own | self._own_state()}
        # torch.distributed.checkpoint saves one rank's value for each key, and does not look inside a tuple.
        return saved | {
            "state": {},
            "dither": own | {self._shard_name(): (saved["state"], self._own_state())},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Into an optimizer built with the same arguments. Load the model's state as well."""
        own = state_dict.get("dither", {})
        if own.get("version", 0) > _STATE_VERSION:
            raise InputError("This optimizer state comes from a newer version of dither. Upgrade dither.")
        if own.get("method") != self.traits.name:
            raise InputError(
                f"This is the state of {own.get('method', 'another optimizer')}, not of {self.traits.name}."
            )
        states, own = self._own_part(state_dict["state"], own)
        self._check_state(own)
        kept = [{"prior": group["prior"]} for group in self.param_groups]
        # torch would cast the state to each parameter's dtype, and share its memory with the source.
        super().load_state_dict(state_dict | {"state": {}})
        for group, prior in zip(self.param_groups, kept, strict=True):
            group.update(prior)
        self._load_own_state(own)
        for index, slot in enumerate(self._slots):
            slot.load(states.get(index, {}))
            self.state[slot.parameter] = slot.state

    def _shard_name(self) -> str:
        ranks = None if self._sharding is None else self._sharding.ranks
        return "an unsharded model" if ranks is None else f"shard {ranks.own} of {ranks.count}"

    def _own_part(self, states: dict[int, Any], own: dict[str, Any]) -> tuple[dict[int, Any], dict[str, Any]]:
        held = [name for name in own if name.startswith("shard ")]
        if self._shard_name() not in (held or ["an unsharded model"]):
            raise InputError(
                f"This optimizer state is for {' and '.join(held) or 'an unsharded model'}, not for "
                f"{self._shard_name()}. Under FSDP2 each rank saves and loads its own. To change the number "
                "of ranks, pass the run's posterior as start=."
            )
        if held:
            states, rest = own[self._shard_name()]
            return states, own | rest
        return states, own

    def _shapes(self) -> list[list[int] | None]:
        """None for a likelihood's parameter, which may take its shape from the first batch."""
        return [list(slot.parameter.shape) if slot.name.startswith(MODEL) else None for slot in self._slots]

    def _check_state(self, own: dict[str, Any]) -> None:
        if own["shapes"] != self._shapes():
            raise InputError(
                f"This optimizer state is for parameters of shapes {own['shapes']}, not {self._shapes()}."
            )

    def _own_state(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load_own_state(self, own: dict[str, Any]) -> None:
        raise NotImplementedError
