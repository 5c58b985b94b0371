"""Clients' records as tensors of bytes, a row for each client, made and read a block at a time."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np

from fedstate.backends import Nest, dtypes
from fedstate.backends.tiles import Spec
from fedstate.state.clients import keys, records
from fedstate.state.clients.packing import Packing
from fedstate.state.clients.records import Record

PREFIX = "client_states/"
_BLOCK_BYTES = 4 << 20


class _Block:
    """Stands for a tensor until it is written."""

    dtype = np.dtype(np.uint8)

    def __init__(self, rows: Sequence[Record], size: int) -> None:
        self._rows, self.shape = rows, (len(rows), size)

    def __array__(self, dtype: Nest = None, copy: bool | None = None) -> np.ndarray:
        return np.stack([record.row() for record in self._rows])


def encode(rows: Mapping[Hashable, Record], size: int, tensors: dict[str, Nest]) -> dict[str, Nest]:
    """The ids and the names of the blocks, which go into `tensors`. Each row has `size` bytes."""
    order, names, step = sorted(rows, key=keys.order_of), [], max(_BLOCK_BYTES // max(size, 1), 1)
    for start in range(0, len(order), step):
        names.append(f"{PREFIX}{len(tensors)}")
        tensors[names[-1]] = _Block([rows[key] for key in order[start : start + step]], size)
    return {"ids": list(map(keys.to_json, order)), "blocks": names}


def decode(node: Mapping[str, Nest], blocks: dict[str, Nest]) -> Iterable[tuple[Hashable, Nest]]:
    """Each id with its item of `blocks`."""
    items = (item for name in node["blocks"] for item in blocks.pop(name))
    return zip(map(keys.from_json, node["ids"]), items, strict=True)


def record_of(row: np.ndarray) -> Record:
    if row.dtype != np.uint8 or row.ndim != 1:
        raise ValueError(row.shape)
    return records.kept([row], len(row), 0, records.HOST_BYTES)


def encode_packing(packing: Packing) -> dict[str, Nest]:
    return {"names": packing.names, "arrays": [[x.dtype.name, x.shape] for x in packing.specs]}


def decode_packing(node: Mapping[str, Nest]) -> Packing:
    specs = tuple(Spec(dtypes.named(name), tuple(shape)) for name, shape in node["arrays"])
    return Packing(None if node["names"] is None else tuple(node["names"]), specs)
