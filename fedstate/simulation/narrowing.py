"""Users' arrays in the dtypes that a model and its device take."""

from __future__ import annotations

from typing import Any

import numpy as np

from fedstate.backends import dtypes
from fedstate.backends.base import T
from fedstate.backends.compiled import CompiledBackend
from fedstate.state import nests


def for_device(ops: CompiledBackend, model: Any, nest: T) -> T:
    """NumPy arrays in dtypes that the device holds, with floats narrowed as in `Model.fit`."""
    has_64_bits = ops.working_dtype(dtypes.FLOAT64) == dtypes.FLOAT64
    is_double = has_64_bits and any(x.compute_dtype == "float64" for x in (model, *model.layers))

    def convert(array: np.ndarray) -> np.ndarray:
        dtype = array.dtype.newbyteorder("=")
        if dtypes.is_text(dtype):
            if ops.name != "tensorflow":
                raise TypeError("JAX cannot hold text: encode features and labels as numbers")
            return array.astype(object)
        if dtype.kind == "f" and dtype.itemsize > 4:
            dtype = dtypes.FLOAT64 if is_double else dtypes.FLOAT32
        elif dtypes.is_integer(dtype) and dtype.itemsize > 4 and not has_64_bits:
            dtype = dtypes.INT32
            if array.size and not -(2**31) <= int(array.min()) <= int(array.max()) < 2**31:
                raise ValueError("the data has integers beyond 32 bits: set jax_enable_x64")
        return np.asarray(array, dtype)

    return nests.map_leaves(convert, nest)
