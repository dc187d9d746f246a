"""Rounds in which every rank reports a few numbers, several times a second, without stopping its work.

One long wait at the end would time out on a rank that finishes early, and would not tell a busy rank that
another has died. All ranks see the same rounds in the same order, so they act on each one together.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import distributed as dist

from dither._distributed import Ranks
from dither.errors import DitherError, StateError

_SECONDS_BETWEEN_ROUNDS, _SECONDS_BETWEEN_LOOKS = 0.2, 0.005
_RESUME = "If the run has a checkpoint=, start the job again to resume it."


class Heartbeat:
    def __init__(self, ranks: Ranks, names: tuple[str, ...]) -> None:
        self._ranks = ranks
        self.own = dict.fromkeys(("failed", "stage", *names), 0)
        self.latest = {name: [0] * ranks.count for name in self.own}  # by rank
        self._pending: tuple[Any, list[torch.Tensor]] | None = None
        self._posted, self._is_over = 0.0, False
        self._failure: str | None = None

    def poll(self) -> None:
        """For a rank that is at work. It waits for no one, and raises if another has failed."""
        if self._pending is None:
            if time.monotonic() - self._posted >= _SECONDS_BETWEEN_ROUNDS:
                self._post()
        elif self._pending[0].is_completed():
            self._collect()

    def wait_until(self, condition: Callable[[], bool], meanwhile: Callable[[], None] = lambda: None) -> None:
        while not condition():
            if self._pending is None:
                self._post()
            # A blocking wait could not be interrupted.
            while self._pending is not None and not self._pending[0].is_completed():
                time.sleep(_SECONDS_BETWEEN_LOOKS)
            self._collect()
            meanwhile()

    @contextlib.contextmanager
    def together(self, meanwhile: Callable[[], None] = lambda: None) -> Iterator[Ranks]:
        """Inside, all ranks are at the same point, and can make other collectives."""
        self.own["stage"] += 1
        self.wait_until(lambda: min(self.latest["stage"]) == self.own["stage"], meanwhile)
        with self._watching():
            yield self._ranks

    def give_up(self, error: BaseException) -> None:
        """Has the other ranks raise too, rather than wait for this one."""
        self.own["failed"], self._failure = 1, f"{type(error).__name__}: {error}"
        with contextlib.suppress(StateError):
            self.wait_until(lambda: self._is_over)

    def _post(self) -> None:
        own = torch.tensor(list(self.own.values()), device="cpu")
        answers = [torch.empty_like(own) for _ in range(self._ranks.count)]
        with self._watching():
            self._pending = dist.all_gather(answers, own, group=self._ranks.group, async_op=True), answers
        self._posted = time.monotonic()

    def _collect(self) -> None:
        assert self._pending is not None
        (work, answers), self._pending = self._pending, None
        with self._watching():
            work.wait()
            self.latest = dict(zip(self.own, torch.stack(answers).T.tolist(), strict=True))
            if not any(self.latest["failed"]):
                return
            self._is_over, failures = True, self._ranks.each(self._failure)
        rank = self.latest["failed"].index(1)
        raise StateError(f"fit() stopped because rank {rank} did. {_RESUME} Its error was {failures[rank]}")

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, DitherError):
                raise
            self._is_over = True
            raise StateError(
                f"fit() on rank {self._ranks.own} lost contact with another rank, which was killed or cannot "
                f"be reached. {_RESUME}"
            ) from error
