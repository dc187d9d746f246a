"""Hooks on the user's modules that a copy or a pickle of the model does not inherit."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_always_called",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
)


class Hook:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> None:
        self._function(*arguments)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., None]:
        # Reached only through a module whose own __deepcopy__ bypasses __getstate__.
        return _ignore


class PlainCopies:
    """Stands in for one module's `__getstate__`, which `copy` and `pickle` look up on the instance."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)
        self._owners: dict[Callable[[], None], list[RemovableHandle]] = {}

    @classmethod
    def install(
        cls, module: nn.Module, before_copy: Callable[[], None], handles: list[RemovableHandle]
    ) -> None:
        """Copies of the module will be made after `before_copy()`, and without these hooks."""
        attributes = vars(module)
        if "__getstate__" not in attributes:
            # A parametrized module deep-copies its attributes in order, so this must precede the parameters.
            reordered = {"__getstate__": cls(module)} | attributes
            attributes.clear()
            attributes.update(reordered)
        attributes["__getstate__"]._owners[before_copy] = handles

    @staticmethod
    def uninstall(module: nn.Module, before_copy: Callable[[], None]) -> None:
        owners = vars(module)["__getstate__"]._owners
        for handle in owners.pop(before_copy):
            handle.remove()
        if not owners:
            del vars(module)["__getstate__"]

    def __call__(self) -> Any:
        for before_copy in self._owners:
            before_copy()
        module: Any = self._module()
        kind: Any = type(module)
        state = dict(kind.__getstate__(module))
        state.pop("__getstate__", None)
        if isinstance(state.get("train"), ModeWatch):
            del state["train"]
        ours = {handle.id for handles in self._owners.values() for handle in handles}
        for name in _HOOKS:
            state[name] = type(state[name])(
                (key, hook) for key, hook in state[name].items() if key not in ours
            )
        return state

    def __deepcopy__(self, memo: dict[int, Any]) -> "PlainCopies":
        for before_copy in self._owners:
            before_copy()
        return PlainCopies(memo[id(self._module())])


class ModeWatch:
    """Stands in for one module's `train`, which `eval` calls too. torch has no hook for either."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)
        self._listeners: list[Callable[[], None]] = []

    @classmethod
    def install(cls, module: nn.Module, listener: Callable[[], None]) -> None:
        if isinstance(watch := vars(module).setdefault("train", cls(module)), cls):
            watch._listeners.append(listener)

    @classmethod
    def uninstall(cls, module: nn.Module, listener: Callable[[], None]) -> None:
        if isinstance(watch := vars(module).get("train"), cls) and listener in watch._listeners:
            watch._listeners.remove(listener)
            if not watch._listeners:
                del vars(module)["train"]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        module: Any = self._module()
        result = type(module).train(module, *arguments, **keywords)
        for listener in self._listeners:
            outside_compilation(listener)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self._module())]
        return type(twin).train.__get__(twin)


def outside_compilation(function: Callable[..., None], *arguments: Any) -> None:
    if torch.compiler.is_compiling():
        function = torch.compiler.disable(function)
    function(*arguments)


def _ignore(*arguments: Any) -> None:
    pass
