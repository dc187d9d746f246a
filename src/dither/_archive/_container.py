"""The container of every file that dither writes: safetensors, with a JSON tree in its metadata."""

import functools
import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from dither._archive._bytes import Stacked, fingerprint, pieces
from dither._archive._tree import Encoded, decode
from dither._replacing import PathLike, replacing
from dither.errors import FileError

FORMAT_VERSION = 2
_LARGEST_HEADER = 100_000_000


def write(path: PathLike, kind: str, tree: Any) -> None:
    """Replaces the file in one step, so that a crash leaves the old one or the new one."""
    encoded = Encoded(tree)
    metadata = {
        "format": "dither",
        "format_version": str(encoded.version),
        "kind": kind,
        "content": encoded.content,
        "checksum": _checksum(encoded.content, encoded.tensors),
    }
    # The widest first, which leaves each one aligned.
    tensors = dict(sorted(encoded.tensors.items(), key=lambda entry: -entry[1].dtype.itemsize))
    # safetensors' own writer would need each stack whole in memory.
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(_header(tensors, metadata))
        for value in tensors.values():
            file.writelines(pieces(value))


def _header(tensors: Mapping[str, Tensor | Stacked], metadata: dict[str, str]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for key, value in tensors.items():
        start, end = end, end + math.prod(value.shape) * value.dtype.itemsize
        entries[key] = {"dtype": _name(value.dtype), "shape": list(value.shape), "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LARGEST_HEADER:
        raise OSError(f"The file's header would take {len(text):,} bytes, more than safetensors can read.")
    return len(text).to_bytes(8, "little") + text


@functools.cache
def _name(dtype: torch.dtype) -> str:
    """As safetensors writes it. Its table of names is private."""
    return json.loads(save({"": torch.empty(0, dtype=dtype, device="cpu")})[8:])[""]["dtype"]


def read(path: PathLike, kind: str, *, mapped: bool = False) -> Any:
    """With `mapped`, the tensors stay in the file and are paged in as they are used."""
    return read_any(path, [kind], mapped=mapped)[1]


def read_any(path: PathLike, kinds: Sequence[str], *, mapped: bool = False) -> tuple[str, Any]:
    """The kind of the file, which must be one of `kinds`, and its tree."""
    source = Path(path).expanduser()
    if not source.is_file():
        raise FileNotFoundError(f"There is no file at {path}.")
    try:
        with safe_open(source, framework="pt") as file:
            metadata = file.metadata() or {}
            _check_header(path, metadata, kinds)
            tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
    except SafetensorError as error:
        raise FileError(f"{path} is truncated, damaged or not a dither file ({error}).") from error
    content = metadata.get("content", "")
    if _checksum(content, tensors) != metadata.get("checksum"):
        raise FileError(f"{path} is damaged: its contents do not match their checksum.")
    try:
        return metadata["kind"], decode(content, tensors, mapped=mapped)
    except (LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise FileError(f"{path} is inconsistent: its tree does not fit its tensors ({error!r}).") from error


def _check_header(path: PathLike, metadata: dict[str, str], kinds: Sequence[str]) -> None:
    version = metadata.get("format_version", "")
    if metadata.get("format") != "dither" or not version.isdecimal():
        raise FileError(f"{path} is a safetensors file, but not one that dither wrote.")
    if int(version) > FORMAT_VERSION:
        raise FileError(
            f"{path} comes from a newer version of dither: it has format version {version}, and this one "
            f"reads up to {FORMAT_VERSION}. Upgrade dither."
        )
    if metadata.get("kind") not in kinds:
        hint = (
            " To resume it, pass it to fit() as checkpoint=." if metadata.get("kind") == "checkpoint" else ""
        )
        raise FileError(f"{path} holds a {metadata.get('kind')}, not a {' or a '.join(kinds)}.{hint}")


def _checksum(content: str, tensors: Mapping[str, Tensor | Stacked]) -> str:
    return hashlib.sha256((content + fingerprint(tensors)).encode()).hexdigest()
