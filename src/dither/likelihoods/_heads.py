"""A likelihood for each of a model's outputs."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dither.errors import InputError
from dither.likelihoods._base import Likelihood, _reader_of
from dither.likelihoods._readers import Key, SeveralOutputs


class _Heads(Likelihood):
    """The targets are independent given the outputs, so their NLLs add up. `likelihood[key]` is one's."""

    def __init__(self, heads: list[Any]) -> None:
        super().__init__()
        self.heads = nn.ModuleList(heads)
        self._several = SeveralOutputs([_reader_of(head) for head in heads])
        self.prior = next(
            (getattr(one, "prior", self.prior) for one in heads if list(one.parameters())), self.prior
        )

    @property
    def _keys(self) -> list[Key]:
        return [head._output for head in self.heads]  # type: ignore[misc]

    def __getitem__(self, key: Key) -> Any:
        if key not in self._keys:
            raise InputError(f"There is no likelihood for an output {key!r}, only for {self._keys}.")
        return self.heads[self._keys.index(key)]

    def nll(self, outputs: Any, y: Any) -> Tensor:
        """Both are a tuple or a dict, as the model returns them."""
        return torch.stack([head.nll(*pair).mean() for head, *pair in self._each(outputs, y)]).sum()

    def _each(self, outputs: Any, y: Any) -> list[tuple[Any, Tensor, Tensor]]:
        """Each head with its outputs and its targets."""
        several = self._several
        if isinstance(outputs, Tensor):
            own, targets = several.unpacked("outputs", outputs), several.unpacked("targets", y)
        else:
            own, targets = [reader.outputs(outputs) for reader in several.readers], several.each_target(y)
        return list(zip(self.heads, own, targets, strict=True))

    def _like_the_outputs(self, values: list[Any]) -> Any:
        found = dict(zip(self._keys, values, strict=True))
        if isinstance(last := self._keys[-1], int):
            return tuple(found.get(place) for place in range(last + 1))
        return found


def for_outputs(given: Mapping[Key, Any]) -> Any:
    """From the likelihood of each output that has one."""
    if not given or len({type(key) for key in given} | {str}) > 1 + isinstance(next(iter(given)), int):
        raise InputError(
            f"likelihood must give at least one output a likelihood, by place or by name, got {dict(given)}."
        )
    heads = []
    for key, likelihood in given.items():
        if isinstance(likelihood, _Heads) or not isinstance(likelihood, nn.Module):
            raise InputError(
                f"The likelihood of output {key!r} must be a name or one module, got {likelihood!r}."
            )
        heads.append(copy.copy(likelihood))  # which shares its parameters with the caller's
        vars(heads[-1])["_output"] = key
    return heads[0] if len(heads) == 1 else _Heads(heads)
