"""Finds a step length h = sqrt(lr/N) for each weight during burn-in. docs/tuning.md derives the rule.

It watches z = h·N·(u - last u), the change in each step's kick. Along a direction of curvature λ, in
which gradient noise adds a share r to the injected noise, Var(z)/T is about (lr·λ)² + 4·a·r. Both terms
make the chain too wide, and the one measurement bounds both. After each window the lengths move to make
z² equal across weights, and to bring its largest direction, found by power iteration, to the bound.
"""

import math
from typing import Any

import torch
from torch import Tensor

from dither.kernels import _jobs as jobs
from dither.kernels._run import run
from dither.optim._descent import forget_descent, size
from dither.optim._screen import Work

_NOISE_SHARE = 0.1  # the most r
_CURVATURE = 0.05  # the most (lr·λ)²
_FIRST_LENGTH = 1e-5  # as a share of a weight's size
_LONGEST_BLIND_LENGTH = 1e-3  # likewise, where the gradient never changes
_MOST_GROWTH = 4.0
_FIRST_WINDOW, _WINDOW_SHARE = 10, 0.15
_ABOVE_THE_LAYER = 2.0
_SCRATCH = ("last_drift", "last_change", "squares", "probe", "next_probe")


class Tuner:
    def __init__(self, friction: float, *, fused: bool) -> None:
        self._friction, self._fused = friction, fused
        self._steps = 0
        self._products: list[float] = []  # z·probe, for each step of this window
        self._primed = False

    def begin(self, batch: list[Work], num_data: float) -> None:
        """Gives a first, short length to any tensor without one."""
        for work in batch:
            if "length" not in work.slot.state:
                length = _FIRST_LENGTH * size(work)
                if "second" in work.slot.state:
                    length = length.minimum(0.1 / (num_data * work.slot.state["second"].sqrt()))
                work.slot.buffer("length").copy_(length)
                forget_descent(work)

    def observe(self, batch: list[Work], num_data: float, temperature: float, *, last: bool) -> None:
        """Call it before each step of the adaptation."""
        weights = sum(work.weights.numel() for work in batch)
        previous = self._products[-1] if self._products else 0.0
        product = sum(
            run([self._job(work, num_data, previous, weights) for work in batch], fused=self._fused)
        )
        self._steps += 1
        if self._primed:
            self._products.append(product)
        else:
            self._clear(batch)
        self._primed = True
        if len(self._products) >= max(_FIRST_WINDOW, _WINDOW_SHARE * self._steps):
            self._adapt(batch, temperature)
        if last:
            for work in batch:
                for key in _SCRATCH:
                    del work.slot.state[key]

    def restart_window(self) -> None:
        """After a jump in the weights or the prior, which is not a change that a step made."""
        self._primed = False

    def state(self) -> dict[str, Any]:
        return {"steps": self._steps, "products": list(self._products), "primed": self._primed}

    def load(self, state: dict[str, Any]) -> None:
        self._steps, self._products, self._primed = state["steps"], list(state["products"]), state["primed"]

    def _job(self, work: Work, num_data: float, previous: float, weights: int) -> jobs.Change:
        slot = work.slot
        return jobs.Change(
            weights=work.weights,
            gradient=work.gradient,
            length=slot.state["length"],
            prior=work.prior,
            prior_scale=1 / num_data,
            last_drift=slot.buffer("last_drift"),
            last_change=slot.buffer("last_change"),
            squares=slot.buffer("squares"),
            probe=slot.buffer("probe", weights**-0.5),
            next_probe=slot.buffer("next_probe"),
            last_product=previous,
        )

    def _clear(self, batch: list[Work]) -> None:
        self._products = []
        for work in batch:
            for key in ("last_change", "squares", "next_probe"):
                work.slot.state[key].zero_()

    def _adapt(self, batch: list[Work], temperature: float) -> None:
        squares = [work.slot.state["squares"] / len(self._products) for work in batch]
        seen = sum(int(square.count_nonzero()) for square in squares)
        typical = sum(float(square.sum()) for square in squares) / max(seen, 1)
        if math.isfinite(typical):
            wanted = typical / max(self._excess(typical) / temperature, 1e-30)
            layered = sum(work.weights.ndim > 1 for work in batch) > 1
            first_matrix = next((work for work in batch if work.weights.ndim > 1), None)
            for work, square in zip(batch, squares, strict=True):
                length = work.slot.state["length"]
                # z² goes with h⁴ under curvature and h² under noise, so a fourth root never overshoots.
                adapted = length * (wanted / square).pow(0.25).clamp(max=_MOST_GROWTH)
                blind = (_MOST_GROWTH * length).minimum(length.maximum(_LONGEST_BLIND_LENGTH * size(work)))
                length.copy_(torch.where(square > 0, adapted, blind))
                if layered:
                    _pool(length, by_column=work is first_matrix)
            self._turn_probe(batch)
        self._clear(batch)

    def _excess(self, typical: float) -> float:
        """Var(z) in its largest direction, over what is allowed."""
        products = self._products
        variance = sum(product**2 for product in products) / len(products)
        lagged = sum(a * b for a, b in zip(products, products[1:], strict=False)) / (len(products) - 1)
        # From one step to the next, the noise in z has a correlation of -1/2 and the rest has 1 - a.
        smooth = min(max((lagged + variance / 2) / (1.5 - self._friction), 0.0), variance)
        largest = max(variance, typical)
        smooth = smooth * largest / variance if variance else 0.0
        return max(largest / (4 * self._friction * _NOISE_SHARE), smooth / _CURVATURE)

    def _turn_probe(self, batch: list[Work]) -> None:
        states = [work.slot.state for work in batch]
        if 0 < (norm := _norm([state["next_probe"] for state in states])) < math.inf:
            for state in states:
                state["probe"].add_(state["next_probe"] / norm)
            norm = _norm([state["probe"] for state in states])
            for state in states:
                state["probe"].div_(norm)


def _norm(tensors: list[Tensor]) -> float:
    return math.hypot(*(float(tensor.norm()) for tensor in tensors))


def _pool(length: Tensor, *, by_column: bool) -> None:
    """Keeps a length near its layer's. A unit that is idle now may wake after the lengths are frozen.

    The columns of the first matrix stay apart, since each has the units of its own input.
    """
    axes = [0] if by_column else list(range(length.ndim))
    shortest = length.amin(axes, keepdim=True) if axes else length
    layer = shortest * (shortest / length).square().mean(axes, keepdim=True).rsqrt()
    length.copy_(length.minimum(_ABOVE_THE_LAYER * layer))
