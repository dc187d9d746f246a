"""The few operations that Numba does not offer."""

import functools
from collections.abc import Iterable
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


@intrinsic
def integers(_context: Any, address: Any) -> Any:
    """The int64 values at an address."""
    pointer = types.CPointer(types.int64)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.int64), generate


@intrinsic
def keep_alive(_context: Any, array: Any) -> Any:
    """Numba frees an array after its last use, and cannot see the uses of its address."""

    def generate(context: Any, _builder: Any, _signature: Any, _arguments: Any) -> Any:
        return context.get_dummy_value()

    return types.void(array), generate


def _bitcast(source: Any, target: Any) -> Any:
    @intrinsic
    def cast(_context: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(target))

        return target(source), generate

    return cast


def polynomial(coefficients: Iterable[float]) -> Any:
    """A float32 function, by Horner's rule. The constant term comes first."""
    terms = [ir.Constant(ir.FloatType(), float(coefficient)) for coefficient in coefficients]

    @intrinsic
    def evaluate(_context: Any, x: Any) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            def multiply_add(a: Any, b: Any, c: Any) -> Any:
                return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])

            return functools.reduce(lambda value, term: multiply_add(value, arguments[0], term), terms[::-1])

        return types.float32(types.float32), generate

    return evaluate


bits_of = _bitcast(types.float32, types.int32)
float_of = _bitcast(types.int32, types.float32)


@intrinsic
def call_kernel(_context: Any, kernel: Any, row: Any, start: Any, count: Any, scratch: Any) -> Any:
    """Calls the block kernel at an address. `row` and `scratch` are addresses too."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        word, pointer = ir.IntType(64), context.get_value_type(types.voidptr)
        kinds = [pointer, word, word, pointer]
        function = builder.inttoptr(arguments[0], ir.FunctionType(ir.DoubleType(), kinds).as_pointer())
        values = [
            value if kind is word else builder.inttoptr(value, kind)
            for value, kind in zip(arguments[1:], kinds, strict=True)
        ]
        return builder.call(function, values)

    return types.float64(*[types.int64] * 5), generate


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


@intrinsic
def use_widest_vectors(_context: Any) -> Any:
    """For the calling function. On an Intel processor LLVM would use only half of an AVX-512 register."""

    def generate(context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        # llvmlite's own `add` knows only the attributes that have no value.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')
        return context.get_dummy_value()

    return types.void(), generate
