"""What a posterior may ask of a distribution over weights. It has one for each chain."""

import abc
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from dither._model import Values
from dither._posterior._distributions._mask import Mask
from dither.errors import FileError, StateError

Change = Callable[[Values], Values]
Measure = Callable[[Iterable[Values]], list[Values]]  # from draws to the BatchNorm statistics of each
KINDS: dict[str, type["WeightDistribution"]] = {}


class WeightDistribution(abc.ABC):
    """A kind is a frozen dataclass, `class Mine(WeightDistribution, kind="mine")`, with the field `fixed`.

    The abstract members are enough to predict, diagnose, save, load and start from it. `fit` also needs
    `map_tensors` for unscaled data, and `with_statistics` for BatchNorm. Tensors are keyed
    "model.<name>" or "likelihood.<name>".
    """

    kind: ClassVar[str]  # in a file
    fixed: Values  # the same in every draw

    def __init_subclass__(cls, *, kind: str) -> None:
        cls.kind, KINDS[kind] = kind, cls

    @property
    @abc.abstractmethod
    def varying(self) -> Values:
        """The other tensors, where further training would start: at their mean, or in the last draw."""

    @abc.abstractmethod
    def varying_moments(self, name: str) -> tuple[Tensor, Tensor]:
        """The mean and the variance, in float64 on the CPU."""

    @abc.abstractmethod
    def sample(self, count: int, key: int) -> Iterator[Values]:
        """With the fixed tensors. A draw may overwrite the one before."""

    @property
    def size(self) -> int:
        """How many draws it stores."""
        return 0

    def available(self, count: int) -> int:
        """How many of `count` draws it can give."""
        return min(count, self.size or count)

    def shares(self, count: int) -> Tensor:
        """Of each draw in an average."""
        return torch.full((count,), 1 / count, dtype=torch.float64)

    def moments(self, name: str) -> tuple[Tensor, Tensor]:
        if name not in self.fixed:
            return self.varying_moments(name)
        mean = self.fixed[name].cpu().double()
        return mean, torch.zeros_like(mean)

    @property
    def starting_rho(self) -> Values:
        """The spreads that further training takes over, as σ = softplus(ρ)."""
        return {}

    @property
    def is_linearised(self) -> bool:
        """Whether its draws are to run through the model as linearised at `varying`."""
        return False

    @property
    def masks(self) -> dict[str, Mask]:
        return {}

    @property
    def unmasked(self) -> "WeightDistribution":
        """It has a vector of the kept weights for each tensor in `masks`."""
        return self

    @property
    def shares_statistics(self) -> bool:
        """Whether all its draws run under one set of BatchNorm statistics, which was measured for none."""
        return True

    def with_statistics(self, measure: Measure) -> "WeightDistribution":
        self._refuse("give each draw BatchNorm statistics of its own")

    def with_fixed(self, values: Values) -> "WeightDistribution":
        return replace(self, fixed=self.fixed | values)  # type: ignore[type-var]

    def with_draws(self, places: Sequence[int]) -> "WeightDistribution":
        """Of any draws that it stores, only these."""
        return self

    def map_tensors(
        self, change: Change, *, of_rho: Change | None = None, store: Change = dict
    ) -> "WeightDistribution":
        """Applies `change` to each set of tensors that it holds, such as `fixed` or one draw.

        One that does more than pick or move entries needs `of_rho`, its counterpart for spreads. `store` is
        given the new tensors of each stored draw, and may move them to disk.
        """
        self._refuse("be pruned, gathered from shards or put into other units")

    def tensor_sets(self) -> Iterable[Values]:
        """Each must have the shapes of `varying`."""
        return [self.varying]

    def to_tree(self, *, stacked: bool = False) -> dict[str, Any]:
        """`stacked` suits a small network: it may copy the draws, for one tensor of each name."""
        return {"kind": self.kind} | vars(self)

    @classmethod
    def from_tree(cls, tree: dict[str, Any], path: Any, family: Any) -> "WeightDistribution":
        """`path` is for errors, and `family` is what `load` was given."""
        return cls(**{key: value for key, value in tree.items() if key != "kind"})

    def _refuse(self, what: str) -> NoReturn:
        raise StateError(f"A posterior of the kind {self.kind!r} cannot {what}.")


def chain_from_tree(tree: dict[str, Any], path: Any, family: Any) -> WeightDistribution:
    if tree["kind"] not in KINDS:
        raise FileError(f"{path} has a chain of the unknown kind {tree['kind']!r}. Upgrade dither.")
    return KINDS[tree["kind"]].from_tree(tree, path, family)
