"""From values to deltas and back, keeping infinities and large integers exact."""

from __future__ import annotations

import numpy as np

from fedstate.backends import dtypes
from fedstate.backends.base import Array
from fedstate.backends.kernels import Backend


def subtract(ops: Backend, values: Array, origin: Array | None) -> Array:
    """`values - origin` in the working dtype; zero where they are equal, infinite or not."""
    dtype = ops.dtype(values)
    working = ops.working_dtype(dtype)
    if origin is None:
        return ops.cast(values, working)
    rough = ops.cast(values, working) - ops.cast(origin, working)
    if dtypes.is_float(dtype):
        return ops.where(ops.equal(values, origin), ops.cast(0, working), rough)
    signed, limit = _signed(dtype)
    exact = ops.cast(ops.cast(values, signed) - ops.cast(origin, signed), working)
    return ops.where(abs(rough) < limit, exact, rough)


def add(ops: Backend, origin: Array, delta: Array) -> Array:
    """`origin + delta` in the dtype of `origin`; integers round to nearest, ties to even."""
    dtype, working = ops.dtype(origin), ops.dtype(delta)
    rough = ops.cast(origin, working) + delta
    if dtypes.is_float(dtype):
        return ops.where(ops.equal(delta, 0), origin, ops.cast(rough, dtype))
    signed, limit = _signed(dtype)
    odd = ops.cast(ops.cast(origin, signed) % 2, working)
    exact = ops.cast(origin, signed) + ops.cast(ops.rint(delta + odd) - odd, signed)
    # As a float, the largest integer can round up and out of range.
    bounds = np.iinfo(dtype)
    top = float(np.nextafter(working.type(bounds.max + 1), working.type(0)))
    rough = ops.minimum(ops.maximum(ops.rint(rough), float(bounds.min)), top)
    return ops.where(abs(delta) < limit, ops.cast(exact, dtype), ops.cast(rough, dtype))


def restored(ops: Backend, weight: Array, master: Array) -> Array:
    """The wider `master` wherever `weight` is its rounded value, and elsewhere `weight`.

    So a master needs no care when its weight is replaced, as in a swap, and may start as zeros.
    """
    dtype, wide = ops.dtype(weight), ops.dtype(master)
    if dtype == wide:
        return weight
    return ops.where(ops.same_bits(ops.cast(master, dtype), weight), master, ops.cast(weight, wide))


def _signed(dtype: np.dtype) -> tuple[np.dtype, float]:
    """The signed dtype of the same width, and a distance that it surely holds."""
    return np.dtype(f"i{dtype.itemsize}"), 2.0 ** (8 * dtype.itemsize - 2)
