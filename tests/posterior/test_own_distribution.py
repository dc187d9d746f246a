"""A new kind of distribution is one class, with no change anywhere else."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

import dither
from dither._posterior._distributions._distribution import KINDS, WeightDistribution
from dither._posterior._posterior import parts_of, rebuilt
from dither.errors import FileError, StateError

X = torch.linspace(-1, 1, 60).reshape(30, 2)
Y = X.sum(1)


@dataclass(frozen=True)
class RankOne(WeightDistribution, kind="rank_one"):
    """w = mean + z·direction, with one normal z for all the weights."""

    fixed: dict
    mean: dict
    direction: dict

    @property
    def varying(self):
        return self.mean

    def varying_moments(self, name):
        return self.mean[name].double(), self.direction[name].double() ** 2

    def sample(self, count, key):
        for z in torch.randn(count, generator=torch.Generator().manual_seed(key)):
            yield self.fixed | {name: mean + z * self.direction[name] for name, mean in self.mean.items()}


@pytest.fixture
def posterior(train):
    trained = train(nn.Linear(2, 1), X, Y, "bbb").posterior()
    (chain,) = parts_of(trained).chains
    direction = {name: torch.full_like(mean, 0.1) for name, mean in chain.varying.items()}
    return rebuilt(trained, chains=[RankOne(chain.fixed, chain.varying, direction)])


def test_it_predicts_with_its_correlations(posterior):
    p = posterior.predict(X, draws := 2000)
    expected = 0.1 * (X.sum(1) + 1).abs()
    torch.testing.assert_close(p.epistemic_std.flatten(), expected, rtol=4 / (2 * draws) ** 0.5, atol=1e-5)
    torch.testing.assert_close(posterior.std["weight"], torch.full((1, 2), 0.1))
    assert posterior.num_draws is None


def test_it_is_diagnosed(posterior):
    assert not posterior.diagnose((X, Y), validation=(X, Y + 100)).ok


def test_it_is_saved_and_loaded_where_its_kind_is_known(posterior, tmp_path, monkeypatch):
    posterior.save(tmp_path / "file")
    loaded = dither.load(tmp_path / "file", nn.Linear(2, 1))
    assert torch.equal(loaded.predict(X).log_prob(Y), posterior.predict(X).log_prob(Y))
    monkeypatch.delitem(KINDS, "rank_one")
    with pytest.raises(FileError, match="unknown kind 'rank_one'"):
        dither.load(tmp_path / "file", nn.Linear(2, 1))


def test_it_refuses_what_it_does_not_implement(posterior):
    with pytest.raises(StateError, match="'rank_one' cannot be pruned"):
        posterior.prune(0.5)
