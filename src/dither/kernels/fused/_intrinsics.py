"""The few operations that Numba does not offer."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic


@intrinsic
def pointer_like(_context: Any, address: Any, like: Any) -> Any:
    """An address as a pointer of the same type as `like`."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(like))

    return like(types.int64, like), generate


def _bitcast(source: Any, target: Any) -> Any:
    @intrinsic
    def cast(_context: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(target))

        return target(source), generate

    return cast


bits_of = _bitcast(types.float32, types.int32)
float_of = _bitcast(types.int32, types.float32)


@intrinsic
def call_kernel(_context: Any, kernel: Any, row: Any, start: Any, count: Any, scratch: Any, sums: Any) -> Any:
    """Calls the block kernel at an address. `row`, `scratch` and `sums` are addresses too."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        word, pointer = ir.IntType(64), context.get_value_type(types.voidptr)
        kinds = [pointer, word, word, pointer, pointer]
        function = builder.inttoptr(arguments[0], ir.FunctionType(ir.VoidType(), kinds).as_pointer())
        values = [
            value if kind is word else builder.inttoptr(value, kind)
            for value, kind in zip(arguments[1:], kinds, strict=True)
        ]
        builder.call(function, values)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 6), generate


@intrinsic
def interleave_loops_above(_context: Any) -> Any:
    """Asks LLVM to work on four vectors at once in the calling function's earlier loops.

    A polynomial is one long chain of dependent operations, and LLVM does not interleave loops that
    large by itself. Doing so about doubles their speed. The hint changes no result.
    """

    def generate(context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        module, seen = builder.module, set()
        hint = module.add_metadata(["llvm.loop.interleave.count", ir.IntType(32)(4)])
        for block in builder.function.blocks:
            seen.add(block)
            jump = block.terminator
            if isinstance(jump, ir.Branch) and jump.operands[0] in seen:
                # LLVM tells loops apart by a node that refers to itself.
                loop = ir.MDValue(module, [], name=str(len(module.metadata)))
                loop.operands = (loop, hint)
                jump.set_metadata("llvm.loop", loop)
        return context.get_dummy_value()

    return types.void(), generate
