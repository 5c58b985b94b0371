"""What a simulation needs of a framework."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import optree

from fedstate.backends import dtypes
from fedstate.backends.base import Array, Device, Nest, T
from fedstate.backends.static_kernels import StaticKernels

# From a loop's index, what it carries and what stays the same, to what it carries next.
Turn = Callable[[Array, Nest, Nest], Nest]
# From the number of turns, the first carry and what stays the same, to the last carry.
Repeater = Callable[[Array, Nest, Nest], Nest]


class Trace(NamedTuple):
    """A function's results, as objects with a shape and a dtype, and the size of its values."""

    results: Nest
    intermediate_bytes: int


class CompiledBackend(StaticKernels):
    """A framework that has devices, loops and gradients."""

    @abc.abstractmethod
    def devices(self, kind: str) -> list[Device]:
        """This process's devices of kind "cpu", "gpu" or "tpu"."""

    @abc.abstractmethod
    def device_kind(self, device: Device) -> str:
        """Whether a device is a "cpu", a "gpu" or a "tpu"."""

    @abc.abstractmethod
    def on(self, device: Device) -> contextlib.AbstractContextManager[object]:
        """Makes `device` the one on which this thread computes."""

    @abc.abstractmethod
    def place(self, value: Array, device: Device) -> Array:
        """`value` as an array on `device`, in its own dtype. It may share memory with `value`."""

    @abc.abstractmethod
    def free_memory(self, device: Device) -> int | None:
        """How many bytes an accelerator has left, if it says."""

    @abc.abstractmethod
    def is_out_of_memory(self, error: Exception) -> bool:
        """Whether a call failed because its device had too little."""

    def working_bytes(self, compiled: Nest, *arguments: Nest) -> int | None:
        """What a call of a result of `compile` takes beyond its arguments, if the compiler says."""
        return None

    def as_arrays(self, nest: T) -> T:
        """With this framework's arrays, on the current device, in place of NumPy's."""
        return optree.tree_map(lambda array: self.cast(array, array.dtype), nest)  # type: ignore[arg-type,return-value]

    def one_core_each(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds the work of each of several threads that share a CPU."""
        return contextlib.nullcontext()

    def repeater(self, turn: Turn) -> Repeater:
        """Loops over a function that reads no array but its arguments. Keep the result."""

        def repeat(count: Array, start: Nest, given: Nest) -> Nest:
            return self.while_loop(
                lambda last: last[0] < count,
                lambda last: (last[0] + 1, turn(*last, given)),
                (self.cast(0, dtypes.INT32), start),
            )[1]

        return repeat

    def reuse_compilations(self) -> None:
        """Lets later processes find this one's programs, if the framework can be told to by now."""

    def why_no_xla(self) -> str | None:
        """Why nothing should be compiled with XLA in this process unless the user asks for it."""
        return None

    def why_slow_convolutions(self) -> str | None:
        """Why this process has no tuned kernels for them on a CPU."""
        return None

    def keeps_int32_on_host(self, device: Device) -> bool:
        return False

    @abc.abstractmethod
    def uncompiled(self) -> contextlib.AbstractContextManager[object]:
        """Within it, this thread runs loops and branches in Python."""

    @abc.abstractmethod
    def map(self, function: Callable[[Nest], Nest], rows: Nest, like: Callable[[], Nest]) -> Nest:
        """Applies `function` to one row after another. Each result has the types of `like()`."""

    @abc.abstractmethod
    def vectorize(self, function: Callable[[Nest], Nest], rows: Nest) -> Nest:
        """Applies `function` to all rows at once."""

    @abc.abstractmethod
    def switch(self, index: Array, branches: Sequence[Callable[[], T]]) -> T:
        """Runs `branches[index]`."""

    def by_size(self, count: Array, sizes: Sequence[int], function: Callable[[int], T]) -> T:
        """`function(count)` with `count` as a Python number: one of the ascending `sizes`."""
        branch = self.count(count > np.array(sizes, np.int32))
        return self.switch(branch, [functools.partial(function, size) for size in sizes])

    @abc.abstractmethod
    def place_of_rank(self, vector: Array, rank: int) -> Array:
        """The int32 index of the `rank`-th largest value. Of equal ones the first is the larger."""

    @abc.abstractmethod
    def gradient(
        self, function: Callable[[list[Array]], tuple[Array, T]], weights: list[Array]
    ) -> tuple[list[Array], T]:
        """Dense gradients of the function's first result, and its second result."""


class GraphBackend(CompiledBackend):
    """One that compiles whole programs, and so can run Keras's layers in our own forms."""

    @abc.abstractmethod
    def trace(self, function: Callable[..., Nest], *arguments: Nest) -> Trace:
        """Looks at a function without running it."""

    @abc.abstractmethod
    def accumulate(
        self,
        step: Callable[[T, Nest], T],
        start: T,
        rows: Nest,
        reverse: bool = False,
        unroll: int = 1,
    ) -> T:
        """Carries a value through `step` with each row, and stacks what it is after each.

        A backend may run `unroll` rows in each turn of its loop.
        """

    @abc.abstractmethod
    def with_gradient(
        self, forward: Callable[[Nest], tuple[T, Nest]], backward: Callable[[Nest, T], Nest]
    ) -> Callable[[Nest], T]:
        """The first result of `forward`, whose gradients `backward` finds from the second."""
