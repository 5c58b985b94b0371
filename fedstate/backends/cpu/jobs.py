"""Shares a pass over a cohort out among the cores, as jobs for the fused kernels."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedstate.backends.base import T
from fedstate.backends.cpu import aligned, threads
from fedstate.backends.cpu.fused import addresses
from fedstate.backends.cpu.fused.reading import Job
from fedstate.backends.cpu.host_rows import HostRows
from fedstate.backends.cpu.sources import Sources
from fedstate.backends.kernels import Backend
from fedstate.backends.tiles import Spec, Tile, Tiling, tiling

# What NumPy copies or gets at a time: wide enough to hide the cost of a call, and bounded.
TILE_WIDTH, TILE_VALUES, _LEAST_WIDTH = 1 << 17, 1 << 21, 512
# Kernels work in whole turns of this many bytes, and may write a vector beyond them.
_TURN_BYTES, _PADDING_BYTES = 512, 64
_ONE = np.ones(1)


class Room(NamedTuple):
    """What a kernel needs of its tile.

    Attributes:
        rows: How many hold the deltas, and then padding.
        row_bytes: The most of each client that is read at a time; None for a whole `Tile`.
        padding: The value of the rows beyond the clients.
    """

    rows: int
    row_bytes: int | None
    padding: float = 0


class Task(NamedTuple):
    """A kernel's first three arguments, and the `span` of the leaves of `dtype` that they cover."""

    job: Job
    tile: np.ndarray
    width: int
    dtype: np.dtype
    span: slice


class _Leaves(NamedTuple):
    """Each leaf's size and working itemsize, and by dtype their indexes and edges."""

    sizes: np.ndarray
    itemsizes: np.ndarray
    groups: dict[np.dtype, tuple[np.ndarray, np.ndarray]]


class _Tables(NamedTuple):
    """By dtype, a job's `table`, `origin` and `edges`; and the leaves that NumPy must copy."""

    groups: dict[np.dtype, tuple[np.ndarray, np.ndarray, np.ndarray]]
    copied: frozenset[int]


def plan_of(host: HostRows) -> Tiling:
    """The same for cohorts of about one size, since plans are kept."""
    rows = 1 << (max(host.sources.count, host.clients, 1) - 1).bit_length()
    width = max(TILE_VALUES // rows, _LEAST_WIDTH)
    plan = tiling(host.specs, min(width, TILE_WIDTH))
    if rows * plan.size <= TILE_WIDTH or rows * plan.size >= 32 * TILE_VALUES:
        return plan
    # A small part of the cohort, however small that is.
    part = 1 << (max(plan.size // 32, TILE_WIDTH // rows, _LEAST_WIDTH).bit_length() - 1)
    return tiling(host.specs, min(part, width, TILE_WIDTH))


def share(host: HostRows, plan: Tiling, room: Room, work: Callable[[Iterator[Task]], T]) -> list[T]:
    """The result of `work` on each thread's tasks. A task's tile is reused for the next."""
    sources, first = host.sources, host.steps[0]
    if not (plan.tiles and first.size):
        return [work(iter(()))]
    tables = sources.tables = sources.tables or _tables_of(sources)
    mixing, rows = host.mixing(room.rows)
    factors = np.concatenate([_ONE, first.weights])

    def way(tile: Tile) -> tuple[np.dtype, int | None]:
        """Adjacent tiles of one way make one job."""
        is_copied = tables.copied and not tables.copied.isdisjoint(x.leaf for x in tile.pieces)
        return tile.dtype, (tile.span.start if is_copied else None)

    def tasks(tiles: Sequence[Tile]) -> Iterator[Task]:
        buffers: dict[np.dtype, np.ndarray] = {}
        for (dtype, copied), group in itertools.groupby(tiles, way):
            run, working = list(group), sources.ops.working_dtype(dtype)
            if working not in buffers:
                widest = max(tile.width for tile in tiles) * working.itemsize
                size = (
                    min(room.row_bytes, plan.size * working.itemsize) if room.row_bytes else widest
                )
                buffers[working] = _tile(rows + 1, size, working)
                buffers[working][host.clients : room.rows] = room.padding
            tile, shift = buffers[working], copied or 0
            if copied is None:
                table, origin, edges = tables.groups[dtype]
            else:
                copy = sources.copied(run[0])
                table = 8 * (copy.ctypes.data + np.arange(len(copy))[:, None] * copy[0].nbytes)
                origin, edges = table[:0], np.array([0, copy.shape[1]])
            table, width = table[first.columns], tile.shape[1] - _PADDING_BYTES // working.itemsize
            whole = slice(run[0].span.start, run[-1].span.stop)
            for span in [whole] if room.row_bytes else [x.span for x in run]:
                ends = span.start - shift, span.stop - shift
                job = Job(table, origin, edges, factors, *mixing, *ends)
                yield Task(job, tile, width, dtype, span)

    count = threads.threads_for(first.size * plan.size)
    return threads.share(lambda tiles: work(tasks(tiles)), plan.tiles, count)


def _tile(rows: int, row_bytes: int, dtype: np.dtype) -> np.ndarray:
    size = -(-row_bytes // _TURN_BYTES) * _TURN_BYTES + _PADDING_BYTES
    shape = rows, size // dtype.itemsize
    return aligned.empty(shape, dtype) if rows * size > 1 << 14 else np.empty(shape, dtype)


def _tables_of(sources: Sources) -> _Tables:
    sizes, itemsizes, groups = _leaves_of(sources.ops, sources.specs)
    parts = []
    for (is_stacked, from_origin), alike in itertools.groupby(sources.blocks, lambda b: b[2:]):
        flags = addresses.FROM_ORIGIN * from_origin
        if not is_stacked:
            arrays = [leaf for block in alike for client in block.values for leaf in client]
            parts.append(addresses.table_of(arrays, sizes, itemsizes, flags))
            continue
        for values, clients, _, _ in alike:
            entries = addresses.table_of(values, sizes * clients, itemsizes, flags)
            apart = 8 * sizes * np.where(entries & addresses.KIND_BITS, 2, itemsizes)
            parts.append(entries + np.arange(clients)[:, None] * apart * (entries > 0))
    table = np.concatenate(parts) if parts[1:] else parts[0]
    origin, copied = table[:0], frozenset[int]()
    if sources.origin:
        origin = addresses.table_of(sources.origin, sizes, itemsizes)
    if np.count_nonzero(table) + np.count_nonzero(origin) < table.size + origin.size:
        copied = frozenset(np.flatnonzero(~(table.all(0) & origin.all(0))).tolist())
    if len(groups) == 1:
        return _Tables({kind: (table, origin, x[1]) for kind, x in groups.items()}, copied)
    own = {k: (table.take(i, 1), origin.take(i, 1), edges) for k, (i, edges) in groups.items()}
    return _Tables(own, copied)


@functools.lru_cache(maxsize=64)
def _leaves_of(ops: Backend, specs: tuple[Spec, ...]) -> _Leaves:
    sizes, groups = np.array([spec.size for spec in specs], np.int64), {}
    for dtype in {spec.dtype for spec in specs}:
        own = np.flatnonzero([spec.dtype == dtype for spec in specs])
        groups[dtype] = own, np.cumsum([0, *sizes[own]])
    return _Leaves(sizes, np.array([ops.working_dtype(x.dtype).itemsize for x in specs]), groups)
