"""Tracing with `torch.export`: quietly, with variable axes, and with one error for whatever fails."""

import contextlib
import io
import logging
import re
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, distributions, nn
from torch.export import Dim, ExportedProgram

from dither._posterior._export._example import Example
from dither.errors import InputError


@contextlib.contextmanager
def tracing(example: Example) -> Iterator[None]:
    try:
        with as_traced(), _unvalidated_distributions(), _recurrence_of_any_length(example):
            yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        if type(error) is InputError:
            raise
        cause = _cause(error, example.names)
        raise InputError(
            f"torch could not turn the model and its likelihood into a graph: {cause}\n"
            "They must not branch on the values in a tensor, leave torch for NumPy, or fix the length of an "
            "axis that varies, such as the batch's. len(x) fixes it, and x.shape[0] does not."
        ) from error


@contextlib.contextmanager
def as_traced() -> Iterator[None]:
    """A caller's autocast would be traced into the graph."""
    with _quiet(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


def trace(module: nn.Module, tensors: Sequence[Tensor], axes: Sequence[Sequence[int]]) -> ExportedProgram:
    """`module` takes one list of tensors."""
    shapes = [dict.fromkeys(some, Dim.DYNAMIC) for some in axes]
    program = torch.export.export(module, (list(tensors),), dynamic_shapes=(shapes,), strict=False)
    # A squeeze would also drop the batch's axis whenever it has one row.
    squeeze = torch.ops.aten.squeeze
    for node in program.graph.nodes:
        if node.target in (squeeze.default, squeeze.dim, squeeze.dims) and node.args[0].meta["val"].ndim:
            lengths = node.args[0].meta["val"].shape
            asked = node.args[1] if len(node.args) > 1 else range(len(lengths))
            asked = [at % len(lengths) for at in ([asked] if isinstance(asked, int) else asked)]
            ones = [at for at in asked if isinstance(lengths[at], int) and lengths[at] == 1]
            # The ONNX exporter fails on a squeeze of no axes.
            node.target = squeeze.dims if ones else torch.ops.aten.alias.default
            node.args = (node.args[0], ones) if ones else node.args[:1]
    program.graph_module.recompile()
    return program


def _cause(error: BaseException, inputs: Sequence[str]) -> str:
    """The start of the first error, which torch wraps in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    if fixed := re.search(r"L\['tensors'\]\[(\d+)\]\.size\(\)\[(\d+)\] as dynamic.*?\((\d+)\)", str(error)):
        return f"axis {fixed[2]} of {inputs[int(fixed[1])]} works only with a length of {fixed[3]}."
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines[:2])[:500]}"


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of their own deprecations, log what they skip, and print graphs that fail."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


@contextlib.contextmanager
def _unvalidated_distributions() -> Iterator[None]:
    """A distribution's checks of its arguments branch on their values."""
    before = distributions.Distribution._validate_args
    distributions.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        distributions.Distribution.set_default_validate_args(before)


@contextlib.contextmanager
def _recurrence_of_any_length(example: Example) -> Iterator[None]:
    """By default torch works out the shapes of an LSTM or a GRU step by step, which fixes their number."""
    if not any(axis for axes in example.axes for axis in axes):
        yield
        return
    from torch.export import _patches

    with _patches.register_lstm_while_loop_decomposition(), _patches.register_gru_while_loop_decomposition():
        yield
