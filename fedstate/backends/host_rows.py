"""The deltas of many clients, read tile by tile from the callers' own arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from fedstate.backends import dtypes, offsets
from fedstate.backends.base import Backend, Rows
from fedstate.backends.tiles import Piece, Spec, Tile


class Block(NamedTuple):
    """One client's leaves, or else the `rows` of leaves that have a client axis."""

    leaves: Sequence[np.ndarray]
    rows: np.ndarray | None = None


@attrs.frozen(eq=False)
class HostRows(Sequence[np.ndarray]):
    """`(values - origin) * scales`, never formed as a whole: a copy costs more than most rules."""

    ops: Backend
    specs: tuple[Spec, ...]
    blocks: Sequence[Block]
    clients: int
    origin: Sequence[np.ndarray] | None = None
    scales: np.ndarray | None = None
    # Whether the origin is known to be finite.
    is_finite: bool = False

    @classmethod
    def of(cls, ops: Backend, rows: Rows) -> HostRows:
        if isinstance(rows, HostRows):
            return rows
        clients = len(rows[0]) if rows else 0
        specs = tuple(Spec(leaf.dtype, leaf.shape[1:]) for leaf in rows)
        return cls(ops, specs, [Block(rows, np.arange(clients))], clients)

    def __len__(self) -> int:
        return len(self.specs)

    def __getitem__(self, leaf: Any) -> Any:
        if isinstance(leaf, slice):
            return [self[index] for index in range(len(self))[leaf]]
        spec = self.specs[leaf]
        out = np.empty((self.clients, spec.size), self.ops.working_dtype(spec.dtype))
        return self.read_leaf(leaf, out).reshape(self.clients, *spec.shape)

    def read_leaf(self, leaf: int, out: np.ndarray) -> np.ndarray:
        spec = self.specs[leaf]
        whole = slice(0, spec.size)
        return self.read(Tile(spec.dtype, (Piece(leaf, (), spec.shape, whole),), whole), out)

    def select(self, mask: np.ndarray) -> HostRows:
        if not self.specs or mask.all():
            return self
        blocks, start = [], 0
        for block in self.blocks:
            stop = start + (1 if block.rows is None else len(block.rows))
            if block.rows is None:
                blocks += [block] if mask[start] else []
            elif mask[start:stop].any():
                blocks.append(Block(block.leaves, block.rows[mask[start:stop]]))
            start = stop
        scales = None if self.scales is None else self.scales[mask]
        return attrs.evolve(self, blocks=blocks, clients=int(mask.sum()), scales=scales)

    def views(self, tile: Tile) -> Any:
        """Each client's deltas in `tile` without a copy if they are just its values, else None.

        Stacked clients give a matrix, and others a list.
        """
        is_plain = self.origin is None and self.scales is None and len(tile.pieces) == 1
        if not is_plain or tile.dtype != self.ops.working_dtype(tile.dtype):
            return None
        if all(block.rows is None for block in self.blocks):
            return [read_flat(block.leaves, tile) for block in self.blocks]
        (leaves, rows), (leaf, where, _, _) = self.blocks[0], tile.pieces[0]
        if len(self.blocks) > 1 or rows is None:
            return None
        return leaves[leaf][(_as_index(rows), *where)].reshape(self.clients, tile.width)

    def read(self, tile: Tile, out: np.ndarray) -> np.ndarray:
        """Fills `out`, [clients, width] in the working dtype, with the deltas of `tile`."""
        origin = None if self.origin is None else read_flat(self.origin, tile)
        if origin is None or (
            dtypes.is_float(tile.dtype) and (self.is_finite or np.isfinite(origin).all())
        ):
            self._gather(tile, out, origin)
        else:
            values = np.empty(out.shape, tile.dtype)
            self._gather(tile, values, None)
            out[...] = offsets.subtract(self.ops, values, origin)
        if self.scales is not None:
            out *= self.scales.astype(out.dtype)[:, None]
        return out

    def _gather(self, tile: Tile, out: np.ndarray, origin: np.ndarray | None) -> None:
        """Threads wait for each other outside NumPy's calls, so the loops do little else."""
        if origin is not None:
            origin = origin.astype(out.dtype, copy=False)
        if len(tile.pieces) > 1 and all(block.rows is None for block in self.blocks):
            for row, block in zip(out, self.blocks, strict=True):
                np.concatenate(_parts(block.leaves, tile), axis=None, out=row)
            if origin is not None:
                out -= origin
            return
        for leaf, where, shape, columns in tile.pieces:
            targets, start = out[:, columns].reshape(len(out), *shape), 0
            minus = None if origin is None else origin[columns].reshape(shape)
            for leaves, rows in self.blocks:
                if rows is None:
                    values, target = leaves[leaf][where], targets[start, ...]
                    start += 1
                else:
                    values = leaves[leaf][(_as_index(rows), *where)]
                    target = targets[start : start + len(rows)]
                    start += len(rows)
                if minus is None:
                    target[...] = values
                else:
                    np.subtract(values, minus, target)


def read_flat(leaves: Sequence[np.ndarray], tile: Tile) -> np.ndarray:
    """One model's values in `tile`, as a view if that is possible."""
    parts = _parts(leaves, tile)
    return parts[0].reshape(-1) if len(parts) == 1 else np.concatenate(parts, axis=None)


def _parts(leaves: Sequence[np.ndarray], tile: Tile) -> list[np.ndarray]:
    return [leaves[leaf][where] if where else leaves[leaf] for leaf, where, _, _ in tile.pieces]


def _as_index(rows: np.ndarray) -> Any:
    """Ascending rows as a slice, which makes no copy, if they are adjacent."""
    is_range = len(rows) and rows[-1] - rows[0] + 1 == len(rows)
    return slice(rows[0], rows[-1] + 1) if is_range else rows
