"""Distributions over weights. A posterior has one for each chain."""

from dither._posterior._distributions._components import (
    Draws,
    MeanField,
    Pruned,
    WeightDistribution,
    unwrapped,
    with_fixed,
    wrapped,
)
from dither._posterior._distributions._families import Family
from dither._posterior._distributions._mask import Mask, spread_all, take_all
