"""Keeps torch's step hooks and profiler working, at no cost to a step that has neither."""

import functools
import importlib
from typing import Any

import torch


def instrumented_on_demand(step: Any) -> Any:
    """torch's wrapper for step hooks and the profiler costs as much as updating 100,000 weights.

    So it runs only when one of them is in use.
    """
    instrumented = torch.optim.Optimizer.profile_hook_step(step)
    torch_optimizer = importlib.import_module("torch.optim.optimizer")
    # Should a later torch rename these, the default sends every call through the wrapper.
    shared = [getattr(torch_optimizer, f"_global_optimizer_{when}_hooks", True) for when in ("pre", "post")]

    @functools.wraps(step)
    def choose(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            # Dynamo cannot trace the kernels, and would gain nothing.
            return torch.compiler.disable(instrumented)(self, *args, **kwargs)
        hooked = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks or any(shared)
        return (instrumented if hooked or torch.autograd._profiler_enabled() else step)(self, *args, **kwargs)

    choose.hooked = True  # type: ignore[attr-defined]
    return choose
