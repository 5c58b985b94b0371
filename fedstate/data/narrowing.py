"""Users' arrays in the dtypes that a model and its device take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedstate.backends import Array, dtypes
from fedstate.backends.base import T
from fedstate.backends.compiled import CompiledBackend
from fedstate.backends.cpu import aligned
from fedstate.data.examples import Examples, Locate, Place, name_of
from fedstate.state import nests


class Widened(NamedTuple):
    """int32 values as int64, because TensorFlow keeps every int32 tensor in host memory."""

    values: Array


def for_device(ops: CompiledBackend, float_dtype: np.dtype, examples: Examples) -> Examples:
    """In dtypes that the device holds, with 64-bit floats and sample weights as `float_dtype`."""
    return joined(ops, float_dtype, [examples], examples, None, "row {}".format)


def joined(
    ops: CompiledBackend,
    float_dtype: np.dtype,
    parts: Sequence[Examples],
    first: Examples,
    capacity: int | None,
    locate: Locate,
) -> Examples:
    """The parts' rows in one copy at most, padded to `capacity`, in dtypes as `for_device` gives.

    Parts of different dtypes get one that holds them all, and the rows of `first` too.
    """
    has_64_bits = ops.working_dtype(dtypes.FLOAT64) == dtypes.FLOAT64

    def join(place: Place, example: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
        dtype = dtypes.standard(np.result_type(*{a.dtype for a in (example, *arrays)}))
        if dtypes.is_text(dtype) and ops.name != "tensorflow":
            framework = "JAX" if ops.name == "jax" else "PyTorch"
            raise TypeError(f"{framework} cannot hold text: encode features and labels as numbers")
        if place[0] == 2 or (dtype.kind == "f" and dtype.itemsize > 4):
            dtype = float_dtype
        elif dtypes.is_integer(dtype) and dtype.itemsize > 4 and not has_64_bits:
            dtype = dtypes.INT32
        if dtype == dtypes.INT32:
            _refuse_overflow(place, arrays, locate)
        rows = sum(map(len, arrays))
        # A value that overflows becomes infinite, which `Intake` then finds and names.
        with np.errstate(over="ignore"):
            if len(arrays) == 1 and capacity in (None, rows) and arrays[0].dtype == dtype:
                return np.asarray(arrays[0])
            out = aligned.empty((capacity or rows, *arrays[0].shape[1:]), dtype)
            np.concatenate(arrays, out=out[:rows], casting="unsafe")
        out[rows:] = b"" if dtypes.is_text(dtype) else 0
        return out

    examples = first.by_place()
    arrays = map(join, examples, examples.values(), *map(nests.leaves_of, parts))
    return nests.flatten(first)[1].unflatten(arrays)


def alike(nests_of_arrays: Sequence[T]) -> list[T]:
    """With one dtype for the arrays at each place, as the devices of one compiled call need."""

    def common(*arrays: np.ndarray) -> np.dtype:
        kinds = {array.dtype for array in arrays}
        is_mixed = len(set(map(dtypes.is_float, kinds))) > 1
        floats = filter(dtypes.is_float, kinds)
        return np.result_type(np.float32, *floats) if is_mixed else np.result_type(*kinds)

    wanted = list(map(common, *map(nests.leaves_of, nests_of_arrays)))
    pairs = map(nests.flatten, nests_of_arrays)
    return [structure.unflatten(map(np.asarray, found, wanted)) for found, structure in pairs]


def widened(examples: Examples) -> Examples:
    def widen(array: np.ndarray) -> np.ndarray | Widened:
        return Widened(array.astype(np.int64)) if array.dtype == dtypes.INT32 else array

    return nests.map_leaves(widen, examples)


def take_rows(ops: CompiledBackend, examples: Examples, rows: Array) -> Examples:
    """On the device, and in the dtypes that the examples had before `widened`."""

    def take(array: Array | Widened) -> Array:
        if isinstance(array, Widened):
            return ops.cast(take(array.values), dtypes.INT32)
        return ops.take(array, rows, axis=0)

    found, structure = nests.flatten(examples, lambda part: isinstance(part, Widened))
    return structure.unflatten(map(take, found))


def _refuse_overflow(place: Place, arrays: Sequence[np.ndarray], locate: Locate) -> None:
    first = 0
    for array in arrays:
        fits = np.can_cast(array.dtype, np.int32) or not array.size
        if not (fits or -(2**31) <= int(array.min()) <= int(array.max()) < 2**31):
            row = first + int(np.argwhere(array != array.astype(np.int32))[0, 0])
            raise ValueError(
                f"in {locate(row)}, {name_of(place)} has integers beyond 32 bits: "
                "set jax_enable_x64"
            )
        first += len(array)
