"""The manual's examples run as written, given the model and data that a page leaves to its reader."""

import re
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from pretrained.models import CLASSES, padded, sentences, text_model, without_labels
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dither
from dither.errors import DitherWarning

ROOT = Path(__file__).parents[2]
PAGES = {
    path.stem: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
BLOCKS = {name: re.findall(r"```python\n(.*?)```", text, re.DOTALL) for name, text in PAGES.items()}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def run(page, names, before=None):
    """`before` has the names to add ahead of a block, by the block's number."""
    for number, block in enumerate(BLOCKS[page]):
        names |= (before or {}).get(number, {})
        exec(compile(block, f"{page}, block {number}", "exec"), names)
    return names


def classification():
    x = torch.randn(300, 4)
    y = (x[:, 0] > 0).long()
    train_set = TensorDataset(x, y)
    data = {"x": x, "y": y, "data": (x, y), "train_set": train_set, "loader": DataLoader(train_set, 30)}
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    return {"dither": dither, "torch": torch, "F": F, "model": model, "new_x": x[:5], "n": len(x)} | data


def regression():
    x = torch.randn(100, 4)
    y = x.sum(1) + 0.1 * torch.randn(100)
    return {"model": nn.Linear(4, 1), "x": x, "y": y, "data": (x, y)}


def fitted(names):
    return dither.fit(names["model"], names["data"], likelihood="categorical", method="bbb", epochs=20)


def accuracy(posterior, names):
    return dither.metrics.accuracy(posterior.predict(names["x"]), names["y"])


def test_every_page_with_code_has_a_test():
    assert not [page for page, blocks in BLOCKS.items() if blocks and f"test_{page.lower()}" not in globals()]


def test_the_readme_lists_every_page():
    assert not [page for page in PAGES.keys() - {"README"} if f"(docs/{page}.md)" not in PAGES["README"]]


@slow
def test_readme():
    table = regression()
    frame = pd.DataFrame(table["x"].numpy(), columns=list("abcd"))
    names = run(
        "README",
        classification() | {"epochs": 5, "held_out": classification()["data"]},
        {1: table, 2: {"frame": frame, "new": frame[:5]}},
    )
    assert names["p"].probs.shape == (5, 2) and (names["low"] < names["high"]).all()
    assert (abs(names["mean"] - table["y"][:5].numpy()) < 4 * names["std"]).all()


@slow
def test_index():
    names = run("index", {})
    assert dither.metrics.accuracy(names["familiar"], names["test_y"]) > 0.85
    assert names["unfamiliar"].epistemic.mean() > 2 * names["familiar"].epistemic.mean()
    torch.testing.assert_close(names["loaded"].mean, names["posterior"].mean)


@slow
def test_mathematics():
    names = run("mathematics", {})
    # Four standard errors of a spread from the 400 effective draws that `fit` runs for.
    assert names["posterior"].std["weight"] * names["precision"].sqrt() == pytest.approx(1, abs=4 / 800**0.5)


def test_optimizers():
    names = run("optimizers", classification())
    assert names["optimizer"].posterior().settings == names["posterior"].settings


def test_vadamw():
    given = classification() | {"epochs": 20, "held_out": classification()["data"]}
    assert accuracy(run("vadamw", given)["posterior"], given) > 0.9


@slow
def test_fit():
    later = classification()
    x, y = later["data"]
    later |= {"old_data": (x[:150], y[:150]), "new_data": (x[150:], y[150:])}
    names = run("fit", {"dither": dither} | regression(), {1: later})
    assert accuracy(names["both"], later) > 0.9


def test_laplace():
    names = classification()
    assert run("laplace", names | {"held_out": classification()["data"]})["p"].epistemic.min() > 0


def test_calibration():
    names = classification()
    names = run("calibration", names | {"posterior": fitted(names), "held_out": classification()["data"]})
    assert names["sets"].shape == (5, 2) and names["sets"].any(1).all()


@slow
def test_models():
    names = run("models", {})
    assert dither.metrics.accuracy(names["p"]["kind"], names["y"]["kind"]) > 0.9
    assert dither.metrics.coverage(names["p"]["price"], names["y"]["price"]) > 0.8


@slow
def test_decisions():
    names = run("decisions", {})
    wrong = (names["p"].label != names["y"][100:]).double()
    assert len(set(names["chosen"].tolist())) == 10 and wrong[names["answers"]].mean() < wrong.mean() / 2
    assert (names["points"] - 0.3).norm(dim=1).min() < 0.4


def test_tuning():
    assert isinstance(run("tuning", classification())["optimizer"], dither.SGHMC)


@slow
def test_diagnostics():
    def diagnosis(**options):
        posterior = dither.fit(
            names["model"], names["data"], likelihood="categorical", method="bbb", **options
        )
        return run("diagnostics", {"posterior": posterior})["diagnosis"]

    names = classification()
    with pytest.warns(DitherWarning):
        untrained = diagnosis(epochs=1, lr=1e-9)
    assert not untrained.ok and "no better than a constant" in untrained.warnings[0]
    assert diagnosis(epochs=200).ok


@slow
def test_predictions():
    names = run("predictions", {})
    assert dither.metrics.coverage(names["p"], names["y"]) > 0.8


@slow
def test_plots():
    assert all(axes.has_data() for axes in run("plots", {})["axes"].flat)


@slow
def test_pruning():
    names = classification()
    run("pruning", names | {"x_held": names["x"], "y_held": names["y"]})
    assert accuracy(dither.load("small.safetensors", names["model"]), names) > 0.9


@slow
def test_export():
    names = run("export", {})
    torch.testing.assert_close(torch.tensor(names["mean"]), names["fields"]["mean"])


def test_bandits():
    names = run("bandits", {})
    assert names["agent"].num_data == 220
    assert names["draws"].mean(0).argmax() == 0
    assert names["result"].relative_regret < 0.5


@slow
def test_tables():
    names = run("tables", {})
    assert names["model"].predict(names["new"]) == pytest.approx(names["mean"])


@slow
def test_files():
    names = classification()
    estimator = dither.BayesianClassifier().fit(names["x"].numpy(), names["y"].numpy())
    names |= {"posterior": fitted(names), "estimator": estimator, "agent": dither.ThompsonAgent(4, 2)}
    run("files", names)
    assert names["estimator"] is not estimator and Path("run.safetensors").exists()


@slow
def test_pretrained():
    def tokenizer(texts, **options):
        return without_labels(padded(sentences(len(texts))))

    names = {"dither": dither, "model": text_model(), "train": padded(sentences(40)), "tokenizer": tokenizer}
    assert run("pretrained", names | {"texts": ["one", "two"]})["prediction"].probs.shape == (2, CLASSES)


@slow
def test_stacks():
    import lightning
    from transformers import Trainer, TrainingArguments

    names = classification()
    names |= {"lightning": lightning, "train_loader": names["loader"], "nn": nn}
    for_trainer = {
        "Trainer": Trainer,
        "args": TrainingArguments("out", use_cpu=True, report_to="none", max_steps=3),
        "model": text_model(),
        "train_set": [{"input_ids": [2, 3, 4], "labels": 1}] * 8,
    }
    saved = {"path": "lightning_logs/version_0/checkpoints/epoch=19-step=200.ckpt"}
    run("stacks", names, {1: saved, 2: for_trainer})
    assert names["saved"]["global_step"] == 200 and names["trainer"].state.global_step == 3
    assert "classifier.weight" in names["posterior"].std


@slow
def test_distributed():
    """On one rank. tests/distributed has several."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import fully_shard
    from torch.nn.parallel import DistributedDataParallel

    names, sharded = classification(), classification()["model"]
    sharded.blocks = [sharded[0]]
    names |= {"dist": dist, "dcp": dcp, "loader": list(names["loader"]) * 205}  # past the burn-in
    names |= {"fully_shard": fully_shard, "DistributedDataParallel": DistributedDataParallel}
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        run("distributed", names, {1: {"model": sharded}, 3: regression()})
    finally:
        dist.destroy_process_group()
    assert names["posterior"].num_chains == 8 and Path("posterior.safetensors").exists()
