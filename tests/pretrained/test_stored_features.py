"""`fit` runs a frozen backbone once, and trains as it would with the backbone in every step."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from pretrained import models
from pretrained.models import SHAREABLE, UNSHAREABLE, Wired, count_rows
from torch import nn
from torch.utils import data as td

import dither
from dither._training._checkpoints._checkpoint import Checkpoint
from dither.errors import DitherWarning, FileError

ROWS = 12
SHORT = {
    "likelihood": "categorical",
    "method": "map",
    "epochs": 3,
    "batch_size": 5,
    "progress": False,
    "seed": 0,
}
# The passes on a few rows that find out how the model splits.
PROBES = 30


@contextlib.contextmanager
def whole_model_at_every_step():
    with mock.patch("dither._training._fit.separate", return_value=None):
        yield


def assert_fits_as_the_whole_model(model, data, x, *, stored=True, **options):
    options["compiled"] = False  # the compiled loop shuffles in its own way
    found = dither.fit(model, data, **SHORT | options)
    with whole_model_at_every_step():
        expected = dither.fit(model, data, **SHORT | options)
    assert found.settings["stored_features"] == stored
    torch.testing.assert_close(found.mean, expected.mean, atol=1e-4, rtol=0)
    torch.testing.assert_close(found.history, expected.history, atol=1e-4, rtol=1e-4)
    torch.manual_seed(0)
    outputs = found.outputs(x)
    torch.manual_seed(0)
    torch.testing.assert_close(outputs, expected.outputs(x), atol=1e-3, rtol=1e-3)
    return found


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


def with_a_gradient_hook(model, x):
    out = model.head(model.features(x))
    if out.requires_grad:
        out.register_hook(torch.sign)
    return out


STORED = [
    "plain", "frozen layer after", "called twice", "frozen layer on both sides", "functional", "skip",
    "reshaped", "several results", "added in place", "input overwritten", "chance",
]  # fmt: skip
RERUN = {
    "batch mean": SHAREABLE["batch mean"],
    "centred": lambda m, x: m.head(m.features(x)) - m.features(x).mean(0),
    "row order": lambda m, x: m.head(m.features(x).cumsum(0)),
    "own backward": lambda m, x: Reversed.apply(m.head(m.features(x))),
    "gradient hook": with_a_gradient_hook,
    "noisy input": lambda m, x: m.head(m.features(F.dropout(x, 0.2, m.training))),
    "some batches differ": lambda m, x: m.head(m.features(x)) * (2 if len(x) == 4 else 1),
} | {name: UNSHAREABLE[name] for name in ("used early", "branching", "item", "tolist", "counter")}


@pytest.mark.parametrize("name", [*STORED, *RERUN])
def test_any_wiring_trains_as_the_whole_model_does(name):
    model, x = Wired((SHAREABLE | RERUN)[name]), torch.randn(ROWS, 4)
    assert_fits_as_the_whole_model(model, (x, x.argmax(1)), x, params="head", stored=name in STORED)


def test_a_head_with_batch_norm_and_dropout():
    model, x = Wired(SHAREABLE["plain"]), torch.randn(ROWS, 4)
    model.head = nn.Sequential(
        nn.Dropout(0.2), nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5), nn.Linear(5, 4)
    )
    data = x, x.argmax(1)
    assert_fits_as_the_whole_model(model, data, x, params="head", validation=data)


def tagged(rows):
    return [one | {"labels": [token % 3 for token in one["input_ids"]]} for one in models.sentences(rows)]


@pytest.mark.parametrize(
    ("kind", "task", "params"),
    [
        ("DistilBert", "SequenceClassification", ["pre_classifier", "classifier"]),
        ("Bert", "SequenceClassification", "classifier"),
        ("Bert", "TokenClassification", "classifier"),
        ("GPT2", "SequenceClassification", "score"),
    ],
    ids=["two layers", "pooled", "tokens", "last token"],
)
def test_transformers_on_batches_of_varying_length(kind, task, params):
    model, make = models.text_model(kind, task), tagged if task == "TokenClassification" else models.sentences
    records = sorted(make(ROWS), key=lambda one: len(one["input_ids"]))
    validation = td.DataLoader(make(4), batch_size=2, collate_fn=models.padded)
    loader, whole = td.DataLoader(records, batch_size=4, collate_fn=models.padded), models.padded(records)
    options = SHORT | {"params": params, "validation": validation, "batch_size": None, "compiled": False}
    found = dither.fit(model, loader, **options)
    # The same rows, padded once. Padding is masked, so it changes nothing.
    expected = assert_fits_as_the_whole_model(
        model, whole, models.without_labels(whole), **options | {"batch_size": 4}
    )
    assert found.settings["stored_features"]
    torch.testing.assert_close(found.mean, expected.mean, atol=1e-4, rtol=0)
    torch.testing.assert_close(found.history, expected.history, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("method", ["sghmc", "bbb", "hmc"])
def test_the_backbone_sees_each_row_once(method):
    model, x = models.image_model(), torch.randn(100, 3, 8, 8)
    rows, before = count_rows(model.resnet.embedder), {k: v.clone() for k, v in model.state_dict().items()}
    data = td.TensorDataset(x, torch.arange(100) % 3)
    options = SHORT | {"method": method, "epochs": 30, "batch_size": None, "chains": 2}
    posterior = dither.fit(model, td.DataLoader(data, 50, shuffle=True), params="classifier", **options)
    assert 100 <= sum(rows) <= 100 + PROBES
    assert posterior.settings["compiled"] == (method != "hmc")
    rows.clear()
    assert posterior.predict(x, draws=8).probs.shape == (100, 3)
    assert rows == [100]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_linear_head_has_the_exact_posterior_at_the_defaults():
    """DistilBERT's dropout before the head, were it left on, would shrink the weights and their spread."""
    model, batch = models.text_model(num_labels=1), models.padded(models.sentences(200))
    features = []
    handle = model.classifier.register_forward_pre_hook(lambda part, args: features.append(args[0].detach()))
    model(**models.without_labels(batch))
    handle.remove()
    design = F.pad(features[0], (0, 1), value=1.0).double()
    batch["labels"] = (design @ torch.randn(design.shape[1]).double() + 0.5 * torch.randn(200)).float()
    center = torch.cat([model.classifier.weight[0], model.classifier.bias]).detach().double()
    covariance = torch.linalg.inv(design.T @ design / 0.25 + torch.eye(len(center)))
    mean, std = covariance @ (design.T @ batch["labels"].double() / 0.25 + center), covariance.diag().sqrt()

    likelihood, prior = dither.likelihoods.Gaussian(std=0.5), dither.priors.Normal(1.0, center="current")
    posterior = dither.fit(
        model, batch, likelihood=likelihood, prior=prior, params="classifier", progress=False, seed=0
    )

    def joined(values):
        return torch.cat([values["classifier.weight"][0], values["classifier.bias"]]).double()

    # With 400 effective draws the errors are 3.5% of a spread, and 0.05 spreads of a mean.
    assert posterior.diagnose().ok
    assert (joined(posterior.std) / std - 1).abs().max() < 0.1
    assert ((joined(posterior.mean) - mean) / std).abs().max() < 0.2


class Augmented(td.Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        return torch.full((4,), float(row)) + (row == ROWS - 1) * torch.randn(4), row % 3


def test_augmented_data_is_read_again_at_every_step_with_a_warning_if_that_is_slow():
    model = Wired(SHAREABLE["plain"])
    assert_fits_as_the_whole_model(model, Augmented(), torch.randn(3, 4), params="head", stored=False)
    model.unused = nn.Embedding(1001, 1000)
    with (
        mock.patch("dither._training._plan._FEWEST_STEPS", 1),
        pytest.warns(DitherWarning, match="one reading"),
    ):
        dither.fit(model, Augmented(), params="head", **SHORT | {"epochs": None})


def test_a_loader_over_a_subset_trains_on_those_rows_only():
    model, x = Wired(SHAREABLE["plain"]), torch.randn(ROWS, 4)
    data, options = td.TensorDataset(x, x.argmax(1)), SHORT | {"params": "head", "batch_size": 6}
    loader = td.DataLoader(data, 6, sampler=td.SubsetRandomSampler(range(0, ROWS, 2)))
    found, expected = (dither.fit(model, one, **options) for one in (loader, (x[::2], x.argmax(1)[::2])))
    assert found.settings["stored_features"]
    torch.testing.assert_close(found.mean, expected.mean)


def test_a_head_on_a_backbone_that_comes_from_start(tmp_path):
    model, x = models.image_model(), torch.randn(ROWS, 3, 16, 16)
    data = x, torch.arange(ROWS) % 3
    start = dither.fit(model, data, **SHORT)
    found = assert_fits_as_the_whole_model(model, data, x, params="classifier", start=start)
    found.save(tmp_path / "file")
    assert torch.equal(dither.load(tmp_path / "file", models.image_model()).outputs(x), found.outputs(x))


def test_a_checkpoint_resumes_and_knows_its_backbone(tmp_path):
    model, x = Wired(SHAREABLE["skip"]), torch.randn(ROWS, 4)
    options = SHORT | {"params": "head", "method": "sgld", "lr": 0.01, "chains": 2}
    expected, path = dither.fit(model, (x, x.argmax(1)), **options), tmp_path / "checkpoint"
    write = Checkpoint.write

    def write_and_stop(store, state):
        write(store, state)
        raise KeyboardInterrupt

    with mock.patch.object(Checkpoint, "write", write_and_stop), pytest.raises(KeyboardInterrupt):
        dither.fit(model, (x, x.argmax(1)), checkpoint=path, **options)
    resumed = dither.fit(model, (x, x.argmax(1)), checkpoint=path, **options)
    assert torch.equal(resumed.outputs(x), expected.outputs(x))
    with pytest.raises(FileError, match="model differs"):
        dither.fit(Wired(SHAREABLE["skip"]), (x, x.argmax(1)), checkpoint=path, **options)


@pytest.mark.parametrize(
    ("activation", "compiled"),
    [
        (nn.LeakyReLU(0.3), True),
        (nn.ELU(0.5), True),
        (nn.Softplus(), True),
        (nn.Softplus(3), False),
        (nn.SELU(), False),
    ],
)
def test_a_head_keeps_the_settings_of_its_activation(activation, compiled):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Linear(1000, 12), nn.LayerNorm(12)).requires_grad_(False)
    model = nn.Sequential(backbone, nn.Linear(12, 5), activation, nn.Linear(5, 3))
    x, y = torch.randn(40, 1000), torch.arange(40) % 3
    assert_fits_as_the_whole_model(model, (x, y), x)
    assert dither.fit(model, (x, y), **SHORT).settings["compiled"] == compiled
