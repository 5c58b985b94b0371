"""Host arrays that a framework on a CPU can use where they lie."""

from __future__ import annotations

import math
import types

import numpy as np


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """As `np.empty`, but it begins at a multiple of 64 bytes."""
    if dtype.kind not in "biuf":
        return np.empty(shape, dtype)
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + 64, np.uint8)
    start = -room.ctypes.data % 64
    return room[start : start + size].view(dtype).reshape(shape)


def lent(array: object) -> np.ndarray | None:
    """A view of a large, aligned, read-only array without that flag, which DLPack refuses.

    The borrower must only read it.
    """
    if type(array) is not np.ndarray or array.dtype.kind not in "iuf" or array.nbytes < 1 << 20:
        return None
    if (
        array.flags.writeable
        or not (array.flags.c_contiguous and array.dtype.isnative)
        or array.ctypes.data % 64
    ):
        return None
    return unlocked(array)


def unlocked(array: np.ndarray) -> np.ndarray:
    """A view without the read-only flag, for a borrower that only reads."""
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=array))
