"""The examples on models from the Hugging Face hub, with fewer rows."""

import importlib
import math
from pathlib import Path
from unittest import mock

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def example(monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")

    def load(name, model):
        try:
            hub.hf_hub_download(model, "model.safetensors")
        except Exception as error:  # offline, refused or timed out: each client has its own errors
            pytest.skip(f"cannot download {model}: {type(error).__name__}")
        return importlib.import_module(name)

    # Two chains of the shortest default length.
    with mock.patch("dither._training._plan._ONE_LAYER", (2, (2500,))):
        yield load


def assert_learned(scores, classes, accuracy):
    (plain_nll, plain_accuracy, _), (nll, found_accuracy, _, _) = scores["plain"], scores["dither"]
    assert max(plain_nll, nll) < 0.65 * math.log(classes)
    assert min(plain_accuracy, found_accuracy) > accuracy
    assert nll < 1.25 * plain_nll


def test_resnet(example, data_dir):
    scores = example("resnet", "microsoft/resnet-18").main(data_dir, rows=200)
    assert_learned(scores, classes=10, accuracy=0.65)
    assert scores["dither"][3] > max(0.85, scores["plain"][2])


def test_distilbert(example):
    scores = example("distilbert", "distilbert/distilbert-base-uncased").main(rows=120)
    # The largest topic has 44% of the rows.
    assert_learned(scores, classes=5, accuracy=0.6)
    assert scores["dither"][3] > 0.65


def test_language_model(example, capsys):
    found = example("language_model", "distilbert/distilgpt2").main(rows=16, test_rows=4, draws=4)
    assert found["dither"][0] < 1.1 * found["plain"][0] and found["dither"][1] > 0.6
    assert "draw 1: 'A class definition is" in capsys.readouterr().out
