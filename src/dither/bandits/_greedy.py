"""Baselines that act on one estimate of the rewards."""

from typing import Any

from dither import _checks
from dither.bandits._network import NetworkAgent
from dither.errors import InputError


class GreedyAgent(NetworkAgent):
    """Takes the action that a MAP network rates best.

    The keywords are those of `ThompsonAgent`, without `method` and `draws`.
    """

    _name = "greedy"

    def __init__(self, num_features: int, num_actions: int, **keywords: Any) -> None:
        for name in keywords.keys() & {"method", "draws"}:
            raise InputError(f"{type(self).__name__} acts on one estimate, so it takes no {name}=.")
        super().__init__(num_features, num_actions, method="map", **keywords)

    def _arguments(self) -> dict[str, Any]:
        return {
            name: value for name, value in super()._arguments().items() if name not in ("method", "draws")
        }


class EpsilonGreedyAgent(GreedyAgent):
    """A `GreedyAgent` that chooses at random, among the available actions, with probability `epsilon`."""

    _name = "epsilon_greedy"

    def __init__(
        self, num_features: int, num_actions: int, *, epsilon: float = 0.01, **keywords: Any
    ) -> None:
        self._epsilon = _checks.number("epsilon", epsilon, at_least=0, at_most=1)
        super().__init__(num_features, num_actions, **keywords)

    def _acts_at_random(self) -> bool:
        return super()._acts_at_random() or self._rng.random() < self._epsilon

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"epsilon": self._epsilon}
