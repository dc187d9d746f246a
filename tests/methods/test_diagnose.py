"""Each warning fires when it should, and a sound fit has none."""

import pytest
import torch
from optim.architectures import Vector
from optim.methods import train
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import dither
from dither import likelihoods, priors, schedules
from dither._posterior._posterior import rebuilt
from dither._traits import Traits
from dither.errors import DitherWarning, InputError

pytestmark = pytest.mark.filterwarnings("ignore::dither.errors.DitherWarning")
SLOPES = torch.tensor([1.0, -2.0, 0.5])
UNIT_NOISE = likelihoods.Gaussian(std=1.0)


def rows(count, noise=1.0, signal=1.0):
    x = torch.randn(count, 3)
    return x, signal * x @ SLOPES + noise * torch.randn(count)


def fit(data, model=None, **options):
    settings = {"likelihood": UNIT_NOISE, "batch_size": len(data[0]), "seed": 0, "progress": False}
    return dither.fit(model or nn.Linear(3, 1), data, **settings | options)


def point(weight, likelihood=UNIT_NOISE):
    """A posterior that is exactly this linear map."""
    weight = torch.atleast_2d(weight)
    model = nn.Linear(*reversed(weight.shape), bias=False)
    model.load_state_dict({"weight": weight})
    return dither.MAP(model, num_data=100).posterior(likelihood)


def says(diagnosis, words):
    return any(words in warning for warning in diagnosis.warnings)


def variational(data, steps=2400, **options):
    settings = {"method": "bbb", "epochs": steps, "lr": schedules.Cosine(0.03, steps), "init_std": 0.1}
    return fit(data, **settings | options)


@pytest.fixture(scope="module")
def own_loop():
    torch.manual_seed(0)
    (x, y), model = rows(200), nn.Linear(3, 1)
    optimizer = dither.SGHMC(model, num_data=200, prior=priors.Normal(), burn_in=1000, thin=6, seed=0)
    train(optimizer, lambda: (model(x)[:, 0] - y).square().mean() / 2, 7000)
    return optimizer.posterior(UNIT_NOISE), (x, y)


@pytest.mark.filterwarnings("error::dither.errors.DitherWarning")
@pytest.mark.parametrize("kl_weight", [1.0, 0.1])
def test_a_converged_variational_fit_passes(kl_weight):
    diagnosis = variational(rows(200), validation=rows(500), kl_weight=kl_weight).diagnose()
    assert diagnosis.ok
    assert "balance" in diagnosis.tensors["weight"]
    assert any("kl_weight" in note for note in diagnosis.notes) == (kl_weight != 1)


@pytest.mark.parametrize("batches", [10, 200])
def test_geometric_kl_weights_are_judged_by_their_mean(batches):
    """At the exact posterior, held there by a tiny rate. The last of 200 weights is far below float32."""
    model, precision = Vector(torch.full((50,), 100 / 101)), 101
    options = {"lr": 1e-9, "init_std": precision**-0.5, "kl_weight": schedules.GeometricKL(batches)}
    optimizer = dither.BayesByBackprop(model, num_data=100, prior=priors.Normal(), seed=0, **options)
    train(optimizer, lambda: (model() - 1).square().sum() / 2, 2000)
    (row,) = optimizer.posterior().diagnose().tensors.values()
    assert row["balance"] == pytest.approx(1, abs=4 * row["balance_error"])
    assert row["balance_error"] < 0.05


def test_a_vanishing_kl_weight_trains_and_gives_no_reading():
    model = Vector(torch.zeros(5))
    optimizer = dither.BayesByBackprop(model, num_data=100, lr=0.01, kl_weight=lambda step: 1e-50, seed=0)
    train(optimizer, lambda: (model() - 1).square().sum() / 2, 2000)
    posterior = optimizer.posterior()
    torch.testing.assert_close(*posterior.mean.values(), torch.ones(5), atol=0.01, rtol=0)
    assert not any("balance" in row for row in posterior.diagnose().tensors.values())


def test_fit_warns_of_a_variational_fit_too_short_to_judge():
    with pytest.warns(DitherWarning, match="too short to tell"):
        variational(rows(50), steps=100)


@pytest.mark.parametrize(
    ("start", "init_std", "expected"),
    [
        (1.0, 1e-3, "spread is still growing"),
        (1.0, 1.0, "spread is still shrinking"),
        (0.0, 0.1, "pulled one way"),
    ],
)
def test_a_variational_fit_that_has_not_converged(start, init_std, expected):
    model = Vector(torch.full((50,), start))
    optimizer = dither.BayesByBackprop(model, num_data=100, lr=1e-5, init_std=init_std, seed=0)
    train(optimizer, lambda: (model() - 1).square().sum() / 2, 2000)
    (warning,) = optimizer.posterior().diagnose().warnings
    assert expected in warning


def network():
    return nn.Sequential(nn.Linear(3, 30), nn.Tanh(), nn.Linear(30, 1))


@pytest.mark.filterwarnings("error::dither.errors.DitherWarning")
@pytest.mark.parametrize("method", ["sghmc", "bbb"])
def test_a_network_can_be_ok_without_having_converged(method):
    diagnosis = fit(rows(200), network(), method=method, epochs=600, validation=rows(500)).diagnose()
    assert diagnosis.ok and not diagnosis.converged
    assert "Not converged" in str(diagnosis) and "too short" in str(diagnosis)


def test_a_noise_level_that_is_still_falling_on_exact_data_is_only_noted():
    posterior = fit(rows(200, noise=0.0), network(), likelihood="gaussian", epochs=3000)
    assert posterior.diagnose().ok
    # Whether the fall stands out from the chain's scatter is up to chance.
    posterior._parts.record["assessment"]["mixing"]["scatter"] = 0.0
    diagnosis = posterior.diagnose()
    assert diagnosis.ok and any("still descending" in note for note in diagnosis.notes)


def test_a_small_model_is_not_ok_until_it_has_converged():
    diagnosis = fit(rows(200), epochs=600, validation=rows(500)).diagnose()
    assert diagnosis.warnings == diagnosis.unconverged != []


def test_a_few_rows_that_cannot_show_a_gain_do_not_count_against_a_right_model():
    verdicts = [point(0.4 * SLOPES).diagnose(rows(12, signal=0.4)).ok for _ in range(50)]
    assert sum(verdicts) >= 45


def test_a_fit_that_has_shrunk_almost_to_a_constant():
    assert says(point(0.02 * SLOPES, likelihoods.Gaussian(2.5)).diagnose(rows(100)), "than a constant")
    assert says(point(0.3 * SLOPES, likelihoods.Gaussian(2.0)).diagnose(rows(500)), "has not learned")


def test_an_untrained_network_that_leans_the_right_way_by_chance():
    x = torch.randn(1000, 3)
    data = x, (x @ SLOPES > 0).long()
    for _ in range(30):
        model = nn.Sequential(nn.Linear(3, 20), nn.ReLU(), nn.Linear(20, 2))
        assert not dither.MAP(model, num_data=1000).posterior("categorical").diagnose(data).ok


class Records(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return {"input": self.x[row], "labels": self.y[row]}


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.rows = list(zip(x, y, strict=True))

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: [x.numpy(), y.numpy()],
        lambda x, y: {"input": x, "labels": y},
        lambda x, y: list(zip(x, y, strict=True)),
        lambda x, y: DataLoader(TensorDataset(x, y), batch_size=32, shuffle=True),
        TensorDataset,
        Records,
        Stream,
    ],
)
def test_it_takes_every_form_of_data(form):
    posterior, data, held_out = point(SLOPES), rows(100), rows(300, noise=2.0)
    before = torch.get_rng_state()
    diagnosis = posterior.diagnose(form(*data), validation=form(*held_out))
    assert torch.equal(before, torch.get_rng_state())
    assert diagnosis.warnings == posterior.diagnose(data, validation=held_out).warnings != []
    assert not point(0 * SLOPES).diagnose(form(*data)).ok


def test_a_variational_fit_that_has_collapsed():
    diagnosis = variational(rows(200, noise=0.1, signal=0.1), steps=600, num_data=1).diagnose()
    assert says(diagnosis, "collapsed to the prior")


def test_a_layer_that_the_data_has_no_use_for_spoils_nothing():
    class WithSpare(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.spare = nn.Linear(3, 1), nn.Linear(3, 1)

        def forward(self, x):
            return self.main(x) + 1e-3 * self.spare(x)

    diagnosis = variational(rows(200), steps=600, model=WithSpare(), prior=priors.Normal()).diagnose()
    assert diagnosis.ok and any("collapsed" in text for text in diagnosis.unconverged)


def test_a_second_batch_that_agrees_with_the_first_is_no_collapse():
    first = variational(rows(2000), steps=600)
    second = variational(rows(20), steps=600, prior=first.as_prior(), start=first)
    assert not says(second.diagnose(), "collapsed")


def test_a_regression_no_better_than_a_constant():
    assert says(point(0 * SLOPES).diagnose(rows(500)), "even on the training data")
    assert says(point(SLOPES).diagnose(rows(500), validation=rows(500, signal=0)), "On held-out data the fit")
    assert point(SLOPES).diagnose(rows(500), validation=rows(500)).ok


def test_predictions_that_are_not_finite():
    assert says(point(1e38 * SLOPES).diagnose(rows(500)), "not finite")


def test_outliers_do_not_hide_a_good_fit():
    x, y = rows(500)
    y[::50] += 1000 * torch.randn(10)
    assert point(SLOPES).diagnose((x, y)).ok
    assert not point(0 * SLOPES).diagnose((x, y)).ok


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_a_classifier_against_the_base_rates_and_its_own_confidence(likelihood):
    x, weight = torch.randn(2000, 3), torch.eye(3)
    kind = torch.distributions.Categorical if likelihood == "categorical" else torch.distributions.Bernoulli
    data = x, kind(logits=2 * x).sample()
    assert point(2 * weight, likelihood).diagnose(data, validation=data).ok
    assert says(point(0 * weight, likelihood).diagnose(data), "no better than a constant")
    assert says(point(20 * weight, likelihood).diagnose(validation=data), "more confident")
    assert says(point(0.2 * weight, likelihood).diagnose(validation=data), "less confident")


def test_held_out_targets_that_are_all_alike_are_not_compared_with_a_constant():
    x = torch.rand(5, 1) + 3
    assert point(torch.ones(1), "bernoulli").diagnose(validation=(x, torch.ones(5))).ok
    assert point(torch.ones(1)).diagnose(validation=(x[:1], x[0] + 0.1)).ok


@pytest.mark.parametrize(("noise", "warned"), [(0.3, True), (1.0, False), (2.0, True)])
def test_coverage(noise, warned):
    diagnosis = point(SLOPES).diagnose(validation=rows(2000, noise))
    expected = float(torch.erf(torch.tensor(1.645 / noise / 2**0.5)))
    assert diagnosis.measures["coverage"] == pytest.approx(expected, abs=4 * 0.5 / 2000**0.5)
    assert says(diagnosis, "90% intervals cover") == warned


@pytest.mark.parametrize(("kind", "friction"), [(dither.SGLD, 1.0), (dither.SGHMC, 0.1)])
@pytest.mark.parametrize("ratio", [0.0, 2.0])
def test_gradient_noise_is_measured_against_the_injected_noise(kind, friction, ratio):
    model, lr = Vector(torch.randn(500) / 10), 0.005
    optimizer = kind(model, num_data=100, lr=lr, prior=priors.Flat(), burn_in=400, seed=0)
    std = (ratio * 2 * friction / (lr * 100)) ** 0.5
    train(optimizer, lambda: (model() * (model() / 2 + std * torch.randn(500))).sum(), 1400)
    diagnosis = optimizer.posterior().diagnose()
    reading = diagnosis.tensors["weight"]
    # 50 readings of 500 weights.
    assert reading["gradient_noise"] == pytest.approx(ratio, rel=4 * (2 / 25_000) ** 0.5, abs=1e-3)
    assert reading["kinetic"] == pytest.approx(1 + ratio, abs=4 * reading["kinetic_error"] + lr * (1 + ratio))
    assert says(diagnosis, "larger batches") == bool(ratio)


def test_an_own_loop_says_what_needs_data(own_loop):
    posterior, data = own_loop
    without, checked = posterior.diagnose(), posterior.diagnose(data, validation=rows(500))
    assert without.ok and "ess" not in without.measures
    assert any("need data" in note for note in without.notes)
    assert checked.ok and not checked.notes
    assert {"r_hat", "ess", "log_likelihood_ess", "coverage"} <= checked.measures.keys()
    assert posterior.diagnose() == without


def of_unknown_method(posterior, gives, evidence):
    record = {
        "traits": Traits("new", "New", gives)._asdict(),
        "settings": {"method": "new"},
        "evidence": [evidence],
    }
    return rebuilt(posterior, record=record)


@pytest.mark.parametrize("gives", ["point", "density", "draws"])
def test_an_unknown_method_is_judged_without_evidence(own_loop, gives):
    posterior, data = of_unknown_method(own_loop[0], gives, {}), own_loop[1]
    checked = posterior.diagnose(data, validation=rows(500))
    assert posterior.diagnose().ok and checked.ok and checked.converged
    assert ("r_hat" in checked.measures) == (gives == "draws") and "divergences" not in checked.measures
    assert any(note.startswith("New finds the posterior's mode") for note in checked.notes) == (
        gives == "point"
    )
    assert says(posterior.diagnose(rows(500, signal=0)), "no better than a constant")


@pytest.mark.parametrize(
    ("gives", "evidence", "words"),
    [
        ("draws", {"acceptance": 0.1}, "Only 10%"),
        ("draws", {"tensors": {"weight": {"kinetic": 5.0}}}, "too hot"),
        ("density", {"tensors": {"weight": {"balance": 0.1}}}, "still growing"),
        ("point", {"findings": [["It stalled.", True, False]]}, "It stalled."),
    ],
)
def test_an_unknown_method_is_judged_by_the_evidence_that_it_gives(own_loop, gives, evidence, words):
    (warning,) = of_unknown_method(own_loop[0], gives, evidence).diagnose().warnings
    assert words in warning


def test_every_class_is_watched_for_mixing():
    """Only the logits of classes 1 and 2 move, in opposite ways, so that their mean over classes stays."""

    class Drifting(nn.Linear):
        def forward(self, x):
            return super().forward(x) * torch.tensor([0.0, 1, -1, 0, 0, 0, 0, 0, 0, 0])

    x, y, model = torch.randn(128, 1), torch.randint(10, (128,)), Drifting(1, 1, bias=False)
    optimizer = dither.SGLD(model, num_data=128, lr=4.0, prior=priors.Normal(), burn_in=0, thin=1, seed=0)
    train(optimizer, lambda: nn.functional.cross_entropy(model(x), y), 200)
    assert optimizer.posterior("categorical").diagnose((x, y)).measures["ess"] > 50


@pytest.mark.parametrize(
    ("data", "message"), [(torch.ones(4, 3), "a pair"), ((torch.ones(4, 3), torch.ones(5)), "4 rows")]
)
def test_bad_data_is_named(data, message):
    with pytest.raises(InputError, match=message):
        point(SLOPES).diagnose(data)


def test_it_prints(own_loop):
    text = str(own_loop[0].diagnose(own_loop[1]))
    assert text.startswith("No problem found")
    assert all(word in text for word in ("R-hat", "kinetic T", "weight", "bias"))
    text = str(point(0 * SLOPES).diagnose(rows(50)))
    assert text.startswith("Do not trust") and "! The fit is no better" in text


@pytest.mark.parametrize("method", ["map", "bbb", "sgld", "sghmc", "hmc"])
def test_the_verdict_survives_a_file(method, tmp_path):
    posterior = fit(rows(50), method=method, likelihood="gaussian", epochs=200, chains=2, validation=rows(50))
    posterior.save(tmp_path / "posterior")
    assert dither.load(tmp_path / "posterior", nn.Linear(3, 1)).diagnose() == posterior.diagnose()
    assert "coverage" in posterior.diagnose().measures


@pytest.mark.parametrize(("method", "draws"), [("sghmc", 20), ("bbb", 32), ("map", 1)])
def test_to_arviz(method, draws):
    pytest.importorskip("arviz_base")
    x, y = rows(10)
    posterior = fit((x, y), method=method, likelihood="gaussian", epochs=40, chains=2)
    tree = posterior.to_arviz(x)
    weight, bias = (torch.tensor(tree.posterior[name].values) for name in ("weight", "bias"))
    assert weight.shape == (2, draws, 1, 3)
    assert tree.posterior["weight"].dims[:2] == ("chain", "draw")
    assert not torch.equal(weight[0], weight[1])
    assert any(name.startswith("likelihood.") for name in tree.posterior.data_vars)
    outputs = torch.tensor(tree.predictions["outputs"].values)
    torch.testing.assert_close(outputs, x @ weight.mT + bias[..., None])
    assert posterior.to_arviz(draws=5).posterior.sizes["draw"] == min(draws, 5)
    if method != "bbb":
        assert torch.equal(weight.flatten(0, 1), posterior.sample(None)["weight"])
