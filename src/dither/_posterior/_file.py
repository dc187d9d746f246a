"""A posterior as a tree for the archive, and back. docs/files.md describes the tree."""

import copy
import math
from typing import Any

import torch
from torch import nn

from dither import likelihoods
from dither._model import (
    LIKELIHOOD,
    MODEL,
    Network,
    copy_sharing_parameters,
    persistent_buffers,
    prefixed,
    shape_noise_levels,
    unshaped_noise_levels,
)
from dither._posterior._distributions import (
    Draws,
    Family,
    Mask,
    MeanField,
    Pruned,
    WeightDistribution,
    unwrapped,
)
from dither._traits import Traits
from dither.errors import FileError

# Version 0.1.0 recorded only the name of a method.
_RELEASED_METHODS = {
    one.name: one
    for one in (
        Traits("map", "MAP", "point"),
        Traits("bbb", "Bayes by Backprop", "density"),
        Traits("sgld", "SGLD", "draws", faster="sghmc"),
        Traits("sghmc", "SGHMC", "draws"),
        Traits("hmc", "HMC", "draws", needs_loss=True),
    )
}


def describe_posterior(
    network: Network, likelihood: Any, components: list[WeightDistribution], *, stacked: bool = False
) -> dict[str, Any]:
    """`stacked` suits a small network: it copies the draws, but needs one tensor for each parameter."""
    return {
        "shapes": parameter_shapes(network.module),
        "trained": network.trained,
        "frozen_fingerprint": network.fingerprint,
        "likelihood": describe_likelihood(likelihood),
        "found_dim": getattr(likelihood, "_found_dim", None),
        "chains": [describe_component(component, stacked=stacked) for component in components],
    }


def rebuild_posterior(
    tree: dict[str, Any], path: Any, model: nn.Module, likelihood: Any, family: Any
) -> tuple[Network, Any, list[WeightDistribution]]:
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
    components = [rebuild_component(chain, path, family) for chain in tree["chains"]]
    for component in components:
        _check_weights(path, component, {name: tree["shapes"][name] for name in network.trained})
    likelihood = _rebuild_likelihood(tree, path, likelihood)
    if isinstance(likelihood, likelihoods._OverAxis):
        likelihood._found_dim = tree.get("found_dim", -1)
    return network, likelihood, components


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


def _check_weights(path: Any, component: WeightDistribution, trained: dict[str, list[int]]) -> None:
    """Nothing later would: a draw replaces a parameter's data, whatever its shape."""
    inner, kept = unwrapped(component)
    for name, one in kept.items():
        if list(one.mask.shape) != trained.get(name):
            raise FileError(
                f"{path} is inconsistent: its pruning mask for {some_names([name])} has shape "
                f"{tuple(one.mask.shape)}, and fits no trained parameter of that name."
            )
    for varying in inner.draws if isinstance(inner, Draws) else (inner.mean, inner.rho):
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


def some_names(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(repr(name.removeprefix(MODEL)) for name in names[:3]) + more


def describe_component(component: WeightDistribution, *, stacked: bool = False) -> dict[str, Any]:
    if isinstance(component, Pruned):
        return {
            "kind": "pruned",
            "kept": {
                name: {"shape": list(kept.mask.shape), "bits": kept.bits()}
                for name, kept in component.kept.items()
            },
            "inner": describe_component(component.inner, stacked=stacked),
        }
    if isinstance(component, Draws) and stacked:
        return {
            "kind": "stacked_draws",
            "fixed": component.fixed,
            "draws": {
                name: torch.stack([draw[name] for draw in component.draws]) for name in component.draws[0]
            },
            "weights": component.weights,
        }
    if isinstance(component, Draws):
        return {
            "kind": "draws",
            "fixed": component.fixed,
            "draws": component.draws,
            "weights": component.weights,
        }
    return {
        "kind": "mean_field",
        "fixed": component.fixed,
        "mean": component.mean,
        "rho": component.rho,
        "family": component.family.describe(),
    } | ({"statistics": component.statistics} if component.statistics else {})


def rebuild_component(chain: dict[str, Any], path: Any, family: Any) -> WeightDistribution:
    if chain["kind"] != "pruned":
        return _rebuild_unpruned(chain, path, family)
    kept = {name: _rebuild_mask(name, one, path) for name, one in chain["kept"].items()}
    return Pruned(_rebuild_unpruned(chain["inner"], path, family), kept)


def _rebuild_mask(name: str, mask: dict[str, Any], path: Any) -> Mask:
    bits, weights = mask["bits"], math.prod(mask["shape"])
    # Unpacking would fill a short mask up with zeros.
    if bits.dtype != torch.uint8 or bits.shape != (math.ceil(weights / 8),) or min([0, *mask["shape"]]) < 0:
        raise FileError(
            f"{path} is inconsistent: its pruning mask for {some_names([name])} lacks one bit for each "
            f"weight of shape {tuple(mask['shape'])}."
        )
    return Mask.from_bits(bits, mask["shape"])


def _rebuild_unpruned(chain: dict[str, Any], path: Any, family: Any) -> Draws | MeanField:
    if chain["kind"] == "draws":
        return Draws(chain["fixed"], chain["draws"], chain["weights"])
    if chain["kind"] == "stacked_draws":
        draws = [
            {name: values[index].clone() for name, values in chain["draws"].items()}
            for index in range(len(chain["weights"]))
        ]
        return Draws(chain["fixed"], draws, chain["weights"])
    if chain["family"] is None and family is None:
        raise FileError(f"{path} uses a family of your own, which a file cannot hold. Pass it as family=.")
    shape = Family(family) if chain["family"] is None else Family.from_description(chain["family"])
    return MeanField(chain["fixed"], chain["mean"], chain["rho"], shape, chain.get("statistics", []))


def describe_likelihood(likelihood: Any) -> dict[str, Any] | None:
    if likelihood is None:
        return None
    for name, kind in likelihoods._BUILT_IN.items():
        if type(likelihood) is kind:
            return {"name": name, "arguments": likelihood._arguments()}
    return {"own_class": type(likelihood).__name__}


def _rebuild_likelihood(tree: dict[str, Any], path: Any, given: Any) -> Any:
    saved = tree["likelihood"]
    if given is None and saved is None:
        return None
    if given is None and "own_class" in saved:
        raise FileError(
            f"{path} uses your own likelihood, {saved['own_class']}, and a file holds no code. Pass one to "
            "load() as likelihood=."
        )
    # A name alone would replace the saved arguments, such as df, with the defaults.
    if given is None or (isinstance(given, str) and saved and given == saved.get("name")):
        return likelihoods._BUILT_IN[saved["name"]](**saved["arguments"])

    likelihood = copy.deepcopy(likelihoods._resolve(given))
    chain = tree["chains"][0].get("inner", tree["chains"][0])
    learned = {
        name for name in (*chain["fixed"], *chain.get("draws", [{}])[0]) if name.startswith(LIKELIHOOD)
    }
    parts = likelihood if isinstance(likelihood, nn.Module) else nn.Module()
    has = prefixed(LIKELIHOOD, [*parts.named_parameters(), *persistent_buffers(parts)])
    if not {name for name, value in has.items() if value.requires_grad} <= learned <= set(has):
        raise FileError(
            f"The likelihood given has the parameters {sorted(has)}, but {path} holds {sorted(learned)}."
        )
    return likelihood


def traits_of(record: dict[str, Any]) -> Traits:
    return (
        Traits(**record["traits"]) if "traits" in record else _RELEASED_METHODS[record["settings"]["method"]]
    )
