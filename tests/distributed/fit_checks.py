"""Runs on each of two ranks, and ends with one of them being killed."""

import os
import sys
from unittest import mock

import pytest
import torch
from distributed.killed_fit import fit_with_checkpoint
from distributed.launching import folder, join_job, run_checks
from distributed.problems import (
    assert_alike,
    assert_identical,
    build,
    data,
    network,
    own_half,
    seeded,
    solved_alone,
    train,
)
from torch import distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import dither
from dither.errors import DivergenceError, FileError, InputError, StateError


def linear(seed):
    with seeded(seed):
        return nn.Linear(3, 1)


def fit(model=None, rows=None, **changes):
    options = {"likelihood": "gaussian", "epochs": 12, "seed": 3, "progress": False, "distributed": True}
    return dither.fit(model or network(dist.get_rank()), rows or data(), **options | changes)


def assert_as_one_process(make=network, rows=None, **changes):
    """Rank 1 has other first weights, which must not matter."""
    spread = fit(make(dist.get_rank()), rows, **changes)
    assert_identical(spread, fit(make(0), rows, **changes | {"distributed": False, "checkpoint": None}))
    return spread


def check_any_number_of_chains_gives_the_posterior_of_one_process():
    for method, chains in ("sghmc", 3), ("bbb", 2), ("map", 1), ("sgld", 1):
        for make, compiled in (network, False), (linear, True):
            assert_as_one_process(make, method=method, chains=chains, compiled=compiled, validation=data())
    assert_as_one_process(method="hmc", chains=2, epochs=150, leapfrog_steps=2)


def check_a_loader_batch_norm_and_a_start():
    def normed(seed):
        return nn.Sequential(nn.BatchNorm1d(3).double(), nn.Dropout(0.2), network(seed))

    loader = DataLoader(TensorDataset(*data()), batch_size=8, shuffle=True)
    first = assert_as_one_process(normed, loader, method="bbb", chains=2, epochs=3)
    assert_as_one_process(normed, loader, start=first.chain(0).prune(0.5), chains=2)


def check_a_head_on_stored_features():
    def with_backbone(seed):
        with seeded(0):
            return nn.Sequential(
                nn.Linear(3, 300), nn.LayerNorm(300), nn.Linear(300, 3), network(seed)
            ).double()

    for chains in 1, 2:
        assert assert_as_one_process(with_backbone, params="3", chains=chains).settings["stored_features"]


def check_the_first_chain_decides_where_all_stop():
    easy = {"likelihood": dither.likelihoods.Gaussian(0.3), "prior": dither.priors.Normal(1.0)}
    assert assert_as_one_process(linear, epochs=None, **easy).settings["epochs"] < 22_000
    with mock.patch(
        "dither._training._run._has_mixed", lambda chain, *_: chain.index == 0 and chain.step > 4500
    ):
        # The second call with the checkpoint resumes a finished run.
        for checkpoint in None, folder() / "early", folder() / "early":
            posterior = assert_as_one_process(
                linear, epochs=None, chains=4, max_draws=20, checkpoint=checkpoint
            )
            assert posterior.settings["epochs"] == 7000


def check_without_a_seed_rank_0_picks_one():
    posterior = fit(seed=None, chains=2)
    assert_identical(posterior, fit(network(), seed=posterior.settings["seed"], chains=2, distributed=False))


def check_ranks_that_were_called_differently_are_refused():
    rank, (x, y) = dist.get_rank(), data()
    rows = TensorDataset(x, y)
    for changes, cause in [
        ({"rows": (x + rank, y)}, "different data"),
        (
            {"rows": DataLoader(rows, 4, sampler=DistributedSampler(rows))},
            "different data.*DistributedSampler",
        ),
        ({"validation": (x, y) if rank else None}, "different validation"),
        ({"params": "4"}, "different model"),
        ({"seed": rank}, "seed is 0 on rank 0 and 1 on rank 1"),
        ({"chains": 2 + rank}, "chains is 2 on rank 0 and 3 on rank 1"),
    ]:
        with pytest.raises(InputError, match=cause):
            fit(**changes)
    fit(checkpoint=folder() / "spread")
    with pytest.raises(FileError, match="rank was 0 of 2"):
        fit(checkpoint=folder() / "spread", distributed=False)


def check_an_error_on_one_rank_stops_the_other():
    rank = dist.get_rank()
    for changes in {"epochs": -1 if rank else 5}, {"method": "nuts" if rank else "map"}:
        with pytest.raises(InputError if rank else StateError, match=r"nuts|-1"):
            fit(**changes)

    model = network()
    model.register_forward_hook(
        lambda part, _, outputs: outputs * torch.nan if rank and part.training else None
    )
    # Rank 0 would be at work for hours.
    with pytest.raises(DivergenceError if rank else StateError, match="NaN" if rank else "rank 1 did.*NaN"):
        fit(model, method="map", chains=2, epochs=10**8)


def check_an_optimizer_that_is_older_than_the_job_finds_its_wrapper():
    """Here and not with DDP's checks, one of which needs a wrapper that is older than any optimizer."""
    train(early, DistributedDataParallel(early.method.trained.model), *own_half(*data()), 3)
    assert_alike(early.posterior(), solved_alone("bbb", 3).posterior())


if __name__ == "__main__":
    early = build("bbb", network(), seed=int(os.environ["RANK"]))
    join_job()
    if not run_checks(globals()):
        sys.exit(2)
    fit_with_checkpoint(folder() / "run.checkpoint", victim=dist.get_rank() == 1)
