"""When and how `fit` writes its checkpoint, and how Ctrl-C waits for it."""

import contextlib
import json
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dither import _archive
from dither._replacing import PathLike
from dither._training._checkpoints._identity import differences
from dither.errors import FileError

# Waiting this many times as long as the last write took keeps checkpoints to about 5% of a run.
_WORK_TO_WRITE = 20
_SECONDS_WITHIN_AN_EPOCH = 30.0


class Checkpoint:
    def __init__(self, path: PathLike) -> None:
        self._path = Path(path).expanduser()
        if self._path.is_dir():
            raise FileError(f"checkpoint={str(path)!r} is a folder. Give the name of a file.")
        self.saved: dict[str, Any] | None = _archive.read(path, "checkpoint") if self._path.exists() else None
        self._run: dict[str, Any] = {}
        self._kept: dict[str, Any] = {}
        self._written, self._cost = time.monotonic(), 0.0

    def check_inputs(self, described: dict[str, Any], signature: dict[str, Any]) -> None:
        """Refuses to resume, or to overwrite, the checkpoint of another model or other data."""
        self._run, self._kept = json.loads(json.dumps(described)), {"signature": signature}
        if self.saved is not None:
            found = [f"{key} differs" for key in self._run if self.saved["run"].get(key) != self._run[key]]
            self._refuse(found or differences(self.saved.get("signature", {}), signature))

    def check_settings(self, settings: dict[str, Any], adjustments: dict[str, Any]) -> None:
        """Likewise for that of a run with other settings."""
        self._run |= json.loads(json.dumps(settings))
        self._kept["adjustments"] = adjustments
        before = self._run if self.saved is None else self.saved["run"]
        self._refuse(
            [
                f"{key} was {before.get(key)}, and is now {self._run.get(key)}"
                for key in before | self._run
                if before.get(key) != self._run.get(key)
            ]
        )

    def _refuse(self, causes: list[str]) -> None:
        if causes:
            raise FileError(
                f"{self._path} is the checkpoint of another run: {'; '.join(causes)}. Repeat the first "
                "call to resume it, or name another file. To train a finished run further, pass its "
                "posterior as start=."
            )

    def is_due(self, *, epoch_ended: bool) -> bool:
        wait = max(_WORK_TO_WRITE * self._cost, 0.0 if epoch_ended else _SECONDS_WITHIN_AN_EPOCH)
        return time.monotonic() - self._written >= wait

    def write(self, state: dict[str, Any]) -> None:
        began = time.monotonic()
        _archive.write(self._path, "checkpoint", state | self._kept | {"run": self._run})
        self._written = time.monotonic()
        self._cost = self._written - began


@contextlib.contextmanager
def deferred_interrupt(*, enabled: bool) -> Iterator[threading.Event]:
    """Turns the first Ctrl-C into a flag, so that the step can end and be saved. A second stops at once."""
    requested = threading.Event()
    previous = signal.getsignal(signal.SIGINT)
    if (
        not enabled
        or previous is not signal.default_int_handler
        or threading.current_thread() is not threading.main_thread()
    ):
        yield requested
        return

    def request(*_arguments: Any) -> None:
        requested.set()
        signal.signal(signal.SIGINT, previous)

    signal.signal(signal.SIGINT, request)
    try:
        yield requested
    finally:
        signal.signal(signal.SIGINT, previous)
    if requested.is_set():
        raise KeyboardInterrupt
