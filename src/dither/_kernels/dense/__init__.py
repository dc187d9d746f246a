"""Whole training steps of a small dense network, compiled: batch, forward, backward and update."""

from dither._kernels.dense._loop import DenseLoop
