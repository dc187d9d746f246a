"""A posterior as a tree for the archive, and back. docs/files.md describes the tree."""

import copy
import functools
from typing import Any

from torch import nn

from dither import likelihoods
from dither._model import (
    LIKELIHOOD,
    MODEL,
    Network,
    copy_sharing_parameters,
    materialised,
    persistent_buffers,
    prefixed,
    shape_noise_levels,
    some_names,
    unshaped_noise_levels,
)
from dither._posterior._distributions import WeightDistribution, chain_from_tree
from dither._posterior._parts import Parts
from dither.errors import FileError


def parts_to_tree(parts: Parts, *, stacked: bool = False) -> dict[str, Any]:
    dims = [getattr(one, "_found_dim", None) for one in _each(parts.likelihood)]
    return {
        "shapes": parameter_shapes(parts.network.module),
        "trained": parts.network.trained,
        "frozen_fingerprint": parts.network.fingerprint,
        "likelihood": describe_likelihood(parts.likelihood),
        "found_dim": dims if dims[1:] else dims[0],
        "chains": [chain.to_tree(stacked=stacked) for chain in parts.chains],
        "record": parts.record,
    }


def parts_from_tree(
    tree: dict[str, Any], path: Any, model: nn.Module, likelihood: Any = None, family: Any = None
) -> Parts:
    model = materialised(model, functools.partial(_give_shapes, tree["shapes"]))
    if unshaped_noise_levels(model):
        shape_noise_levels(model := copy_sharing_parameters(model), tree["shapes"])
    check_architecture(path, tree["shapes"], parameter_shapes(model))
    network = Network(model, tree["trained"])
    if network.fingerprint != tree["frozen_fingerprint"]:
        raise FileError(
            f"{path} was trained with other frozen weights than this model has (its fingerprint differs). "
            f"The file does not hold them: load them into the model first, in the same dtype. They are "
            f"{some_names(list(network.frozen))}."
        )
    chains = [chain_from_tree(chain, path, family) for chain in tree["chains"]]
    for chain in chains:
        _check_weights(path, chain, {name: tree["shapes"][name] for name in network.trained})
    likelihood = _rebuild_likelihood(tree["likelihood"], chains, path, likelihood)
    dims = tree.get("found_dim", -1)
    for own, dim in zip(_each(likelihood), dims if isinstance(dims, list) else [dims], strict=False):
        if isinstance(own, likelihoods._OverAxis):
            own._found_dim = dim
    return Parts(network, likelihood, chains, tree["record"])


def _give_shapes(shapes: dict[str, list[int]], model: nn.Module) -> None:
    for name, tensor in prefixed(MODEL, [*model.named_parameters(), *model.named_buffers()]).items():
        if nn.parameter.is_lazy(tensor) and name in shapes:
            tensor.materialize(tuple(shapes[name]))
            tensor.zero_()


def parameter_shapes(model: nn.Module) -> dict[str, list[int]]:
    tensors = prefixed(MODEL, [*model.named_parameters(), *persistent_buffers(model)])
    return {name: list(value.shape) for name, value in tensors.items()}


def check_architecture(path: Any, saved: dict[str, list[int]], given: dict[str, list[int]]) -> None:
    problems = [
        f"{some_names([name])} has shape {tuple(shape)} in the file and {tuple(given[name])} in the model"
        for name, shape in saved.items()
        if given.get(name, shape) != shape
    ][:3]
    if missing := [name for name in saved if name not in given]:
        problems.append(f"the model lacks {some_names(missing)}")
    if extra := [name for name in given if name not in saved]:
        problems.append(f"the file lacks {some_names(extra)}")
    if problems:
        raise FileError(f"{path} was saved for another architecture: {'; '.join(problems)}.")


def _check_weights(path: Any, chain: WeightDistribution, trained: dict[str, list[int]]) -> None:
    """Nothing later would: a draw replaces a parameter's data, whatever its shape."""
    inner, kept = chain.unmasked, chain.masks
    for name, one in kept.items():
        if list(one.mask.shape) != trained.get(name):
            raise FileError(
                f"{path} is inconsistent: its pruning mask for {some_names([name])} has shape "
                f"{tuple(one.mask.shape)}, and fits no trained parameter of that name."
            )
    for varying in inner.tensor_sets():
        values = inner.fixed | varying
        for name, shape in trained.items():
            if name not in values:
                raise FileError(f"{path} is inconsistent: it lacks the values of {some_names([name])}.")
            if list(values[name].shape) != ([len(kept[name].index)] if name in kept else shape):
                wanted = (
                    f"its pruning mask keeps {len(kept[name].index)} weights"
                    if name in kept
                    else f"the parameter has shape {tuple(shape)} and no pruning mask"
                )
                raise FileError(
                    f"{path} is inconsistent: the values of {some_names([name])} have shape "
                    f"{tuple(values[name].shape)}, but {wanted}."
                )


def describe_likelihood(likelihood: Any) -> dict[str, Any] | None:
    if likelihood is None:
        return None
    if isinstance(likelihood, likelihoods._Heads):
        return {"heads": list(map(describe_likelihood, likelihood.heads))}
    output = {"output": likelihood._output} if hasattr(likelihood, "_output") else {}
    for name, kind in likelihoods._BUILT_IN.items():
        if type(likelihood) is kind:
            return {"name": name, "arguments": likelihood._arguments(), **output}
    return {"own_class": type(likelihood).__name__}


def _described(saved: dict[str, Any], path: Any) -> Any:
    if "heads" in saved:
        return likelihoods._Heads([_described(head, path) for head in saved["heads"]])
    if "own_class" in saved:
        raise FileError(
            f"{path} uses your own likelihood, {saved['own_class']}, and a file holds no code. Pass one to "
            "load() as likelihood=."
        )
    likelihood = likelihoods._BUILT_IN[saved["name"]](**saved["arguments"])
    return likelihoods._resolve({saved["output"]: likelihood}) if "output" in saved else likelihood


def _each(likelihood: Any) -> list[Any]:
    return list(likelihood.heads) if isinstance(likelihood, likelihoods._Heads) else [likelihood]


def _rebuild_likelihood(saved: Any, chains: list[WeightDistribution], path: Any, given: Any) -> Any:
    if given is None and saved is None:
        return None
    # A name alone would replace the saved arguments, such as df, with the defaults.
    if given is None or (isinstance(given, str) and saved and given == saved.get("name")):
        return _described(saved, path)

    likelihood = copy.deepcopy(likelihoods._resolve(given))
    learned = {name for name in chains[0].fixed | chains[0].varying if name.startswith(LIKELIHOOD)}
    parts = likelihood if isinstance(likelihood, nn.Module) else nn.Module()
    has = prefixed(LIKELIHOOD, [*parts.named_parameters(), *persistent_buffers(parts)])
    if not {name for name, value in has.items() if value.requires_grad} <= learned <= set(has):
        raise FileError(
            f"The likelihood given has the parameters {sorted(has)}, but {path} holds {sorted(learned)}."
        )
    return likelihood
