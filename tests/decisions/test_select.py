import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import dither
from dither._posterior import _predicting
from dither._prediction import _selection
from dither.errors import InputError, StateError
from dither.likelihoods import Gaussian


def spread_out(model, likelihood="categorical", std=0.5):
    return dither.BayesByBackprop(model, num_data=9, init_std=std).posterior(likelihood)


def test_the_first_pick_takes_most_off_the_pools_variance():
    posterior, pool = spread_out(nn.Linear(4, 1), Gaussian(0.7)), torch.randn(50, 4)
    covariance = posterior.outputs(pool)[..., 0].T.double().cov(correction=0)
    gains = covariance.square().sum(1) / (0.7**2 + covariance.diag())
    assert posterior.select(pool, 3)[0] == gains.argmax()


@pytest.mark.parametrize("std", [0.003, 1.0])
def test_a_batch_covers_what_is_unknown(std):
    """Each row asks about one weight. Those about the first are the most doubtful, and the most."""
    asked = torch.tensor([0] * 60 + [1, 2, 3] * 10)
    pool = torch.eye(4)[asked] * (1 + (asked == 0) + torch.rand(90) / 10)[:, None]
    chosen = spread_out(nn.Linear(4, 1, bias=False), Gaussian(1.0), std).select(pool, 4)
    assert asked[chosen[0]] == 0 and sorted(asked[chosen].tolist()) == [0, 1, 2, 3]


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(1, 60), st.sampled_from([7, 64, None]), st.sampled_from([2, 32]))
def test_a_copy_comes_only_after_all_other_rows(k, batch_size, draws):
    torch.manual_seed(k)
    distinct, which = torch.randn(40, 5), torch.randperm(240) % 40
    with mock.patch.object(_selection, "_ROWS_AT_ONCE", 50):
        chosen = spread_out(nn.Linear(5, 3)).select(distinct[which], k, draws=draws, batch_size=batch_size)
    assert len(set(chosen.tolist())) == k and len(set(which[chosen].tolist())) == min(k, 40)


def test_memory_does_not_grow_with_the_pool():
    made, alive, vectors = [], [], _selection._vectors

    def noting(predictions):
        alive.append(sum(one() is not None for one in made))
        made.append(weakref.ref(found := vectors(predictions)))
        return found

    pool = torch.randn(40_000, 2) / 10
    pool[39_000] = 30
    with mock.patch.object(_selection, "_vectors", noting):
        chosen = spread_out(nn.Linear(2, 1, bias=False), Gaussian(1.0)).select(
            DataLoader(pool.split(1024), None), 5
        )
    assert chosen[0] == 39_000 and max(alive) <= 4


@pytest.mark.parametrize(("likelihood", "width"), [("categorical", 4), ("bernoulli", 1), (Gaussian(1.0), 2)])
def test_images_are_chosen_alike_however_they_are_held(likelihood, width):
    posterior, pool = spread_out(nn.Conv2d(3, width, 1), likelihood), torch.randn(30, 3, 5, 6)
    wanted = posterior.select(pool, 4)
    with mock.patch.object(_predicting, "MOST_OUTPUTS", 0):
        assert torch.equal(posterior.select(pool, 4, batch_size=8), wanted)


@pytest.mark.parametrize("kind", [dither.BayesianRegressor, dither.BayesianClassifier])
def test_an_estimator_asks_about_rows_unlike_its_own(kind):
    random = np.random.default_rng(0)
    x = random.normal(size=(200, 2))
    y = x[:, 0] > 0 if kind is dither.BayesianClassifier else x[:, 0] + x[:, 1] / 10
    pool = np.vstack([x[np.abs(x[:, 0]) > 1], np.c_[random.normal(size=30) / 2, random.normal(size=30) + 12]])
    chosen = kind(effort=0.2, random_state=0).fit(x, y).select(pool, 3)
    assert isinstance(chosen, np.ndarray) and chosen[0] >= len(pool) - 30


def test_what_cannot_be_selected_is_refused():
    model, pool = nn.Linear(2, 2), torch.randn(5, 2)
    for k, words in zip((6, 0, 1.5), ("only 5 rows", "at least 1", "whole number"), strict=True):
        with pytest.raises(InputError, match=words):
            spread_out(model).select(pool, k)
    with pytest.raises(StateError, match="only one"):
        dither.MAP(model, num_data=9).posterior("categorical").select(pool, 2)


def test_a_batch_larger_than_the_draws_takes_no_near_copies():
    which = torch.arange(2000) % 100
    pool = torch.randn(100, 5)[which] + 0.01 * torch.randn(2000, 5)
    model = nn.Sequential(nn.Linear(5, 30), nn.Tanh(), nn.Linear(30, 1))
    assert len(set(which[spread_out(model, Gaussian(1.0)).select(pool, 48)].tolist())) == 48
