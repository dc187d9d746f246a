"""`fit(distributed=True)`: each rank of a torch.distributed job runs some of the chains."""

import atexit
import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from torch import distributed as dist
from torch import nn

from dither import _random
from dither._archive import fingerprint
from dither._distributed import Ranks, differences, in_a_job
from dither._model import Network, Source, persistent_buffers
from dither._optim import Start
from dither._posterior import Posterior, describe_component, rebuild_component
from dither._replacing import PathLike
from dither._training._chains import Chain
from dither._training._processes._heartbeat import Heartbeat
from dither._training._processes._single_process import SingleProcess, Tree
from dither._training._progress import Update
from dither.errors import InputError

_ROWS_TO_COMPARE = 64
_UNSHOWN = ("data", "sample_weight", "validation", "model", "buffers", "likelihood's parameters", "start")


@contextlib.contextmanager
def team_for(distributed: Any, family: Any) -> Iterator[SingleProcess]:
    """Outside a job it is this process alone, so that one script serves both."""
    if not isinstance(distributed, bool):
        raise InputError(f"distributed must be True or False, got {distributed!r}.")
    if distributed and not in_a_job() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        # It stays open, since a second group of that name would read the first one's addresses.
        dist.init_process_group("gloo")
        atexit.register(lambda: in_a_job() and dist.destroy_process_group())
    if not (distributed and in_a_job() and dist.get_world_size() > 1):
        yield SingleProcess()
        return
    # A group of its own can send from the CPU, and takes a failure's half-finished round away with it.
    group = dist.new_group(backend="gloo")
    roll_call = Heartbeat(Ranks(group, "cpu"), ("steps", "judged", "end"))
    try:
        yield DistributedFit(roll_call, family)
        with roll_call.together():
            pass
    except BaseException as error:
        roll_call.give_up(error)
        raise
    finally:
        dist.destroy_process_group(group)


class DistributedFit(SingleProcess):
    def __init__(self, roll_call: Heartbeat, family: Any) -> None:
        super().__init__(roll_call.answer)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._roll_call, self._family = roll_call, family
        self._refresh: Callable[[], None] = lambda: None

    def own_file(self, checkpoint: PathLike) -> PathLike:
        """A file for each rank, so that the machines need share no disk."""
        return f"{os.fspath(checkpoint)}.rank{self.rank}" if self.rank else checkpoint

    def place(self) -> dict[str, str]:
        return {"rank": f"{self.rank} of {self.size}"}

    def seed(self, given: int | None, saved: int | None) -> int:
        with self._roll_call.together() as ranks:
            seeds = ranks.each((saved, super().seed(given, saved)))
        # A rank may have been stopped before its first checkpoint.
        common = next((saved for saved, _ in seeds if saved is not None), seeds[0][1])
        return common if given is None else given

    def agree(self, describe_call: Callable[[], dict[str, Any]]) -> None:
        own = describe_call()
        with self._roll_call.together() as ranks:
            found = differences(ranks.each(own), _UNSHOWN)
        if found:
            raise InputError(
                f"With distributed=True every rank must make the same call, but {found}. Each rank runs "
                "whole chains, so it needs all the data, with no DistributedSampler, and the same frozen "
                "weights and buffers."
            )

    def common(self, own: Tree, *, resumes: bool) -> Tree:
        with self._roll_call.together() as ranks:
            resuming = ranks.each(resumes)
            return ranks.sent_by(resuming.index(True) if any(resuming) else 0, own)

    def reporting(self, show: Update) -> Update:
        def report(steps: int, entry: dict[str, float]) -> None:
            self._refresh = lambda: show(steps + sum(self._roll_call.latest["steps"][1:]), entry)
            self._roll_call.own["steps"] = steps
            self._roll_call.answer()
            self._refresh()

        return report

    def resumed(self, chain: Chain) -> None:
        super().resumed(chain)
        self._roll_call.own.update(judged=self._judged, end=self._end)

    def stops_at(self, step: int, has_mixed: Callable[[], bool]) -> bool:
        roll_call = self._roll_call
        if self.rank:
            roll_call.wait_until(lambda: roll_call.latest["judged"][0] >= step)
            return step == roll_call.latest["end"][0]
        stops = super().stops_at(step, has_mixed)
        roll_call.own.update(judged=self._judged, end=self._end)
        return stops

    def pooled(self, own: Posterior | None, spare_chain: Callable[[], Chain]) -> Posterior:
        part = own and {
            "chains": [describe_component(one, stacked=True) for one in own._components],
            "record": own._record,
            "trained": own._network.trained,
        }
        with self._roll_call.together(self._refresh) as ranks:
            parts = [ranks.sent_by(rank, part) for rank, ran in enumerate(ranks.each(bool(part))) if ran]
        components = [
            rebuild_component(chain, "A chain", self._family) for part in parts for chain in part["chains"]
        ]
        record = parts[-1]["record"] | {
            key: [entry for part in parts for entry in part["record"][key]] for key in ("history", "evidence")
        }
        if own is None:
            chain = spare_chain()
            network, likelihood = Network(chain.module, parts[-1]["trained"]), chain.likelihood
        else:
            network, likelihood = own._network, own._likelihood
        return Posterior(network, likelihood, components, record)


def describe_inputs(
    model: nn.Module, likelihood: Any, data: tuple[Source, Source | None], start: Posterior | None
) -> dict[str, Any]:
    """What the ranks must agree on, beyond what a checkpoint remembers."""
    in_model = {id(parameter) for parameter in model.parameters()}
    named = likelihood.named_parameters() if isinstance(likelihood, nn.Module) else ()
    return {
        "data": _sample_of(data[0]),
        "validation": data[1] and _sample_of(data[1]),
        "buffers": fingerprint(dict(persistent_buffers(model))),
        "likelihood's parameters": fingerprint({name: one for name, one in named if id(one) not in in_model}),
        "start": fingerprint(Start.of(start).values),
    }


def _sample_of(source: Source) -> list[str | None]:
    """Inputs or targets that change between two readings under one seed of torch's cannot be compared."""
    readings = []
    for _ in range(2):
        with _random.rewinding():
            _random.current().manual_seed(0)
            x, y = source.head(min(source.own_batch_size or _ROWS_TO_COMPARE, _ROWS_TO_COMPARE))
        readings.append((fingerprint(x.tensors()), fingerprint({"y": y})))
    return [
        source.identity(),
        *(first if first == second else None for first, second in zip(*readings, strict=True)),
    ]
