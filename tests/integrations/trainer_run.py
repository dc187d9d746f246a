"""The test problem in transformers' Trainer. As a program, under torchrun, it is one rank of a DDP run."""

import os
import sys

import torch
from integrations import problem
from transformers import PrinterCallback, Trainer, TrainingArguments

from dither.integrations.transformers import DitherCallback

DATA = [{"x": x, "labels": y} for x, y in zip(problem.X, problem.Y, strict=True)]


def arguments(folder, steps, **settings):
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    shared = {"max_steps": steps, "per_device_train_batch_size": problem.BATCH}
    return TrainingArguments(str(folder), **quiet | shared | settings)


def make_trainer(model, optimizer, args, *, dithers=True, scheduler=None, data=DATA, kind=Trainer, **others):
    callbacks = [DitherCallback()] if dithers else []
    trainer = kind(
        model, args, None, data, data, optimizers=(optimizer, scheduler), callbacks=callbacks, **others
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def main(folder):
    results = {}
    torch.manual_seed(int(os.environ["RANK"]))
    for method in "bbb", "sghmc":
        model, steps = problem.Regressions(), problem.steps_for(method)
        optimizer = problem.build(method, model, seed=None)
        args = arguments(
            f"{folder}/{method}",
            steps,
            per_device_train_batch_size=problem.BATCH // 2,
            gradient_accumulation_steps=2,
            ddp_backend="gloo",
            eval_strategy="steps",
            eval_steps=steps,
            save_strategy="steps",
            save_steps=steps,
            load_best_model_at_end=True,
        )
        make_trainer(model, optimizer, args).train()
        results[method] = problem.moments(optimizer)
    torch.save(results, f"{folder}/{args.process_index}.pt")


if __name__ == "__main__":
    main(sys.argv[1])
