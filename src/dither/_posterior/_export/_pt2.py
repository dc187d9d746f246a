"""The `torch.export` program: the shared part, a `map` over the draws, and the summary."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from dither._model import Arguments, Values
from dither._posterior._export._example import Example
from dither._posterior._export._summaries import Summary


def write(
    file: BinaryIO, traced: ExportedProgram, stacks: Values, summary: Summary, example: Example
) -> None:
    # Without operations in place, a node's arguments are all that it depends on.
    traced = traced.run_decompositions({})
    shapes: Any = ShapesCollection()
    for tensor, axes in zip(example.tensors, example.axes, strict=True):
        shapes[tensor] = dict.fromkeys(axes, Dim.DYNAMIC)
    given = example.holding(example.tensors)
    predictor = _Predictor(traced, stacks, summary)
    predictor.forward = _taking(given, predictor.predict)
    program = torch.export.export(
        predictor, given.positional, given.named, dynamic_shapes=shapes, strict=False
    )
    # The file would otherwise carry the user's rows, and the paths and lines of the code.
    blank = example.holding(
        torch.zeros_like(tensor[:2] if has_rows else tensor)
        for tensor, has_rows in zip(example.tensors, example.has_rows, strict=True)
    )
    program.example_inputs = blank.positional, blank.named
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)
    torch.export.save(program, file)


class _Predictor(nn.Module):
    def __init__(self, traced: ExportedProgram, stacks: Values, summary: Summary) -> None:
        super().__init__()
        self.summary = summary
        signature, state = traced.graph_signature, traced.state_dict | traced.constants
        nodes = {node.name: node for node in traced.graph.nodes}
        stored = {nodes[spec.arg.name]: spec.target for spec in signature.input_specs if spec.target}
        stored = {node: name for node, name in stored.items() if node.users}
        for node, name in stored.items():
            self.register_buffer(node.name, (stacks[name] if name in stacks else state[name]).detach())
        drawn = [node for node, name in stored.items() if name in stacks]
        fixed = [node for node, name in stored.items() if name not in stacks]
        self._drawn, self._fixed = [node.name for node in drawn], [node.name for node in fixed]

        steps = [node for node in traced.graph.nodes if node.op == "call_function"]
        varying = dict.fromkeys(drawn)
        for node in steps:
            if any(source in varying for source in node.all_input_nodes):
                varying[node] = None
        body = [node for node in steps if node in varying]
        terms = [nodes[name] for name in signature.user_outputs]
        repeated = [node for node in terms if node in varying]
        needed = [*(node for node in terms if node not in varying), *_sources(body)]
        handed = list(dict.fromkeys(node for node in needed if node not in varying and node.op != "get_attr"))
        used = [node for node in handed if any(user in varying for user in node.users)]

        inputs = [nodes[name] for name in signature.user_inputs]
        shared = [node for node in steps if node not in varying]
        self._shared = _part(traced, [*fixed, *inputs], shared, handed)
        self._body = _part(traced, [*drawn, *used], body, repeated)
        self._handed, self._used, self._repeated, self._terms = (
            [node.name for node in part] for part in (handed, used, repeated, terms)
        )

    def predict(self, arguments: Arguments) -> dict[str, Tensor]:
        inputs = arguments.tensors().values()
        shared = dict(
            zip(self._handed, self._shared(*map(self.get_buffer, self._fixed), *inputs), strict=True)
        )
        looped = {}
        if self._repeated:
            stacks, used = (
                [self.get_buffer(name) for name in self._drawn],
                [shared[name] for name in self._used],
            )
            looped = dict(
                zip(self._repeated, torch.ops.higher_order.map_impl(self._body, stacks, used), strict=True)
            )
        count = self.summary.count
        return self.summary(
            [
                looped[name] if name in looped else shared[name].expand(count, *shared[name].shape)
                for name in self._terms
            ]
        )


def _taking(example: Arguments, predict: Callable[[Arguments], Any]) -> Callable[..., Any]:
    """A `forward` that names its parameters, since torch cannot match variable axes to **keywords."""

    def forward(*positional: Any, **named: Any) -> Any:
        return predict(Arguments(positional, named))

    count = len(example.positional)
    names = list(example.named) or (["x"] if count == 1 else [f"x{index}" for index in range(count)])
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    vars(forward)["__signature__"] = inspect.Signature(parameters)
    return forward


def _sources(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    return [source for node in nodes for source in node.all_input_nodes]


def _part(
    traced: ExportedProgram, inputs: Sequence[fx.Node], steps: Sequence[fx.Node], outputs: Sequence[fx.Node]
) -> Callable[..., Any]:
    """Some of a graph's steps, as a function of their own."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in steps:
        # The branches of a torch.cond, say.
        copies |= {
            source: graph.node_copy(source) for source in node.all_input_nodes if source.op == "get_attr"
        }
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    module = fx.GraphModule(traced.graph_module, graph)
    return lambda *values: module.forward(*values)
