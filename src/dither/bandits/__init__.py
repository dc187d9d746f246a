"""Agents for contextual bandits, and a runner that measures their regret."""

from dither.bandits._file import rebuild_agent
from dither.bandits._greedy import EpsilonGreedyAgent, GreedyAgent
from dither.bandits._linear import LinearThompsonAgent
from dither.bandits._runner import Result, play
from dither.bandits._thompson import ThompsonAgent

__all__ = ["EpsilonGreedyAgent", "GreedyAgent", "LinearThompsonAgent", "Result", "ThompsonAgent", "play"]
