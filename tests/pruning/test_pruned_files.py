"""A pruned file is small, and opens against the original architecture."""

import json
from pathlib import Path

import pytest
import torch
from optim.architectures import ARCHITECTURES
from pruning.posteriors import KINDS, mlp
from torch import nn

import dither
from dither._archive import _container
from dither.errors import FileError

FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("architecture", ["mlp", "cnn", "transformer", "strided"])
def test_round_trip(architecture, kind, on_disk, tmp_path):
    model, x = ARCHITECTURES[architecture]()
    pruned = KINDS[kind](model).prune(0.8)
    pruned.save(tmp_path / "pruned")
    loaded = dither.load(tmp_path / "pruned", ARCHITECTURES[architecture]()[0], on_disk=on_disk)
    assert torch.equal(loaded.outputs(x), pruned.outputs(x))
    assert loaded.pruned_fraction == pruned.pruned_fraction


@pytest.mark.parametrize(("kind", "numbers"), [("mean_field", 2), ("draws", 8)])
def test_the_file_holds_the_kept_weights_and_a_bit_for_each_weight(kind, numbers, tmp_path):
    model = nn.Sequential(nn.Conv1d(100, 100, 10))
    KINDS[kind](model).prune(0.95).save(tmp_path / "pruned")
    header = 8000
    assert (tmp_path / "pruned").stat().st_size < 100_100 * (0.05 * 4 * numbers + 1 / 8) + header


@pytest.mark.parametrize("kind", KINDS)
def test_files_of_format_version_1_open(kind):
    """Never rewrite these files: a new version gets a new folder."""
    expected = json.loads((FORMAT_1 / "expected.json").read_text())[kind]
    posterior = dither.load(FORMAT_1 / f"{kind}.safetensors", mlp(3, 4, 2))
    for found, wanted in ((posterior.mean, expected["mean"]), (posterior.std, expected["std"])):
        torch.testing.assert_close(found, {name: torch.tensor(value) for name, value in wanted.items()})
    assert posterior.pruned_fraction == 0.5


WEIGHT = "model.0.weight"
# Each changes a chain's masks or some of its values.
FAULTS = {
    "more kept": (lambda masks, _: masks[WEIGHT]["bits"].fill_(255), "mask keeps 12 weights"),
    "fewer kept": (lambda masks, _: masks[WEIGHT]["bits"].zero_(), "mask keeps 0 weights"),
    "short mask": (lambda masks, _: masks[WEIGHT].update(bits=masks[WEIGHT]["bits"][:1]), "one bit for each"),
    "transposed": (lambda masks, _: masks[WEIGHT].update(shape=[3, 4]), r"has shape \(3, 4\)"),
    "stray mask": (lambda masks, _: masks.update(other=masks[WEIGHT]), "no trained parameter"),
    "no mask": (lambda masks, _: masks.pop(WEIGHT), "no pruning mask"),
    "one value": (lambda _, values: values.update({WEIGHT: values[WEIGHT][:1]}), r"have shape \(1,\)"),
    "no values": (lambda _, values: values.pop(WEIGHT), "lacks the values of '0.weight'"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_mask_that_does_not_fit_its_values_is_refused(kind, fault, tmp_path):
    """The checksum is right, as it would be in a file that another program wrote."""
    tree = _container.read(FORMAT_1 / f"{kind}.safetensors", "posterior")
    (chain,), (change, cause) = tree["chains"], FAULTS[fault]
    change(chain["kept"], chain["inner"]["rho"] if kind == "mean_field" else chain["inner"]["draws"][-1])
    _container.write(tmp_path / "pruned", "posterior", tree)
    with pytest.raises(FileError, match=f"inconsistent.*{cause}"):
        dither.load(tmp_path / "pruned", mlp(3, 4, 2))
