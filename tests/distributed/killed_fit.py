"""A fit that can be killed part of the way. As a script, it is what torchrun starts to resume it."""

import os
import signal
from unittest import mock

from distributed.launching import folder
from distributed.problems import data, network
from torch import nn

import dither

EPOCHS = 60


class Counting(nn.Module):
    passes, last = 0, None

    def forward(self, x):
        Counting.passes += self.training
        if Counting.passes == Counting.last:
            os.kill(os.getpid(), signal.SIGKILL)
        return x


def fit_with_checkpoint(path, *, victim=False, first_weights=0, **changes):
    Counting.passes, Counting.last = 0, EPOCHS + 20 if victim else None
    options = {"likelihood": "gaussian", "epochs": EPOCHS, "chains": 4, "seed": 5, "distributed": True}
    model = nn.Sequential(Counting(), *network(first_weights))
    # After every epoch, however slow the disk is.
    with mock.patch("dither._training._checkpoints._checkpoint._WORK_TO_WRITE", 0):
        return dither.fit(model, data(), checkpoint=path, **options | changes)


if __name__ == "__main__":
    # fit() joins the job itself. The seed and the first weights come from the checkpoint.
    posterior = fit_with_checkpoint(folder() / "run.checkpoint", first_weights=9, seed=None)
    posterior.save(folder() / f"resumed{os.environ['RANK']}.safetensors")
    (folder() / f"passes{os.environ['RANK']}").write_text(str(Counting.passes))
