import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data as td

import dither
from dither.errors import DivergenceError, InputError

each_method = pytest.mark.parametrize("method", ["map", "bbb", "sgld", "sghmc"])
X = torch.arange(36.0).reshape(12, 3).sin()
Y = torch.arange(12.0) / 12
ROWS = td.TensorDataset(X, Y)


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(0.2), nn.Linear(4, 1))


class Stream(td.IterableDataset):
    def __iter__(self):
        return iter(zip(X, Y, strict=True))


class TwoInputs(nn.Linear):
    def forward(self, left, right):
        return super().forward(torch.cat([left, right], dim=1))


def recording(batches):
    """A likelihood that notes the rows of each batch."""

    class Recording(dither.likelihoods.Gaussian):
        def nll(self, outputs, y):
            if self.training:
                batches.append((12 * y).round().int().tolist())
            return super().nll(outputs, y)

    return Recording(std=1.0)


@each_method
def test_the_callers_module_likelihood_and_generator_are_untouched(fit, model, method):
    model.eval()[3].train()
    likelihood = dither.likelihoods.Gaussian()
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    fit(model, (X, Y), method=method, likelihood=likelihood, chains=2, validation=(X, Y))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [part.training for part in model] == [False, False, False, True, False]
    assert all(p.grad is None and p.requires_grad for p in model.parameters())
    assert not likelihood.std.numel()
    assert torch.equal(torch.get_rng_state(), generator)


@each_method
def test_the_seed_decides_everything(fit, assert_same, model, method):
    first = fit(model, (X, Y), method=method)
    torch.manual_seed(99)
    with torch.no_grad():
        assert_same(fit(model, (X, Y), method=method), first)
    assert not torch.equal(fit(model, (X, Y), method=method, seed=1).mean["4.weight"], first.mean["4.weight"])


def test_without_a_seed_torchs_generator_picks_one_and_it_is_recorded(fit, assert_same, model):
    torch.manual_seed(5)
    first, second = (fit(model, (X, Y), seed=None) for _ in range(2))
    assert first.settings["seed"] != second.settings["seed"]
    assert_same(fit(model, (X, Y), seed=first.settings["seed"]), first)
    torch.manual_seed(5)
    assert_same(fit(model, (X, Y), seed=None), first)


@pytest.mark.parametrize(
    "data",
    [
        [X, Y],
        (X.double().numpy(), Y.double().numpy()),
        (X.tolist(), Y.tolist()),
        ({"input": X}, Y),
        ROWS,
        td.Subset(ROWS, range(12)),
        [(x.numpy(), y.item()) for x, y in ROWS],
        [{"input": x, "labels": y} for x, y in ROWS],
    ],
    ids=["list", "arrays", "lists", "dict", "TensorDataset", "Subset", "pairs", "records"],
)
def test_every_form_of_the_data_gives_the_same_posterior(fit, assert_same, model, data):
    assert_same(fit(model, data), fit(model, (X, Y)))


def test_several_inputs_stay_aligned(fit):
    model, plain, left, right = TwoInputs(3, 1), nn.Linear(3, 1), X[:, :1], X[:, 1:]
    plain.load_state_dict(model.state_dict())
    for data in (((left, right), Y), ({"right": right, "left": left}, Y), td.TensorDataset(left, right, Y)):
        torch.testing.assert_close(fit(model, data).mean, fit(plain, (X, Y), compiled=False).mean)


@pytest.mark.parametrize("shape", [(12,), (12, 1)])
@pytest.mark.parametrize(("likelihood", "field"), [("gaussian", "mean"), ("bernoulli", "probs")])
def test_predictions_take_the_shape_of_the_training_targets(fit, model, shape, likelihood, field):
    posterior = fit(model, (X, Y.round().reshape(shape)), likelihood=likelihood)
    assert getattr(posterior.predict(X), field).shape == shape


def test_an_epoch_shows_each_row_once_in_a_new_order_and_even_batches(fit, model):
    fit(model, (X, Y), likelihood=recording(batches := []), method="map", epochs=2, batch_size=11)
    assert [len(batch) for batch in batches] == [6] * 4
    first, second = batches[0] + batches[1], batches[2] + batches[3]
    assert sorted(first) == sorted(second) == list(range(12)) and first != second


@pytest.mark.parametrize(
    ("make", "rows"),
    [
        (lambda: td.DataLoader(ROWS, 4, shuffle=True), 12),
        (lambda: td.DataLoader(ROWS, 5, shuffle=True, drop_last=True), 12),
        (lambda: td.DataLoader(ROWS, 4, sampler=td.SubsetRandomSampler(range(8))), 8),
        (lambda: td.DataLoader(ROWS, 4, sampler=[0, 2, 4, 6, 8, 10]), 6),
        (lambda: td.DataLoader(ROWS, 4, sampler=td.RandomSampler(ROWS, True, num_samples=8)), 12),
        (lambda: td.DataLoader(ROWS, 4, sampler=td.WeightedRandomSampler([1.0] * 12, 40)), 12),
        (lambda: td.DataLoader(ROWS, batch_sampler=[[0, 1, 2], [5, 6]]), 5),
        (lambda: td.DataLoader([(X[:6], Y[:6]), (X[6:], Y[6:])], batch_size=None), 12),
        (lambda: td.DataLoader(Stream(), 4), 12),
        (Stream, 12),
    ],
)
def test_num_data_is_the_number_of_rows_a_loader_draws_from(fit, model, make, rows):
    assert fit(model, make(), method="map", batch_size=None).settings["num_data"] == rows


@pytest.mark.parametrize(
    "make",
    [
        lambda own: td.DataLoader(ROWS, 4, shuffle=True),
        lambda own: td.DataLoader(ROWS, 4, shuffle=True, generator=own),
        lambda own: td.DataLoader(ROWS, 4, sampler=td.SubsetRandomSampler(range(12), generator=own)),
    ],
)
def test_a_loader_reshuffles_by_the_seed_and_its_generator_is_untouched(fit, assert_same, model, make):
    own = torch.Generator().manual_seed(1)
    loader, state = make(own), own.get_state()
    assert_same(fit(model, loader), fit(model, loader))
    assert torch.equal(own.get_state(), state)
    fit(model, loader, likelihood=recording(batches := []), method="map", epochs=2)
    assert batches[:3] != batches[3:]
    assert sorted(row for batch in batches[3:] for row in batch) == list(range(12))


def test_features_with_a_graph_leave_their_backbone_alone(fit, assert_same, model):
    backbone = nn.Linear(3, 3)
    assert_same(fit(model, (backbone(X), Y)), fit(model, (backbone(X).detach(), Y)))
    assert backbone.weight.grad is None


def test_a_model_that_writes_to_its_input_leaves_the_data_alone(fit):
    x = X.clone()
    fit(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 1)), (x, Y), batch_size=12, validation=(x, Y))
    assert torch.equal(x, X)


@each_method
def test_validation_is_scored_and_changes_nothing(fit, assert_same, model, method):
    watched = fit(model, (X, Y), method=method, validation=td.DataLoader(ROWS, 5, shuffle=True))
    assert_same(watched, fit(model, (X, Y), method=method))
    assert [(entry["epoch"], entry["step"]) for entry in watched.history] == [(1, 3), (2, 6), (3, 9)]
    assert all(np.isfinite(entry["validation_nll"]) for entry in watched.history)
    assert ("kl" in watched.history[0]) == (method == "bbb")


def test_the_last_validation_score_is_that_of_the_final_weights(fit, model):
    posterior = fit(model, (X, Y), method="map", validation=td.DataLoader(ROWS, 5))
    expected = dither.metrics.nll(posterior.predict(X), Y)
    assert posterior.history[-1]["validation_nll"] == pytest.approx(expected, rel=1e-5)


def test_chains_pool_evenly_and_the_first_is_the_single_run(fit, model):
    single, pooled = (fit(model, (X, Y), chains=chains, burn_in=5, thin=1) for chains in (1, 3))
    drawn = pooled.sample(None)["4.weight"]
    assert (single.num_draws, pooled.num_draws) == (4, 12)
    assert torch.equal(drawn[:4], single.sample(None)["4.weight"])
    assert torch.equal(pooled.sample(3)["4.weight"], drawn[3::4])
    assert sorted(pooled.draw_weights(4).tolist()) == pytest.approx([1 / 6, 1 / 6, 1 / 3, 1 / 3])
    torch.testing.assert_close(pooled.mean["4.weight"], drawn.mean(0))
    torch.testing.assert_close(pooled.std["4.weight"], drawn.std(0, correction=0))


@pytest.mark.parametrize("method", ["map", "bbb"])
def test_later_chains_start_elsewhere_unless_scatter_is_zero(fit, model, method):
    options = {"method": method, "chains": 2, "lr": 0.0} | ({"init_std": 1e-6} if method == "bbb" else {})
    assert fit(model, (X, Y), **options).std["0.weight"].min() > 1e-5
    assert fit(model, (X, Y), scatter=0, **options).std["0.weight"].max() < 1e-5


@pytest.mark.parametrize("method", ["map", "bbb"])
def test_start_goes_on_from_each_chains_weights_and_noise(fit, model, method, tmp_path):
    first = fit(model, (X, Y), method=method, chains=2, lr=0.05)
    first.save(tmp_path / "first")
    for start in (first, dither.load(tmp_path / "first", model)):
        again = fit(model, (X, Y), method=method, chains=2, lr=0.0, start=start, likelihood=None)
        torch.testing.assert_close((again.mean, again.std), (first.mean, first.std), rtol=0, atol=0)
        assert again.likelihood.std == first.likelihood.std


def test_a_sampler_starts_at_the_last_draw_and_leaves_it_as_it_was(fit, model):
    first = fit(model, (X, Y))
    last = first.sample(1)
    torch.testing.assert_close(fit(model, (X, Y), start=first, lr=0.0).sample(1), last, rtol=0, atol=0)
    fit(model, (X, Y), start=first)
    torch.testing.assert_close(first.sample(1), last, rtol=0, atol=0)


@each_method
def test_params_trains_a_head_on_unchanged_features(fit, assert_same, model, method):
    posterior = fit(model, (X, Y), method=method, params="4")
    for form in (model[4], list(model[4].parameters()), "4.*", [{"params": "4"}]):
        assert_same(fit(model, (X, Y), method=method, params=form), posterior)
    drawn, features = posterior.sample(), model.eval()[:4](X).detach()
    assert set(drawn) == {"4.weight", "4.bias"}
    torch.testing.assert_close(
        posterior.outputs(X), features @ drawn["4.weight"].mT + drawn["4.bias"][:, None]
    )


def test_a_head_trained_from_start_keeps_each_chains_backbone(fit, model, tmp_path):
    ensemble = fit(model, (X, Y), method="map", chains=2, lr=0.05)
    heads = fit(model, (X, Y), method="map", chains=2, lr=0.0, start=ensemble, params="4")
    torch.testing.assert_close(heads.outputs(X), ensemble.outputs(X))
    heads.save(tmp_path / "heads")
    torch.testing.assert_close(dither.load(tmp_path / "heads", model).outputs(X), ensemble.outputs(X))


def test_draws_per_step_gives_each_batch_several_different_draws(fit):
    seen = []

    class Watched(nn.Linear):
        def forward(self, x):
            if self.training:
                seen.append(self.weight[0, 0].item())
            return super().forward(x)

    options = {"method": "bbb", "draws_per_step": 3, "lr": 0.0, "init_std": 0.1}
    posterior = fit(model := Watched(3, 1), (X, Y), likelihood=recording(batches := []), **options)
    # A trial pass before training sees the module's own weights.
    assert posterior.settings["steps"] == 9 and len(set(seen) - {model.weight[0, 0].item()}) == 27
    assert len(batches) == 1 + 27 and batches[1::3] == batches[2::3] == batches[3::3]


def test_progress_goes_to_standard_error_and_only_on_request(fit, model, capsys):
    fit(model, (X, Y), method="map")
    assert "NLL" not in "".join(capsys.readouterr())
    fit(model, (X, Y), method="map", progress=True, validation=(X, Y))
    out, err = capsys.readouterr()
    assert not out and "100%" in err and "validation NLL" in err


def spoiled(values, row):
    return values.index_fill(0, torch.tensor(row), float("nan"))


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        ((X, Y[:5]), {}, r"12 rows, but y has shape \(5,\)"),
        ((X, X), {}, "y has shape"),
        ((X[:, :2], Y), {}, "failed on inputs of shape"),
        ((spoiled(X, 7), Y), {}, "x has NaN in row 7"),
        ((X, spoiled(Y, 9)), {}, "y has NaN in row 9"),
        (td.DataLoader(td.TensorDataset(spoiled(X, 7), Y), 4), {}, "In one batch.*x has NaN in row 3"),
        ((X, Y), {"validation": (X, spoiled(Y, 2))}, "y has NaN in row 2"),
        ((X, Y * 12), {"likelihood": "bernoulli"}, "out of range"),
        ((X[:0], Y[:0]), {}, "no rows"),
        (X, {}, r"must be a pair \(x, y\)"),
        (td.TensorDataset(X), {}, r"A batch must be \(x, y\)"),
        (td.DataLoader(ROWS, 50, drop_last=True), {}, "drops all 12 rows"),
        (td.DataLoader(ROWS, 6), {}, "clashes"),
        ((X, Y), {"num_data": 0}, "num_data must be at least 1"),
        ((X, Y), {"lr": -0.1}, "lr must be at least 0"),
        ((X, Y), {"epochs": 0}, "epochs must be at least 1"),
        ((X, Y), {"chains": 1.5}, "chains must be a whole number"),
        ((X, Y), {"burn_in": 9}, "leaves no draw"),
        ((X, Y), {"method": "SGLD"}, "Did you mean 'sgld'"),
        ((X, Y), {"likelihood": "gausian"}, "Did you mean 'gaussian'"),
        ((X, Y), {"likelihood": dither.likelihoods.Gaussian}, r"pass Gaussian\(\)"),
        ((X, Y), {"likelihood": nn.MSELoss()}, r"nll\(outputs, y\)"),
        ((X, Y), {"epoch": 3}, "Did you mean 'epochs'"),
        ((X, Y), {"params": "head"}, "'head', which the model does not have"),
        ((X, Y), {"params": [torch.ones(2, requires_grad=True)]}, "not the model's"),
        ((X, Y), {"start": "posterior.safetensors"}, "dither.load"),
    ],
)
def test_bad_input_is_named(fit, model, data, options, words):
    with pytest.raises(InputError, match=words):
        fit(model, data, **options)


def test_labels_out_of_range_and_a_start_of_another_shape_are_named(fit):
    with pytest.raises(InputError, match="Label 3 is out of range"):
        fit(nn.Linear(3, 3), (X, torch.arange(12) % 3 + 1), likelihood="categorical")
    with pytest.raises(InputError, match="another architecture"):
        fit(nn.Linear(2, 1), (X[:, :2], Y), start=fit(nn.Linear(3, 1), (X, Y)))


def test_a_diverging_run_names_the_step_and_the_tensor(fit):
    with pytest.raises(DivergenceError, match=r"Step \d+ .*'(weight|bias)'.*lower lr"):
        fit(nn.Linear(3, 1), (X, Y), likelihood=dither.likelihoods.Gaussian(0.01), lr=10.0)


def test_the_verdict_sees_all_of_a_loader_that_is_sorted_by_label():
    y = torch.arange(200) // 100
    x = torch.randn(200, 2) + 2.0 * (2 * y[:, None] - 1)
    rows = [{"input": features, "labels": label} for features, label in zip(x, y, strict=True)]
    settings = {"likelihood": "categorical", "method": "map", "epochs": 50, "progress": False}
    held_out = torch.utils.data.DataLoader(rows, batch_size=32)
    diagnosis = dither.fit(nn.Linear(2, 2), (x, y), validation=held_out, lr=0.1, **settings).diagnose()
    assert diagnosis.ok and "overconfidence" in diagnosis.measures
