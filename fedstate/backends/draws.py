"""Random numbers that are the same on every backend and in every chunk: hashes of counters.

They are for experiments and sampling. Privacy's noise never comes from here.
"""

from __future__ import annotations

import math

import numpy as np

from fedstate.backends import dtypes
from fedstate.backends.base import Array, Arrays

# The multipliers of Wellons's "lowbias32", as signed words.
_FIRST, _SECOND = 0x7FEB352D, 0x846CA68B - (1 << 32)
_FRACTION_BITS = 23


def key_of(*seeds: int) -> np.ndarray:
    """An int32 from whole numbers of any size."""
    return np.random.SeedSequence(seeds).generate_state(1).view(np.int32).reshape(())


def words(ops: Arrays, key: Array, counters: Array) -> Array:
    """An int32 for each counter, which may serve as a key in turn. Both arguments broadcast."""
    key, counters = ops.cast(key, dtypes.INT32), ops.cast(counters, dtypes.INT32)
    return _mixed(ops, key ^ _mixed(ops, counters ^ ops.cast(_FIRST, dtypes.INT32)))


def uniform(ops: Arrays, key: Array, counters: Array) -> Array:
    """Float32 strictly between 0 and 1."""
    bits = _shifted(ops, words(ops, key, counters), 32 - _FRACTION_BITS)
    return (ops.cast(bits, dtypes.FLOAT32) + 0.5) * 2.0**-_FRACTION_BITS


def normal(ops: Arrays, key: Array, counters: Array) -> Array:
    """Standard normal float32, by Box and Muller's transform."""
    radius, angle = (uniform(ops, words(ops, key, part), counters) for part in (0, 1))
    return ops.sqrt(-2 * ops.log(radius)) * ops.cos(2 * math.pi * angle)


def _mixed(ops: Arrays, x: Array) -> Array:
    x = (x ^ _shifted(ops, x, 16)) * ops.cast(_FIRST, dtypes.INT32)
    x = (x ^ _shifted(ops, x, 15)) * ops.cast(_SECOND, dtypes.INT32)
    return x ^ _shifted(ops, x, 16)


def _shifted(ops: Arrays, x: Array, bits: int) -> Array:
    """To the right, as if it had no sign."""
    mask = ops.cast((1 << (32 - bits)) - 1, dtypes.INT32)
    return ops.right_shift(x, ops.cast(bits, dtypes.INT32)) & mask
