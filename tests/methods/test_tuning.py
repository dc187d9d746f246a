"""Self-tuned samplers in the user's own loop: what is frozen, what is sampled, and going back."""

import math

import pytest
import torch
from optim.architectures import Vector, make_task
from optim.methods import assert_identical, saved_weights, train
from sklearn.datasets import load_digits
from torch import nn

import dither
from dither import priors
from dither._posterior._posterior import parts_of
from dither.errors import DivergenceError, InputError

both_samplers = pytest.mark.parametrize("kind", [dither.SGLD, dither.SGHMC])
COPIES = 200
# The tuner accepts 10% more variance from gradient noise, and 4% on average from curvature.
ALLOWED_EXCESS = 0.14


def normal_target(kind, burn_in=400, **options):
    """Each weight is N(1, 0.1²·T)."""
    model = Vector(torch.randn(COPIES))
    settings = {"num_data": 100, "prior": priors.Flat(), "burn_in": burn_in, "thin": 2, "seed": 0}
    return model, kind(model, **settings | options), lambda: (model() - 1).square().sum() / 2


def assert_standard(z):
    """`z` has draws by independent copies, whose spread gives the error however correlated the draws are."""
    means, squares = z.mean(0), z.square().mean(0)
    assert abs(means.mean()) < 4 * means.std() / math.sqrt(len(means))
    error = 4 * squares.std() / math.sqrt(len(squares))
    assert 1 - error < squares.mean() < 1 + ALLOWED_EXCESS + error


def tuned(optimizer):
    lengths = [state["length"].clone() for state in optimizer.state.values()]
    return lengths, optimizer.posterior().settings["friction"]


@both_samplers
@pytest.mark.parametrize("temperature", [1.0, 0.01, 25.0])
def test_frozen_steps_sample_the_tempered_posterior(kind, temperature):
    _, optimizer, loss = normal_target(kind, temperature=temperature)
    train(optimizer, loss, 402)
    before = tuned(optimizer)
    train(optimizer, loss, 600)
    assert_identical(tuned(optimizer), before)
    posterior = optimizer.posterior()
    assert_standard((posterior.sample(None)["weight"] - 1) / (0.1 * math.sqrt(temperature)))
    assert posterior.diagnose().ok


@both_samplers
def test_small_batches_recover_a_known_posterior(kind):
    rows, scales = 100, torch.logspace(-2, 2, COPIES)
    y = (3 + torch.randn(rows, COPIES)) * scales
    model = Vector(scales.clone())
    optimizer = kind(model, num_data=rows, prior=priors.Flat(), burn_in=1500, thin=5, seed=0)

    def loss():
        batch = y.gather(0, torch.randint(rows, (10, COPIES)))
        return ((model() - batch) / scales).square().mean(0).sum() / 2

    train(optimizer, loss, 3000)
    assert_standard((optimizer.posterior().sample(None)["weight"] - y.mean(0)) / (scales / math.sqrt(rows)))


@both_samplers
def test_the_groups_lr_multiplies_the_tuned_step(kind):
    moves = {}
    for lr in 1.0, 0.25, 0.0:
        torch.manual_seed(0)
        model, optimizer, loss = normal_target(kind, burn_in=200)
        train(optimizer, loss, 200)
        optimizer.param_groups[0]["lr"] = lr
        before = saved_weights(model)["weight"]
        train(optimizer, lambda model=model: 0 * model().sum())
        moves[lr] = model().detach() - before
    # Without a force, a move goes with the root of lr.
    torch.testing.assert_close(moves[0.25], moves[1.0] / 2)
    assert moves[1.0].any() and not moves[0.0].any()


@both_samplers
def test_a_group_with_an_lr_of_zero_never_moves(kind):
    task = make_task()
    before = saved_weights(task.model[0])
    groups = [{"params": "2"}, {"params": "0", "lr": 0.0}]
    train(kind(task.model, num_data=100, params=groups, burn_in=50, seed=0), task.loss, 60)
    assert_identical(saved_weights(task.model[0]), before)


@both_samplers
def test_a_chain_that_blows_up_goes_back_goes_on_and_says_so(kind):
    model, optimizer, loss = normal_target(kind)
    train(optimizer, loss, 420)
    optimizer.param_groups[0]["lr"] = 100.0
    train(optimizer, loss, 400)
    assert (model() - 1).abs().max() < 5
    diagnosis = optimizer.posterior().diagnose()
    assert diagnosis.measures["divergences"] > 1
    assert any("diverged" in text and "'weight'" in text for text in diagnosis.unconverged)


@both_samplers
def test_the_draws_of_a_blow_up_are_dropped(kind):
    _, optimizer, loss = normal_target(kind, thin=1)
    train(optimizer, loss, 420)
    optimizer.param_groups[0]["lr"] = 100.0
    for _ in range(20):
        train(optimizer, loss)
        if (posterior := optimizer.posterior()).diagnose().measures["divergences"]:
            break
    # Of 4,000 normal values, one passes 6 standard deviations in about 100,000 runs.
    assert (posterior.sample(None)["weight"] - 1).abs().max() < 6 * 0.1


@both_samplers
def test_going_back_restores_weights_and_running_statistics(kind):
    x, y = torch.randn(32, 3), torch.randn(32, 1)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    optimizer = kind(model, num_data=32, prior=priors.Normal(), burn_in=200, thin=1, seed=0)
    seen = []

    def loss():
        value = (model(x) - y).square().mean()
        seen.append(saved_weights(model))
        return value

    train(optimizer, loss, 210)
    optimizer.param_groups[0]["lr"] = 1e4
    for _ in range(20):
        train(optimizer, loss)
        if optimizer.posterior().diagnose().measures["divergences"]:
            break
    back = int(model[1].num_batches_tracked) - 1
    assert 150 <= back < 210
    assert_identical(saved_weights(model), seen[back])


@both_samplers
def test_a_chain_that_no_step_can_calm_stops_with_finite_weights(kind):
    model, optimizer, loss = normal_target(kind, burn_in=50)
    train(optimizer, loss, 55)
    with pytest.raises(DivergenceError, match="however short the step"):
        train(optimizer, lambda: 1e15 * model().sum(), 100)
    assert model().abs().max() < 10


@both_samplers
def test_a_point_group_finds_its_mode_beside_a_sampled_one(kind):
    model = nn.ModuleList([Vector(torch.randn(COPIES)), Vector(torch.tensor([0.7, 1.5]))])
    groups = [{"params": "0"}, {"params": "1", "point": True}]
    optimizer = kind(model, num_data=100, prior=priors.Flat(), params=groups, burn_in=400, thin=2, seed=0)
    train(optimizer, lambda: sum((part() - 1).square().sum() for part in model) / 2, 800)
    posterior = optimizer.posterior()
    assert_standard((posterior.sample(None)["0.weight"] - 1) / 0.1)
    assert not posterior.std["1.weight"].any()
    torch.testing.assert_close(posterior.mean["1.weight"], torch.ones(2), rtol=0, atol=0.01)
    assert list(posterior.diagnose().tensors) == ["0.weight"]


@both_samplers
def test_an_unused_tensor_samples_its_prior_beside_a_scalar_and_an_empty_one(kind):
    model = nn.ModuleList([Vector(torch.tensor(0.3)), Vector(torch.randn(COPIES)), Vector(torch.ones(0, 2))])
    optimizer = kind(model, num_data=100, prior=priors.Normal(2.0), burn_in=600, thin=2, seed=0)
    train(optimizer, lambda: (model[0]() - 1).square() / 2, 1400)
    draws = optimizer.posterior().sample(None)
    assert_standard(draws["1.weight"] / 2)
    assert abs(draws["0.weight"].mean() - 1) < 0.1  # one posterior standard deviation
    assert draws["2.weight"].shape == (400, 0, 2)


@both_samplers
def test_an_unused_tensor_with_a_flat_prior_does_not_spoil_the_others(kind):
    model = nn.ModuleList([Vector(torch.randn(COPIES)), Vector(torch.zeros(3))])
    optimizer = kind(model, num_data=100, prior=priors.Flat(), burn_in=400, thin=2, seed=0)
    train(optimizer, lambda: (model[0]() - 1).square().sum() / 2, 800)
    draws = optimizer.posterior().sample(None)
    assert_standard((draws["0.weight"] - 1) / 0.1)
    assert draws["1.weight"].isfinite().all()


@both_samplers
@pytest.mark.parametrize("burn_in", [1, 2, 3, 10])
def test_a_burn_in_too_short_to_tune_in_runs_and_is_flagged(kind, burn_in):
    _, optimizer, loss = normal_target(kind, burn_in=burn_in)
    train(optimizer, loss, 450)
    posterior = optimizer.posterior()
    assert posterior.mean["weight"].isfinite().all()
    assert not posterior.diagnose().ok


@pytest.mark.parametrize(
    "options", [{"burn_in": 0}, {"temperature": 0}, {"friction": 0}, {"gradient_variance": 1.0}], ids=str
)
def test_settings_that_leave_nothing_to_tune_are_refused(options):
    with pytest.raises(InputError, match="Pass lr="):
        normal_target(dither.SGHMC, **options)


@both_samplers
def test_a_brisk_pace_takes_longer_steps_within_its_own_bound(kind):
    lengths = {}
    for pace in ("careful", "brisk"):
        _, optimizer, loss = normal_target(kind, pace=pace)
        train(optimizer, loss, 1000)
        lengths[pace] = tuned(optimizer)[0][0].mean()
    assert lengths["brisk"] > lengths["careful"]
    # Without gradient noise only curvature adds variance, 12% at most.
    assert_standard((optimizer.posterior().sample(None)["weight"] - 1) / 0.1)
    assert optimizer.posterior().settings["pace"] == "brisk"


@pytest.mark.parametrize(
    ("options", "words"), [({"pace": "fast"}, "brisk"), ({"pace": "brisk", "lr": 0.1}, "out lr")]
)
def test_a_pace_that_cannot_be_used_is_refused(options, words):
    with pytest.raises(InputError, match=words):
        normal_target(dither.SGHMC, **options)


@pytest.mark.slow
def test_a_wide_classifier_does_not_overshoot_while_it_adapts():
    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels[:700] / 16, dtype=torch.float32), torch.tensor(labels[:700])
    model = nn.Sequential(nn.Linear(64, 400), nn.ReLU(), nn.Linear(400, 10))
    options = {"epochs": 3000, "burn_in": 2000, "batch_size": 700, "seed": 0, "progress": False}
    posterior = dither.fit(model, (x, y), likelihood="categorical", **options)
    assert not parts_of(posterior).record["evidence"][0]["divergences"]
    # A blow-up does far worse than guessing.
    assert max(entry["nll"] for entry in posterior.history[1:]) < math.log(10)
