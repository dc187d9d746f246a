"""Training goes on from a pruned posterior as if the pruned weights had never existed."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from optim.architectures import ARCHITECTURES, make_task
from optim.methods import BURN_IN, METHODS, SELF_TUNED, assert_identical, build, live_weights, train
from pruning.posteriors import flat, mean_field, mlp
from torch import nn

import dither
from dither import priors
from dither.errors import InputError


def zeros_of(posterior):
    return flat(posterior.std) == 0


def assert_same_zeros(posterior, pruned):
    drawn = torch.cat([values[..., None].flatten(1) for values in posterior.sample(4).values()], 1)
    assert torch.equal(drawn == 0, zeros_of(pruned).expand_as(drawn))
    assert posterior.pruned_fraction == pruned.pruned_fraction


@pytest.fixture
def problem():
    x = torch.randn(60, 4)
    return mlp(4, 8, 2, activation=nn.Tanh), x, (x[:, 0] > 0).long()


@pytest.mark.parametrize("method", METHODS | SELF_TUNED)
def test_in_your_own_loop_no_forward_pass_sees_a_pruned_weight(method, problem):
    model, x, y = problem
    pruned = mean_field(model).prune(0.6)
    model = mlp(4, 8, 2, activation=nn.Tanh)
    optimizer = build(method, model, start=pruned)
    assert_identical(dict(model.state_dict()), pruned.mean)

    def loss():
        value = F.cross_entropy(model(x), y)
        assert torch.equal(flat(live_weights(model)) == 0, zeros_of(pruned))
        return value

    train(optimizer, loss, BURN_IN + 10)
    assert torch.equal(flat(model.state_dict()) == 0, zeros_of(pruned))
    assert_same_zeros(optimizer.posterior(), pruned)
    assert (flat(optimizer.posterior().mean) != flat(pruned.mean))[~zeros_of(pruned)].all()


@pytest.mark.filterwarnings("ignore:The model has half-precision")
@pytest.mark.parametrize("method", ["bbb", "tuned_sghmc"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture(architecture, method):
    task = make_task(architecture)
    pruned = mean_field(task.model).prune(0.8)
    optimizer = build(method, task.model, start=pruned)
    train(optimizer, task.loss, BURN_IN + 4)
    assert_same_zeros(optimizer.posterior(), pruned)


FITS = {
    "bbb": {},
    "map": {},
    "sgld": {"lr": 1e-3},
    "sghmc": {"prior": priors.Hierarchical(per_input=True)},
    "hmc": {"leapfrog_steps": 2},
}


@pytest.mark.parametrize("fraction", [0.6, 0.97], ids=["some", "whole_tensors"])
@pytest.mark.parametrize("method", FITS)
def test_fit(method, fraction, problem, tmp_path):
    model, x, y = problem
    pruned, before = mean_field(model).prune(fraction), copy.deepcopy(model.state_dict())
    further = dither.fit(
        model, (x, y), method=method, start=pruned, chains=2, epochs=60, progress=False, **FITS[method]
    )
    assert_same_zeros(further, pruned)
    assert_identical(dict(model.state_dict()), dict(before))
    further.save(tmp_path / "further")
    assert torch.equal(dither.load(tmp_path / "further", model).outputs(x), further.outputs(x))


def test_layers_that_are_left_frozen_stay_pruned_and_small(problem):
    model, x, y = problem
    pruned = mean_field(model).prune(0.6)
    further = dither.fit(model, (x, y), method="bbb", start=pruned, params="2", epochs=5, progress=False)
    assert_same_zeros(further, pruned)
    assert torch.equal(further.mean["0.weight"], pruned.mean["0.weight"])
    assert further.prune(0.9).pruned_fraction > 0.6


def test_as_a_prior_it_holds_the_pruned_weights_at_zero(problem):
    model, x, y = problem
    pruned = mean_field(model).prune(0.95)
    options = {"likelihood": "categorical", "prior": pruned.as_prior(), "epochs": 5, "progress": False}
    assert_same_zeros(dither.fit(model, (x, y), method="bbb", **options), pruned)
    with pytest.raises(InputError, match="the network is pruned"):
        dither.fit(model, (x, y), method="bbb", compiled=True, **options)


@pytest.mark.parametrize("method", ["map", "bbb"])
def test_tensors_that_lost_no_weight_still_count_towards_the_fraction(method, problem):
    model, _, _ = problem
    model[2].weight.data += 50
    pruned = mean_field(model).prune(0.3)
    assert pruned.std["2.weight"].all()
    assert build(method, model, prior=pruned.as_prior()).posterior().pruned_fraction == pruned.pruned_fraction


def test_layers_that_are_unfrozen_later_count_towards_the_fraction(problem):
    model, _, _ = problem
    further = build("bbb", model, start=mean_field(model, params="2").prune(0.5)).posterior()
    assert further.pruned_fraction == 9 / 58


@pytest.mark.parametrize("method", ["map", "bbb", "hierarchical_sgld"])
def test_a_checkpoint_remembers_what_was_pruned(method, problem):
    model, x, y = problem
    first = build(method, model, start=mean_field(model).prune(0.6))
    train(first, lambda: F.cross_entropy(model(x), y), 20)
    other = mlp(4, 8, 2, activation=nn.Tanh)
    second = build(method, other)
    other.load_state_dict(model.state_dict())
    second.load_state_dict(first.state_dict())
    train(first, lambda: F.cross_entropy(model(x), y), 15)
    train(second, lambda: F.cross_entropy(other(x), y), 15)
    assert_identical(second.posterior().sample(2), first.posterior().sample(2))


def test_the_spreads_carry_over_and_the_kl_counts_kept_weights_alone(problem):
    model, _, _ = problem
    pruned = mean_field(model).prune(0.6)
    optimizer = build("bbb", model, start=pruned)
    assert_identical(optimizer.posterior().std, pruned.std)
    mean, std = (flat(values)[~zeros_of(pruned)] for values in (pruned.mean, pruned.std))
    assert optimizer.kl_divergence() == pytest.approx(((mean**2 + std**2 - 1) / 2 - std.log()).sum().item())


def test_a_prior_of_your_own_sees_the_tensor_in_its_shape():
    model = nn.Linear(3, 4, bias=False)
    pruned, pull = mean_field(model).prune(0.5), torch.arange(12.0).reshape(4, 3)
    optimizer = build("sgld", model, start=pruned, prior=lambda w: w * pull, temperature=0, lr=1, num_data=1)
    train(optimizer, lambda: 0 * model.weight.sum())
    torch.testing.assert_close(model.weight, pruned.mean["weight"] + pull * (pruned.std["weight"] > 0))


def test_a_start_of_another_architecture_changes_nothing():
    model = mlp(4, 8, 3)
    before = live_weights(model)
    with pytest.raises(InputError, match=r"another architecture.*'2\."):
        build("map", model, start=mean_field(mlp(4, 8, 2)))
    with pytest.raises(InputError, match="start must be a Posterior"):
        build("map", model, start="posterior.safetensors")
    assert_identical(live_weights(model), before)


COPIES, ROWS = 4000, 50


@pytest.mark.parametrize("method", ["bbb", "sghmc"])
def test_the_kept_weights_get_the_exact_posterior_of_the_smaller_regression(method):
    """Each output is a copy of one problem, in which the third input is nearly the first."""
    x = torch.randn(ROWS, 3) @ torch.tensor([[1.0, 0.6, 1.0], [0.0, 1.0, 0.0], [0.0, 0.0, 0.2]])
    y = x @ torch.tensor([1.0, -1.0, 0.5]) + torch.randn(ROWS)
    precision = x[:, :2].T @ x[:, :2] + torch.eye(2)
    mean = torch.linalg.solve(precision, x[:, :2].T @ y)

    model = nn.Linear(3, COPIES, bias=False)
    model.weight.data = torch.tensor([1.0, -1.0, 1e-9]).repeat(COPIES, 1)
    pruned, steps = mean_field(model).prune(1 / 3), 600
    options = {
        "bbb": {"lr": dither.schedules.Cosine(0.05, steps)},
        "sghmc": {"lr": 0.002, "friction": 0.1, "burn_in": steps - 1},
    }[method]
    optimizer = build(method, model, start=pruned, num_data=ROWS, **options)
    train(optimizer, lambda: (model(x) - y[:, None]).square().mean(0).sum() / 2, steps)

    drawn = optimizer.posterior().sample(1)["weight"][0]
    std = (precision.diag() ** -1 if method == "bbb" else precision.inverse().diag()).sqrt()
    assert not drawn[:, 2].any()
    assert ((drawn[:, :2].mean(0) - mean).abs() < 4.5 * std / math.sqrt(COPIES)).all()
    assert ((drawn[:, :2].std(0) / std - 1).abs() < 4.5 / math.sqrt(2 * COPIES)).all()


@pytest.mark.parametrize("per_input", [False, True])
def test_a_learned_scale_is_that_of_the_kept_weights(per_input):
    model = nn.Linear(2, 2000, bias=False)
    model.weight.data = torch.tensor([3.0, 3.0]) * (torch.rand(2000, 2) < torch.tensor([0.2, 0.6]))
    kept = (model.weight != 0).sum(0)
    pruned = mean_field(model).prune(1 - kept.sum().item() / 4000)
    optimizer = build("sgld", model, start=pruned, prior=priors.Hierarchical(per_input=per_input), lr=1e-9)
    train(optimizer, lambda: 0 * model.weight.sum())
    scales = torch.tensor(optimizer.posterior().settings["prior_scales"]["weight"])
    assert ((scales / 3 - 1).abs() < 4.5 / (2 * (kept if per_input else kept.sum())).sqrt()).all()


def test_hmc_stores_the_old_state_when_it_rejects_a_proposal(problem):
    model, x, y = problem
    settings = {"likelihood": "categorical", "epochs": 1000, "chains": 1, "seed": 0, "progress": False}
    start = mean_field(model).prune(0.6)
    posterior = dither.fit(model, (x, y), method="hmc", start=start, leapfrog_steps=2, **settings)
    drawn = posterior.sample(None)["0.weight"].flatten(1)
    # It aims to reject a fifth of some hundred proposals.
    assert (drawn[1:] == drawn[:-1]).all(1).any()
