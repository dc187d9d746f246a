"""The agents that have a network."""

from dither.bandits._network._network_agent import NetworkAgent
from dither.bandits._network._settings import prior_from
