"""Posteriors with more tensors than a safetensors header can name, and with sparse buffers."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import dither
from dither._archive import _container, _tree
from dither._posterior._distributions._draws import Draws
from dither._posterior._posterior import parts_of, rebuilt
from dither.errors import FileError

X, Y = torch.linspace(-1, 1, 18).reshape(6, 3).sin(), torch.arange(6.0)
EDGES = torch.eye(6).roll(1, 0) + 2 * torch.eye(6)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved"


@pytest.fixture
def by_columns(monkeypatch):
    monkeypatch.setattr(_tree, "_MOST_SEPARATE_TENSORS", 0)


def version(path):
    with safe_open(path, "pt") as file:
        return file.metadata()["format_version"]


def assert_same(first, second):
    outputs = [one.predict(X, None).outputs for one in (first, second)]
    torch.testing.assert_close((outputs[0], first.std), (outputs[1], second.std), rtol=0, atol=0)


class Graph(nn.Module):
    def __init__(self, adjacency):
        super().__init__()
        self.first, self.last = nn.Linear(3, 6), nn.Linear(6, 1)
        self.register_buffer("adjacency", adjacency)

    def forward(self, x):
        return self.last((self.adjacency @ self.first(x).T).T)


def uncoalesced(dense):
    half = (dense / 2).to_sparse()
    return torch.sparse_coo_tensor(half.indices().repeat(1, 2), half.values().repeat(2), dense.shape)


SPARSE = {
    "coo": torch.Tensor.to_sparse,
    "uncoalesced": uncoalesced,
    "empty": lambda dense: (0 * dense).to_sparse(),
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
}


def test_the_header_does_not_grow_with_the_draws(train, path):
    # With such names, an entry for each tensor of each draw would take over 100 MB.
    model = nn.Sequential()
    for layer in range(12):
        model.add_module(f"{'n' * 700}{layer}", nn.Linear(3, 3 if layer < 11 else 1))
    posterior = train(model, X, Y, steps=1).posterior()
    (chain,) = parts_of(posterior).chains
    rows = {
        name: (value + torch.randn(2100, *value.shape)).unbind() for name, value in chain.draws[0].items()
    }
    draws = [{name: rows[name][index] for name in rows} for index in range(2100)]
    posterior = rebuilt(posterior, chains=[Draws(chain.fixed, draws, [1.0] * 2100)])
    posterior.save(path)
    loaded = dither.load(path, model)
    assert loaded.num_draws == 2100 and len(load_file(path)) == len(rows)
    torch.testing.assert_close(loaded.sample(), posterior.sample(), rtol=0, atol=0)


@pytest.mark.parametrize("on_disk", [False, True])
def test_draws_by_columns_come_back_the_same(train, path, by_columns, on_disk):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    posterior = train(model, X, Y).posterior()
    posterior.save(path)
    dither.load(path, model, on_disk=on_disk).save(path)
    assert version(path) == "2"
    assert_same(dither.load(path, model, on_disk=on_disk), posterior)


def test_what_draws_share_is_stored_once_and_shared_again(path, by_columns):
    masks, edges = [torch.ones(3).bool(), torch.zeros(3).bool()], EDGES.to_sparse()
    draws = [
        {"mask": masks[at // 2], "edges": edges, "growing": torch.ones(at), "none": torch.ones(0)}
        for at in range(4)
    ]
    _container.write(path, "checkpoint", {"draws": draws, "again": list(draws)})
    tree, stored = _container.read(path, "checkpoint"), load_file(path)
    torch.testing.assert_close(tree, {"draws": draws, "again": draws}, rtol=0, atol=0)
    assert len(stored["draws/mask"]) == 2 and not any(key.startswith("again") for key in stored)
    assert [len({id(draw[name]) for draw in tree["draws"]}) for name in ("mask", "edges")] == [2, 1]


def test_other_files_stay_in_version_1(train, path):
    train(nn.Linear(3, 1), X, Y).posterior().save(path)
    assert version(path) == "1"


@pytest.mark.parametrize("method", ["map", "bbb", "sgld"])
@pytest.mark.parametrize("layout", SPARSE)
def test_a_sparse_buffer_comes_from_the_file(train, path, layout, method):
    posterior = train(Graph(SPARSE[layout](EDGES)), X, Y, method).posterior()
    posterior.save(path)
    for on_disk in (False, True):
        assert_same(dither.load(path, Graph(SPARSE[layout](torch.eye(6))), on_disk=on_disk), posterior)


def test_a_sparse_buffer_stays_sparse(train, path):
    model, corner = nn.Linear(3, 1), torch.tensor([[0], [10**6 - 1]])
    model.register_buffer("graph", torch.sparse_coo_tensor(corner, [1.0], (10**6, 10**6)))
    train(model, X, Y).posterior().save(path)
    assert dither.load(path, model).num_draws == 6


@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_a_checkpoint_holds_both(path, by_columns, layout):
    def fit():
        options = {"method": "sghmc", "epochs": 60, "batch_size": 6, "progress": False, "seed": 0}
        return dither.fit(
            Graph(SPARSE[layout](EDGES)), (X, Y), likelihood="gaussian", checkpoint=path, **options
        )

    torch.manual_seed(0)
    first = fit()
    torch.manual_seed(0)
    assert_same(fit(), first)


def test_sparse_indices_out_of_range_are_refused(path):
    wrong = torch.sparse_coo_tensor([[7]], [1.0], (3,), check_invariants=False)
    _container.write(path, "posterior", {"buffer": wrong})
    with pytest.raises(FileError, match="inconsistent"):
        dither.load(path, nn.Linear(3, 1))
