"""The posterior's mode: the baseline that the other methods are measured against."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from dither import priors
from dither._kernels import run
from dither._optim import (
    LARGEST_GRADIENT,
    BoundPrior,
    Loop,
    PosteriorOptimizer,
    Schedule,
    Slot,
    Work,
    adam_defaults,
    adam_update,
    copies,
)
from dither._posterior import Draws
from dither._traits import Traits
from dither.errors import InputError


class MAP(PosteriorOptimizer):
    """Adam on u = g - ∇log p(w)/N, where g is the gradient of the batch's mean NLL.

    A normal prior is L2, a Laplace prior is L1 and a flat one is maximum likelihood.

    Args:
        model: The module, which is not modified.
        num_data: N, the number of terms that the loss's mean would run over on the whole data set.
        lr: A number or a schedule.
        prior: From `dither.priors` or `torch.distributions`, or a log-density function.
        seed: Keys the noise. By default it comes from torch's generator.
        max_grad_norm: Shortens the whole step when the gradient is longer than this.
        likelihood: One whose parameters should be trained with the weights.
        params: Names, tensors, modules or parameter groups to train. The rest stays untouched.
        start: A posterior to go on from. Its weights go into the model, and its pruned ones stay zero.
        betas: Adam's decay rates.
        eps: Adam's floor under the denominator.
        fused: False runs the plain torch rule on a CPU too, with the same noise.
    """

    traits = Traits("map", "MAP", "point")

    def __init__(
        self,
        model: nn.Module,
        *,
        num_data: float,
        lr: float | Schedule = 1e-3,
        prior: Any = None,
        seed: int | None = None,
        max_grad_norm: float | None = None,
        likelihood: Any = None,
        params: Any = None,
        start: Any = None,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        fused: bool = True,
    ) -> None:
        super().__init__(
            model,
            num_data=num_data,
            prior=prior,
            seed=seed,
            max_grad_norm=max_grad_norm,
            likelihood=likelihood,
            params=params,
            start=start,
            fused=fused,
            defaults={"lr": lr, **adam_defaults(betas, eps)},
        )

    def _bind(self, prior: Any, slot: Slot, current: Tensor) -> BoundPrior:
        if isinstance(prior, priors.Hierarchical):
            raise InputError(
                "MAP cannot use a Hierarchical prior: the joint mode has a scale of 0 and every weight at "
                "the centre. Use Normal(std), or another method."
            )
        return super()._bind(prior, slot, current)

    def _update(self, batch: list[Work], norms: list[float], clip: float) -> None:
        run([adam_update(work, work.group, 1 / self._num_data, clip) for work in batch], fused=self._fused)
        self._count(batch, clip)

    def _try_leap(self, loop: Loop, most: int) -> int:
        batch = self._gather_ahead(most)
        queue = [adam_update(work, work.group, 1 / self._num_data, 1.0, np.arange(most)) for work in batch]
        return self._land(batch, loop.run(self._steps, most, queue, LARGEST_GRADIENT).steps)

    def _component(self) -> Draws:
        return Draws(copies(self._values(self._slots) | self._buffers()))
