"""What needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from integrations import problem
from integrations.lightning_run import Module, loader, make_trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from optim.methods import assert_identical

TESTS = Path(__file__).parents[1]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


@pytest.mark.slow
@pytest.mark.parametrize("program", ["lightning_run", "trainer_run"])
def test_each_stacks_own_ddp_gives_both_ranks_the_exact_posterior(program, tmp_path):
    """The optimizers are given no seed, and each step accumulates over both ranks."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    done = subprocess.run(
        [*launcher, "--local-addr=127.0.0.1", "--module", f"integrations.{program}", tmp_path],
        cwd=tmp_path,
        env=os.environ | LOOPBACK | {"PYTHONPATH": str(TESTS)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-5000:]
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_identical(first, second)
    for method in "bbb", "sghmc":
        problem.assert_exact_posterior(method, *first[method])


@pytest.mark.slow
def test_after_ddp_spawn_the_checkpoint_has_the_posterior(tmp_path):
    settings = {"strategy": "ddp_spawn", "devices": 2, "accumulate_grad_batches": 3, "max_epochs": 4}
    trainer = make_trainer(-1, saving := ModelCheckpoint(tmp_path), **settings)
    # Lightning leaves its variables in the environment.
    with mock.patch.dict(os.environ, LOOPBACK | {"MASTER_ADDR": "127.0.0.1"}):
        trainer.fit(Module("bbb"), loader(batch_size=problem.BATCH // 2))
    saved = torch.load(saving.best_model_path, weights_only=True)
    (module := Module("bbb")).load_state_dict(saved["state_dict"])
    optimizer = module.configure_optimizers()
    optimizer.load_state_dict(saved["optimizer_states"][0])
    torch.testing.assert_close(problem.moments(optimizer), problem.own_loop("bbb", 4, group=3))


@pytest.mark.slow
def test_a_missing_library_names_its_extra_and_troubles_nothing_else():
    program = """
import importlib, sys
sys.modules.update(dict.fromkeys(["lightning", "pytorch_lightning", "transformers", "accelerate"]))
import dither
dither.integrations, dither.SGHMC
for name in "lightning", "transformers":
    try:
        importlib.import_module(f"dither.integrations.{name}")
    except ImportError as error:
        print(error)
"""
    printed = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert 'pip install ".[lightning]"' in printed and 'pip install ".[transformers]"' in printed
