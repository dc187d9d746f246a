"""Runs compiled chains side by side. They release the GIL, so threads are enough."""

import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures

import torch

from dither._methods import one_thread

_SECONDS_BETWEEN_LOOKS = 0.1


def run_together(runs: Sequence[Iterator[object]], watch: Callable[[], None], *, alone: bool) -> None:
    """Exhausts the iterators on torch's number of threads, and calls `watch` now and then.

    An error or Ctrl-C stops them all at their next yield.
    """
    workers, stop = 1 if alone else min(torch.get_num_threads(), len(runs)), threading.Event()

    def work(run: Iterator[object]) -> None:
        while not stop.is_set() and next(run, stop) is not stop:
            if workers == 1:
                watch()

    if workers == 1:
        for run in runs:
            work(run)
        return
    # The first step compiles, and only this thread can be interrupted in that.
    next(runs[0], None)
    with one_thread(), futures.ThreadPoolExecutor(workers, thread_name_prefix="dither-chain") as pool:
        try:
            pending = {pool.submit(contextvars.copy_context().run, work, run) for run in runs}
            while pending:
                done, pending = futures.wait(pending, _SECONDS_BETWEEN_LOOKS, futures.FIRST_EXCEPTION)
                for future in done:
                    future.result()
                watch()
        finally:
            stop.set()
