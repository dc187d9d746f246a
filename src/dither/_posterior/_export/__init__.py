"""A posterior as one graph that runs without dither."""

from dither._posterior._export._export import export
