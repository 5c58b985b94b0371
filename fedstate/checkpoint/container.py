"""A safetensors file with a checksum over all its bytes.

The safetensors library can neither stream nor checksum, so it would need the state in memory
twice and read it twice. Its format is a length, a JSON header and the tensors' bytes.
"""

from __future__ import annotations

import functools
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO

import numpy as np
import xxhash

from fedstate.backends import Array, Nest, dtypes
from fedstate.backends.tiles import Spec, tiling
from fedstate.state import leaves

VERSION = 2
# Every version starts its header with this, and then the checksum in as many hex digits.
_OPENING = b'{"__metadata__":{"checksum":"'
_BLANK = b"0" * 32
_CHECKSUM = slice(8 + len(_OPENING), 8 + len(_OPENING) + len(_BLANK))
# The safetensors library's own limit.
_LARGEST_HEADER = 100_000_000
# Small enough to be hashed while it is still in the cache.
_BLOCK = 1 << 20

CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_NAMES = {code: name for name, code in CODES.items()}


class CorruptCheckpointError(ValueError):
    """The file is damaged, cut short or no checkpoint."""

    __module__ = "fedstate.checkpoint"


def write(file: BinaryIO, tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> str:
    """Writes tensors whose dtypes are among `CODES`, and returns the checksum."""
    header: dict[str, Nest] = {
        "__metadata__": {"checksum": _BLANK.decode(), "fedstate_format": str(VERSION), **metadata}
    }
    # The widest first, so that every tensor is aligned.
    names, end = sorted(tensors, key=lambda name: -leaves.spec_of(tensors[name]).dtype.itemsize), 0
    for name in names:
        spec = leaves.spec_of(tensors[name])
        start, end = end, end + spec.nbytes
        code = CODES[spec.dtype.name]
        header[name] = {"dtype": code, "shape": spec.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LARGEST_HEADER:
        raise ValueError(f"the state's structure takes {len(text):,} bytes; the limit is 100 MB")
    opening = len(text).to_bytes(8, "little") + text
    checksum = xxhash.xxh3_128(opening)
    file.write(opening)
    for name in names:
        for block in _blocks(leaves.to_numpy(tensors[name])):
            checksum.update(block)
            file.write(block)
    file.seek(_CHECKSUM.start)
    file.write(checksum.hexdigest().encode())
    return checksum.hexdigest()


def read(
    file: BinaryIO, keep: Callable[[str, np.ndarray], Nest] = lambda name, tensor: tensor
) -> tuple[dict[str, Nest], dict[str, str]]:
    """What `keep` makes of each tensor, and the metadata. It allocates at most the file's size."""
    size, opening = os.fstat(file.fileno()).st_size, _opening(file)
    checksum = xxhash.xxh3_128(opening[: _CHECKSUM.start] + _BLANK + opening[_CHECKSUM.stop :])
    tensors, version = {}, VERSION
    try:
        header = json.loads(opening[8:])
        metadata = header.pop("__metadata__")
        version = int(metadata["fedstate_format"])
        for name, spec in _specs(header, size - len(opening)) if version <= VERSION else ():
            for block in _blocks(tensor := np.empty(spec.shape, spec.dtype)):
                file.readinto(block)  # type: ignore[attr-defined]
                checksum.update(block)
            tensors[name] = keep(name, tensor)
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise CorruptCheckpointError(f"{file.name} has a damaged header, or is cut short") from None
    for rest in iter(functools.partial(file.read, _BLOCK), b""):
        checksum.update(rest)
    newer = f"has the newer format version {version}: this fedstate reads up to {VERSION}"
    if checksum.hexdigest().encode() != opening[_CHECKSUM] or version < 1:
        doubt = f", or {newer}" if version > VERSION else ""
        raise CorruptCheckpointError(f"{file.name} is damaged (its checksum differs){doubt}")
    if version > VERSION:
        raise ValueError(f"{file.name} {newer}; upgrade it")
    return tensors, metadata


def unchecked_metadata(file: BinaryIO) -> dict[str, str]:
    """Reads only the header, and so cannot tell whether it is damaged."""
    try:
        return dict(json.loads(_opening(file)[8:])["__metadata__"])
    except (LookupError, RecursionError, TypeError, ValueError):
        raise CorruptCheckpointError(f"{file.name} has a damaged header") from None


def digest(array: Array) -> str:
    """Of a tensor's type and values."""
    checksum = xxhash.xxh3_128(str(leaves.spec_of(array)).encode())
    for block in _blocks(leaves.to_numpy(array)):
        checksum.update(block)
    return checksum.hexdigest()


def _opening(file: BinaryIO) -> bytes:
    """The header's length and the header."""
    size, opening = os.fstat(file.fileno()).st_size, file.read(_CHECKSUM.stop)
    length = int.from_bytes(opening[:8], "little")
    if not len(opening) - 8 <= length <= min(_LARGEST_HEADER, size - 8):
        raise CorruptCheckpointError(f"{file.name} is cut short, damaged or no checkpoint")
    return opening + file.read(8 + length - len(opening))


def _specs(header: dict[str, Nest], size: int) -> list[tuple[str, Spec]]:
    """The tensors in the file's order, provided that they fill exactly `size` bytes."""
    specs, end = [], 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        dtype, shape = dtypes.named(_NAMES[entry["dtype"]]), tuple(entry["shape"])
        if len(shape) > 64 or not all(type(n) is int and 0 <= n < 2**63 for n in shape):
            raise ValueError(shape)
        start, end = end, end + math.prod(shape) * dtype.itemsize
        if entry["data_offsets"] != [start, end]:
            raise ValueError(name)
        specs.append((name, Spec(dtype, shape)))
    if end != size:
        raise ValueError(size)
    return specs


def _blocks(array: np.ndarray) -> Iterator[memoryview]:
    """The array's little-endian bytes in C order: views if it is stored so, else small copies."""
    dtype = array.dtype.newbyteorder("<") if array.dtype.byteorder == ">" else array.dtype
    for tile in tiling((Spec(dtype, array.shape),), _BLOCK // dtype.itemsize).tiles:
        for piece in tile.pieces:
            part = array[(*piece.where, ...)]
            yield np.ascontiguousarray(part, dtype).reshape(-1).view(np.uint8).data
