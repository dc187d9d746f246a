import gzip
import importlib
import struct
from pathlib import Path

import pytest
import torch

from examples import mnist


def write_idx(path, values):
    header = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
    path.write_bytes(gzip.compress(header + values.to(torch.uint8).numpy().tobytes(), compresslevel=1))


@pytest.fixture
def folder(tmp_path):
    """Each class is a fixed pattern, under noise."""
    folder = tmp_path / "mnist"
    folder.mkdir()
    patterns = 200 * (torch.rand(10, 28, 28) < 0.1)
    for split, rows in (("train", 768), ("t10k", 100)):
        labels = torch.randint(10, (rows,))
        write_idx(folder / f"{split}-labels-idx1-ubyte.gz", labels)
        write_idx(
            folder / f"{split}-images-idx3-ubyte.gz", patterns[labels] + torch.randint(20, (rows, 28, 28))
        )
    return folder


def run(capsys, *arguments):
    mnist.main([str(argument) for argument in arguments])
    return dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines())


@pytest.mark.parametrize(
    ("method", "setting"),
    [("map", "prior"), ("bbb", "kl_weight"), ("sgld", "temperature"), ("sghmc", "temperature")],
)
def test_each_method_learns_and_states_its_settings(folder, capsys, method, setting):
    printed = run(capsys, "--method", method, "--data", folder, "--epochs", 5)
    assert printed["method"] == method
    assert setting in printed
    assert printed["scored on"] == "100 test images"
    assert float(printed["error"].rstrip("%")) < 5
    assert float(printed["NLL"]) < 0.5
    assert 0 <= float(printed["calibration error"]) < 0.4


def test_validation_needs_no_test_files_and_trains_on_the_rest(folder, capsys, monkeypatch):
    for path in folder.glob("t10k*"):
        path.unlink()
    monkeypatch.setenv("DITHER_DATA", str(folder.parent))
    printed = run(capsys, "--validate", "--epochs", 1)
    assert printed["scored on"] == "128 validation images"
    assert float(printed["num_data"]) == 640


def test_without_data_it_says_what_to_pass(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("DITHER_DATA", raising=False)
    with pytest.raises(SystemExit):
        mnist.main([])
    assert "set DITHER_DATA" in capsys.readouterr().err
    with pytest.raises(SystemExit, match=r"train-images-idx3-ubyte\.gz is missing"):
        mnist.main(["--data", str(tmp_path)])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:40]), "Cannot read"),
        (lambda path: write_idx(path, torch.zeros(3, 28, 28)), "not the MNIST file"),
        (lambda path: write_idx(path, torch.zeros(7)), "768 train images but 7 labels"),
    ],
)
def test_a_bad_file_is_named(folder, damage, message):
    damage(folder / "train-labels-idx1-ubyte.gz")
    with pytest.raises(SystemExit, match=message):
        mnist.main(["--data", str(folder)])


def test_the_real_files_are_read_correctly(data_dir):
    x, y = mnist.read_split(data_dir / "mnist", "train")
    assert x.shape == (60_000, 784)
    assert y[:5].tolist() == [5, 0, 4, 1, 9]
    assert x.mean().item() * 126 / 255 == pytest.approx(0.1307, abs=1e-3)


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return importlib.import_module


@pytest.mark.slow
def test_unet(example, tmp_path):
    found = example("unet").main(epochs=30, picture=tmp_path / "unet.png")
    nll, accuracy, auroc = found["dither"]
    # Three fifths of the pixels are ground.
    assert nll < found["plain"][0] and accuracy > 0.8 and auroc > 0.6
    assert (tmp_path / "unet.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_nodes(example):
    found = example("nodes").main(epochs=100)
    assert found["dither"][0] < 1.25 * found["plain"][0] and found["dither"][1] > 0.9


@pytest.mark.slow
def test_active_learning(example):
    found = example("active_learning").main(seeds=2, accuracy=0.85, most=80)
    assert found["dither, select"] < found["dither, random"]


@pytest.mark.slow
def test_bayesian_optimisation(example):
    own = example("bayesian_optimisation")
    found, problems = own.main(seeds=2, rounds=1), (own.Branin(negate=True), own.Hartmann(dim=6, negate=True))
    for problem in problems:
        at_the_start = sum(own.regret(problem, None, 0, seed) for seed in range(2)) / 2
        for name in ("dither", "Gaussian process", "random"):
            assert 0 <= found[type(problem).__name__, name] <= at_the_start
