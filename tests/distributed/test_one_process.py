"""What needs no second process."""

import pytest
import torch
from distributed.problems import METHODS, assert_identical, build, data, network, solved_alone, train
from hypothesis import given, settings
from hypothesis import strategies as st

import dither
from dither._optim._replicas._replica_check import digests
from dither._training._processes._single_process import SingleProcess
from dither.errors import InputError


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 40), st.integers(1, 12))
def test_every_chain_has_one_rank_and_rank_0_has_the_first(chains, size):
    shares = []
    for rank in range(size):
        team = SingleProcess()
        team.rank, team.size = rank, size
        shares.append(team.share(chains))
    assert [chain for share in shares for chain in share] == list(range(chains))
    assert 0 in shares[0] and max(map(len, shares)) - min(map(len, shares)) <= 1


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 999), st.sampled_from([torch.float32, torch.float64, torch.bfloat16]))
def test_a_digest_sees_the_smallest_change_but_not_the_layout(index, dtype):
    values = torch.randn(1000, generator=torch.Generator().manual_seed(0)).to(dtype)
    changed = values.clone()
    changed[index] = torch.nextafter(values[index], values[index] + 1)
    own, transposed, other = digests([values, values.view(10, 100).T, changed])
    assert own == transposed != other


@pytest.mark.parametrize("method", ["bbb", "sgld"])
def test_a_compiled_model_has_the_posterior_of_the_plain_one(method, tmp_path):
    model = torch.compile(inner := network(), backend="eager")
    optimizer = build(method, model)
    train(optimizer, inner, *data(), METHODS[method][2])
    optimizer.posterior().save(tmp_path / "file")
    for architecture in network(1), model:
        assert_identical(dither.load(tmp_path / "file", architecture), solved_alone(method).posterior())


def test_fit_trains_the_module_inside_a_compiled_one():
    options = {"likelihood": "gaussian", "epochs": 4, "seed": 0, "compiled": False, "progress": False}
    models = torch.compile(network(), backend="eager"), network()
    assert_identical(*(dither.fit(model, data(), **options) for model in models))


def test_distributed_must_be_true_or_false():
    with pytest.raises(InputError, match="distributed must be True or False, got 'ddp'"):
        dither.fit(network(), data(), likelihood="gaussian", distributed="ddp")
