"""Runs all the draws of a small dense network at once."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dither.posterior import _file
from dither.posterior._posterior import Posterior
from dither.tables import _model
from dither.tables._features import Features, softened

_MEAN_FIELD_DRAWS = 256
# A multiple of every usual tile of a matrix product, so that no row falls in a remainder.
BLOCK_ROWS = 192
# The activations of one block then stay in the processor's cache.
_BLOCK_VALUES = 2**17


class Stack:
    """Some draws, with each layer's weights on a leading axis. The activations must be elementwise.

    Rounding in a matrix product depends on its shape. So the rows go through in blocks of one size, padded
    if need be, and a row's result does not depend on how many others there are. Double precision would
    hide the difference too, but at three times the cost.
    """

    def __init__(self, posterior: Posterior, features: Features, draws: int) -> None:
        self._features = features
        self.shares = posterior.draw_weights(draws)
        self.likelihoods = [
            one for chain, count in posterior._allot(draws) for one in posterior._likelihoods(chain, count)
        ]
        weights = posterior.sample(draws)
        self._layers = [
            (weights[f"{name}.weight"], weights[f"{name}.bias"][..., None])
            if isinstance(part, nn.Linear)
            else part
            for name, part in posterior._network.module._modules.items()
            if part is not None
        ]
        self._widths = [layer[0].shape[1] for layer in self._layers if isinstance(layer, tuple)]
        self.outputs_a_row = len(self.shares) * self._widths[-1]

    @torch.no_grad()
    def outputs(self, x: Tensor) -> Tensor:
        """Shape (draws, rows, outputs)."""
        draws, x = len(self.shares), self._features(x)
        together = max(_BLOCK_VALUES // (BLOCK_ROWS * max(self._widths)), 1) * torch.get_num_threads()
        padded = nn.functional.pad(x, (0, 0, 0, -len(x) % BLOCK_ROWS))
        blocks = padded.reshape(-1, BLOCK_ROWS, x.shape[1]).mT.contiguous()
        result = x.new_empty(draws, self._widths[-1], len(blocks), BLOCK_ROWS)
        for first in range(0, draws, together):
            group = slice(first, first + together)
            steps = [
                functools.partial(torch.baddbmm, layer[1][group], layer[0][group])
                if isinstance(layer, tuple)
                else layer.forward
                for layer in self._layers
            ]
            inputs = blocks[:, None].expand(-1, len(result[group]), -1, -1)
            for values, out in zip(inputs, result[group].unbind(2), strict=True):
                for step in steps:
                    values = step(values)
                out.copy_(values)
        return result.flatten(2)[..., : len(x)].mT

    @torch.no_grad()
    def outputs_after_swaps(self, x: Tensor, donors: Tensor, spans: Sequence[slice]) -> Iterator[Tensor]:
        """For each span, the outputs when those inputs come from `donors`.

        Only the span's part of the first layer is redone, so the cost is linear in a table's width.
        """
        first, *others = self._layers
        assert isinstance(first, tuple)
        weight, bias = first
        features, columns = self._features, x.shape[1]
        unchanged = weight[..., :columns] @ features.columns(x).T + bias
        changes, contrasts = (features.columns(donors) - features.columns(x)).T, features.raw_contrasts(x)
        for span in spans:
            moved = contrasts + (donors[:, span] - x[:, span]).double() @ features.contrasts[span]
            values = unchanged + weight[..., span] @ changes[span] + weight[..., columns:] @ softened(moved).T
            for layer in others:
                values = layer[0] @ values + layer[1] if isinstance(layer, tuple) else layer.forward(values)
            yield values.mT


class Ensemble:
    """A posterior over a network from `_model`, which it can rebuild with no help from the user."""

    def __init__(self, posterior: Posterior, features: Features) -> None:
        self.posterior, self.features = posterior, features

    def stack(self, draws: int | None = None) -> Stack:
        return self._whole if draws is None else Stack(self.posterior, self.features, draws)

    @functools.cached_property
    def _whole(self) -> Stack:
        return Stack(self.posterior, self.features, self.posterior.num_draws or _MEAN_FIELD_DRAWS)

    def describe(self) -> dict[str, Any]:
        posterior = self.posterior
        tree = _file.describe(posterior._network, posterior._likelihood, posterior._components, stacked=True)
        return tree | {
            "record": posterior._record,
            "features": self.features.describe(),
            "network": _model.describe_network(posterior._network.module),
        }

    @classmethod
    def from_description(cls, tree: dict[str, Any], path: Any) -> "Ensemble":
        # A new layer draws its first weights from the global generator.
        with torch.random.fork_rng(devices=[]):
            network = _model.make_network(**tree["network"])
        return cls(
            Posterior(*_file.rebuild(tree, path, network, None, None), tree["record"]),
            Features(**tree["features"]),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Thousands of small tensors pickle slowly, and each view would take its whole storage along."""
        return self.from_description, (self.describe(), "The pickle")
