"""Small networks, each with a batch that it can learn. Building one twice gives the same weights."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

ROWS, CLASSES = 24, 3


class Task(NamedTuple):
    model: nn.Module
    x: torch.Tensor
    y: torch.Tensor

    def loss(self):
        outputs = self.model(self.x)
        return F.cross_entropy(outputs.to(torch.promote_types(outputs.dtype, torch.float32)), self.y)


class Vector(nn.Module):
    """Its output is its weights, so a test sees what a forward pass sees."""

    def __init__(self, values):
        super().__init__()
        self.weight = nn.Parameter(values.clone())

    def forward(self):
        return self.weight.clone()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 8, num_layers=2, batch_first=True), nn.Linear(8, CLASSES)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class TiedTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(CLASSES, 8), nn.Linear(8, CLASSES, bias=False)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.layer(self.embedding(tokens)).mean(1))


class Checkpointed(nn.Module):
    """Calls one block twice. `reentrant=None` turns the checkpoints off."""

    def __init__(self, reentrant=False):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 8), nn.Linear(8, CLASSES)
        self.block, self.reentrant = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), reentrant

    def forward(self, x):
        x = self.stem(x)
        for _ in range(2):
            plain = self.reentrant is None or not x.requires_grad
            x = self.block(x) if plain else checkpoint(self.block, x, use_reentrant=self.reentrant)
        return self.head(x)


class PartlyUsed(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(4, 8).requires_grad_(False)
        self.unused, self.head = nn.Linear(2, 2), nn.Linear(8, CLASSES)
        self.empty = nn.Parameter(torch.empty(0))
        self.scalar = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return self.scalar * self.head(self.frozen(x).tanh())


def _mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, CLASSES))


def _cnn():
    layers = (
        nn.Conv2d(3, 4, 3, bias=False),
        nn.BatchNorm2d(4),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(16, CLASSES),
    )
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def _strided():
    model = _mlp()
    model[0].weight = nn.Parameter(torch.randn(8, 8)[:, ::2])
    model[2].weight = nn.Parameter(torch.randn(8, CLASSES).div(3).T)
    return model


def _sparse():
    return nn.Sequential(nn.Embedding(10, 2, sparse=True), nn.Flatten(), nn.Linear(10, CLASSES))


def _features():
    return torch.randn(ROWS, 4)


def _tokens():
    return torch.randint(CLASSES, (ROWS, 5))


ARCHITECTURES = {
    "mlp": lambda: (_mlp(), _features()),
    "cnn": lambda: (_cnn(), torch.randn(ROWS, 3, 4, 4).contiguous(memory_format=torch.channels_last)),
    "lstm": lambda: (Recurrent(), torch.randn(ROWS, 3, 4)),
    "transformer": lambda: (TiedTransformer(), _tokens()),
    "checkpointed": lambda: (Checkpointed(), _features()),
    "partly_used": lambda: (PartlyUsed(), _features()),
    "sparse": lambda: (_sparse(), _tokens()),
    "strided": lambda: (_strided(), _features()),
    "float64": lambda: (_mlp().double(), _features().double()),
    "bfloat16": lambda: (_mlp().bfloat16(), _features().bfloat16()),
}


def make_task(architecture="mlp"):
    torch.manual_seed(1)
    model, x = ARCHITECTURES[architecture]()
    # Unbalanced classes, so that even a few steps have something to learn.
    return Task(model, x, (x.flatten(1)[:, -1] > 1).long())
