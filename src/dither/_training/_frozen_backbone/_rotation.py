"""Samples a head along the principal axes of its features.

Pretrained features are strongly correlated, which a step for each weight cannot make up for. Turning the
features and the first weight matrix together changes neither the outputs nor an isotropic prior.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dither import priors
from dither._model import MODEL, Arguments, Source, Tensors, Values
from dither._optim import PosteriorOptimizer, publish
from dither._posterior import Posterior, parts_of, rebuilt

# Finding the axes takes time that grows with the cube of the one and in proportion to the other.
_MOST_FEATURES, _MOST_ROWS = 2048, 8192


class Rotation:
    def __init__(self, name: str, axes: Tensor, x: Tensor) -> None:
        self._name, self.axes = MODEL + name, axes
        self.layer, turned = self._name.removesuffix(".weight"), x @ axes
        # Ridge regression of 1 on the turned features, whose columns are orthogonal.
        self.constant = turned.sum(0) / (turned.square().sum(0) + 1)

    @classmethod
    def of(
        cls, head: nn.Module, groups: list[dict[str, Any]], source: Source, saved: Tensor | None
    ) -> "Rotation | None":
        """For a stack of dense layers. Each group has its prior. `saved` are a checkpoint's axes."""
        if type(head) is not nn.Sequential:
            return None
        first = next(part for part in head.modules() if isinstance(part, nn.Linear))
        name = next(name for name, value in head.named_parameters() if value is first.weight)
        group = next(group for group in groups if name in group["params"])
        x = source.head(_MOST_ROWS)[0].positional[0]
        exact = x.dtype is first.weight.dtype and x.element_size() >= 4
        if not (exact and _is_isotropic(group["prior"])) or group.get("point") or x.shape[1] > _MOST_FEATURES:
            return None
        if saved is None:
            moments = (x.T @ x).cpu().double()
            if not moments.isfinite().all():
                return None
            saved = torch.linalg.eigh(moments).eigenvectors
        return cls(name, saved.to(x).contiguous(), x)

    def of_data(self, source: Source) -> Source:
        x, y = source.in_memory() or source.head(source.rows)
        return Tensors(Arguments((x.positional[0] @ self.axes,), {}), y).weighted(source.weights)

    @torch.no_grad()
    def turn(self, optimizer: PosteriorOptimizer) -> None:
        """Before its first step."""
        param = next(param for param in optimizer.method.trained.params if param.name == self._name)
        for values in (param.weights(), param.prior.center):
            if values is not None:
                values.copy_(values @ self.axes)
        publish([param])

    def turned_back(self, posterior: Posterior) -> Posterior:
        back = self.axes.T.cpu()

        def turned(values: Values) -> Values:
            return values | {name: value @ back for name, value in values.items() if name == self._name}

        return rebuilt(posterior, chains=[chain.map_tensors(turned) for chain in parts_of(posterior).chains])


def _is_isotropic(prior: Any) -> bool:
    if type(prior) is priors.Normal:
        return not isinstance(prior.std, Mapping)
    return (
        prior is None
        or type(prior) is priors.Flat
        or (type(prior) is priors.Hierarchical and not prior.per_input)
    )
