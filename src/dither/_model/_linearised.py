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
from dither._model._splitting import with_row_axis


class Linearised:
    """J·v is the derivative of uᵀJ·v by u. So the model runs once, and a draw costs one backward pass."""

    most_rows = 256  # in a batch, since the graph holds every activation several times over

    def __init__(self, network: Network, center: Values, fixed: Values, draws: Iterable[Values]) -> None:
        self._like, self._module = network.like, network.holding(fixed | center, fixed)
        self._offsets = [[(draw[name] - at).to(self._like) for name, at in center.items()] for draw in draws]
        self._weights = [self._module.get_parameter(n.removeprefix(MODEL)).requires_grad_() for n in center]

    def each_draw(self, x: Arguments, batch_size: int | None) -> Iterator[Tensor]:
        """As `Network.each_draw` gives. Inputs that require grad are followed."""
        x = without_targets(x, self._module).to(self._like)
        if followed := [one for one in x.tensors().values() if one.requires_grad and torch.is_grad_enabled()]:
            return iter(_Followed.apply(self, x, batch_size, *followed))
        return self.outputs(x, batch_size)

    def outputs(self, x: Arguments, batch_size: int | None) -> Iterator[Tensor]:
        with _twice_differentiable():
            outputs = with_row_axis(x.detach().copy().call(self._module), x, batch_size)
            u = torch.zeros_like(outputs, requires_grad=True)
            pulled = grad(outputs, self._weights, u, create_graph=True, materialize_grads=True)
        for offset in self._offsets:
            with _twice_differentiable():
                change = grad(pulled, u, offset, retain_graph=True)[0]
            yield outputs.detach() + change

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
        return torch.stack(list(model.outputs(x, batch_size)))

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
