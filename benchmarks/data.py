"""The benchmarks' data: scikit-learn's bundled digits, and the files under `DITHER_DATA`."""

import gzip
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_digits


class Split(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor
    held_out_x: torch.Tensor
    held_out_y: torch.Tensor

    @property
    def likelihood(self) -> str:
        return "gaussian" if self.y.is_floating_point() else "categorical"

    @property
    def outputs(self) -> int:
        return 1 if self.y.is_floating_point() else int(self.y.max()) + 1

    def for_choosing(self) -> "Split":
        """The training rows split again, so that nothing is chosen on the held-out ones."""
        order = torch.randperm(len(self.y), generator=torch.Generator().manual_seed(0))
        validation, train = order[: len(order) // 5], order[len(order) // 5 :]
        return Split(self.x[train], self.y[train], self.x[validation], self.y[validation])


def data_dir() -> Path:
    if "DITHER_DATA" not in os.environ:
        raise SystemExit("Set DITHER_DATA to the folder that holds uci/ and mnist/.")
    return Path(os.environ["DITHER_DATA"])


def digits() -> Split:
    """A random half for training, with pixels from 0 to 1."""
    pixels, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    x, y = torch.tensor(pixels[order] / 16, dtype=torch.float32), torch.tensor(labels[order])
    half = len(y) // 2
    return Split(x[:half], y[:half], x[half:], y[half:])


def uci_splits(name: str) -> tuple[np.ndarray, np.ndarray]:
    """The table, with the target last, and for each standard split a mask of its test rows."""
    folder = data_dir() / "uci" / name
    table = np.loadtxt(folder / "data.csv", delimiter=",", skiprows=1)
    tests = np.loadtxt(folder / "test_indices.txt", dtype=int)
    return table, np.stack([np.isin(np.arange(len(table)), rows) for rows in tests])


def uci(name: str) -> Split:
    """The first standard split, with inputs and target standardised on its training rows."""
    table, (held_out, *_) = uci_splits(name)
    std = table[~held_out].std(0)
    rows = torch.tensor((table - table[~held_out].mean(0)) / np.where(std > 0, std, 1), dtype=torch.float32)
    return Split(rows[~held_out, :-1], rows[~held_out, -1], rows[held_out, :-1], rows[held_out, -1])


def mnist_files(part: str, folder: str = "mnist") -> tuple[torch.Tensor, torch.Tensor]:
    """Of "train" or "t10k": the images, with pixels from 0 to 1, and the labels."""
    images, labels = (
        torch.tensor(
            np.frombuffer(gzip.decompress((data_dir() / folder / name).read_bytes()), np.uint8, offset=header)
        )
        for name, header in ((f"{part}-images-idx3-ubyte.gz", 16), (f"{part}-labels-idx1-ubyte.gz", 8))
    )
    return images.reshape(-1, 784) / 255, labels.long()


def mnist() -> Split:
    """The last 10,000 training images are held out. The test set is not read."""
    x, y = mnist_files("train")
    return Split(x[:50_000], y[:50_000], x[50_000:], y[50_000:])


def load(name: str) -> Split:
    return {"digits": digits, "mnist": mnist}.get(name, lambda: uci(name))()
