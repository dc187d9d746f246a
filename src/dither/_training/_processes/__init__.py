"""The processes that share the chains of one fit."""

from dither._training._processes._distributed_fit import describe_inputs, processes_for
from dither._training._processes._single_process import SingleProcess
