"""Vectors of float32 as values in Numba code. LLVM splits them to fit the machine's registers."""

import functools
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.extending import intrinsic, models, register_model

_FLOATS = types.CPointer(types.float32)
# The floats in a register. Eight independent sums of this width keep a processor's multipliers busy.
LANES = 16 if config.CPU_NAME is None and binding.get_host_cpu_features().get("avx512f") else 8


class _Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(name=f"float32x{lanes}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.FloatType(), vector.lanes))


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(
        first, second, ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), lanes)
    )


def _place(builder: Any, pointer: Any, index: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), kind.as_pointer())


@intrinsic
def floats(_context: Any, address: Any) -> Any:
    """The float32 values at an address."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(_FLOATS))

    return _FLOATS(types.int64), generate


def _makers(lanes: int) -> tuple[Any, Any]:
    vector, kind = _Vector(lanes), ir.VectorType(ir.FloatType(), lanes)

    @intrinsic
    def load(_context: Any, pointer: Any, index: Any) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            return builder.load(_place(builder, arguments[0], arguments[1], kind), align=4)

        return vector(_FLOATS, types.int64), generate

    @intrinsic
    def repeat(_context: Any, value: Any) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            first = builder.insert_element(ir.Constant(kind, ir.Undefined), arguments[0], ir.IntType(32)(0))
            return _shuffle(builder, first, first, [0] * lanes)

        return vector(types.float32), generate

    return load, repeat


load8, repeat8 = _makers(8)
load16, repeat16 = _makers(16)
load_register, repeat_register = _makers(LANES)
load_pair, repeat_pair = _makers(2 * LANES)


@intrinsic
def store(_context: Any, pointer: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _place(builder, arguments[0], arguments[1], arguments[2].type), align=4)
        return context.get_dummy_value()

    return types.void(_FLOATS, types.int64, vector), generate


def _arithmetic(operation: str) -> Any:
    @intrinsic
    def apply(_context: Any, first: Any, second: Any) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            return getattr(builder, operation)(*arguments, flags=["contract"])

        return first(first, first), generate

    return apply


add, times = _arithmetic("fadd"), _arithmetic("fmul")


@intrinsic
def totals(_context: Any, vectors: Any) -> Any:
    """The sum of each of eight registers, as one vector of eight."""
    # The first two rounds stay within groups of four lanes, where shuffles are cheap.
    neighbours = [
        [group + place + odd for group in range(0, LANES, 4) for place in (0, 2, LANES, LANES + 2)]
        for odd in (0, 1)
    ]

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        def folded(first: Any, second: Any, picks: list[list[int]]) -> Any:
            return builder.fadd(*(_shuffle(builder, first, second, lanes) for lanes in picks))

        parts = [builder.extract_value(arguments[0], index) for index in range(8)]
        while len(parts) > 2:
            parts = [folded(a, b, neighbours) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        groups = [[*range(at, at + 4), *range(LANES + at, LANES + at + 4)] for at in range(0, LANES, 4)]
        halves = [folded(parts[0], parts[1], groups[at : at + 2]) for at in range(0, len(groups), 2)]
        return functools.reduce(builder.fadd, halves)

    return _Vector(8)(vectors), generate


@intrinsic
def transposed(_context: Any, vectors: Any) -> Any:
    """Of eight vectors of eight."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        parts = [builder.extract_value(arguments[0], index) for index in range(8)]
        for span in 1, 2, 4:
            # Swaps the corners of each square of twice the span.
            lower = [lane - span + 8 if lane & span else lane for lane in range(8)]
            upper = [lane + 8 if lane & span else lane + span for lane in range(8)]
            parts = [
                _shuffle(builder, parts[at & ~span], parts[at | span], upper if at & span else lower)
                for at in range(8)
            ]
        return context.make_tuple(builder, signature.return_type, parts)

    return vectors(vectors), generate
