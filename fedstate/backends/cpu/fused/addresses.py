"""Where NumPy arrays lie, as a table that kernels read.

An entry is an address times 8, plus `FROM_ORIGIN` if the origin is to be subtracted, plus the kind
of its values. It is 0 for an array that kernels cannot read where it lies.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence

import numpy as np

from fedstate.backends.cpu.fused.compiling import kernel
from fedstate.backends.cpu.fused.vectors import READS_FLOAT16, word_at

WORKING, FLOAT16, BFLOAT16, KIND_BITS, FROM_ORIGIN = 0, 1, 2, 3, 4

# Python takes over a microsecond to tell an array's address, and a cohort may have 100,000 arrays.
# So they are read from the fields of `PyArrayObject` and `PyArray_Descr`, which NumPy's ABI fixes.
_HEAD = object.__basicsize__
_TYPE, _DATA, _AXES, _SHAPE, _DTYPE, _FLAGS = (_HEAD + at for at in (-8, 0, 8, 16, 40, 48))
_SCALAR_TYPE, _BYTE_ORDER = _HEAD, _HEAD + 10
_C_CONTIGUOUS, _SWAPPED = 1, ord(">")
_CLASSES = id(np.ndarray), id(np.float64), id(np.float32), id(np.float16) * READS_FLOAT16
if sys.byteorder != "little" or sys.maxsize < 2**32:
    raise ImportError("fedstate's kernels need a 64-bit, little-endian machine")


def table_of(
    arrays: Sequence[np.ndarray], sizes: np.ndarray, itemsizes: np.ndarray, flags: int = 0
) -> np.ndarray:
    """[models, leaves], for one model's arrays after another's. Keep them while it is in use.

    Args:
        arrays: The arrays.
        sizes: How many values each leaf must have.
        itemsizes: That of each leaf's working dtype.
        flags: 0, or `FROM_ORIGIN`.
    """
    table = np.fromiter(map(id, arrays), np.int64, len(arrays)).reshape(-1, len(sizes))
    # Whoever has an array of bfloat16 has imported this, which is slow.
    bfloat16 = getattr(sys.modules.get("ml_dtypes"), "bfloat16", None)
    _describe(table, sizes, itemsizes, flags, np.array([*_CLASSES, id(bfloat16)]))
    return table


@kernel
def _describe(
    table: np.ndarray, sizes: np.ndarray, itemsizes: np.ndarray, flags: int, classes: np.ndarray
) -> None:
    """Replaces each `id` by its entry."""
    for model in range(table.shape[0]):
        for leaf in range(table.shape[1]):
            array = table[model, leaf]
            table[model, leaf] = 0
            if word_at(array + _TYPE) != classes[0] or not word_at(array + _FLAGS) & _C_CONTIGUOUS:
                continue
            dtype, size = word_at(array + _DTYPE), 1
            for axis in range(word_at(array + _AXES) & 0xFF):
                size *= word_at(word_at(array + _SHAPE) + 8 * axis)
            if size != sizes[leaf] or word_at(dtype + _BYTE_ORDER) & 0xFF == _SWAPPED:
                continue
            first, kinds = (1, 1) if itemsizes[leaf] == 8 else (2, 3)
            for kind in range(kinds):
                if word_at(dtype + _SCALAR_TYPE) == classes[first + kind]:
                    table[model, leaf] = word_at(array + _DATA) * 8 + flags + kind
