"""Vectors of float32 as values in Numba code. LLVM splits them to fit the machine's registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

_FLOATS = types.CPointer(types.float32)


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
    """The sum of each of eight vectors of eight, as one vector."""
    # The first two rounds stay within halves of a register, where shuffles are cheap.
    neighbours = [0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15]
    halves = [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        parts = [builder.extract_value(arguments[0], index) for index in range(8)]
        for picks in (neighbours, neighbours, halves):
            parts = [
                builder.fadd(*(_shuffle(builder, first, second, lanes) for lanes in picks))
                for first, second in zip(parts[::2], parts[1::2], strict=True)
            ]
        return parts[0]

    return vectors.dtype(vectors), generate
