"""Kinds of dtype. Every backend speaks of dtypes as NumPy does."""

from __future__ import annotations

import functools

import numpy as np

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
INT32 = np.dtype(np.int32)
# Stands for every string dtype: lengths differ from value to value.
STRING = np.dtype(object)


@functools.cache
def is_float(dtype: np.dtype) -> bool:
    """True for NumPy's floats and for those of ml_dtypes, such as bfloat16."""
    return dtype.kind == "f" or dtype.name.startswith(("bfloat", "float"))


def is_half(dtype: np.dtype) -> bool:
    """Whether it is a float of fewer than 32 bits."""
    return dtype.itemsize < 4 and is_float(dtype)


def named(name: str) -> np.dtype:
    """A plain NumPy dtype, or one of ml_dtypes such as bfloat16."""
    if "float" in name and name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  It teaches NumPy its names.
    dtype = np.dtype(name)
    if dtype.hasobject:
        raise TypeError(f"{name} holds pointers")
    return dtype


def standard(dtype: np.dtype) -> np.dtype:
    """In this machine's byte order, and `STRING` for text."""
    if is_text(dtype):
        return STRING
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_text(dtype: np.dtype) -> bool:
    return dtype.kind in "SUOT"


def is_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iu"
