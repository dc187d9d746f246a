"""`dither.fit`: a posterior in one call."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from dither import _checks, likelihoods
from dither.errors import InputError
from dither.kernels._noise import derive_key
from dither.optim._base import describe, fresh_seed
from dither.posterior import _file
from dither.posterior._archive import PathLike
from dither.posterior._components import Component, Values
from dither.posterior._network import fingerprint
from dither.posterior._posterior import Posterior
from dither.training._chain import Chain
from dither.training._checkpoint import Checkpoint, deferred_interrupt
from dither.training._data import Source, as_source
from dither.training._plan import METHODS, Plan, make_plan
from dither.training._progress import progress_bar
from dither.training._start import continue_from, named_groups, scatter, working_copy

_SCATTER_AROUND_TRAINED_WEIGHTS = 0.05


def fit(
    model: nn.Module,
    data: Any,
    *,
    likelihood: Any = None,
    method: str = "sghmc",
    epochs: int | None = None,
    batch_size: int | None = None,
    chains: int | None = None,
    scatter: float | None = None,
    prior: Any = None,
    params: Any = None,
    validation: Any = None,
    checkpoint: PathLike | None = None,
    start: Posterior | None = None,
    progress: bool = True,
    seed: int | None = None,
    **options: Any,
) -> Posterior:
    """Trains a copy of the module and returns its posterior. The module is left as it was.

    Args:
        model: Any module. Training starts from its weights.
        data: A pair (x, y), a Dataset or a DataLoader. `x` is a tensor, or a tuple or dict of arguments.
        likelihood: A name, an object from `dither.likelihoods`, or a module with `nll(outputs, y)`.
        method: "sghmc", "sgld", "bbb" or "map".
        epochs: Passes over the data, for each chain.
        batch_size: The most rows in a batch.
        chains: Runs from different starts, pooled into one posterior. With "map", a deep ensemble.
        scatter: How far the later chains start from the first, from 0 (the same weights) to 1 (fresh
            ones). By default 1, or 0.05 with `start` or a centred prior. Lower it for pretrained weights.
        prior: From `dither.priors` or `torch.distributions`, or a log-density function.
        params: Names, tensors, modules or parameter groups to train. The rest stays frozen.
        validation: Held-out data, scored as training goes. It never chooses or stops anything.
        checkpoint: A file to save progress in. The same call again resumes from it.
        start: A posterior whose weights to go on from.
        progress: Show a bar on standard error.
        seed: Decides all that is random. By default it comes from torch's generator.
        **options: The optimizer's own keywords, and `draws_per_step` for "bbb".
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, got a {type(model).__name__}.")
    if start is not None and not isinstance(start, Posterior):
        raise InputError(
            f"start must be a Posterior, got a {type(start).__name__}. Open a file with dither.load."
        )
    if likelihood is None and start is not None:
        likelihood = start._likelihood
    likelihood = likelihoods._resolve(likelihood)
    _checks.one_of("method", method, METHODS)
    store = None if checkpoint is None else Checkpoint(checkpoint)
    saved = None if store is None else store.saved
    if seed is None:
        seed = fresh_seed() if saved is None else saved["run"]["seed"]
    seed = _checks.count("seed", seed, at_least=0)

    groups = named_groups(params, model)
    devices = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    with torch.random.fork_rng(devices=devices), torch.enable_grad():
        torch.default_generator.manual_seed(derive_key(seed))
        source = as_source(data, "data", batch_size)
        held_out = None if validation is None else as_source(validation, "validation")
        run = _Run(model, likelihood, groups, prior, start, scatter, seed)
        if chains is None and start is not None:
            chains = len(start._components)
        weights = sum(tensor.numel() for tensor in run.origin.values())
        plan = make_plan(
            method, source, weights, epochs=epochs, batch_size=batch_size, chains=chains, options=options
        )
        if store is not None:
            store.belongs_to(run.identity(plan, source))
        return run.carry_out(plan, source, held_out, store, progress=progress)


class _Run:
    """The chains of one call, run one after another."""

    def __init__(
        self,
        model: nn.Module,
        likelihood: Any,
        groups: list[dict[str, Any]],
        prior: Any,
        start: Posterior | None,
        scatter: float | None,
        seed: int,
    ) -> None:
        self._model, self._likelihood, self._groups = model, likelihood, groups
        self._prior, self._start, self._seed = prior, start, seed
        if scatter is None:
            priors = [prior, *(group.get("prior") for group in groups)]
            trained = start is not None or any(
                isinstance(getattr(p, "center", None), str | Mapping) for p in priors
            )
            scatter = _SCATTER_AROUND_TRAINED_WEIGHTS if trained else 1.0
        self._scatter = _checks.number("scatter", scatter, at_least=0, at_most=1)
        # Not named_parameters(): under a Bayes by Backprop optimizer those may hold a draw.
        names, means = {name for group in groups for name in group["params"]}, model.state_dict()
        self.origin: Values = {
            name: means.get(name, value) for name, value in model.named_parameters() if name in names
        }
        self._finished: list[Component] = []
        self._history: list[dict[str, float]] = []

    def identity(self, plan: Plan, source: Source) -> dict[str, Any]:
        frozen = {name: value for name, value in self._model.named_parameters() if name not in self.origin}
        settings = vars(plan) | plan.options | {"likelihood": _file.describe_likelihood(self._likelihood)}
        settings |= {
            "prior": self._prior,
            "params": self._groups,
            "scatter": self._scatter,
            "start": self._start,
        }
        for ignored in ("options", "batches", "draws_dir"):
            settings.pop(ignored, None)
        return {name: describe(value) for name, value in settings.items()} | {
            "seed": self._seed,
            "data": source.identity(),
            "model": [_file.shapes(self._model), fingerprint(frozen)],
        }

    def carry_out(
        self,
        plan: Plan,
        source: Source,
        validation: Source | None,
        store: Checkpoint | None,
        *,
        progress: bool,
    ) -> Posterior:
        chain = self._resume(plan, store.saved) if store and store.saved else self._new_chain(plan)
        with (
            progress_bar(plan.method, plan.chains * plan.steps, enabled=progress) as show,
            deferred_interrupt(enabled=store is not None) as interrupt,
        ):
            while True:
                for epoch_ended in chain.run(source, validation):
                    if chain.step % 16 == 0:
                        show(
                            chain.index * plan.steps + chain.step, chain.history[-1] if chain.history else {}
                        )
                    ended = chain.step == plan.steps
                    if store and (interrupt.is_set() or ended or store.is_due(epoch_ended=epoch_ended)):
                        store.write(self._state(plan, chain))
                    if interrupt.is_set():
                        raise KeyboardInterrupt
                last = chain.optimizer.posterior()
                self._finished += last._components
                self._history += chain.history
                if len(self._finished) == plan.chains:
                    break
                chain = self._new_chain(plan)
            show(plan.chains * plan.steps, self._history[-1])

        settings = last.settings | {"epochs": plan.epochs, "batch_size": plan.batch_size, "seed": self._seed}
        record = {
            "settings": settings,
            "history": self._history,
            "target_shape": list(source.head(1)[1].shape[1:]),
        }
        return Posterior(last._network, last._likelihood, self._finished, record)

    def _new_chain(self, plan: Plan) -> Chain:
        index = len(self._finished)
        seed = derive_key(self._seed, index)
        module = working_copy(self._model, self.origin)
        # If the likelihood is part of the model, so is its copy.
        twins = zip(self._model.modules(), module.modules(), strict=True)
        likelihood = copy.deepcopy(self._likelihood, {id(original): twin for original, twin in twins})
        rho = {} if self._start is None else continue_from(self._start, index, module, likelihood)
        tensors = dict(module.named_parameters())
        groups = [group | {"params": [tensors[name] for name in group["params"]]} for group in self._groups]
        optimizer = METHODS[plan.method](
            module, likelihood=likelihood, prior=self._prior, params=groups, seed=seed, **plan.options
        )
        for name, value in rho.items():
            if "rho" in optimizer.state.get(tensors[name], {}):
                optimizer.state[tensors[name]]["rho"].copy_(value)
        # After the optimizer is built, so that center="current" means the same weights in every chain.
        if index >= (1 if self._start is None else len(self._start._components)):
            torch.default_generator.manual_seed(derive_key(seed))
            scatter([tensors[name] for name in self.origin], self._scatter)
        return Chain(index, seed, module, optimizer, plan)

    def _state(self, plan: Plan, chain: Chain) -> dict[str, Any]:
        return {
            "chain": chain.state(),
            "finished": [_file.describe_component(component) for component in self._finished],
            "history": self._history,
            # The module may be initialised differently next time, and later chains start from it.
            "origin": self.origin if chain.index + 1 < plan.chains else {},
        }

    def _resume(self, plan: Plan, saved: dict[str, Any]) -> Chain:
        family = plan.options.get("family")
        self._finished = [_file.rebuild_component(chain, "checkpoint", family) for chain in saved["finished"]]
        self._history, self.origin = saved["history"], self.origin | saved["origin"]
        chain = self._new_chain(plan)
        chain.load(saved.pop("chain"))
        return chain
