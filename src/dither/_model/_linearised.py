"""The outputs of a model that is linearised at its weights: f(x; w) + J·(draw - w)."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import grad
from torch.nn.attention import SDPBackend, sdpa_kernel

from dither._model._arguments import Arguments, Values
from dither._model._batches import without_targets
from dither._model._network import MODEL, Network
from dither._model._splitting import in_batches, joined, with_row_axis
from dither.errors import InputError

# The graph holds every activation several times over.
_MOST_ROWS = 256


class Linearised:
    """J·v is the derivative of uᵀJ·v by u. So the model runs once, and a draw costs one backward pass."""

    def __init__(self, network: Network, center: Values, fixed: Values, draws: Iterable[Values]) -> None:
        self._like, self._module = network.like, network.holding(fixed | center, fixed)
        self._offsets = [[(draw[name] - at).to(self._like) for name, at in center.items()] for draw in draws]
        self._weights = [self._module.get_parameter(n.removeprefix(MODEL)).requires_grad_() for n in center]

    def run(self, batches: Iterable[Arguments], batch_size: int | None) -> Tensor:
        """As `Network.run`. Inputs that require grad are followed."""
        if torch._C._are_functorch_transforms_active():
            raise InputError("torch.func cannot follow a linearised posterior. Use torch.autograd.grad.")
        batch_size = batch_size and min(batch_size, _MOST_ROWS)

        def each_draw(x: Arguments) -> Tensor:
            followed = [one for one in x.tensors().values() if one.requires_grad]
            return _Followed.apply(self, x, batch_size, *followed)

        parts, rows = [], []
        for x in batches:
            x = without_targets(x, self._module).to(self._like)
            found = in_batches(each_draw, lambda some: self.outputs(some, batch_size, 1)[0], x, batch_size)
            parts.append(each_draw(x) if found is None else found)
            rows.append(x.rows)
        return joined(parts, rows)

    def outputs(self, x: Arguments, batch_size: int | None, draws: int | None = None) -> Tensor:
        with _twice_differentiable():
            outputs = with_row_axis(x.detach().copy().call(self._module), x.rows, batch_size)
            u = torch.zeros_like(outputs, requires_grad=True)
            pulled = grad(outputs, self._weights, u, create_graph=True, materialize_grads=True)
            changes = [grad(pulled, u, offset, retain_graph=True)[0] for offset in self._offsets[:draws]]
        return outputs.detach() + torch.stack(changes)

    def input_gradients(self, x: Arguments, by_outputs: Tensor) -> tuple[Tensor, ...]:
        with _twice_differentiable():
            x = x._map(
                lambda one: one.detach().requires_grad_(), lambda one: getattr(one, "requires_grad", False)
            )
            outputs = x.copy().call(self._module).reshape(by_outputs.shape[1:])
            total = (outputs * by_outputs).sum()
            for u, offset in zip(by_outputs, self._offsets, strict=True):
                pulled = grad(outputs, self._weights, u, create_graph=True, materialize_grads=True)
                total = total + sum((one * own).sum() for one, own in zip(pulled, offset, strict=True))
            return grad(total, [one for one in x.tensors().values() if one.requires_grad], allow_unused=True)


class _Followed(torch.autograd.Function):
    """Autograd by itself would take a third derivative, which torch gets wrong for LayerNorm."""

    @staticmethod
    def forward(
        ctx: Any, model: Linearised, x: Arguments, batch_size: int | None, *_inputs: Tensor
    ) -> Tensor:
        ctx.model, ctx.x = model, x
        return model.outputs(x, batch_size)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, by_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.model.input_gradients(ctx.x, by_outputs)


@contextlib.contextmanager
def _twice_differentiable() -> Iterator[None]:
    """The fused kernels for attention, and cuDNN's for recurrence, have no second derivative."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.cudnn.flags(enabled=False),
    ):
        yield
