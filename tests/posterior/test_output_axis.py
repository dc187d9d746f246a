"""Outputs for each step of a sequence or each pixel of an image."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import dither
from dither import likelihoods as lk
from dither import metrics
from dither.errors import InputError
from dither.likelihoods._last_layer import units_of

FIT = {"method": "bbb", "epochs": 3, "progress": False, "seed": 0}
OPTIONS = {
    "map": (dither.MAP, {}),
    "bbb": (dither.BayesByBackprop, {}),
    "sgld": (dither.SGLD, {"lr": 0.01, "burn_in": 0, "thin": 1}),
}
pytestmark = pytest.mark.filterwarnings("ignore::dither.errors.DitherWarning")


class Ending(nn.Module):
    """Takes (rows, 4, 4), and every axis has a length of 4, so that no shape gives an axis away."""

    def __init__(self, ending):
        super().__init__()
        self.linear, self.flat, self.convolution = nn.Linear(4, 4), nn.Linear(16, 16), nn.Conv1d(4, 4, 1)
        self.temperature, self.ending = nn.Parameter(torch.zeros(())), ending

    def forward(self, x):
        return self.ending(self, x)


ENDINGS = {
    "linear": (lambda m, x: m.linear(m.convolution(x)), 2),
    "convolution": (lambda m, x: m.convolution(m.linear(x)), 1),
    "transposed linear": (lambda m, x: m.linear(x).transpose(1, -1).contiguous(), 1),
    "permuted convolution": (lambda m, x: m.convolution(x).permute(0, -1, 1), 2),
    "function": (lambda m, x: m.convolution(x) @ m.linear.weight.T, 2),
    "temperature": (lambda m, x: m.convolution(x) / m.temperature.exp(), 1),
    "resampled": (lambda m, x: F.interpolate(m.convolution(x[..., ::2]), size=4, mode="linear"), 1),
    "log softmax": (lambda m, x: m.flat(x.flatten(1)).view(-1, 4, 4).log_softmax(-2), 1),
    "steps": (lambda m, x: torch.stack([m.linear(step) for step in x.unbind(1)], 1), 2),
    "two heads": (lambda m, x: torch.cat([m.convolution(x)[:, :2], m.convolution(x)[:, 2:]], 1), 1),
    "reshaped": (lambda m, x: m.flat(x.flatten(1)).view(-1, 4, 4), None),
    "a head for each": (lambda m, x: torch.stack([m.linear(step) for step in x.unbind(1)], -1), None),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_the_last_layer_settles_the_axis_or_it_is_asked_for(name):
    (ending, axis), x, y = ENDINGS[name], torch.randn(5, 4, 4), torch.randint(4, (5, 4))
    model = Ending(ending)
    assert units_of(model(x)).axis == axis
    optimizer = dither.MAP(model, num_data=5)
    if axis is None:
        for call in (
            lambda: optimizer.posterior("categorical").predict(x),
            lambda: dither.fit(model, (x, y), likelihood="categorical", **FIT),
        ):
            with pytest.raises(InputError, match=r"which axis.*Categorical\(dim=1\)"):
                call()
    with torch.inference_mode():
        p = optimizer.posterior("categorical" if axis else lk.Categorical(dim=1)).predict(x[:1])
    torch.testing.assert_close(p.probs, model(x[:1]).softmax(axis or 1))


@pytest.mark.parametrize("shape", [(6, 3, 5), (6, 3, 5, 7), (6, 3, 3, 5, 2)])
@pytest.mark.parametrize("keeps_axis", [False, True])
def test_the_targets_settle_the_axis(shape, keeps_axis):
    logits, y = torch.randn(shape), torch.randint(3, (6, *shape[2:]))
    y[0, 0] = -100
    expected = F.cross_entropy(logits, y, reduction="sum") / 6
    torch.testing.assert_close(lk.Categorical().nll(logits, y[:, None] if keeps_axis else y), expected)
    torch.testing.assert_close(lk.Categorical().nll(logits.movedim(1, -1), y), expected)


def test_an_earlier_batch_settles_a_sequence_as_long_as_there_are_classes():
    likelihood, logits, y = lk.Categorical(), torch.randn(2, 3, 5), torch.randint(3, (2, 5))
    likelihood.nll(logits, y)
    expected = F.cross_entropy(logits[..., :3], y[:, :3], reduction="sum") / 2
    torch.testing.assert_close(likelihood.nll(logits[..., :3], y[:, :3]), expected)


@pytest.mark.parametrize("dim", [0, 1.0, "1", 3, -3])
def test_a_wrong_dim_is_refused(dim):
    with pytest.raises(InputError, match="dim"):
        lk.Categorical(dim=dim).nll(torch.zeros(2, 3, 4), torch.zeros(2, 4))


def test_scores_of_a_segmentation_are_those_of_its_pixels():
    x, y = torch.randn(6, 2, 3, 3), torch.randint(3, (6, 3, 3))
    p = dither.fit(nn.Conv2d(2, 3, 1), (x, y), likelihood="categorical", init_std=0.3, **FIT).predict(x)
    assert torch.equal(p.label, p.probs.argmax(1)) and p.epistemic.shape == y.shape
    pixels = p.probs.movedim(1, -1).reshape(-1, 3)
    for score in (metrics.accuracy, metrics.brier, metrics.calibration_error):
        assert score(p, y) == score(p.probs, y) == score(pixels, y.flatten())
    each = torch.stack([-F.cross_entropy(one, y, reduction="none").sum((1, 2)) for one in p.outputs])
    torch.testing.assert_close(p.log_prob(y), (each + p.draw_weights.log()[:, None]).logsumexp(0))


@pytest.mark.parametrize(
    ("likelihood", "channels", "target"),
    [
        ("categorical", 4, ()),
        ("bernoulli", 1, ()),
        ("gaussian", 1, ()),
        ("student_t", 2, (2,)),
        ("heteroscedastic", 2, ()),
        (lk.HeteroscedasticT(unit=[1.0, 5.0]), 4, (2,)),
    ],
    ids=str,
)
def test_images_of_another_size_are_predicted_saved_and_exported(likelihood, channels, target, tmp_path):
    model, x, y = nn.Conv2d(3, channels, 1), torch.randn(8, 3, 4, 6), torch.randint(2, (8, *target, 4, 6))
    posterior, larger = dither.fit(model, (x, y), likelihood=likelihood, **FIT), torch.randn(2, 3, 5, 8)
    p = posterior.predict(larger, 2)
    fields = ("label", "probs", "entropy") if hasattr(p, "probs") else ("mean", "std")
    assert getattr(p, fields[0]).shape == (2, *target, 5, 8)
    assert p.log_prob(torch.zeros(2, *target, 5, 8)).shape == (2,)
    posterior.save(tmp_path / "saved")
    posterior.export(tmp_path / "graph.pt2", x, 2, variable_axes=[2, 3])
    loaded = dither.load(tmp_path / "saved", model).predict(larger, 2)
    exported = torch.export.load(tmp_path / "graph.pt2").module()(larger)
    for field in fields:
        assert torch.equal(getattr(loaded, field), getattr(p, field))
        torch.testing.assert_close(exported[field], getattr(p, field))


@pytest.mark.parametrize("method", ["map", "bbb", "sgld"])
@pytest.mark.parametrize("params", [None, "0"])
def test_a_loop_that_never_used_a_likelihood(method, params, tmp_path):
    model = nn.Sequential(nn.Conv1d(2, 3, 1), nn.Tanh(), nn.Conv1d(3, 4, 1))
    x, y = torch.randn(7, 2, 6), torch.randint(4, (7, 6))
    kind, options = OPTIONS[method]
    optimizer = kind(model, num_data=7, params=params, **options)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    optimizer.posterior().save(tmp_path / "saved")
    for name, field, shape in (("categorical", "label", (7, 6)), ("heteroscedastic", "mean", (7, 2, 6))):
        posterior = optimizer.posterior(name)
        assert posterior.likelihood.distribution(model(x)).batch_shape == shape
        for one in (posterior, dither.load(tmp_path / "saved", model, likelihood=name)):
            assert getattr(one.predict(DataLoader(x, 3), 2), field).shape == shape
    p = optimizer.posterior("categorical").predict(x, 2)
    torch.testing.assert_close(p.probs, torch.tensordot(p.draw_weights, p.outputs.softmax(2), 1))


def test_the_axis_that_only_the_targets_showed_is_saved(tmp_path):
    model, x = nn.Sequential(nn.Linear(2, 15), nn.Unflatten(1, (3, 5))), torch.randn(8, 2)
    given = lk.Categorical()
    dither.fit(model, (x, torch.randint(3, (8, 5))), likelihood=given, **FIT).save(tmp_path / "saved")
    assert dither.load(tmp_path / "saved", model).predict(x).label.shape == (8, 5)
    assert given._found_dim is None


@pytest.mark.parametrize("method", ["map", "bbb", "sghmc"])
def test_each_channel_learns_its_own_noise(method):
    x, noise = torch.randn(20, 2, 6, 6), torch.tensor([0.2, 2.0])[:, None, None]
    data, options = (x, x + noise * torch.randn_like(x)), FIT | {"method": method, "epochs": 400}
    options |= {"epochs": 1200} if method == "sghmc" else {"lr": 0.05}
    posterior = dither.fit(nn.Conv2d(2, 2, 1), data, likelihood="gaussian", **options)
    torch.testing.assert_close(posterior.likelihood.std, noise, rtol=0.15, atol=0)


@pytest.mark.parametrize(
    ("ending", "dim", "shape"),
    [
        (lambda x: nn.Conv1d(9, 12, 1)(x), None, (12, 1)),
        (lambda x: nn.Conv1d(9, 1, 1)(x)[:, 0], None, ()),
        (lambda x: nn.Linear(5, 12)(x), None, (12,)),
        (lambda x: nn.Linear(5, 2)(x).mT, None, (2, 1)),
        (lambda x: nn.Linear(9, 24)(x.mT).mT, None, (5,)),
        (lambda x: nn.Linear(45, 32)(x.flatten(1)).view(-1, 2, 4, 4), None, (2, 1, 1)),
        (lambda x: nn.Linear(5, 12)(x), 1, (9, 1)),
    ],
    ids=["convolution", "squeezed", "linear", "transposed", "over time", "decoder", "given"],
)
def test_positions_share_a_noise_level(ending, dim, shape):
    likelihood, outputs = lk.Gaussian(dim=dim), ending(torch.randn(3, 9, 5))
    y = torch.randn_like(outputs)
    nll = likelihood.nll(outputs, y)
    assert likelihood.std.shape == shape
    torch.testing.assert_close(nll, -likelihood.distribution(outputs).log_prob(y).sum() / 3)
