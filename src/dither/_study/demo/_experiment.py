"""Fits one network three ways, and scores each on digits and on images that are not digits."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import dither
from dither import metrics, priors
from dither._study.demo._data import SIDE, Rows, digits, not_digits
from dither.errors import DitherWarning
from dither.schedules import Cosine

DIGITS = "held-out digits"
_HIDDEN, _BATCH_SIZE, _DRAWS = 100, 128, 200


@dataclass(frozen=True)
class MethodScores:
    """One method's scores. The dicts are keyed by the kind of image."""

    name: str
    settings: str
    accuracy: float
    nll: float
    calibration_error: float
    guess: dict[str, Tensor]
    confidence: dict[str, Tensor]  # the probability of each guess
    auroc: dict[str, float]  # of the entropy, against the digits
    cautions: list[str]
    converged: bool

    def mean_confidence(self, kind: str) -> float:
        return self.confidence[kind].mean().item()

    @property
    def confidence_off_digits(self) -> float:
        return sum(self.mean_confidence(kind) for kind in self.auroc) / len(self.auroc)


@dataclass(frozen=True)
class Results:
    training_rows: int
    images: dict[str, Tensor]
    methods: list[MethodScores]

    @property
    def setup(self) -> str:
        return (
            f"A {SIDE * SIDE}-{_HIDDEN}-10 network, trained on {self.training_rows:,} handwritten digits "
            f"and scored on {len(self.images[DIGITS]):,} others."
        )

    def findings(self) -> list[str]:
        """Sentences that follow the figures, whichever method they favour."""
        fewest, *_, most = sorted(round((1 - m.accuracy) * len(self.images[DIGITS])) for m in self.methods)
        errors = f"{most}" if fewest == most else f"{fewest} to {most}"
        best = min(self.methods, key=lambda method: method.nll)
        sure = ", ".join(f"{method.name} {method.confidence_off_digits:.0%}" for method in self.methods)
        usual = ", ".join(f"{method.name} {method.mean_confidence(DIGITS):.0%}" for method in self.methods)
        return [
            f"The methods each misread {errors} digits. {best.name} has the lowest NLL.",
            f"Mean confidence on digits: {usual}.",
            f"On images that are not digits, where every answer is wrong: {sure}.",
        ]


def run(*, seed: int = 0, validate: bool = False, epochs: int = 300, progress: bool = True) -> Results:
    """`validate` leaves the held-out digits alone. Use it for any change to the recipes."""
    train, scored = digits(validate=validate)
    images = {DIGITS: scored.x} | not_digits(scored.x, seed=seed + validate)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(SIDE * SIDE, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, 10))
    shared = {"epochs": epochs, "batch_size": _BATCH_SIZE, "seed": seed, "progress": progress}
    methods = [
        _assess(name, model, train, images, scored.y, shared | recipe)
        for name, recipe in _recipes(epochs * math.ceil(len(train.x) / _BATCH_SIZE), len(train.x)).items()
    ]
    return Results(len(train.x), images, methods)


def _recipes(steps: int, rows: int) -> dict[str, dict[str, Any]]:
    """Of the few settings tried for each method, these had the lowest NLL on the validation rows."""
    adam = {"prior": priors.Normal(1.0), "lr": Cosine(1e-2, steps), "chains": 1}
    # Self-tuned under its default prior, with one step an epoch.
    sampler = {"batch_size": rows, "epochs": steps, "chains": 1, "max_draws": _DRAWS}
    return {
        "MAP": {"method": "map", **adam},
        "Bayes by Backprop": {"method": "bbb", "kl_weight": 0.1, "init_std": 0.01, **adam},
        "SGHMC": {"method": "sghmc", **sampler},
    }


def _assess(
    name: str, model: nn.Module, train: Rows, images: dict[str, Tensor], y: Tensor, recipe: dict[str, Any]
) -> MethodScores:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DitherWarning)
        posterior = dither.fit(model, (train.x, train.y), likelihood="categorical", **recipe)
    for other in caught:
        if not issubclass(other.category, DitherWarning):
            warnings.warn_explicit(other.message, other.category, other.filename, other.lineno)
    # The verdict is listed point by point, so fit's summary of it would say the same again.
    diagnosis = posterior.diagnose()
    verdict = diagnosis.warnings
    ours = [str(one.message) for one in caught if issubclass(one.category, DitherWarning)]
    cautions = [text for text in ours if not any(point in text for point in verdict)] + verdict

    predictions = {kind: posterior.predict(x, draws=_DRAWS) for kind, x in images.items()}
    familiar = predictions[DIGITS]
    return MethodScores(
        name=name,
        settings=_describe(posterior.settings),
        accuracy=metrics.accuracy(familiar, y),
        nll=metrics.nll(familiar, y),
        calibration_error=metrics.calibration_error(familiar, y),
        guess={kind: prediction.label for kind, prediction in predictions.items()},
        confidence={kind: prediction.probs.amax(1) for kind, prediction in predictions.items()},
        auroc={
            kind: metrics.auroc(familiar.entropy, prediction.entropy)
            for kind, prediction in predictions.items()
            if kind != DIGITS
        },
        cautions=list(dict.fromkeys(cautions)),
        converged=diagnosis.converged,
    )


def _describe(settings: dict[str, Any]) -> str:
    labels = {"kl_weight": "KL weight", "temperature": "temperature"}
    parts = [f"prior {settings['prior']}"]
    parts += [f"{label} {settings[key]:g}" for key, label in labels.items() if key in settings]
    return ", ".join(parts)
