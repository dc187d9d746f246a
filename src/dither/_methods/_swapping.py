"""The side of Bayes by Backprop that decides whether the module holds a draw or the mean."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

from dither._distributed import inner_module
from dither._model import Network
from dither._optim import PosteriorOptimizer, WeightSwap, Work
from dither._posterior import Family, WeightDistribution
from dither.errors import StateError


class SwappingOptimizer(PosteriorOptimizer):
    def __init__(self, model: nn.Module, family: Family, **shared: Any) -> None:
        inner = inner_module(model) if isinstance(model, nn.Module) else model
        self._swap = WeightSwap(inner, family, fused=shared["fused"])
        self._release_with_self()
        super().__init__(model, **shared)
        self._swap.key = self._key

    @contextlib.contextmanager
    def sampled(self) -> Iterator[None]:
        """Forward passes see a draw, whatever the mode. Call `backward()` inside the block too.

        Each block gets a fresh draw, unless a gradient of the current one still waits for `step()`.
        """
        with self._swap.fresh_draw(), self._holding(draw=True):
            yield

    @contextlib.contextmanager
    def mean(self) -> Iterator[None]:
        """The module holds the mean, whatever the mode. Edits to the weights made here are kept."""
        with self._holding(draw=False):
            yield

    def release(self) -> None:
        """Puts the mean back for good and removes the hooks, as deleting the optimizer also does."""
        self._swap.release()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._swap.gradient_was_drawn = None
        super().zero_grad(set_to_none)

    def __getstate__(self) -> dict[str, Any]:
        self._swap.hold_mean()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_swap" in state and not self._swap.released:
            self._swap.add([])
            self._release_with_self()

    def _release_with_self(self) -> None:
        # Weakly, or a model that refers to its optimizer would keep both alive for ever.
        weakref.finalize(self, _release, weakref.ref(self._swap)).atexit = False

    @contextlib.contextmanager
    def _holding(self, *, draw: bool) -> Iterator[None]:
        swap = self._swap
        outer, swap.override = swap.override, draw
        swap.blocks += 1
        try:
            swap.settle()
            yield
        except BaseException:
            swap.hold_mean()
            raise
        finally:
            swap.override = outer
            swap.blocks -= 1
        swap.settle()

    def _use_gradient(self) -> None:
        try:
            super()._use_gradient()
        except BaseException:
            self._swap.end_passes()
            raise
        self._swap.settle()

    def _gather(self) -> list[Work]:
        swap = self._swap
        from_draw = swap.last_saw_draw if swap.gradient_was_drawn is None else swap.gradient_was_drawn
        if swap.slots and not (from_draw or swap.released):
            if swap.override is False:
                cause = "the forward pass ran inside optimizer.mean()"
            elif swap.model.training:
                cause = "it was computed in eval mode, or without calling the module"
            else:
                cause = "the model is in eval mode, as pretrained models are when loaded"
            raise StateError(
                f"This gradient was taken at the mean, not at a draw, which would inflate the spread: "
                f"{cause}. Call model.train(), or run the forward and backward passes inside "
                "`with optimizer.sampled():`."
            )
        return self._gather_at(swap.before_step())

    def _settle(self) -> None:
        self._swap.drop_draw()

    def _with_statistics(self, network: Network, component: WeightDistribution) -> WeightDistribution:
        calls = self._swap.calls
        return component if calls is None else calls.with_statistics(network, component)

    def _noise_position(self) -> tuple[int, ...]:
        return self._key, self._swap.tick

    def _hidden_draw(self) -> tuple[int, ...]:
        return self._noise_position()

    def _prepare_shared_draw(self) -> bool:
        self._swap.undo_detours()
        return self._swap.wants_draw

    def _own_state(self) -> dict[str, Any]:
        self._swap.read_mean()
        return super()._own_state() | {"tick": self._swap.tick, "detours": self._swap.detours}

    def _load_own_state(self, own: dict[str, Any]) -> None:
        self._swap.move_on()
        super()._load_own_state(own)
        self._swap.key, self._swap.tick, self._swap.detours = self._key, own["tick"], own.get("detours", 0)


def _release(reference: "weakref.ref[WeightSwap]") -> None:
    if (swap := reference()) is not None:
        swap.release()
