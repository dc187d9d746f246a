"""Keeps an optimizer in step with those of the other ranks, under DDP or FSDP2.

Under DDP, a collective is made only for a gradient that came through the wrapper. That shows that the other
ranks are at the same point, so an optimizer that one rank uses alone never waits for them.
"""

import warnings
import weakref
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dither._distributed import Ranks, announce_forwards, follow, in_a_job, is_sharded, leave_out
from dither._model import MODEL
from dither._optim._method import Method
from dither._optim._parameter_state import ParameterState, take_first
from dither._optim._replicas import _replica_check
from dither._optim._replicas._replica_check import noise_position
from dither._optim._replicas._unsynced_replicas import warn_if_unsynced
from dither.errors import DitherWarning, InputError, StateError

_STEPS_BETWEEN_AUDITS = 20


class ReplicaSync:
    def __init__(self, method: Method) -> None:
        self._method, self._trained = method, method.trained
        # Each wrapper, with the ids of the parameters whose gradients it averages.
        self._covered: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
        self._ranks = None if method.trained.sharding is None else method.trained.sharding.ranks
        self._averaged: bool | None = None  # None until a forward pass has gone through a wrapper
        self._aligned: set[ParameterState] = set()
        self._has_checked = self._has_met = self._has_warned = False
        self._steps = 0
        if self._ranks is None:
            follow(self)

    def notice(self, wrapper: DistributedDataParallel, module: nn.Module, *, built: bool) -> None:
        trained = {id(param.tensor) for param in self._trained.params}
        named = {
            name: one for name, one in module.named_parameters(remove_duplicate=False) if id(one) in trained
        }
        if not named:
            return
        # DDP is about to broadcast the weights, and fixes their shapes. A noise level gets its own later.
        self._method.settle()
        leave_out(wrapper, {name for name, one in named.items() if not one.numel()}, built=built)
        ignored, likelihood = wrapper.parameters_to_ignore, self._trained.likelihood
        own = {id(one) for one in likelihood.parameters()} if isinstance(likelihood, nn.Module) else set()
        if local := [
            name for name in named.keys() & ignored if id(named[name]) not in own and named[name].numel()
        ]:
            raise InputError(
                f"DDP was told to ignore {min(local)!r}, which would differ from rank to rank, but a "
                "posterior is of one model. Leave it out of params=."
            )
        self._covered[wrapper] = {id(one) for name, one in module.named_parameters() if name not in ignored}
        announce_forwards(wrapper)

    def before_forward(self, wrapper: DistributedDataParallel) -> None:
        if wrapper not in self._covered:
            return
        if wrapper._join_config.enable:
            raise InputError(
                "dither does not support DDP's join(), in which some ranks stop stepping. Give every rank "
                "the same number of batches, as DistributedSampler does."
            )
        if self._ranks is None or self._ranks.group is not wrapper.process_group:
            self._ranks, self._has_met = Ranks(wrapper.process_group, wrapper.device), False
        self._averaged = wrapper.require_backward_grad_sync
        if swap := self._method.swap:
            swap.undo_detours()
            if swap.wants_draw and not self._has_met:
                self._meet(self._ranks)

    def before_gradient(self) -> bool:
        """Before a gradient is used. Says whether the other ranks are using it too."""
        if not in_a_job():
            return False
        if not self._has_checked:
            self.check_parameters()
            self._has_checked = True
        if self._ranks is None or (self._averaged is None and self._trained.sharding is None):
            self._go_alone()
            return False
        if self._averaged is False:
            raise StateError(
                "The last forward pass ran inside no_sync(), so this gradient is one rank's own and the "
                "replicas would drift apart. Run the last one before step() or accumulate() outside it."
            )
        if not self._has_met and self._trained.sharding is None:
            self._meet(self._ranks)
        self._share_outside(self._ranks)
        return True

    def after_shared_step(self) -> None:
        if self._ranks is not None and self._steps % _STEPS_BETWEEN_AUDITS == 0:
            _replica_check.audit(self._method, self._ranks)
        self._steps, self._averaged = self._steps + 1, None

    def check_parameters(self) -> None:
        """Sharding replaces a model's parameters, and the old ones would never get a gradient."""
        model, sharding = self._trained.model, self._trained.sharding
        if not is_sharded(model):
            return
        if sharding is not None:
            sharding.reshard()
        current = {id(parameter) for parameter in model.parameters()}
        params = self._trained.params
        if sharding is None or any(s.name.startswith(MODEL) and id(s.tensor) not in current for s in params):
            raise StateError(
                "The model was sharded after this optimizer was built, which replaced its parameters. Build "
                "the optimizer after the last call of fully_shard. FSDP1 is not supported."
            )

    def _meet(self, ranks: Ranks) -> None:
        _replica_check.meet(self._method, ranks)
        self._has_met = True
        self._aligned = {param for param in self._trained.params if param.tensor.numel()}

    def _go_alone(self) -> None:
        steps = self._method.stepper.steps
        if self._has_warned:
            return
        if self._covered:
            self._has_warned = True
            warnings.warn(
                "The model is wrapped in DistributedDataParallel, but this gradient did not come through the "
                "wrapper, so this rank steps alone. If the replicas should stay in step, call the wrapper.",
                DitherWarning,
                stacklevel=2,
            )
        elif steps and not steps & (steps - 1):
            draw = noise_position(self._method) if self._method.swap else ()
            self._has_warned = warn_if_unsynced(self._trained.params, steps, draw)

    @torch.no_grad()
    def _share_outside(self, ranks: Ranks) -> None:
        """Averages the gradients that neither DDP nor FSDP does, such as a likelihood's."""
        covered = list(self._covered.values())
        params = [
            param
            for param in self._trained.params
            if not (param.is_shard or any(id(param.tensor) in ids for ids in covered))
            and param.tensor.requires_grad
            and param.tensor.numel()
        ]
        if not params:
            return
        # A noise level takes its first value from each rank's own batch.
        if late := [param for param in params if param not in self._aligned and not param.has_spread]:
            take_first(late, ranks)
            self._aligned.update(late)
        parameters = [param.tensor for param in params]
        gradients = [torch.zeros_like(one) if one.grad is None else one.grad.to_dense() for one in parameters]
        used = gradients[0].new_tensor([one.grad is not None for one in parameters])
        flat = torch.cat([one.flatten().to(ranks.device) for one in (*gradients, used)])
        *means, used = (ranks.total(flat) / ranks.count).split(
            [*(p.numel() for p in parameters), len(params)]
        )
        for parameter, gradient, mean, anywhere in zip(
            parameters, gradients, means, used.tolist(), strict=True
        ):
            if anywhere:
                parameter.grad = gradient.copy_(mean.view(parameter.shape))
