"""Lets an inner loop be written on the processor's vectors, which Numba has no type for.

A function under `@inner_loop` runs once, while its caller compiles, and each of its operations
emits an instruction. So its Python loops are unrolled, and its lists are registers.
"""

from __future__ import annotations

import contextlib
import inspect
import platform
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numba
from llvmlite import ir
from numba.core import cgutils, codegen, types
from numba.extending import intrinsic

# A number or a vector in the program that is being emitted.
Value: TypeAlias = Any

_FEATURES = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = codegen.get_host_cpu_features()
VECTOR_BYTES = 64 if "+avx512f" in _FEATURES else 32
READS_FLOAT16 = "+f16c" in _FEATURES or platform.machine() in ("arm64", "aarch64")

BYTE, HALF_WORD, WORD, ADDRESS = map(ir.IntType, (8, 16, 32, 64))


class Emitter:
    """Operations on vectors of float32 or float64. Memory is reached by integer addresses."""

    def __init__(self, builder: ir.IRBuilder, element: ir.Type) -> None:
        self.builder, self.element = builder, element
        self.itemsize = 4 if element == ir.FloatType() else 8
        self.lanes = VECTOR_BYTES // self.itemsize
        self.vector = ir.VectorType(element, self.lanes)
        self.zero = ir.Constant(self.vector, None)
        self.add, self.subtract, self.multiply = builder.fadd, builder.fsub, builder.fmul

    def at(self, address: Value, index: Value, stride: Value = 1) -> Value:
        """`address + index * stride`."""
        index, stride = (ADDRESS(x) if isinstance(x, int) else x for x in (index, stride))
        return self.builder.add(address, self.builder.mul(index, stride))

    def pointer(self, address: Value, kind: ir.Type = BYTE) -> Value:
        return self.builder.inttoptr(address, kind.as_pointer())

    def load(self, address: Value, kind: ir.Type | None = None) -> Value:
        return self.builder.load(self.pointer(address, kind or self.vector), align=1)

    def store(self, address: Value, value: Value) -> None:
        self.builder.store(value, self.pointer(address, value.type), align=1)

    def prefetch(self, address: Value) -> None:
        """Asks for memory that will soon be read. Any address is safe."""
        arguments = [self.pointer(address), WORD(0), WORD(2), WORD(1)]
        self._call("llvm.prefetch.p0", ir.VoidType(), arguments)

    def repeated(self, number: Value) -> Value:
        """A float64 in every lane."""
        own = self.builder.fptrunc(number, self.element)
        first = self.builder.insert_element(self.zero, own, WORD(0))
        lanes = ir.Constant(ir.VectorType(WORD, self.lanes), None)
        return self.builder.shuffle_vector(first, first, lanes)

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        name = f"llvm.fmuladd.v{self.lanes}f{8 * self.itemsize}"
        return self._call(name, self.vector, [a, b, c])

    def minimum(self, a: Value, b: Value) -> Value:
        """One instruction, which may lose a NaN."""
        return self.builder.select(self.builder.fcmp_ordered("<", a, b), a, b)

    def maximum(self, a: Value, b: Value) -> Value:
        return self.builder.select(self.builder.fcmp_ordered(">", a, b), a, b)

    def across(self, combine: Callable[[Value, Value], Value], vector: Value) -> Value:
        """The lanes combined into one float64."""
        while half := vector.type.count // 2:
            halves = (ir.VectorType(WORD, half)([*range(i, i + half)]) for i in (0, half))
            vector = combine(*(self.builder.shuffle_vector(vector, vector, x) for x in halves))
        return self.builder.fpext(self.builder.extract_element(vector, WORD(0)), ir.DoubleType())

    def variable(self) -> Variable:
        """A vector that a loop carries. It starts at zero."""
        return Variable(self.builder, self.zero)

    @contextlib.contextmanager
    def loop(self, stop: Value, step: int = VECTOR_BYTES) -> Iterator[Value]:
        """A loop of the program, over `range(0, stop, step)`."""
        stop = ADDRESS(stop) if isinstance(stop, int) else stop
        with cgutils.for_range_slice(self.builder, ADDRESS(0), stop, ADDRESS(step)) as (index, _):
            yield index

    def _call(self, name: str, result: ir.Type, arguments: Sequence[Value]) -> Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)


class Variable:
    def __init__(self, builder: ir.IRBuilder, first: Value) -> None:
        self._builder, self._slot = builder, cgutils.alloca_once_value(builder, first)

    @property
    def value(self) -> Value:
        return self._builder.load(self._slot)

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new, self._slot)


def inner_loop(emit: Callable[..., Value]) -> Callable[..., float]:
    """Makes `emit(emitter, *numbers)` a function that kernels call as `f(array, *numbers)`.

    The array's dtype is that of the vectors. The numbers arrive as int64 or float64, and the result
    is a float64 or None.
    """

    def typed(_: object, array: types.Array, *numbers: types.Type) -> tuple[Value, Value]:
        wide = [types.float64 if isinstance(x, types.Float) else types.int64 for x in numbers]

        def generate(context: Value, builder: ir.IRBuilder, _: object, given: Value) -> Value:
            result = emit(Emitter(builder, context.get_value_type(array.dtype)), *given[1:])
            return ir.DoubleType()(0) if result is None else result

        return types.float64(array, *wide), generate

    first = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    own = inspect.signature(emit).parameters.values()
    typed.__signature__ = inspect.Signature([first, *own])  # type: ignore[attr-defined]
    typed.__name__ = emit.__name__
    return intrinsic(typed)


@intrinsic
def word_at(_: object, address: types.Type) -> tuple[Value, Value]:
    """The eight bytes at an address."""
    return types.int64(types.int64), lambda _, builder, __, given: builder.load(
        builder.inttoptr(given[0], ADDRESS.as_pointer()), align=1
    )
