"""What one would do without dither. Each rival is tuned, and temperature-scaled, on the held-out rows."""

import contextlib
import copy
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.scoreboard.scores import Predictor, best_scale, tempered
from benchmarks.scoreboard.tasks import Task

DRAWS, MEMBERS, DROPOUT = 32, 5, 0.1
RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 3.0)
DECAYS = (0.01, 0.1, 0.3, 1.0)


class Trained(NamedTuple):
    model: nn.Module
    nll: float  # on the held-out rows
    seconds: float


def plain_loss(outputs: Tensor, y: Tensor) -> Tensor:
    return (
        F.mse_loss(outputs, y)
        if y.is_floating_point()
        else F.cross_entropy(outputs.flatten(0, -2), y.flatten())
    )


def train(
    model: nn.Module,
    optimizer: Any,
    task: Task,
    *,
    loss: Callable[[Tensor, Tensor], Tensor] = plain_loss,
    after_epoch: Callable[[], None] = lambda: None,
    drawing: Callable[[], Any] = contextlib.nullcontext,
) -> None:
    """The loop that all share, with a cosine rate."""
    loader = task.loader()
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, task.epochs * len(loader))
    for _ in range(task.epochs):
        model.train()
        for x, y in loader:
            with drawing():
                optimizer.zero_grad()
                loss(model(x), y).backward()
            optimizer.step()
            schedule.step()
        after_epoch()


@torch.no_grad()
def outputs_of(model: nn.Module, x: Tensor) -> Tensor:
    return torch.cat([model(batch) for batch in x.split(256)])


def scaled(outputs: Callable[[Tensor], Tensor], task: Task) -> Predictor:
    scale, _ = best_scale(outputs(task.held_out[0]), task.held_out[1])
    return lambda x: tempered(outputs(x), scale, task.likelihood == "gaussian")


def climb(options: tuple[float, ...], first: float, loss: Callable[[float], float]) -> float:
    """Goes to a better neighbour for as long as there is one."""
    at = options.index(first)
    while True:
        best = min(range(max(at - 1, 0), min(at + 2, len(options))), key=lambda one: loss(options[one]))
        if best == at:
            return options[at]
        at = best


class Rivals:
    """Keeps each AdamW run in a folder, since the search, the ensemble and Laplace all use them."""

    def __init__(self, task: Task, folder: Path) -> None:
        self._task, self._folder = task, folder
        folder.mkdir(parents=True, exist_ok=True)

    def tuned(self, seed: int, dropout: float = 0.0) -> Trained:
        rate = climb(RATES, 3e-3, lambda one: self._adamw(one, DECAYS[0], 0.0, 0).nll)
        decay = climb(DECAYS, DECAYS[0], lambda one: self._adamw(rate, one, 0.0, 0).nll)
        return self._adamw(rate, decay, dropout, seed)

    def adamw(self, seed: int) -> tuple[Predictor, float]:
        model, _, seconds = self.tuned(seed)
        return scaled(lambda x: outputs_of(model, x)[None], self._task), seconds

    def ensemble(self, seed: int) -> tuple[Predictor, float]:
        members = [self.tuned(MEMBERS * seed + at) for at in range(MEMBERS)]
        predictor = scaled(lambda x: torch.stack([outputs_of(one.model, x) for one in members]), self._task)
        return predictor, sum(one.seconds for one in members)

    def mc_dropout(self, seed: int) -> tuple[Predictor, float]:
        model, _, seconds = self.tuned(seed, DROPOUT)
        for part in model.modules():
            part.training = not isinstance(part, nn.BatchNorm2d)
        return scaled(
            lambda x: torch.stack([outputs_of(model, x) for _ in range(DRAWS)]), self._task
        ), seconds

    def laplace_torch(self, seed: int) -> tuple[Predictor, float]:
        """Its defaults: the last layer, Kronecker factors, the prior by the evidence and a probit. Then T."""
        import laplace

        model, task, is_regression = self.tuned(seed).model, self._task, self._task.likelihood == "gaussian"
        began = time.process_time()
        # It takes one output a row, so it gets the last layer alone, with a row for each token.
        head = [part for part in model.modules() if isinstance(part, nn.Linear)][-1]

        def features(x: Tensor) -> Tensor:
            found: list[Tensor] = []
            with head.register_forward_pre_hook(lambda _, inputs: found.append(inputs[0])):
                outputs_of(model, x)
            return torch.cat(found)

        x, y = features(task.train[0]).flatten(0, -2), task.train[1]
        noise = best_scale(outputs_of(model, task.held_out[0])[None], task.held_out[1])[0]
        options = {"likelihood": "regression", "sigma_noise": noise} if is_regression else {}
        fitted = laplace.Laplace(
            nn.Sequential(copy.deepcopy(head)),
            last_layer_name="0",
            **{"likelihood": "classification"} | options,
        )
        rows = torch.utils.data.TensorDataset(x, y if is_regression else y.flatten())
        fitted.fit(torch.utils.data.DataLoader(rows, task.batch_size * y[0].numel()))
        fitted.optimize_prior_precision(pred_type="glm", method="marglik")

        def outputs(x: Tensor) -> Tensor:
            own = features(x)
            # The probit takes over ten minutes with many classes.
            how = (
                {"pred_type": "nn", "link_approx": "mc", "n_samples": DRAWS} if head.out_features > 10 else {}
            )
            parts = [fitted(batch, **how) for batch in own.flatten(0, -2).split(4096 if how else 32)]
            if not is_regression:
                return torch.cat(parts).clamp(min=1e-30).log().view(1, *own.shape[:-1], -1)
            means, variances = (torch.cat(one).view(-1, 1) for one in zip(*parts, strict=True))
            return (
                means
                + variances.sqrt() * torch.special.ndtri((torch.arange(DRAWS) + 0.5) / DRAWS)[:, None, None]
            )

        return scaled(outputs, task), time.process_time() - began

    def ivon_opt(self, seed: int) -> tuple[Predictor, float]:
        """Its documented settings, with a tuned rate."""
        rate = climb(RATES, 0.3, lambda one: self._kept(f"ivon-{one}", lambda one=one: self._ivon(one, 0)[2]))
        outputs, seconds, _ = self._ivon(rate, seed)
        return scaled(outputs, self._task), seconds

    def _ivon(self, rate: float, seed: int) -> tuple[Callable[[Tensor], Tensor], float, float]:
        import ivon

        task, began = self._task, time.process_time()
        torch.manual_seed(seed)
        model = task.model(0.0)
        optimizer = ivon.IVON(model.parameters(), lr=rate, ess=task.train[1].numel())
        train(model, optimizer, task, drawing=lambda: optimizer.sampled_params(train=True))
        seconds = time.process_time() - began

        def outputs(x: Tensor, draws: int = DRAWS) -> Tensor:
            found = []
            for _ in range(draws):
                with optimizer.sampled_params():
                    found.append(outputs_of(model.eval(), x))
            return torch.stack(found)

        return outputs, seconds, best_scale(outputs(task.held_out[0], DRAWS // 4), task.held_out[1])[1]

    def _adamw(self, rate: float, decay: float, dropout: float, seed: int) -> Trained:
        """Stopped at the epoch with the lowest NLL after temperature scaling."""
        task = self._task
        torch.manual_seed(seed)
        model, best = task.model(dropout), {"nll": math.inf}

        def look() -> None:
            nll = best_scale(outputs_of(model.eval(), task.held_out[0])[None], task.held_out[1])[1]
            if nll <= best["nll"]:
                best.update(nll=nll, state=copy.deepcopy(model.state_dict()))

        def run() -> dict[str, Any]:
            began = time.process_time()
            optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=decay, fused=True)
            train(model, optimizer, task, after_epoch=look)
            return best | {"seconds": time.process_time() - began}

        found = self._kept(f"adamw-{rate}-{decay}-{dropout}-{seed}", run)
        model.load_state_dict(found["state"])
        return Trained(model.eval(), found["nll"], found["seconds"])

    def _kept(self, name: str, make: Callable[[], Any]) -> Any:
        if not (path := self._folder / f"{name}.pt").exists():
            torch.save(make(), partial := path.with_suffix(".partial"))
            partial.rename(path)
        return torch.load(path)
