"""Runs all the draws of a small dense network at once."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dither import _random
from dither._estimators._inputs import Features, Imputer, Rows, softened
from dither._estimators._network import describe_network, make_network
from dither._posterior import Posterior, describe_likelihood, parts_from_tree, parts_of, parts_to_tree

_MEAN_FIELD_DRAWS = 256
# A multiple of every usual tile of a matrix product, so that no row falls in a remainder.
BLOCK_ROWS = 192
# The activations of one block then stay in the processor's cache.
_BLOCK_VALUES = 2**17


class StackedDraws:
    """Some draws, with each layer's weights on a leading axis. The activations must be elementwise.

    Rounding in a matrix product depends on its shape. So the rows go through in blocks of one size, padded
    if need be, and a row's result does not depend on how many others there are. Double precision would
    hide the difference too, but at three times the cost.
    """

    def __init__(self, posterior: Posterior, features: Features, draws: int) -> None:
        self._features = features
        self.shares = posterior.draw_weights(draws)
        self.likelihoods = parts_of(posterior).likelihoods(draws)
        weights = posterior.sample(draws)
        self._layers = [
            (weights[f"{name}.weight"], weights[f"{name}.bias"][..., None])
            if isinstance(part, nn.Linear)
            else part
            for name, part in parts_of(posterior).network.module._modules.items()
            if part is not None
        ]
        self._widths = [layer[0].shape[1] for layer in self._layers if isinstance(layer, tuple)]
        self.outputs_a_row = len(self.shares) * self._widths[-1]

    @torch.no_grad()
    def outputs(self, rows: Rows, stand_ins: Imputer | None = None) -> Tensor:
        """Shape (draws, rows, outputs)."""
        x, unknown = rows
        result = x.new_empty(len(self.shares), self._widths[-1], len(x))
        unsure = torch.zeros(len(x), dtype=torch.bool) if unknown is None else unknown.any(1)
        for block in (~unsure).nonzero()[:, 0].split(BLOCK_ROWS):
            shared = _as_block(self._features(x[block]))
            for draws in self._groups:
                result[draws, :, block] = self._run(shared, draws)[..., : len(block)]
        if unknown is not None and stand_ins is not None and unsure.any():
            for block in unsure.nonzero()[:, 0].split(BLOCK_ROWS):
                fill = stand_ins.filler(Rows(x[block], unknown[block]))
                for draws in self._groups:
                    filled = fill(torch.arange(len(self.shares))[draws])
                    own = _as_block(self._features(filled.flatten(0, 1)).unflatten(0, filled.shape[:2]))
                    result[draws, :, block] = self._run(own, draws)[..., : len(block)]
        return result.mT

    @property
    def _groups(self) -> list[slice]:
        together = max(_BLOCK_VALUES // (BLOCK_ROWS * max(self._widths)), 1) * torch.get_num_threads()
        return [slice(first, first + together) for first in range(0, len(self.shares), together)]

    def _run(self, block: Tensor, draws: slice) -> Tensor:
        values = block.expand(len(self.shares[draws]), -1, -1)
        for layer in self._layers:
            if isinstance(layer, tuple):
                values = torch.baddbmm(layer[1][draws], layer[0][draws], values)
            else:
                values = layer.forward(values)
        return values

    @torch.no_grad()
    def outputs_after_swaps(self, x: Tensor, donors: Tensor, spans: Sequence[Tensor]) -> Iterator[Tensor]:
        """For each span, the outputs when those inputs come from `donors`.

        Only the span's part of the first layer is redone, so the cost is linear in a table's width.
        """
        first, *others = self._layers
        assert isinstance(first, tuple)
        weight, bias = first
        features, columns = self._features, x.shape[1]
        unchanged = weight[..., :columns] @ features.columns(x).T + bias
        changes, contrasts = (features.columns(donors) - features.columns(x)).T, features.raw_contrasts(x)
        stepped = torch.tensor(features.stepped, dtype=torch.int64)
        own_steps, other_steps = features.steps(x), features.steps(donors)
        for span in spans:
            moved = contrasts + (donors[:, span] - x[:, span]).double() @ features.contrasts[span]
            steps = torch.where(torch.isin(stepped, span), other_steps, own_steps)
            derived = torch.cat([softened(moved), steps], 1)
            values = unchanged + weight[..., span] @ changes[span] + weight[..., columns:] @ derived.T
            for layer in others:
                values = layer[0] @ values + layer[1] if isinstance(layer, tuple) else layer.forward(values)
            yield values.mT


def _as_block(x: Tensor) -> Tensor:
    return nn.functional.pad(x, (0, 0, 0, BLOCK_ROWS - x.shape[-2])).mT.contiguous()


class Ensemble:
    """A posterior over a network from `_model`, which it can rebuild with no help from the user."""

    def __init__(self, posterior: Posterior, features: Features) -> None:
        self.posterior, self.features = posterior, features

    @property
    def likelihood_name(self) -> str:
        return (describe_likelihood(parts_of(self.posterior).likelihood) or {})["name"]

    def stack(self, draws: int | None = None) -> StackedDraws:
        return self._whole if draws is None else StackedDraws(self.posterior, self.features, draws)

    @functools.cached_property
    def _whole(self) -> StackedDraws:
        return StackedDraws(self.posterior, self.features, self.posterior.num_draws or _MEAN_FIELD_DRAWS)

    def describe(self) -> dict[str, Any]:
        parts = parts_of(self.posterior)
        tree = parts_to_tree(parts, stacked=True)
        return tree | {
            "record": parts.record,
            "features": self.features.describe(),
            "network": describe_network(parts.network.module),
        }

    @classmethod
    def from_description(cls, tree: dict[str, Any], path: Any) -> "Ensemble":
        # A new layer draws its first weights from the global generator.
        with _random.DrawingFrom(_random.generator(0)):
            network = make_network(**tree["network"])
        return cls(
            Posterior(*parts_from_tree(tree, path, network, None, None)),
            Features(**tree["features"]),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Thousands of small tensors pickle slowly, and each view would take its whole storage along."""
        return self.from_description, (self.describe(), "The pickle")
