"""Trains the MNIST network of Blundell et al. (2015). Several experiments share its results."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dither
from dither import metrics
from dither.schedules import Cosine, Cyclical
from papers import _data
from papers._run import Run
from papers._work import Work

BATCH, DRAWS, PIXEL_SCALE = 128, 20, 126
EXPLORATION = 0.85  # of each cycle


@dataclass(frozen=True)
class Recipe:
    """`optimizer` names one of dither's, and `options` are its keywords. SGHMC at temperature 0 is SGD.

    A sampler may also have a number of `cycles`.
    """

    optimizer: str
    lr: float
    options: dict[str, Any] = field(default_factory=dict)
    dropout: tuple[float, float] = (0.0, 0.0)  # of the pixels, and of the hidden units
    falls: bool = True  # whether the rate does

    def but(self, **options: Any) -> "Recipe":
        return replace(self, options=self.options | options)

    @property
    def samples(self) -> bool:
        return self.options.get("temperature", 0) > 0

    def shown(self) -> dict[str, Any]:
        plain = {name: v if isinstance(v, float | int | str) else repr(v) for name, v in self.options.items()}
        return {"lr": self.lr} | plain | ({"dropout": list(self.dropout)} if any(self.dropout) else {})


class Trained(NamedTuple):
    recipe: Recipe
    posterior: dither.Posterior
    curve: list[float]  # validation error by epoch: of the mean weights, or of a sampler's draws so far
    validation: dict[str, float]


def network(width: int, dropout: tuple[float, float] = (0.0, 0.0)) -> nn.Module:
    pixels, units = dropout
    return nn.Sequential(
        nn.Dropout(pixels),
        *(nn.Linear(784, width), nn.ReLU(), nn.Dropout(units)),
        *(nn.Linear(width, width), nn.ReLU(), nn.Dropout(units)),
        nn.Linear(width, 10),
    )


def scores(prediction: Any, y: Tensor) -> dict[str, float]:
    return {"error": 1 - metrics.accuracy(prediction, y), "nll": metrics.nll(prediction, y)}


class Trainer:
    def __init__(self, run: Run) -> None:
        self.data = _data.Splits(*((x / PIXEL_SCALE, y) for x, y in _data.mnist(run)))
        self.batches, self.epochs = math.ceil(len(self.data.train[1]) / BATCH), run.size(30, 3)
        # Where the processor has it, bfloat16 halves a step. The weights and all scoring stay in float32.
        self._bfloat16 = bool(torch.cpu.get_capabilities().get("avx512_bf16")) and not run.quick
        shared = {"data": run.settings["data"], "quick": run.quick, "bfloat16": self._bfloat16}
        run.state(epochs=self.epochs, batch=BATCH, draws=DRAWS, bfloat16=self._bfloat16)
        self._work, self._seed = Work(run.out / "networks", shared), run.seed

    def train(self, recipe: Recipe, width: int, seed: int = 0, epochs: int | None = None) -> Trained:
        """`seed` counts from the run's. A network that was trained before is read back."""
        seed, epochs = self._seed + seed, epochs or self.epochs
        torch.manual_seed(seed)
        model = network(width, recipe.dropout)
        optimizer, burn_in = self._optimizer(recipe, model, epochs)
        (x, y), (held_x, held_y) = self.data.train, self.data.validation
        history: list[Any] = []
        average = nn.Module()
        average.register_buffer("probs", torch.zeros(len(held_y), 10))

        name = f"{recipe}, {width=}, {seed=}"
        for epoch in self._work.epochs(name, epochs, history, model, optimizer, average):
            model.train()
            for rows in torch.randperm(len(y)).tensor_split(self.batches):
                optimizer.zero_grad()
                with torch.autocast("cpu", enabled=self._bfloat16):
                    loss = F.cross_entropy(model(x.index_select(0, rows)), y[rows])
                loss.backward()
                optimizer.step()
            with torch.no_grad():
                average.probs.lerp_(model.eval()(held_x).softmax(1), 1 / max(epoch - burn_in, 1))
            history.append(1 - metrics.accuracy(average.probs, held_y))
            if epoch == epochs:
                posterior = optimizer.posterior(likelihood="categorical")
                history.append(scores(posterior.predict(held_x, DRAWS), held_y))
        return Trained(recipe, optimizer.posterior(likelihood="categorical"), history[:-1], history[-1])

    def _optimizer(self, recipe: Recipe, model: nn.Module, epochs: int) -> tuple[Any, int]:
        """Also the last epoch whose weights are left out of the average."""
        steps, burn_in, options = epochs * self.batches, epochs, dict(recipe.options)
        # A sampler must keep moving, or its draws would all be the same.
        last = recipe.lr / 3 if recipe.samples else 0.0
        lr: Any = Cosine(recipe.lr, steps, last=last) if recipe.falls else recipe.lr
        if cycles := options.pop("cycles", None):
            lr = Cyclical(recipe.lr, steps // cycles, EXPLORATION)
            options |= {"burn_in": 0, "thin": max(round(steps * (1 - EXPLORATION) / DRAWS), 1)}
        elif recipe.samples:
            burn_in = epochs // 3
            options |= {"burn_in": burn_in * self.batches, "thin": (epochs - burn_in) * self.batches // DRAWS}
        elif "temperature" in options:
            options |= {"burn_in": steps - 1, "thin": 1}
        kind = getattr(dither, recipe.optimizer)
        return kind(model, num_data=len(self.data.train[1]), lr=lr, **options), burn_in
