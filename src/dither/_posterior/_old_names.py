"""Names that other packages still use. It goes when they have switched."""

from typing import Any

from dither._posterior._distributions import WeightDistribution, chain_from_tree
from dither._posterior._file import parts_from_tree, parts_to_tree
from dither._posterior._parts import Parts

rebuild_component = chain_from_tree


def unwrapped(chain: WeightDistribution) -> tuple[Any, Any]:
    return chain.unmasked, chain.masks


def describe_component(chain: WeightDistribution) -> dict[str, Any]:
    return chain.to_tree()


def describe_posterior(network: Any, likelihood: Any, chains: Any, *, stacked: bool) -> dict[str, Any]:
    return parts_to_tree(Parts(network, likelihood, chains, {}), stacked=stacked)


def rebuild_posterior(*arguments: Any) -> tuple[Any, Any, Any]:
    return parts_from_tree(*arguments)[:3]
