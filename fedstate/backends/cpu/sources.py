"""The callers' own arrays, from which a cohort's deltas are read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from fedstate.backends import dtypes, offsets
from fedstate.backends.base import Nest
from fedstate.backends.cpu.host_leaves import end_to_end, parts_of, read_flat
from fedstate.backends.kernels import Backend
from fedstate.backends.tiles import Spec, Tile


class Block(NamedTuple):
    """Some clients: leaves with a client axis if `is_stacked`, else a list of leaves for each."""

    values: Nest
    clients: int
    is_stacked: bool
    from_origin: bool


@attrs.define(eq=False)
class Sources:
    """The clients of all blocks, in order. Those of a block `from_origin` count less `origin`."""

    ops: Backend
    specs: tuple[Spec, ...]
    blocks: Sequence[Block]
    origin: Sequence[np.ndarray] | None
    # Where the arrays lie, once a pass has looked.
    tables: Nest = attrs.field(default=None, init=False)

    @property
    def count(self) -> int:
        return sum(block.clients for block in self.blocks)

    def of_leaf(self, leaf: int) -> Sources:
        blocks = [
            b._replace(values=[b.values[leaf]] if b.is_stacked else [[x[leaf]] for x in b.values])
            for b in self.blocks
        ]
        return Sources(self.ops, (self.specs[leaf],), blocks, self.origin and [self.origin[leaf]])

    def copied(self, tile: Tile) -> np.ndarray:
        """[sources, width] in the working dtype, for arrays of any layout and dtype."""
        working, parts = self.ops.working_dtype(tile.dtype), []
        origin = read_flat(self.origin, tile) if self.origin else None
        is_plain = origin is not None and dtypes.is_float(tile.dtype) and np.isfinite(origin).all()
        for values, clients, is_stacked, from_origin in self.blocks:
            if is_stacked:
                pieces = (values[x.leaf][(slice(None), *x.where)] for x in tile.pieces)
                part = np.concatenate([x.reshape(clients, -1) for x in pieces], 1)
            else:
                part = end_to_end(parts_of(values, tile), tile).reshape(clients, tile.width)
            if from_origin and is_plain:
                part = part.astype(working, copy=False)
                part -= origin.astype(working, copy=False)  # type: ignore[union-attr]
            else:
                part = offsets.subtract(self.ops, part, origin if from_origin else None)
            parts.append(part)
        return np.ascontiguousarray(np.concatenate(parts) if parts[1:] else parts[0], working)
