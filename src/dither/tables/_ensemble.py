"""Runs all the draws of a small dense network at once."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from dither.posterior import _file
from dither.posterior._network import MODEL
from dither.posterior._posterior import Posterior
from dither.tables import _model

_MEAN_FIELD_DRAWS = 256
# The activations of one block then stay in the processor's cache.
_BLOCK_ROWS, _BLOCK_VALUES = 512, 2**16


class Stack:
    """Some draws, with each layer's weights on a leading axis.

    It works in float64: in single precision a row's last digits depend on where it is in the batch.
    """

    def __init__(self, posterior: Posterior, draws: int) -> None:
        self.shares = posterior.draw_weights(draws)
        self.likelihoods = [
            one for chain, count in posterior._allot(draws) for one in posterior._likelihoods(chain, count)
        ]
        drawn = [
            {name: value.to(torch.float64, copy=True) for name, value in values.items()}
            for values in posterior._draws(draws, 0)
        ]
        self._layers: list[tuple[Tensor, Tensor] | nn.Module] = []
        widths = []
        for name, part in posterior._network.module.named_children():
            if isinstance(part, nn.Linear):
                weight = torch.stack([one[f"{MODEL}{name}.weight"].T for one in drawn])
                bias = torch.stack([one[f"{MODEL}{name}.bias"] for one in drawn])
                self._layers.append((weight, bias[:, None]))
                widths.append(part.out_features)
            else:
                self._layers.append(part)
        self._widest, self.outputs_a_row = max(widths), len(drawn) * widths[-1]
        self._width = widths[-1]

    @torch.no_grad()
    def outputs(self, x: Tensor) -> Tensor:
        """Shape (draws, rows, outputs)."""
        draws = len(self.shares)
        result = torch.empty(draws, len(x), self._width, dtype=torch.float64)
        for first in range(0, len(x), _BLOCK_ROWS):
            rows = x[first : first + _BLOCK_ROWS].double()
            together = max(_BLOCK_VALUES // (len(rows) * self._widest), 1) * torch.get_num_threads()
            for start in range(0, draws, together):
                group = slice(start, min(start + together, draws))
                values = rows.expand(group.stop - start, *rows.shape)
                for layer in self._layers:
                    if isinstance(layer, tuple):
                        values = torch.baddbmm(layer[1][group], values, layer[0][group])
                    else:
                        values = layer.forward(values)
                result[group, first : first + _BLOCK_ROWS] = values
        return result


class Ensemble:
    """A posterior over a network from `_model`, which it can rebuild with no help from the user."""

    def __init__(self, posterior: Posterior) -> None:
        self.posterior = posterior

    def stack(self, draws: int | None = None) -> Stack:
        return self._whole if draws is None else Stack(self.posterior, draws)

    @functools.cached_property
    def _whole(self) -> Stack:
        return Stack(self.posterior, self.posterior.num_draws or _MEAN_FIELD_DRAWS)

    def describe(self) -> dict[str, Any]:
        posterior = self.posterior
        tree = _file.describe(posterior._network, posterior._likelihood, posterior._components, stacked=True)
        return tree | {
            "record": posterior._record,
            "network": _model.describe_network(posterior._network.module),
        }

    @classmethod
    def from_description(cls, tree: dict[str, Any], path: Any) -> "Ensemble":
        # A new layer draws its first weights from the global generator.
        with torch.random.fork_rng(devices=[]):
            network = _model.make_network(**tree["network"]).float()
        return cls(Posterior(*_file.rebuild(tree, path, network, None, None), tree["record"]))

    def __reduce__(self) -> tuple[Any, ...]:
        """Thousands of small tensors pickle slowly, and each view would take its whole storage along."""
        return self.from_description, (self.describe(), "The pickle")
