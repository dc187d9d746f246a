"""The six tasks. Besides its training rows each has held-out ones, development ones and test ones."""

import functools
import gzip
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.data import data_dir, mnist_files
from benchmarks.scoreboard import models

Rows = tuple[Tensor, Tensor]
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
WINDOW, HISTORY, HORIZON, TOKENS = 32, 24, 6, 16


@dataclass(frozen=True)
class Task:
    model: Callable[[float], nn.Module]  # from a dropout rate
    train: Rows
    held_out: Rows  # for tuning, stopping and calibrating
    scored: Rows
    shifted: Tensor  # the scored inputs, spoiled
    unfamiliar: Tensor
    epochs: int
    batch_size: int = 128
    augment: Callable[[Tensor], Tensor] | None = None

    @property
    def likelihood(self) -> str:
        return "gaussian" if self.train[1].is_floating_point() else "categorical"

    def loader(self) -> DataLoader[Any]:
        x, y = self.train

        def batch(rows: list[int]) -> Rows:
            return (self.augment or torch.clone)(x[rows]), y[rows]

        return DataLoader(range(len(y)), self.batch_size, shuffle=True, collate_fn=batch)  # type: ignore[arg-type]

    def quick(self) -> "Task":
        """Too little to learn from. It shows that everything runs."""
        parts = {
            name: tuple(one[:64] for one in getattr(self, name)) for name in ("train", "held_out", "scored")
        }
        return replace(self, **parts, shifted=self.shifted[:64], unfamiliar=self.unfamiliar[:64], epochs=2)


def _noise(like: Tensor) -> Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0))


def _moved(images: Tensor) -> Tensor:
    """Each by up to two pixels, and mirrored half of the time."""
    moves = torch.eye(2, 3).repeat(len(images), 1, 1)
    moves[:, 0, 0] = torch.randint(2, (len(images),)) * 2.0 - 1
    moves[:, :, 2] = torch.randint(-2, 3, (len(images), 2)) / 14
    grid = F.affine_grid(moves, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, "nearest", align_corners=False)


def _images(name: str, model: Any, rows: int, epochs: int, develop: bool, augment: Any = None) -> Task:
    x, y = mnist_files("train", name)
    scored_x, scored_y = (x[55_000:], y[55_000:]) if develop else mnist_files("t10k", name)
    other = mnist_files("t10k", "mnist" if name != "mnist" else "fashion-mnist")[0][:2000]
    x, scored_x, other = (one.view(-1, 1, 28, 28) for one in (x, scored_x, other))
    shifted = (scored_x + 0.25 * _noise(scored_x)).clamp(0, 1)
    train, held_out = (x[:rows], y[:rows]), (x[50_000:53_000], y[50_000:53_000])
    return Task(model, train, held_out, (scored_x, scored_y), shifted, other, epochs, augment=augment)


def shakespeare(develop: bool) -> Task:
    """The next character. The shift mistypes one in twenty, and unfamiliar text runs backwards."""
    text = gzip.decompress((data_dir() / "text" / "tiny_shakespeare.txt.gz").read_bytes())
    characters, codes = np.unique(np.frombuffer(text, np.uint8), return_inverse=True)
    windows = torch.from_numpy(codes).unfold(0, WINDOW + 1, WINDOW)
    # Stretches of 20 windows go together, since neighbours share names and phrases.
    stretches = windows[: len(windows) // 20 * 20].reshape(-1, 20, WINDOW + 1)
    stretches = stretches[torch.randperm(len(stretches), generator=torch.Generator().manual_seed(0))]
    parts = stretches.flatten(0, 1)[:6500].split([5000, 500, 500, 500])
    train, held_out, development, test = ((one[:, :-1], one[:, 1:]) for one in parts)
    x = (scored := development if develop else test)[0]
    shifted = torch.where(_noise(x) > 1.645, x.roll(1, 0), x)
    model = functools.partial(models.CharacterTransformer, len(characters), WINDOW)
    return Task(model, train, held_out, scored, shifted, x.flip(1), epochs=15, batch_size=32)


def air(develop: bool) -> Task:
    """log PM2.5 six hours ahead, from the last day. Three years train, and later ones score."""
    table = pd.read_csv(data_dir() / "series" / "beijing_pm25.csv.gz")
    table["pm2.5"], table["Iws"] = np.log1p(table["pm2.5"]), np.log1p(table["Iws"])
    angle = table["hour"] * (2 * np.pi / 24)
    inputs = pd.get_dummies(table[["pm2.5", "DEWP", "TEMP", "PRES", "Iws", "cbwd"]], dtype=float)
    inputs = inputs.assign(sine=np.sin(angle), cosine=np.cos(angle))
    early = inputs[table["year"] < 2013]
    values = torch.tensor(((inputs - early.mean()) / early.std()).to_numpy(), dtype=torch.float32)
    windows = values.unfold(0, HISTORY + HORIZON, 1).transpose(1, 2)
    x, y = windows[:, :HISTORY], windows[:, -1, :1]
    year, week = torch.tensor(table["year"].to_numpy()[: len(y)]), torch.arange(len(y)) // 168
    whole = x.isfinite().flatten(1).all(1) & y[:, 0].isfinite()
    later = (year == 2013) & (week % 2 == 1) if develop else year == 2014
    train, held_out, scored = (
        (x[whole & rows], y[whole & rows]) for rows in (year < 2013, (year == 2013) & (week % 2 == 0), later)
    )
    shifted = scored[0] + 0.5 * _noise(scored[0])
    shuffled = scored[0][:2000].gather(1, _noise(scored[0][:2000]).argsort(1))
    model = functools.partial(models.Forecaster, x.shape[2])
    return Task(model, train, held_out, scored, shifted, shuffled, epochs=10)


def intents(develop: bool) -> Task:
    """Twenty queries for each intent. The encoder's lower layers stay frozen, so they run once, here."""
    import transformers

    queries = json.loads(gzip.decompress((data_dir() / "text" / "clinc150_full.json.gz").read_bytes()))
    names = sorted({intent for _, intent in queries["train"]})
    tokenizer, encoder = (
        kind.from_pretrained(ENCODER) for kind in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    top, encoder.encoder.layer = encoder.encoder.layer[-1], encoder.encoder.layer[:-1]

    @torch.no_grad()
    def encoded(texts: list[str]) -> Tensor:
        tokens = tokenizer(
            texts, padding="max_length", truncation=True, max_length=TOKENS, return_tensors="pt"
        )
        return encoder(**tokens).last_hidden_state * tokens["attention_mask"][..., None]

    def rows(pairs: list[list[str]]) -> Rows:
        return encoded([text for text, _ in pairs]), torch.tensor([names.index(one) for _, one in pairs])

    scored = queries["val"][1::2] if develop else queries["test"][::2]
    # Two letters in the middle of every third word change places.
    mistyped = [
        " ".join(w if at % 3 else w[:1] + w[2:3] + w[1:2] + w[3:] for at, w in enumerate(text.split(), 1))
        for text, _ in scored
    ]
    outside = queries["oos_val"] + queries["oos_train"] if develop else queries["oos_test"]
    parts = rows(queries["train"][::5]), rows(queries["val"][::2]), rows(scored)
    model = functools.partial(models.TopOfEncoder, top, len(names))
    return Task(model, *parts, encoded(mistyped), encoded([text for text, _ in outside]), 4, batch_size=32)


TASKS: dict[str, Callable[[bool], Task]] = {
    "dense": functools.partial(_images, "mnist", models.dense, 20_000, 20),
    "lenet": functools.partial(_images, "fashion-mnist", models.lenet, 50_000, 12),
    "resnet": functools.partial(_images, "fashion-mnist", models.resnet, 10_000, 20, augment=_moved),
    "transformer": shakespeare,
    "lstm": air,
    "minilm": intents,
}
