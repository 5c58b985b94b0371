"""Between tensors and NumPy arrays, without a copy where both can read the same memory."""

from __future__ import annotations

import functools

import numpy as np
import torch

from fedstate.backends import dtypes
from fedstate.backends.base import Array
from fedstate.backends.cpu import aligned


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return dtypes.named(str(dtype).removeprefix("torch."))


@functools.cache
def torch_dtype(dtype: np.dtype) -> torch.dtype:
    found: torch.dtype = getattr(torch, np.dtype(dtype).name)
    return found


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    dtype = numpy_dtype(tensor.dtype)
    if dtype.type.__module__ == "numpy":
        return tensor.numpy(force=True)
    # Such as bfloat16, which PyTorch does not know that NumPy has.
    return tensor.detach().view(torch_dtype(_words(dtype))).numpy(force=True).view(dtype)


def from_numpy(value: Array) -> torch.Tensor:
    """It may share memory with a read-only array, and must then not be written to."""
    array = np.asarray(value)
    if not array.dtype.isnative or min(array.strides, default=0) < 0:
        array = array.astype(dtypes.standard(array.dtype), order="C")
    if array.dtype.type.__module__ != "numpy":
        return from_numpy(array.view(_words(array.dtype))).view(torch_dtype(array.dtype))
    return torch.from_numpy(array if array.flags.writeable else aligned.unlocked(array))


def _words(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"i{dtype.itemsize}")
