"""A posterior's private copy of the model, through which it runs its draws."""

import copy
import functools
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dither._archive import fingerprint
from dither._model._arguments import Arguments, Values
from dither._model._batches import without_targets
from dither._model._splitting import Model, in_batches, joined, split, with_row_axis
from dither._model._tracing import SharedPasses, varying_names
from dither.errors import InputError, StateError

MODEL, LIKELIHOOD = "model.", "likelihood."


class Network:
    """Shares the frozen weights with the user's module. Each draw supplies the other values."""

    def __init__(self, model: nn.Module, trained: Collection[str]) -> None:
        """`trained` has the names of the parameters that the posterior covers, with their prefix."""
        self.module = copy_sharing_parameters(model).eval().requires_grad_(False)
        parameters = prefixed(MODEL, self.module.named_parameters())
        self.trained = [name for name in parameters if name in trained]
        for name, part in self.module.named_modules(prefix=MODEL[:-1]):
            # In eval mode it would zero the padded positions, which training with gradients never did.
            first_layer = f"{name}.layers.0."
            if isinstance(part, nn.TransformerEncoder) and any(
                n.startswith(first_layer) for n in self.trained
            ):
                part.use_nested_tensor = False
        self.frozen = {name: value for name, value in parameters.items() if name not in trained}
        self.fingerprint = fingerprint(self.frozen)
        self._versions = self._frozen_versions()
        self._lock = threading.Lock()

    def run(
        self, draws: Iterable[Values], inputs: Arguments | Iterable[Arguments], batch_size: int | None
    ) -> Tensor:
        """The outputs of each draw, stacked.

        If `draws` can be iterated again, what does not depend on them runs once. For inputs that come in
        batches it must be so.
        """
        self._check_frozen()
        if isinstance(inputs, Arguments):
            inputs = without_targets(inputs, self.module)
        with self._lock, torch.no_grad():
            tensors = prefixed(MODEL, [*self.module.named_parameters(), *self.module.named_buffers()])
            like, load = self.like, functools.partial(load_draw, tensors)
            varying = varying_names(tensors, draws)
            passes = SharedPasses(self.module, tensors, varying, load)

            def loaded_draw(batch: Arguments) -> Tensor:
                return with_row_axis(batch.to(like).copy().call(self.module), batch.rows, batch_size).clone()

            def first_draw(batch: Arguments) -> Tensor:
                load(next(iter(draws)))
                return loaded_draw(batch)

            def each_draw(batch: Arguments) -> Tensor:
                outputs = passes.outputs(draws, batch.to(like))
                return torch.stack([with_row_axis(one, batch.rows, batch_size) for one in outputs])

            if isinstance(inputs, Arguments) and not varying:
                return _draw_by_draw(draws, load, loaded_draw, inputs, batch_size)
            parts, rows = [], []
            for whole in [inputs] if isinstance(inputs, Arguments) else inputs:
                found = in_batches(each_draw, first_draw, whole, batch_size)
                parts.append(each_draw(whole) if found is None else found)
                rows.append(whole.rows)
            return joined(parts, rows)

    def holding(self, values: Values, lasting: Values) -> nn.Module:
        """A module of its own for one draw, which a backward pass will find as the forward pass left it.

        It copies the values, which the next draw may overwrite, except for those that are in `lasting`.
        """
        self._check_frozen()
        own = {name: v for name, v in values.items() if v is not lasting.get(name) or v.is_inference()}
        with self._lock:
            module = copy_sharing_parameters(self.module, unprefixed(MODEL, own))
        shared = [pair for pair in module.named_parameters() if MODEL + pair[0] not in own]
        load_draw(prefixed(MODEL, [*shared, *module.named_buffers()]), values)
        for part in module.modules():
            if isinstance(part, nn.RNNBase):  # cuDNN has no backward pass for one in eval mode
                part.train().dropout = 0.0
        return module

    @property
    def like(self) -> Tensor:
        """A tensor with the dtype and device that inputs should have."""
        if self.trained:
            return self.module.get_parameter(self.trained[0].removeprefix(MODEL))
        return next(iter([*self.module.parameters(), *self.module.buffers()]))

    def _frozen_versions(self) -> list[int]:
        return [value._version for value in self.frozen.values()]

    def _check_frozen(self) -> None:
        if self._frozen_versions() == self._versions:
            return
        if fingerprint(self.frozen) != self.fingerprint:
            raise StateError(
                "The module's frozen weights have changed since this posterior was taken, and it shares "
                "them. Restore them, or give them to the optimizer in a group with point=True."
            )
        self._versions = self._frozen_versions()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())


def load_draw(tensors: Values, values: Values) -> None:
    for name, value in values.items():
        if name in tensors and _is_compressed(value):  # setting its data would do nothing
            tensors[name].resize_as_sparse_(value).copy_(value)
        elif name in tensors:
            # A copy of each buffer, since some modules write to theirs even in eval mode.
            is_buffer = not isinstance(tensors[name], nn.Parameter)
            tensors[name].data = value.to(tensors[name], copy=is_buffer)
    torch.clear_autocast_cache()


def _is_compressed(value: Tensor) -> bool:
    return value.layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def _draw_by_draw(
    draws: Iterable[Values],
    load: Callable[[Values], None],
    model: Model,
    x: Arguments,
    batch_size: int | None,
) -> Tensor:
    """Makes and loads each draw only once. The first one shows whether `x` may be split."""
    draws = iter(draws)
    load(next(draws))
    first = in_batches(lambda batch: model(batch)[None], model, x, batch_size)
    batches = split(x, batch_size) if batch_size and first is not None else [x]
    outputs, rows = [model(x)[None] if first is None else first], [batch.rows for batch in batches]
    for values in draws:
        load(values)
        outputs.append(joined([model(batch)[None] for batch in batches], rows))
    return torch.cat(outputs)


def copy_sharing_parameters(module: nn.Module, own: Mapping[str, Tensor] | None = None) -> nn.Module:
    """A copy with its own buffers and Parameter objects, which share their memory with the original's.

    Those named in `own` get a copy of that value instead, and so a version counter of their own.
    """
    memo: dict[int, Any] = {}
    for name, parameter in module.named_parameters():
        if isinstance(parameter, nn.parameter.UninitializedParameter):
            raise InputError(
                f"The lazy parameter {name!r} has no shape yet. Run one batch through the model."
            )
        value = parameter.detach()
        if own and name in own:
            value = torch.empty_like(value).copy_(own[name].detach())
        memo[id(parameter)] = nn.Parameter(value, parameter.requires_grad)
    for part in module.modules():
        # deepcopy fails on activations that are kept with their graph, and on compressed sparse tensors.
        for value in (*vars(part).values(), *part.buffers(recurse=False)):
            if isinstance(value, Tensor) and (not value.is_leaf or _is_compressed(value)):
                memo[id(value)] = value.detach().clone()
    try:
        copied = copy.deepcopy(module, memo)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"dither works on a copy of the model, but copy.deepcopy failed on it: {error}"
        ) from error
    for part in copied.modules():
        # accelerate's mixed precision wraps forward on the instance, and may call the original module.
        if "_original_forward" in vars(part):
            vars(part)["forward"] = vars(part).pop("_original_forward")
    return copied


def prefixed(prefix: str, named: Iterable[tuple[str, Tensor]]) -> Values:
    return {prefix + name: value for name, value in named}


def unprefixed(prefix: str, values: Mapping[str, Tensor]) -> Values:
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}


def some_names(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(repr(name.removeprefix(MODEL)) for name in names[:3]) + more


def persistent_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Those in `state_dict()`. The others are caches, which the module makes for itself."""
    transient = {
        id(part._buffers.get(name)) for part in module.modules() for name in part._non_persistent_buffers_set
    }
    return [(name, buffer) for name, buffer in module.named_buffers() if id(buffer) not in transient]
