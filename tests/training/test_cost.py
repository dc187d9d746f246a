import pytest
import torch
from torch import nn

from dither._model import as_data
from dither._training._cost import cost_of_a_row


class Last(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        found = self.layer(x)
        return (found[0] if isinstance(found, tuple) else found)[:, -1]


@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(8, 16, 2, batch_first=True),
        nn.LSTM(8, 16, batch_first=True, bidirectional=True),
        nn.GRU(8, 16, batch_first=True),
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        nn.Linear(8, 16),
    ],
)
def test_every_matrix_counts_at_every_step(layer):
    source = as_data((torch.randn(4, 24, 8), torch.zeros(4))).labelled()
    products = 24 * sum(one.numel() for one in layer.parameters() if one.ndim == 2)
    attention = 2 * 24 * 24 * 8 * isinstance(layer, nn.TransformerEncoderLayer)
    assert products <= cost_of_a_row(Last(layer), source) - 50 <= products + attention
