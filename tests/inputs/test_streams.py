import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import dither
from dither._model import _streams
from dither.errors import InputError

X = torch.randn(100, 3, generator=torch.Generator().manual_seed(0))
ROWS = list(zip(X, X[:, 0], strict=True))
FIT = {"likelihood": "gaussian", "method": "bbb", "epochs": 5, "batch_size": 20, "progress": False, "seed": 0}


class Passing(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        yield from self.rows


class Counted(Passing):
    def __len__(self):
        return 100


def weights(data, **options):
    torch.manual_seed(0)
    posterior = dither.fit(nn.Linear(3, 1), data, **FIT | options)
    assert posterior.settings["num_data"] == 100
    return posterior.mean["weight"]


@pytest.mark.parametrize("kind", [Passing, Counted])
@pytest.mark.parametrize("options", [{}, {"num_data": 100}])
def test_a_stream_that_is_read_once_gives_what_a_lasting_one_gives(kind, options):
    once = kind(row for row in ROWS)
    assert torch.equal(weights(once, validation=kind(iter(ROWS)), **options), weights(Passing(ROWS)))


@pytest.mark.parametrize("wrap", [lambda one: one, lambda one: DataLoader(one, 20)])
def test_an_endless_stream_has_epochs_of_num_data(wrap):
    rows = ROWS[:20] * 5  # so it does not matter at which batch an epoch begins
    found = weights(wrap(Passing(itertools.cycle(rows))), num_data=100)
    assert torch.equal(found, weights(Passing(rows)))
    assert torch.equal(found, weights(wrap(Counted(itertools.cycle(rows)))))


def test_a_stream_that_is_longer_than_num_data_is_read_to_its_end():
    seen = set()

    class Noting(IterableDataset):
        def __iter__(self):
            return (seen.add(place) or row for place, row in enumerate(ROWS * 3))

    weights(Noting(), num_data=100)
    assert len(seen) == 300


def test_what_cannot_be_read_is_refused_with_the_cause(monkeypatch):
    monkeypatch.setattr(_streams, "MOST_ROWS_WITHOUT_A_LENGTH", 500)
    with pytest.raises(InputError, match=r"without ending.*num_data"):
        weights(Passing(itertools.cycle(ROWS)))
    with pytest.raises(InputError, match="read only once"):
        weights(Passing(iter(ROWS * 2)), num_data=100)
    monkeypatch.setattr(_streams, "_MOST_BYTES", 1000)
    with pytest.raises(InputError, match="read only once"):
        weights(Passing(iter(ROWS)))
    assert weights(Passing(ROWS)).isfinite().all()
