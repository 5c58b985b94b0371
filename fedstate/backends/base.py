"""What every formula is written against: NumPy's operations and control flow, on any framework."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, TypeAlias, TypeVar

import numpy as np

from fedstate.backends import dtypes
from fedstate.backends.tiles import Spec

# An array of NumPy or of a framework, or a number where one is expected. They share no type.
Array: TypeAlias = Any
# Containers of any depth, such as lists, mappings and attrs classes, with arrays as their leaves.
Nest: TypeAlias = Any
# A framework's own handle of a device.
Device: TypeAlias = Any
T = TypeVar("T")


class Arrays(abc.ABC):
    """The array operations and the control flow of one framework."""

    name: ClassVar[str]
    # Whether operations run as they are called, so that nothing is compiled and Python may branch.
    is_eager: ClassVar[bool]
    # Whether shapes must not depend on values, so that a dropped client stays as a row of zeros.
    has_static_shapes: ClassVar[bool]
    # False where each operation makes its own pass over memory, so that a branch can save some.
    fuses: ClassVar[bool]

    # These mean what they mean in NumPy. Never use `==`: in TFF's graphs it compares identities.
    equal: Callable[..., Array]
    where: Callable[..., Array]
    minimum: Callable[..., Array]
    maximum: Callable[..., Array]
    clip: Callable[..., Array]
    abs: Callable[..., Array]
    square: Callable[..., Array]
    sqrt: Callable[..., Array]
    log: Callable[..., Array]
    exp: Callable[..., Array]
    expm1: Callable[..., Array]
    cos: Callable[..., Array]
    right_shift: Callable[..., Array]
    sign: Callable[..., Array]
    floor: Callable[..., Array]
    rint: Callable[..., Array]
    isfinite: Callable[..., Array]
    sum: Callable[..., Array]
    mean: Callable[..., Array]
    max: Callable[..., Array]
    min: Callable[..., Array]
    all: Callable[..., Array]
    any: Callable[..., Array]
    cumsum: Callable[..., Array]
    sort: Callable[..., Array]
    argsort: Callable[..., Array]
    argmax: Callable[..., Array]
    take: Callable[..., Array]
    reshape: Callable[..., Array]
    expand_dims: Callable[..., Array]
    zeros_like: Callable[..., Array]
    transpose: Callable[..., Array]
    broadcast_to: Callable[..., Array]
    concatenate: Callable[..., Array]
    stack: Callable[..., Array]
    matmul: Callable[..., Array]

    def use_numpy_names(self, namespace: object) -> None:
        """Takes the operations above from a module that has NumPy's names for them."""
        for name, annotation in Arrays.__annotations__.items():
            if annotation.startswith("Callable"):
                setattr(self, name, getattr(namespace, name))

    def __repr__(self) -> str:
        return f"<{self.name} backend>"

    # Arrays and where they live.

    def at(self: T, device: Device) -> T:
        """The backend that computes on this device of the framework."""
        return self

    @abc.abstractmethod
    def cast(self, value: Array, dtype: np.dtype) -> Array:
        """An array or a Python number as an array of `dtype`."""

    @abc.abstractmethod
    def positions(self, vector: Array) -> Array:
        """0, 1, 2, ... as int32, one for each element of `vector`."""

    def full(self, shape: Sequence[int], value: float, dtype: np.dtype) -> Array:
        return self.broadcast_to(self.cast(value, dtype), tuple(shape))

    def zeros(self, specs: tuple[Spec, ...]) -> list[Array]:
        return [self.full(shape, 0, dtype) for dtype, shape in specs]

    def same_bits(self, a: Array, b: Array) -> Array:
        """As `equal` of narrow floats. For that, XLA may compare values that it never rounded."""
        return self.equal(a, b)

    def count(self, mask: Array) -> Array:
        """How many values are true, as int32."""
        return self.cast(self.sum(self.cast(mask, dtypes.INT32)), dtypes.INT32)

    def dtype(self, array: Array) -> np.dtype:
        return np.dtype(array.dtype)

    def spec(self, array: Array) -> Spec:
        return Spec(self.dtype(array), tuple(array.shape))

    def specs(self, leaves: Sequence[Array]) -> tuple[Spec, ...]:
        return tuple(map(self.spec, leaves))

    def working_dtype(self, dtype: np.dtype) -> np.dtype:
        """The float dtype in which values of `dtype` are summed."""
        return dtypes.FLOAT32 if dtypes.is_float(dtype) and dtype.itemsize <= 4 else dtypes.FLOAT64

    def working_specs(self, specs: tuple[Spec, ...]) -> tuple[Spec, ...]:
        return tuple(Spec(self.working_dtype(spec.dtype), spec.shape) for spec in specs)

    def to_numpy(self, array: Array) -> np.ndarray:
        """A view where the array is in host memory, else a copy."""
        return np.asarray(array)

    @abc.abstractmethod
    def place_like(self, value: Array, model: Array) -> Array:
        """`value` as an array beside `model`. It may share memory with `value`."""

    @abc.abstractmethod
    def snapshot(self, array: Array) -> Array:
        """The present value, out of reach of whatever later happens to `array`."""

    def views(self, arrays: Sequence[Array]) -> list[np.ndarray] | None:
        """As `to_numpy` of each, if that takes next to no time. None says nothing of them."""
        return None

    def address(self, array: Array) -> Hashable:
        """Equal for arrays that are one weight, or None in a framework that ties none by memory."""
        return None

    def may_change(self, array: Array) -> bool:
        """Whether someone may write to a framework's array that has not passed `freeze`."""
        return False

    def freeze(self, array: Array) -> None:
        """Notes that a framework's array is ours, so that states can share it."""
        return

    def is_traced(self, array: Array) -> bool:
        return False

    def guarded(self, array: Array, condition: Array, message: str) -> Array:
        """A traced array whose program fails unless `condition` holds, if programs can fail."""
        return array

    def in_host_memory(self, array: Array) -> bool:
        return True

    def computing_on(self, specs: Sequence[Spec]) -> contextlib.AbstractContextManager[object]:
        """The settings under which leaves of these types keep their precision."""
        return contextlib.nullcontext()

    # Control flow.

    @abc.abstractmethod
    def compile(
        self, function: Callable[..., T], static: Sequence[int] = (), xla: bool | None = None
    ) -> Callable[..., T]:
        """Compiles a pure function of nests of arrays, and of Python values at `static` places.

        Where a framework has the choice, it uses XLA if `xla` says so, or else if it can.
        """

    @abc.abstractmethod
    def cond(self, condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        """Runs one of two branches, whose results have the same types."""

    @abc.abstractmethod
    def while_loop(self, condition: Callable[[T], Array], body: Callable[[T], T], start: T) -> T:
        """Applies `body` while `condition` holds."""

    @abc.abstractmethod
    def normal(self, key: Array, shape: Sequence[int], dtype: np.dtype) -> Array:
        """Standard normal values, determined by `key`: four int32 words."""
