"""The test problem in Lightning. As a program, under torchrun, it is one rank of a DDP run."""

import os
import sys

import lightning
import torch
from integrations import problem
from torch.utils.data import DataLoader, TensorDataset

from dither.integrations.lightning import DitherCallback

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Steps:
    """`trained` names the module that the optimizer is given. `rates` is a factor on `lr` at each step."""

    def __init__(self, method, *, dropout=0.0, trained="", rates=None, **changes):
        super().__init__()
        self.net = problem.Regressions(dropout)
        self.method, self.trained, self.rates, self.changes = method, trained, rates, changes

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        return problem.nll(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        # The third step scores best.
        self.log("score", float(abs(self.global_step - 3)))

    def configure_optimizers(self):
        optimizer = problem.build(self.method, self.get_submodule(self.trained), **self.changes)
        if self.rates is None:
            return optimizer
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, self.rates)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Module(Steps, lightning.LightningModule):
    pass


def loader(*, shuffle=False, batch_size=problem.BATCH):
    return DataLoader(TensorDataset(problem.X, problem.Y), batch_size, shuffle)


def make_trainer(steps, *callbacks, dithers=True, **settings):
    callbacks = [*callbacks, DitherCallback()] if dithers else list(callbacks)
    saves = any(isinstance(callback, lightning.pytorch.callbacks.Checkpoint) for callback in callbacks)
    shared = {
        "max_steps": steps,
        "callbacks": callbacks,
        "enable_checkpointing": saves,
        "limit_val_batches": 0,
    }
    return lightning.Trainer(**QUIET | shared | settings)


def main(folder):
    results = {}
    torch.manual_seed(int(os.environ["RANK"]))
    for method in "bbb", "sghmc":
        trainer = make_trainer(
            problem.steps_for(method), strategy="ddp", devices=2, accumulate_grad_batches=2
        )
        trainer.fit(Module(method, seed=None), loader(shuffle=True, batch_size=problem.BATCH // 2))
        results[method] = problem.moments(trainer.optimizers[0])
    torch.save(results, f"{folder}/{trainer.global_rank}.pt")


if __name__ == "__main__":
    main(sys.argv[1])
