"""The processes that share the chains of one call of `fit`. Usually there is only one."""

from collections.abc import Callable
from typing import Any, TypeVar

from dither._optim import fresh_seed
from dither._posterior import Posterior
from dither._replacing import PathLike
from dither._training._chains import Chain
from dither._training._progress import Update

Tree = TypeVar("Tree")


class SingleProcess:
    rank, size = 0, 1

    def __init__(self, poll: Callable[[], object] = lambda: None) -> None:
        self._poll = poll
        # The first chain decides how long all run: the last step at which it was judged, and where it ends.
        self._judged = self._end = 0

    def own_file(self, checkpoint: PathLike) -> PathLike:
        return checkpoint

    def place(self) -> dict[str, str]:
        """What a checkpoint remembers of the processes."""
        return {}

    def seed(self, given: int | None, saved: int | None) -> int:
        if given is None:
            return fresh_seed() if saved is None else saved
        return given

    def agree(self, describe_call: Callable[[], dict[str, Any]]) -> None:
        """Raises unless all were called alike."""

    def common(self, own: Tree, *, resumes: bool) -> Tree:
        """That of the first process with a checkpoint, or else of the first. Their weights may differ."""
        return own

    def share(self, chains: int) -> range:
        """The chains that this process runs. Rank 0 has the first, and the last ranks may have none."""
        each, extra = divmod(chains, self.size)
        first = self.rank * each + min(self.rank, extra)
        return range(first, first + each + (self.rank < extra))

    def reporting(self, show: Update) -> Update:
        """Takes this process's progress, and shows that of all."""

        def report(steps: int, entry: dict[str, float]) -> None:
            self._poll()
            show(steps, entry)

        return report

    def alone(self) -> "SingleProcess":
        """For a run that this process makes by itself. It still stops if another process fails."""
        return SingleProcess(self._poll)

    def resumed(self, chain: Chain) -> None:
        self._judged, self._end = chain.end if chain.index else chain.step, chain.end

    def stops_at(self, step: int, has_mixed: Callable[[], bool]) -> bool:
        """Whether all chains end at this step. `has_mixed` is asked only of the first."""
        if step > self._judged:
            self._judged, self._end = step, step if has_mixed() else 0
        return step == self._end

    def pooled(self, own: Posterior | None, spare_chain: Callable[[], Chain]) -> Posterior:
        """Waits for all chains. A process that ran none takes the architecture from `spare_chain`."""
        assert own is not None
        return own
