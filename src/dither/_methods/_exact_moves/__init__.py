"""Exact moves between a sampler's steps, along directions in which a head mixes slowly."""

from dither._methods._exact_moves._bias_move import BiasMove
from dither._methods._exact_moves._rescaling import Rescaling
