"""Reaches the tensors in nested tuples, lists and dicts, and if asked in the caller's own objects."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def is_graph(value: Any) -> bool:
    """One of PyTorch Geometric's, which have a length and items although they are no data set."""
    return hasattr(type(value), "stores")


def is_holder(value: Any) -> bool:
    """An object that keeps a batch's tensors in its attributes."""
    if isinstance(value, PackedSequence | SimpleNamespace) or is_graph(value):
        return True
    if callable(value) or hasattr(value, "__array__"):
        return False
    attributes = getattr(value, "__dict__", {}).values()
    return dataclasses.is_dataclass(value) or any(True for one in attributes for _ in tensors_in(one, ""))


def tensors_in(value: Any, name: str, *, objects: bool = False) -> Iterator[tuple[str, Tensor]]:
    """In the order of `mapped`, under the names that errors call them by."""
    if isinstance(value, Tensor):
        yield name, value
    else:
        for key, item in (_items(value, objects) or {}).items():
            yield from tensors_in(item, f"{name}[{key!r}]", objects=objects and _leads_on(value))


def mapped(
    value: Any, function: Callable[[Any], Any], applies: Callable[[Any], bool], *, objects: bool = False
) -> Any:
    """A copy, with `function` of each part that it `applies` to."""
    if applies(value):
        return function(value)
    if (items := _items(value, objects)) is None:
        return value
    objects = objects and _leads_on(value)
    return _with_items(value, {k: mapped(v, function, applies, objects=objects) for k, v in items.items()})


def _leads_on(value: Any) -> bool:
    """Whether objects inside it are opened too. An arbitrary one may lead back to itself."""
    return isinstance(value, dict | UserDict | tuple | list) or dataclasses.is_dataclass(value)


def _items(value: Any, objects: bool) -> dict[Any, Any] | None:
    if type(value) is dict or isinstance(value, UserDict):  # such as a tokenizer's BatchEncoding
        return dict(value)
    if type(value) in (tuple, list):
        return dict(enumerate(value))
    if not objects:
        return None
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        # A packed sequence's lengths must stay on the CPU.
        stays = "batch_sizes" if isinstance(value, PackedSequence) else None
        return {name: item for name, item in value._asdict().items() if name != stays}
    if is_graph(value):
        return {(at, name): item for at, store in enumerate(value.stores) for name, item in store.items()}
    if not is_holder(value):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(vars(value))


def _with_items(value: Any, items: dict[Any, Any]) -> Any:
    if type(value) is dict:
        return items
    if type(value) in (tuple, list):
        return type(value)(items.values())
    if isinstance(value, tuple):
        return value._replace(**items)  # type: ignore[attr-defined]
    value = copy.copy(value)
    if isinstance(value, UserDict):
        value.data = items
    elif is_graph(value):
        stores = value.stores
        for (at, name), item in items.items():
            stores[at][name] = item
    else:
        for name, item in items.items():
            object.__setattr__(value, name, item)  # it may be frozen
    return value
