"""Tells whether a fit can use the compiled loop, and describes its network for that."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from dither import likelihoods
from dither._kernels import Layer, Loss
from dither._model import NotDense, Source, as_dense
from dither._optim import is_built_in
from dither._training._plan import Plan
from dither._training._standardising import Standardiser, attached
from dither.likelihoods import Scale

# Beyond this a step is mostly matrix products, which torch spreads over the cores.
MOST_WEIGHTS = 100_000
_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_NO_ACTIVATION = "leaky_relu", 1.0


def layers_of(module: nn.Module) -> list[Layer]:
    *hidden, last = as_dense(module)
    layers = [Layer(one.linear.weight, one.linear.bias, *(one.kernel or _NO_ACTIVATION)) for one in hidden]
    return [*layers, Layer(last.linear.weight, last.linear.bias)]


def checked_layers(model: nn.Module, loss: Loss) -> list[Layer]:
    """Raises `NotDense` unless the loop computes what the model does. Call it before adding hooks."""
    layers = layers_of(model)
    own = _standardisers(model)
    if any(_is_customised(part, own) for part in model.modules()):
        raise NotDense("the model has hooks, or a replaced forward")
    _check_weights(model, layers, loss)
    return layers


def with_standardisers(module: nn.Module, x: Tensor) -> tuple[list[Layer], Tensor]:
    """The layers and inputs that do the work of the standardising hooks, which the loop cannot call."""
    layers, (entry, exit_) = layers_of(module), _standardisers(module)
    if exit_:
        layers[-1] = Layer(layers[-1].weight, layers[-1].bias, *_NO_ACTIVATION)
        layers.append(Layer(exit_.scale.float().diag(), exit_.shift.float()))
    return layers, entry.standardised(x) if entry else x


def loss_of(likelihood: Any) -> Loss:
    name = next((name for name, kind in likelihoods._BUILT_IN.items() if type(likelihood) is kind), None)
    if name is None or not is_built_in(likelihood.prior):
        raise NotDense("the likelihood is not one of dither's own")
    if likelihoods._reader_of(likelihood):
        raise NotDense("the model has several outputs")
    given = (
        {}
        if isinstance(likelihood, likelihoods.Categorical | likelihoods.Bernoulli)
        else likelihood._arguments()
    )
    spread = next((value for key, value in given.items() if key != "df"), None)
    learned = next(likelihood.parameters(), None)
    return Loss(name, learned, spread or 0.0, given.get("df") or 0.0, given.get("unit", 1.0))


def rows_of(
    source: Source, model: nn.Module, likelihood: Any, groups: list[dict[str, Any]], plan: Plan
) -> tuple[tuple[Tensor, Tensor], Tensor | None]:
    """The inputs and targets as float32 matrices, and any factors for the rows' NLLs.

    Raises `NotDense` unless the whole fit qualifies.
    """
    _check_options(plan, groups)
    layers = checked_layers(model, loss_of(likelihood))
    if _is_customised(likelihood):
        raise NotDense("the likelihood has hooks, or a replaced method")
    if (rows := source.in_memory()) is None:
        raise NotDense("the data is not a pair of tensors")
    arguments, y = rows
    x = (
        arguments.positional[0]
        if len(arguments.positional) == 1 and not (arguments.named or arguments.time_first)
        else None
    )
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.layout == torch.strided):
        raise NotDense("x is not one dense tensor of real numbers")
    if x.shape[1:] != layers[0].weight.shape[1:]:
        raise NotDense("x is not a matrix with a column for each of the first layer's inputs")
    shape, factors = (len(y), len(layers[-1].weight)), source.factors
    if isinstance(likelihood, likelihoods.Categorical | likelihoods.Bernoulli):
        targets, counts = _labels(likelihood, y, shape)
        factors = factors if (counts == 1).all() else counts * (1 if factors is None else factors)
    else:
        targets = _targets(likelihood, y, shape)
    return (x.to("cpu", torch.float32).contiguous(), targets.to("cpu", torch.float32).contiguous()), factors


def _labels(likelihood: Any, y: Tensor, outputs: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Also how often each row counts."""
    is_binary = isinstance(likelihood, likelihoods.Bernoulli)
    if not is_binary:
        likelihood._check_classes(torch.empty(0, outputs[1]))
    labels = likelihood._read_labels(y, (*outputs, 2) if is_binary else outputs).cpu()
    if labels.is_floating_point() or getattr(likelihood, "label_smoothing", 0):
        raise NotDense("the labels are soft")
    counts = likelihood._label_weights(labels, outputs[1]).double().reshape(len(y), -1)
    if (counts != counts[:, :1]).any():
        raise NotDense("a row's labels have different weights")
    return labels.clamp(min=0).reshape(len(y), -1), counts[:, 0]


def _standardisers(module: nn.Module) -> tuple[Standardiser | None, Standardiser | None]:
    layers = as_dense(module)
    return attached(layers[0].linear, at_input=True), attached(layers[-1].linear, at_input=False)


def _is_customised(module: nn.Module, known_hooks: Collection[Any] = ()) -> bool:
    shared = (getattr(nn.modules.module, f"_global_{hooks}", None) for hooks in _HOOKS)
    own = (hook not in known_hooks for hooks in _HOOKS for hook in getattr(module, f"_{hooks}").values())
    return any(shared) or any(own) or any(callable(value) for value in vars(module).values())


def _check_options(plan: Plan, groups: list[dict[str, Any]]) -> None:
    options, priors = plan.options, [group["prior"] for group in groups]
    for present, cause in (
        (not options.get("fused", True), "fused=False"),
        ("max_grad_norm" in options, "max_grad_norm is set"),
        (plan.draws_per_step > 1, "draws_per_step is above 1"),
        (not isinstance(options.get("family", ""), str), "the family is a torch distribution"),
        (
            not all(prior is None or is_built_in(prior) for prior in priors),
            "a prior is not from dither.priors",
        ),
        (
            any(group.keys() - {"params", "prior", "name"} for group in groups),
            "a group has settings besides its prior",
        ),
        (torch.is_autocast_enabled("cpu"), "autocast is on"),
    ):
        if present:
            raise NotDense(cause)


def _check_weights(model: nn.Module, layers: list[Layer], loss: Loss) -> None:
    used = [tensor for layer in layers for tensor in layer[:2] if isinstance(tensor, Tensor)]
    if sorted(map(id, used)) != sorted(map(id, model.parameters())) or list(model.buffers()):
        raise NotDense("the model has tied or unused weights, or buffers")
    if (weights := sum(tensor.numel() for tensor in used)) > MOST_WEIGHTS:
        raise NotDense(f"the model has {weights:,} weights, above the limit of {MOST_WEIGHTS:,}")
    for tensor in used if loss.parameter is None else [*used, loss.parameter]:
        plain = type(tensor) is nn.Parameter and tensor.is_cpu and tensor.is_contiguous()
        if not (plain and tensor.dtype is torch.float32):
            raise NotDense("a weight is not a contiguous float32 parameter on the CPU")
    inputs = layers[0].weight.shape[-1]
    for layer in layers:
        outputs = len(layer.weight)
        fits = layer.weight.shape == (outputs, inputs) and (
            layer.bias is None or layer.bias.shape == (outputs,)
        )
        if not (fits and inputs and outputs):
            raise NotDense("the shapes of its layers do not fit together")
        inputs = outputs


def _targets(likelihood: Any, y: Tensor, outputs: tuple[int, int]) -> Tensor:
    """Checked by the likelihood's own rules, which the general path applies batch by batch."""
    rows, width = outputs
    if type(likelihood) is likelihoods._ExposedCounts:
        return y
    if type(likelihood) in (
        likelihoods.Heteroscedastic,
        likelihoods.HeteroscedasticT,
        likelihoods._LogisticMixture,
    ):
        width = likelihood.distribution(torch.empty(0, width)).batch_shape[1]
    return likelihood._targets(y, (rows, width))


def as_loop_reads(likelihood: Any, targets: Tensor) -> Tensor:
    if type(likelihood) is not likelihoods._LogisticMixture:
        return targets
    return torch.cat(Scale.of_targets(likelihood.scales).cells(targets.double()), 1).float()
