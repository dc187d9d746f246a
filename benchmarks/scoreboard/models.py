"""The networks. Each ends in a Linear layer, and has dropout only for the rival that needs it."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


def dense(dropout: float) -> nn.Module:
    hidden = ([nn.Linear(inputs, 256), nn.ReLU(), nn.Dropout(dropout)] for inputs in (784, 256))
    return nn.Sequential(nn.Flatten(), *(part for layer in hidden for part in layer), nn.Linear(256, 10))


def lenet(dropout: float) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Dropout(dropout)),
        *(nn.Linear(120, 84), nn.ReLU(), nn.Dropout(dropout), nn.Linear(84, 10)),
    ).to(memory_format=torch.channels_last)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, dropout: float) -> None:
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(
            *(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()),
            *(nn.Dropout(dropout), nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)),
        )
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu()


def resnet(dropout: float) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(Residual(16, 16, dropout), Residual(16, 32, dropout), Residual(32, 64, dropout)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    ).to(memory_format=torch.channels_last)


class CharacterTransformer(nn.Module):
    def __init__(self, characters: int, length: int, dropout: float) -> None:
        super().__init__()
        self.characters, self.places = nn.Embedding(characters, 64), nn.Embedding(length, 64)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(64, 4, 256, dropout, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.last = nn.LayerNorm(64), nn.Linear(64, characters)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.characters(x) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.last(self.norm(hidden))


class Forecaster(nn.Module):
    def __init__(self, inputs: int, dropout: float) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, 64, batch_first=True)
        self.dropout, self.last = nn.Dropout(dropout), nn.Linear(64, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.dropout(self.lstm(x)[0][:, -1]))


class TopOfEncoder(nn.Module):
    """A pretrained encoder's last layer and a new head. It reads the layer below, with zeros for padding."""

    def __init__(self, layer: nn.Module, classes: int, dropout: float) -> None:
        super().__init__()
        self.layer, self.last = copy.deepcopy(layer).train(), nn.Linear(384, classes)
        for part in self.layer.modules():
            if isinstance(part, nn.Dropout):
                part.p = dropout

    def forward(self, x: Tensor) -> Tensor:
        present = x[..., 0] != 0
        hidden: Any = self.layer(x, attention_mask=present[:, None, None].expand(-1, 1, x.shape[1], -1))
        return self.last((hidden * present[..., None]).sum(1) / present.sum(1, keepdim=True))
