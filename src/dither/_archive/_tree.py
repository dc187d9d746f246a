"""A tree with tensors in it as JSON and named tensors, and back. docs/files.md describes the nodes.

Reading builds only dicts, lists, numbers, strings and tensors, so it never runs code.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from dither._archive._bytes import Stacked

# safetensors allows a header of 100 MB, and each tensor takes a few hundred bytes of it.
_MOST_SEPARATE_TENSORS = 50_000
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


class Encoded:
    """A tree's `content` and `tensors`, and the lowest format `version` that has all of its nodes."""

    def __init__(self, tree: Any) -> None:
        self.tensors: dict[str, Tensor | Stacked] = {}
        self.version = 1
        self._keys: dict[Any, str] = {}
        self._by_columns = sum(isinstance(one, Tensor) for one in tree_leaves(tree)) > _MOST_SEPARATE_TENSORS
        self.content = json.dumps(self._node(tree, ""))

    def _node(self, value: Any, key: str) -> Any:
        if isinstance(value, Tensor):
            return self._dense(value, key) if value.layout == torch.strided else self._sparse(value, key)

        def child(name: Any, item: Any) -> Any:
            return self._node(item, f"{key}/{name}" if key else str(name))

        if isinstance(value, Mapping):
            if all(isinstance(name, str) for name in value):
                return {name: child(name, item) for name, item in value.items()}
            return {"$items": [[name, child(name, item)] for name, item in value.items()]}
        if not isinstance(value, list | tuple):
            return str(value) if isinstance(value, torch.dtype) else value
        if self._by_columns and _are_draws(value):
            self.version = 2
            columns = {name: self._column([row[name] for row in value], f"{key}/{name}") for name in value[0]}
            return {"$columns": columns}
        return [child(index, item) for index, item in enumerate(value)]

    def _dense(self, value: Tensor, key: str) -> dict[str, Any]:
        # Noise follows the order in memory, so a channels_last tensor must come back as one.
        layout = {} if value.is_contiguous() else {"order": list(value.dim_order())}
        return {"$tensor": self._stored(_view(value), key, value), **layout}

    def _sparse(self, value: Tensor, key: str) -> dict[str, Any]:
        self.version = 2
        parts = [getattr(value.detach(), name)() for name in _SPARSE_PARTS[value.layout]]
        return {
            "$sparse": str(value.layout).removeprefix("torch.sparse_"),
            "shape": list(value.shape),
            "parts": self._node(parts, key),
        } | ({"coalesced": value.is_coalesced()} if value.is_sparse else {})

    def _column(self, values: list[Tensor], key: str) -> Any:
        form = torch.strided, values[0].dtype, values[0].shape
        if not all((one.layout, one.dtype, one.shape) == form and one.is_contiguous() for one in values):
            return self._node(values, key)
        views = [_view(one) for one in values]
        distinct = dict(zip(views, values, strict=True))
        node = {"$stack": self._stored(tuple(distinct), key, Stacked(list(distinct.values())))}
        if len(distinct) == len(values):
            return node
        places = {view: place for place, view in enumerate(distinct)}
        return node | {"rows": [places[view] for view in views]}

    def _stored(self, memory: Any, key: str, value: Tensor | Stacked) -> str:
        """Values that share their memory go in once."""
        key = self._keys.setdefault(memory, key)
        self.tensors.setdefault(key, value)
        return key


def decode(content: str, tensors: dict[str, Tensor], *, mapped: bool) -> Any:
    """Without `mapped`, each tensor gets memory of its own. What was one tensor is one again."""
    made: dict[Any, Any] = {}

    def own(value: Tensor) -> Tensor:
        return value if mapped else value.clone()

    def decoded(node: dict[str, Any]) -> Any:
        if "$tensor" in node:
            if (key := node["$tensor"]) not in made:
                made[key] = own(tensors[key])
            value = made[key]
            if "order" in node:
                return torch.empty_permuted(value.shape, node["order"], dtype=value.dtype).copy_(value)
            return value
        if "$stack" in node:
            if (key := node["$stack"]) not in made:
                made[key] = [own(row) for row in tensors[key].unbind()]
            return [made[key][place] for place in node["rows"]] if "rows" in node else made[key]
        if "$columns" in node:
            columns = node["$columns"]
            return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        if "$sparse" in node:
            # The parts stay in the entry, or their ids could be given to other tensors.
            if (key := (node["$sparse"], *node["shape"], *map(id, node["parts"]))) not in made:
                made[key] = _sparse(node), node["parts"]
            return made[key][0]
        return dict(node["$items"]) if "$items" in node else node

    return json.loads(content, object_hook=decoded)


def _sparse(node: dict[str, Any]) -> Tensor:
    """The indices are checked, since torch's kernels trust them."""
    parts, shape = node["parts"], node["shape"]
    if node["$sparse"] == "coo":
        return torch.sparse_coo_tensor(
            parts[0], parts[1], shape, is_coalesced=node["coalesced"], check_invariants=True
        )
    layout = getattr(torch, "sparse_" + node["$sparse"])
    return torch.sparse_compressed_tensor(
        parts[0], parts[1], parts[2], shape, layout=layout, check_invariants=True
    )


def _view(value: Tensor) -> tuple[Any, ...]:
    return value.device, value.data_ptr(), value.shape, value.stride(), value.dtype


def _are_draws(rows: Sequence[Any]) -> bool:
    """Dicts of tensors, all with the same names."""
    if len(rows) < 2 or not all(isinstance(row, Mapping) and row.keys() == rows[0].keys() for row in rows):
        return False
    return bool(rows[0]) and all(
        isinstance(name, str) and isinstance(value, Tensor) for row in rows for name, value in row.items()
    )
