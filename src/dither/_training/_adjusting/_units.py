"""Finds the layers that meet the data in units far from 1, and measures those units.

The default priors, learning rates and initial weights all suit standardised data. Data that is near
enough to that is left as it is.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dither._model import MODEL, is_linear_layer, like_of
from dither._training._adjusting._sample import (
    Sample,
    centers_and_targets,
    columns,
    numeric_heads,
    numeric_targets,
)
from dither._training._problem import Problem
from dither._training._standardising import Standardiser
from dither._training._start import comparable_outputs, scatter, working_copy

FAR = 5.0  # times larger or smaller than 1, or spreads away from 0
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MOST_POSITIONS = 4096  # of a batch
_NEWTON_STEPS, _AGREEMENT = 5, 0.01
_JUST_ABOVE_ZERO = 1e-20  # where a ReLU has a slope


class _Layer(NamedTuple):
    name: str
    module: nn.Module
    pairs: list[list[Any]]
    shape: tuple[int, ...]  # of a vector of channels that broadcasts against its input and output
    has_free_bias: bool

    def columns(self, values: Tensor, channels: int) -> Tensor:
        return values.movedim(-len(self.shape), -1).reshape(-1, channels)

    def standardiser(self, shift: Tensor, scale: Tensor, *, at_input: bool) -> Standardiser:
        units = (part.detach().cpu().double().view(self.shape) for part in (shift, scale))
        return Standardiser(self.name, self.pairs, at_input, *units)


def find_standardisers(problem: Problem, sample: Sample, *, inputs: bool) -> list[Standardiser]:
    """In the order in which they are folded. Only tensors under the default prior get one."""
    if not problem.under_default_prior:
        return []
    floats = any(value.is_floating_point() for value in sample.batches[0][0].tensors().values())
    found = _exact(_at_inputs, problem, sample) if inputs and floats else []
    if numeric_heads(problem.likelihood) and _are_far(*_units_of_targets(problem.likelihood, sample)):
        found += _exact(_at_outputs, problem, sample)
    return found


def _exact(
    find: Callable[[Problem, Sample], list[Standardiser]], problem: Problem, sample: Sample
) -> list[Standardiser]:
    try:
        return [one for one in find(problem, sample) if _folds_exactly(one, problem, sample)]
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # The hooks that look inside can break a derivative or a vmap in `forward`.
        return []


def spread_of_targets(likelihood: Any, sample: Sample) -> float | list[float]:
    spread = _units_of_targets(likelihood, sample)[1]
    return torch.where(spread > 0, spread, 1.0).squeeze().tolist()


def _units_of_targets(likelihood: Any, sample: Sample) -> tuple[Tensor, Tensor]:
    y = columns([numeric_targets(likelihood, y) for _, y in sample.batches])
    return y.mean(0), y.std(0, correction=0)


def _are_far(center: Tensor, spread: Tensor) -> bool:
    """For a constant column only its size counts."""
    size = torch.where(spread > 0, spread, 1.0)
    return bool(((size > FAR) | (size < 1 / FAR) | (center.abs() > FAR * size)).any())


@torch.no_grad()
def _at_inputs(problem: Problem, sample: Sample) -> list[Standardiser]:
    """A column of a layer's input is data if it is the same under two sets of weights."""
    twins = [_with_other_weights(problem) for _ in range(2)]
    layers = [_layers(problem, twin) for twin in twins]
    seen: list[dict[str, Tensor]] = [{}, {}]
    for own, inputs in zip(layers, seen, strict=True):
        for layer in own:
            layer.module.register_forward_pre_hook(_input_reader(layer, inputs))
    is_data: dict[str, Tensor] = {}
    values: dict[str, list[Tensor]] = {}
    for x, _ in sample.batches:
        for twin, inputs in zip(twins, seen, strict=True):
            inputs.clear()
            comparable_outputs(twin, x)
        for name, first in seen[0].items():
            if name in seen[1] and seen[1][name].shape == first.shape:
                is_data[name] = (first == seen[1][name]).all(0) & is_data.get(name, True)
                values[name] = [*values.get(name, []), first] if first[:, is_data[name]].any() else []
    found = (
        _for_input(layer, torch.cat(values[layer.name]), is_data[layer.name])
        for layer in layers[0]
        if values.get(layer.name)
    )
    return [one for one in found if one]


def _input_reader(layer: _Layer, inputs: dict[str, Tensor]) -> Callable[..., None]:
    channels = layer.module.get_parameter(layer.pairs[0][0].rpartition(".")[2]).shape[1]

    def read(_module: nn.Module, arguments: tuple[Any, ...]) -> None:
        x = next(iter(arguments), None)
        if (
            type(x) is Tensor
            and x.layout == torch.strided
            and x.shape[-len(layer.shape) :][:1] == (channels,)
        ):
            columns = layer.columns(x, channels)
            if len(columns) > _MOST_POSITIONS:
                columns = columns[torch.linspace(0, len(columns) - 1, _MOST_POSITIONS).long()]
            inputs[layer.name] = columns.to("cpu", copy=True)

    return read


def _for_input(layer: _Layer, x: Tensor, is_data: Tensor) -> Standardiser | None:
    # Zero padding is added after the hook, so no change of the bias could make up for a shift.
    module, x = layer.module, x.double()
    pads = isinstance(module, _CONVOLUTIONS) and module.padding_mode == "zeros" and any(module.padding)
    shifts = layer.has_free_bias and not pads
    if not is_data.all():  # a saturated unit is the same under any weights too
        is_data = is_data & (x.abs() != x[0].abs()).any(0)
    # Over the rows that differ from the usual value, or a rare indicator or pixel would be blown up.
    offsets = x - x.median(0).values if shifts else x
    unusual = offsets.count_nonzero(0)
    spread, center = (offsets.square().sum(0) / unusual.clamp(min=1)).sqrt(), x.mean(0) * shifts
    if not (varies := is_data & (spread > 0)).any():
        return None
    # Such a column's few values may be small by chance, and a constant one has no units to go by.
    largest = spread[varies].max()
    telling = varies & ((2 * unusual > len(x)) | (spread > 1) | (spread == largest))
    if not _are_far(center[is_data], torch.where(telling, spread, 0.0)[is_data]):
        return None
    scale = torch.where(varies, spread, torch.where(is_data, largest, 1.0))
    return layer.standardiser(center * is_data, scale, at_input=True)


def _at_outputs(problem: Problem, sample: Sample) -> list[Standardiser]:
    """Puts a constant in place of each layer's output, and finds the one that fits the targets.

    Only the last layers then reach the outputs. Autograd tells which, and carries the targets back through
    whatever follows them: a reshaping, a skip connection, a softplus.
    """
    module = _with_other_weights(problem)
    layers = [layer for layer in _layers(problem, module) if not isinstance(layer.module, nn.RNNBase)]
    layers = layers or _whole_module_as_a_layer(problem, module)
    levels = {
        layer.name: torch.full((len(module.get_parameter(layer.pairs[0][0])),), _JUST_ABOVE_ZERO).double()
        for layer in layers
    }
    found = []
    for name in _wanted_outputs(problem, module, layers, levels, sample):
        layer, first = next(one for one in layers if one.name == name), levels[name]
        for _ in range(_NEWTON_STEPS):
            if (wanted := _wanted_outputs(problem, module, layers, levels, sample).get(name)) is None:
                break
            center = wanted.nanmean(0).nan_to_num(0.0) * layer.has_free_bias
            spread = (wanted - center).square().nanmean(0).nan_to_num(0.0).sqrt()
            # Rounding gives a constant target a spread.
            spread = torch.where(spread > 1e-6 * center.abs(), spread, 0.0)
            scale = torch.where(spread > 0, spread, 1.0)
            settled = ((center - levels[name]).abs() <= _AGREEMENT * scale).all()
            levels[name] = torch.where(center == 0, first, center)
            if settled:
                found += [layer.standardiser(center, scale, at_input=False)] * _are_far(center, spread)
                break
        else:
            levels[name] = first
    return found


def _wanted_outputs(
    problem: Problem, module: nn.Module, layers: list[_Layer], levels: dict[str, Tensor], sample: Sample
) -> dict[str, Tensor]:
    """What each last layer should give to meet the targets, to first order. NaN where it has no effect."""
    wanted: dict[str, list[Tensor]] = {}
    with _held_constant(layers, levels) as calls:
        for outputs, y in sample.outputs(module):
            centers, targets = centers_and_targets(problem.likelihood, outputs, y)
            if not centers.requires_grad:
                return {}
            slopes, pulls = (
                torch.autograd.grad(centers, [out for _, out in calls], one, True, allow_unused=True)
                for one in (torch.ones_like(centers), (targets - centers).detach())
            )
            for (layer, output), slope, pull in zip(calls, slopes, pulls, strict=True):
                if slope is not None and slope.any():
                    own = torch.where(slope != 0, output.detach() + pull / slope, torch.nan).cpu().double()
                    wanted.setdefault(layer.name, []).append(layer.columns(own, len(levels[layer.name])))
            calls.clear()
    return {name: torch.cat(parts) for name, parts in wanted.items()}


@contextlib.contextmanager
def _held_constant(layers: list[_Layer], levels: dict[str, Tensor]) -> Iterator[list[tuple[_Layer, Tensor]]]:
    """Yields the list in which each call's output is noted, as a leaf of the graph."""
    calls: list[tuple[_Layer, Tensor]] = []

    def hold(module: nn.Module, _arguments: Any, output: Tensor) -> Tensor:
        layer = next(one for one in layers if one.module is module)
        level = levels[layer.name].to(output).view(layer.shape)
        calls.append((layer, level.expand_as(output).clone().requires_grad_()))
        return calls[-1][1].clone()  # which the model may write to

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.module.register_forward_hook(hold, prepend=True))
        yield calls


def _layers(problem: Problem, module: nn.Module) -> list[_Layer]:
    found = []
    for name, part in module.named_modules():
        prefix = f"{name}." if name else ""
        if isinstance(part, nn.RNNBase):
            ends = ("_ih_l0", "_ih_l0_reverse")[: 1 + part.bidirectional]
        elif is_linear_layer(part) or (isinstance(part, _CONVOLUTIONS) and part.groups == 1):
            ends = ("",)
        else:
            continue
        pairs = [
            [
                f"{prefix}weight{end}",
                None if getattr(part, f"bias{end}", None) is None else f"{prefix}bias{end}",
            ]
            for end in ends
        ]
        found += _if_eligible(problem, name, part, pairs, (-1, *[1] * len(getattr(part, "kernel_size", ()))))
    return found


def _whole_module_as_a_layer(problem: Problem, module: nn.Module) -> list[_Layer]:
    """For one that applies its weights by function calls. The last matrix and vector are only a guess."""
    named = list(module.named_parameters())
    if len(named) < 2 or named[-2][1].ndim != 2 or named[-1][1].shape != named[-2][1].shape[:1]:
        return []
    return _if_eligible(problem, "", module, [[named[-2][0], named[-1][0]]], (-1,))


def _if_eligible(
    problem: Problem, name: str, module: nn.Module, pairs: list[list[Any]], shape: tuple[int, ...]
) -> list[_Layer]:
    """Folding mixes a weight with its bias, so both must be of one kind: random, or points."""
    names = {one for pair in pairs for one in pair if one}
    kinds = {bool(group.get("point")) for group in problem.groups if names & set(group["params"])}
    if len(kinds) != 1 or not names <= set(problem.under_default_prior):
        return []
    masks = [problem.kept[MODEL + bias].mask for _, bias in pairs if f"{MODEL}{bias}" in problem.kept]
    return [_Layer(name, module, pairs, shape, bool(pairs[0][1]) and all(mask.all() for mask in masks))]


@torch.no_grad()
def _folds_exactly(standardiser: Standardiser, problem: Problem, sample: Sample) -> bool:
    """It does not where the model also uses the weight without calling its layer, as tied ones may."""
    module, x = _with_other_weights(problem), sample.batches[0][0]
    plain = working_copy(module, standardiser.fold({n: module.get_parameter(n) for n in problem.trained}))
    standardiser.attach(module)
    hooked = comparable_outputs(module, x)
    rounding = 64 * torch.finfo(like_of(module).dtype).eps * hooked.abs().max()
    return bool(
        (comparable_outputs(plain, x) - hooked).abs().max()
        <= _AGREEMENT * hooked.std(correction=0) + rounding
    )


def _with_other_weights(problem: Problem) -> nn.Module:
    module = working_copy(problem.model, trained := problem.trained).eval().requires_grad_(False)
    scatter([module.get_parameter(name) for name in trained], 1.0)
    for name, part in module.named_modules():
        if isinstance(part, nn.TransformerEncoder):
            part.use_nested_tensor = False  # whose layers' inputs would have no shape
        # As in training, since a fresh layer's running statistics normalise nothing.
        if getattr(part, "track_running_stats", False) and name not in problem.eval_layers:
            part.train()
    return module
