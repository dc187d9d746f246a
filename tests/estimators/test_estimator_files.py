"""An estimator's file: complete, exact, and clear about what is wrong with it."""

import copy
import decimal
import json

import numpy as np
import pandas as pd
import pytest
import torch
from estimators.estimators import classifier, fit, houses, regressor
from safetensors import safe_open
from torch import nn

import dither
from dither import BayesianClassifier, BayesianRegressor
from dither._archive import _container
from dither._estimators._targets._numeric_targets import LIKELIHOODS
from dither._methods._registry import minibatch_methods
from dither._posterior._posterior import parts_of
from dither.errors import FileError, InputError

X, PRICE = houses()
NEW, _ = houses(50, seed=1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def reloaded(estimator, path):
    estimator.save(path)
    return dither.load(path)


@pytest.mark.parametrize("make", [regressor, classifier])
def test_everything_comes_back(make, path):
    saved = copy.deepcopy(make())
    saved._about = {"$tensor": "a name like any other", "scores": [1.5, None]}
    state = torch.get_rng_state()
    loaded = reloaded(saved, path)
    assert torch.equal(torch.get_rng_state(), state)
    assert type(loaded) is type(saved) and vars(loaded).keys() == vars(saved).keys()
    assert loaded.get_params() == saved.get_params() and loaded.diagnose() == saved.diagnose()
    for name in ("_about", "_encoder", "target_names_", "false_alarm_rate_", "n_features_in_"):
        assert getattr(loaded, name) == getattr(saved, name)
    for name in ("feature_names_in_", "feature_importances_"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(saved, name), strict=True)
    np.testing.assert_array_equal(loaded.predict(NEW), saved.predict(NEW), strict=True)
    assert torch.equal(loaded.predict_distribution(NEW).outputs, saved.predict_distribution(NEW).outputs)
    strange = NEW.assign(area=np.linspace(100, 300, len(NEW)))
    np.testing.assert_array_equal(loaded.unfamiliar(strange), saved.unfamiliar(strange))


@pytest.mark.parametrize(
    "options",
    [{"method": name} for name in minibatch_methods()[1:]]
    + [{"likelihood": name} for name in LIKELIHOODS[1:]],
    ids=str,
)
def test_every_method_and_likelihood_comes_back(options, path):
    saved = fit(BayesianRegressor, X, np.c_[PRICE // 1000, X.area // 10], **options)
    np.testing.assert_array_equal(reloaded(saved, path).predict(NEW, True), saved.predict(NEW, True))


@pytest.mark.parametrize(
    "labels",
    [
        np.array([False, True]),
        np.array([-1, 1], dtype=np.int8),
        np.array([0, 2**64 - 1], dtype=np.uint64),
        np.array([1, 2], dtype=np.float32),
        np.array(["1", "né"]),
        np.array([b"a", b"\xff"]),
        np.array(["a", "b"], dtype=object),
        np.array(["2024-01-01", "2025-01-01"], dtype="datetime64[D]"),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_labels_keep_their_dtype(labels, path):
    y = np.tile(labels[::-1], 10)
    loaded = reloaded(fit(BayesianClassifier, X[:20], y, method="map", chains=1), path)
    np.testing.assert_array_equal(loaded.classes_, labels, strict=True)
    p = loaded.predict_distribution(NEW[:2])
    torch.testing.assert_close(p.log_prob(labels), p.probs.diagonal().log())


def test_several_columns_of_labels_come_back(path):
    saved = fit(BayesianClassifier, X, X[["town", "garden"]])
    np.testing.assert_array_equal(reloaded(saved, path).predict(NEW), saved.predict(NEW), strict=True)


def test_numpy_hyperparameters_become_plain_ones(path):
    options = {"hidden": np.array([4]), "na": [np.int64(-1), "?"], "random_state": np.random.default_rng(0)}
    loaded = reloaded(fit(BayesianRegressor, X, PRICE, **options), path)
    assert (loaded.hidden, loaded.na, loaded.random_state) == ((4,), (-1, "?"), None)


def test_labels_that_a_file_cannot_hold_are_named_and_no_file_is_lost(path):
    path.write_bytes(b"earlier")
    estimator = fit(BayesianClassifier, X[:20], pd.Series([decimal.Decimal(1), decimal.Decimal(2)] * 10))
    with pytest.raises(InputError, match="is a Decimal"):
        estimator.save(path)
    assert path.read_bytes() == b"earlier"


def test_the_number_of_tensors_does_not_grow_with_the_draws(path):
    regressor().save(path)
    chains = len(parts_of(regressor().posterior_).chains)
    with safe_open(path, "pt") as file:
        assert file.metadata()["kind"] == "table model" and len(file.keys()) < 10 * (chains + 1)
        assert json.loads(file.metadata()["content"])["task"] == "regression"


def test_a_damaged_file_is_refused(path):
    regressor().save(path)
    whole = path.read_bytes()
    for damaged in (b"", whole[:100], whole[:-1], whole[:-1] + bytes([whole[-1] ^ 1]), b"a,b\n1,2\n"):
        path.write_bytes(damaged)
        with pytest.raises(FileError, match="damaged"):
            dither.load(path)


def test_a_file_of_another_layout_is_refused(path):
    tree = regressor()._describe()
    for changed in [tree | {key: 7} for key in ("task", "encoder", "networks", "targets")] + [{}, []]:
        _container.write(path, "table model", changed)
        with pytest.raises(FileError, match="layout of an estimator"):
            dither.load(path)


def test_the_wrong_kind_of_call_is_named(path):
    regressor().save(path)
    with pytest.raises(InputError, match=r"dither.load\(path\) alone"):
        dither.load(path, nn.Linear(1, 1))
    regressor().posterior_.save(path)
    with pytest.raises(InputError, match="needs the module too"):
        dither.load(path)
