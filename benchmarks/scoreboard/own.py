"""dither's contenders. None is tuned, and each is scored before and after `calibrate`."""

import time
from typing import Any

import torch

import dither
from benchmarks.scoreboard.rivals import Rivals, train
from benchmarks.scoreboard.scores import Forecast, Predictor
from benchmarks.scoreboard.tasks import Task


def own_loop(kind: Any, task: Task, _rivals: Rivals, seed: int) -> tuple[dither.Posterior, float]:
    """The rivals' loop, with the optimizer's line changed."""
    torch.manual_seed(seed)
    model, began = task.model(0.0), time.process_time()
    optimizer = kind(model, num_data=len(task.train[1]), likelihood=task.likelihood)
    train(model, optimizer, task, loss=optimizer.likelihood.nll)
    return optimizer.posterior(), time.process_time() - began


def fit(task: Task, _rivals: Rivals, seed: int) -> tuple[dither.Posterior, float]:
    torch.manual_seed(seed)
    model, began = task.model(0.0), time.process_time()
    data = task.loader() if task.augment else task.train
    options: dict[str, Any] = {"epochs": task.epochs, "batch_size": task.batch_size, "progress": False}
    return dither.fit(model, data, likelihood=task.likelihood, **options), time.process_time() - began


def laplace(task: Task, rivals: Rivals, seed: int) -> tuple[dither.Posterior, float]:
    """From the tuned AdamW model, whose training is not in the time."""
    model, began = rivals.tuned(seed).model, time.process_time()
    return dither.laplace(model, task.train, likelihood=task.likelihood), time.process_time() - began


def predictor(posterior: dither.Posterior) -> Predictor:
    def forecast(x: torch.Tensor) -> Forecast:
        p = posterior.predict(x, batch_size=256)
        return Forecast(p.probs) if hasattr(p, "probs") else Forecast(p.mean_draws, p.aleatoric_std)

    return forecast
