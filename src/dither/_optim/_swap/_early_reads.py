"""Finds a weight that the loss read before any module was called, and so before it could show a draw.

`model.forward(x)` does that if it begins with `x + self.position`. Autograd numbers its nodes as it makes
them, and runs them from the last to the first.
"""

from typing import Any

import torch
from torch import Tensor

from dither._optim._swap._passes import after_backward, backward_id


class EarlyReads:
    def __init__(self) -> None:
        self.early: set[int] = set()  # ids of leaves, like `reached`
        self.reached: set[int] = set()
        self._seen: set[Any] = set()
        # The backward pass that has run all its nodes from under the draw. A checkpoint nests another.
        self._past_the_draw: int | None = None

    @property
    def is_looking(self) -> bool:
        return self._past_the_draw is not None

    def look_upstream(self, first_node: int, *, is_first_call: bool) -> None:
        """From the running node, which is a call's output. `first_node` is the first made under the draw."""
        start: Any = torch._C._current_autograd_node()
        waiting, earliest = [start], start
        while waiting:
            node = waiting.pop()
            for source, _ in node.next_functions:
                if (leaf := getattr(source, "variable", None)) is not None:
                    self.reached.add(id(leaf))
                    if node._sequence_nr() < first_node:
                        self.early.add(id(leaf))
                elif source is not None and (source, is_first_call) not in self._seen:
                    self._seen.add((source, is_first_call))
                    waiting.append(source)
            if first_node <= node._sequence_nr() < earliest._sequence_nr():
                earliest = node
        if is_first_call:
            after_backward(earliest.register_hook(self._pass_the_draw).remove)
        after_backward(self.reset)

    def note_gradient(self, parameter: Tensor) -> None:
        """A branch beside the calls is not upstream of them. If it is older, its gradient comes later."""
        if self._past_the_draw == backward_id() and id(parameter) not in self.reached:
            self.early.add(id(parameter))

    def reset(self) -> None:
        self._seen, self._past_the_draw = set(), None

    def _pass_the_draw(self, *_gradients: Any) -> None:
        self._past_the_draw = backward_id()
