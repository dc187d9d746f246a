"""Agents saved in format version 1 must open for ever. Never rewrite them: add new files instead."""

import json
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import dither

FOLDER = Path(__file__).parent / "format_1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_a_saved_agent_opens_and_goes_on(name):
    agent = dither.load(FOLDER / f"{name}.safetensors", nn.Linear(2, 3) if name == "bbb" else None)
    assert (type(agent).__name__, agent.num_data) == (EXPECTED[name]["class"], 10)
    agent.update([0.5, -1.0], 1, 7.0)
    # The networks run in float32, whose rounding differs between processors.
    np.testing.assert_allclose(agent.sample_rewards([1.0, 0.5], 2), EXPECTED[name]["draws"], atol=1e-3)


def test_an_agent_with_many_features_keeps_the_network_that_it_was_saved_with(tmp_path):
    dither.load(FOLDER / "wide.safetensors").save(tmp_path / "again")
    wanted = json.loads((FOLDER / "wide.json").read_text())
    for path in (FOLDER / "wide.safetensors", tmp_path / "again"):
        agent = dither.load(path)
        agent.update(np.linspace(1, -1, 32), 1, 0.5)
        np.testing.assert_allclose(agent.sample_rewards(np.linspace(-1, 1, 32), 2), wanted, atol=1e-3)
