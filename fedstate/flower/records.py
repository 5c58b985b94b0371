"""Between Flower's records and NumPy, with no copy on the way in and one on the way out."""

from __future__ import annotations

import functools
import io
import tokenize
from collections.abc import Mapping

import numpy as np
from flwr.app import Array, ArrayRecord
from numpy.lib import format as npy

from fedstate.backends import dtypes

_NUMPY = "numpy.ndarray"
# Where the length of an `.npy` header stands, for each version of that format.
_HEADER_LENGTH = {b"\x01": slice(8, 10), b"\x02": slice(8, 12)}


def views_of(record: ArrayRecord) -> dict[str, np.ndarray]:
    """Read-only views of the record's bytes. Raises `ValueError` for any that are no array."""
    views = {}
    for key, array in record.items():
        try:
            data = array.data
            field = _HEADER_LENGTH[bytes(data[6:7])]
            start = field.stop + int.from_bytes(data[field], "little")
            shape, is_transposed, dtype = _parsed(bytes(data[:start]))
            # The format has no name for bfloat16 and its kin, but Flower notes one beside it.
            dtype = dtypes.named(array.dtype) if dtype.kind == "V" else dtype
            flat = np.frombuffer(data, dtype, offset=start)
            views[key] = flat.reshape(shape, order="F" if is_transposed else "C")
        except (
            LookupError,
            RecursionError,
            SyntaxError,
            TypeError,
            ValueError,
            tokenize.TokenError,
        ):
            raise ValueError(f"{key!r} does not hold a NumPy array") from None
    return views


def record_of(arrays: Mapping[str, np.ndarray]) -> ArrayRecord:
    """The arrays, bfloat16 ones too, in one copy each."""
    record = ArrayRecord()
    for key, value in arrays.items():
        array, header = np.asarray(value, order="C"), io.BytesIO()
        npy.write_array_header_1_0(header, npy.header_data_from_array_1_0(array))
        data = b"".join([header.getvalue(), array.reshape(-1).view(np.uint8).data])
        record[key] = Array(dtype=str(array.dtype), shape=array.shape, stype=_NUMPY, data=data)
    return record


@functools.lru_cache(maxsize=4096)
def _parsed(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """All clients send the same headers, and NumPy is slow to parse one."""
    file = io.BytesIO(header)
    is_first_version = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(file)
