"""Compilation flags and a cache that is allowed to fail."""

import contextlib
import functools
import hashlib
import logging
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import event
from numba.core.caching import FunctionCache

# Only fused multiply-add. `fastmath=True` would remove NaN checks, and reordering would let two kernels
# round the same draw differently, which breaks an exact resume.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}}
_NO_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

helper: Callable[[Any], Any] = numba.njit(forceinline=True, **_NO_WRAPPERS, **OPTIONS)
# A sum only vectorises if it may be reordered.
reduction: Callable[[Any], Any] = numba.njit(
    error_model="numpy", fastmath={"contract", "reassoc", "nsz"}, **_NO_WRAPPERS
)


class _Notice(event.Listener):
    """Explains the pause, once a process. Numba runs no compiler pass for code that it finds in its cache."""

    given = False

    def on_start(self, _: Any) -> None:
        if not _Notice.given:
            _Notice.given = True
            logging.getLogger("dither").warning("dither is compiling its kernels, which takes some seconds.")

    def on_end(self, _: Any) -> None:
        pass


def compile_cached(compiler: Callable[..., Any], function: Any, variant: str) -> Any:
    """`compiler(cache=...)(function)`, from the disk cache where there is a working one."""
    # Numba's cache sees edits to the function's own file alone. The name brings in the helpers' too.
    renamed = types.FunctionType(function.__code__, function.__globals__, function.__name__)
    renamed.__qualname__ = f"{function.__name__}_{variant}_{_source_digest()}"
    with event.install_listener("numba:run_pass", _Notice()):
        try:
            return compiler(cache=True)(renamed)
        except Exception:
            # No writable folder, or a damaged entry, which is dropped so that the next process can cache.
            with contextlib.suppress(Exception):
                FunctionCache(renamed).flush()
            return compiler(cache=False)(renamed)


@functools.cache
def _source_digest() -> str:
    kernels = Path(__file__).parents[1]
    sources = [*sorted(kernels.rglob("*.py")), *sorted(kernels.parent.glob("likelihoods/*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
