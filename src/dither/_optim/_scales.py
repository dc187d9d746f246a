"""The learned scales of a `Hierarchical` prior on one tensor: w ~ N(centre, s²), s ~ half-Cauchy(guess)."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dither import _updates, priors
from dither._kernels import run
from dither._optim._parameter_state import ParameterState, totals

_SMALLEST_VARIANCE = 1e-20


class Scales:
    """s² is in the parameter's state as "prior_variance": a list with one entry, or one for each input."""

    def __init__(self, prior: priors.Hierarchical, param: ParameterState, *, per_input: bool) -> None:
        self.param, self.per_input = param, per_input
        self.guess = float(prior.scale) ** 2
        self.given_start = float(prior.init_std or 0.0) ** 2
        count = param.tensor.shape[1] if per_input else 1
        # A narrow start would erase the weights before the data could speak for them.
        self.set(np.full(count, self.given_start or max(self.guess, 1.0)))
        if not self.given_start:
            param.state["cold_variance"] = [0.0] * count

    def shown(self) -> float | list[float]:
        scales = np.sqrt(self.variance()).tolist()
        return scales if self.per_input else scales[0]

    def keep_broad(self, squares: np.ndarray) -> None:
        """While the weights are still finding the mode, a scale may only grow."""
        self.set(np.maximum(self.variance(), squares / np.maximum(self._size(), 1)))

    def note_descent(self, squares: np.ndarray, rows: float) -> None:
        """Estimates s² from the mode, for use while the chain is cold.

        At the mode the weights that the data leaves free lie at the centre, so a Gibbs step would take s for
        far too small, and the chain would never leave that funnel. The squares belong to the weights that
        the data has pinned down (MacKay 1992), and those are at most about as many as the rows. Weights
        with a centre of their own are meant to stay near it.
        """
        self.keep_broad(squares)
        if "cold_variance" in self.param.state and "prior_center" not in self.param.state:
            estimate = np.where(self._size() * len(squares) > rows, squares * len(squares) / rows, 0.0)
            self.param.state["cold_variance"] = np.minimum(estimate, self.variance()).tolist()

    def cold_variance(self) -> np.ndarray:
        return np.array(self.param.state.get("cold_variance", 0.0))

    def gibbs(
        self, squares: np.ndarray, rng: np.random.Generator, temperature: float, least: Any = 0.0
    ) -> None:
        """A half-Cauchy s² is inverse gamma with an inverse gamma rate (Makalic & Schmidt 2016).

        At temperature T the weights spread as under a variance of T·s², hence the division.
        """
        variance = self.variance()
        rate = rng.standard_exponential(len(variance)) / (1 / self.guess + 1 / variance)
        gamma = rng.standard_gamma((self._size() + 1) / 2, len(variance))
        self.set(np.maximum((rate + squares / (2 * temperature)) / gamma, least))

    def fit(self, squares: np.ndarray) -> None:
        """The log s that maximises E_q[log p(w | s)] + log p(log s): the root of a quadratic in s²."""
        size = self._size()
        linear, constant = (size - 1) * self.guess - squares, squares * self.guess
        root = np.sqrt(linear**2 + 4 * (size + 1) * constant)
        # Of the two forms of the root, the one that does not cancel.
        self.set(
            np.where(
                linear > 0, 2 * constant / (root + abs(linear) + 1e-300), (root - linear) / (2 * size + 2)
            )
        )

    def variance(self) -> np.ndarray:
        return np.array(self.param.state["prior_variance"])

    def _size(self) -> np.ndarray:
        """How many weights share each scale."""
        scales = len(self.param.state["prior_variance"])
        if self.per_input and self.param.kept is not None:
            return self._by_input(torch.ones_like(self.param.weights()))
        return np.full(scales, self.param.size // scales)

    def _by_input(self, values: Tensor) -> np.ndarray:
        sums = self.param.spread(values).transpose(0, 1).flatten(1).sum(1)
        return self.param.total(sums).cpu().double().numpy()

    def set(self, variance: np.ndarray) -> None:
        variance = np.maximum(variance, _SMALLEST_VARIANCE)
        self.param.state["prior_variance"] = variance.tolist()
        if self.per_input:
            shape = self.param.tensor.shape
            columns = torch.from_numpy(1 / variance).reshape(1, -1, *[1] * (len(shape) - 2))
            self.param.buffer("prior_precision").copy_(self.param.take(columns.expand(shape)))


def squares_of(
    learned: list[Scales], weights: list[Tensor] | None = None, stds: Iterable[Tensor] = ()
) -> list[np.ndarray]:
    """The sum of E[(w - centre)²] under each scale, with few waits for the device and for other ranks.

    `weights` are the parameters' own by default. With `stds` they are means.
    """
    weights = [scales.param.weights() for scales in learned] if weights is None else weights
    offsets = {scales: values.detach() for scales, values in zip(learned, weights, strict=True)}
    if centred := [scales for scales in learned if "prior_center" in scales.param.state]:
        centers = [scales.param.state["prior_center"] for scales in centred]
        offsets.update(
            zip(centred, torch._foreach_sub([offsets[one] for one in centred], centers), strict=True)
        )
    found = {scales: scales._by_input(offsets[scales].square()) for scales in learned if scales.per_input}
    single = [scales for scales in learned if not scales.per_input]
    sums = np.array(run([_updates.SumOfSquares(offsets[scales]) for scales in single]))
    variances = []
    for scales, std in zip(learned, stds, strict=False):
        if scales.per_input:
            found[scales] += scales._by_input(std.square())
        else:
            variances.append(std.square().sum())
    if variances:
        sums += torch.stack([total.to(variances[0].device) for total in variances]).tolist()
    for scales, total in zip(single, totals([scales.param for scales in single], sums.tolist()), strict=True):
        found[scales] = np.array([total])
    return [found[scales] for scales in learned]
