"""Knows whether a training pass is under way: from a module's call until its graph is used up or dropped.

The backward pass reads the weights too, and so does a loss that uses one after the call.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dither._model import outside_compilation


class Pass:
    """The nodes of its graph keep it alive. As their hook, it hears that the backward pass has begun."""

    def __init__(self, passes: "Passes", first_node: int) -> None:
        """`first_node` is the number of the first autograd node that was made under the draw."""
        self._passes, self.first_node = weakref.ref(passes), first_node

    def __call__(self, _gradients: Any) -> None:
        if (passes := self._passes()) is not None:
            outside_compilation(passes.begin_backward, self)


class Passes:
    def __init__(self, before_backward: Callable[[int, bool], None], after_last: Callable[[], None]) -> None:
        """`before_backward` gets the first pass's `first_node`, and whether this is that pass."""
        self._before_backward, self._after_last = before_backward, after_last
        self.outermost: nn.Module | None = None  # the module whose call began the forward pass in progress
        self._depth = 0
        self._current: Pass | None = None
        self._held: Pass | None = None
        self._is_open: dict[weakref.ref[Pass], bool] = {}

    @property
    def under_way(self) -> bool:
        return self.outermost is not None or any(self._is_open.values())

    def enter(self, module: nn.Module, first_node: int) -> None:
        """When the outermost module is called, which it may do to itself."""
        self.outermost, self._depth = module, self._depth + 1
        if self._current is None and torch.is_grad_enabled():
            self._current = self._open(first_node)

    def mark(self, outputs: Any) -> None:
        """An inner module's outputs may outlive the model's, as features that a hook has taken do."""
        if self._current is not None and isinstance(outputs, Tensor):
            node: Any = outputs.grad_fn
            if node is not None:
                node.metadata[self] = self._current

    def leave(self, outputs: Any, *, follow: bool) -> None:
        """Without `follow`, or where the outputs do not lead to a graph, the pass lasts until `end_all`."""
        self._depth -= 1
        if self._depth:
            return
        current, self._current, self.outermost = self._current, None, None
        if current is not None:
            # The graph that a torch.func transform shows is not the one that reaches the parameters.
            nodes = set(_nodes(outputs)) if follow and not torch._C._are_functorch_transforms_active() else ()
            for node in nodes:
                node.register_prehook(current)
            if outputs is None and sys.exc_info()[0] is not None:
                self._is_open[weakref.ref(current)] = False
            elif not nodes:
                self.hold(current.first_node)
        self._report()

    def hold(self, first_node: int) -> None:
        """Opens a pass that lasts until `end_all`."""
        self._held = self._held or self._open(first_node)

    def begin_backward(self, one: Pass) -> None:
        if (reference := weakref.ref(one)) not in self._is_open:
            return
        self._is_open[reference] = True
        first = next(iter(self._is_open))() or one
        self._before_backward(first.first_node, first is one)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            after_backward(functools.partial(self._end, reference))

    def end_all(self) -> None:
        """A backward pass opens its own again."""
        self._is_open = dict.fromkeys(list(self._is_open), False)
        self.outermost, self._depth, self._current, self._held = None, 0, None, None

    def forget(self) -> None:
        """The draw that they saw is gone."""
        self._is_open = {}
        self.end_all()

    def _open(self, first_node: int) -> Pass:
        one = Pass(self, first_node)
        self._is_open[weakref.ref(one, self._drop)] = True
        return one

    def _end(self, reference: "weakref.ref[Pass]") -> None:
        if reference in self._is_open:
            self._is_open[reference] = False
            self._report()

    def _drop(self, reference: "weakref.ref[Pass]") -> None:
        if self._is_open.pop(reference, False):
            self._report()

    def _report(self) -> None:
        if not self.under_way:
            outside_compilation(self._after_last)


def backward_id() -> int:
    """Of the backward pass in progress, or -1."""
    return torch._C._current_graph_task_id()


def after_backward(function: Callable[[], None]) -> None:
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(functools.partial(outside_compilation, function))


def _nodes(outputs: Any) -> Iterator[Any]:
    if isinstance(outputs, Tensor):
        # Writing to a view replaces its node, while its base's stays in the graph.
        base = outputs._base
        if (node := (base is not None and base.grad_fn) or outputs.grad_fn) is not None:
            yield node
    elif isinstance(outputs, Mapping | tuple | list):
        for part in outputs.values() if isinstance(outputs, Mapping) else outputs:
            yield from _nodes(part)
