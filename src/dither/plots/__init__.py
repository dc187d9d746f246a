"""Plots of posteriors, predictions and agents.

Each function draws on the Matplotlib axes `ax`, or on a new figure, and returns the axes. To compare
several things, give a dict of them by name, or draw on the same axes again. Bad input draws nothing.
"""

from dither.plots._curves import pruning, regret
from dither.plots._predictions import regression_band, reliability, risk_coverage
from dither.plots._weights import signal_to_noise, weights

__all__ = [
    "pruning",
    "regression_band",
    "regret",
    "reliability",
    "risk_coverage",
    "signal_to_noise",
    "weights",
]
