"""The named kernels on the host. Each reads every client's arrays once, where they lie."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fedstate.backends.base import T
from fedstate.backends.cpu import jobs
from fedstate.backends.cpu.fused import products, ranks, reading
from fedstate.backends.cpu.host_leaves import Buffers, Flat
from fedstate.backends.cpu.host_rows import HostRows
from fedstate.backends.cpu.jobs import Room, Task
from fedstate.backends.tiles import Tiling

# A tile fits any processor's second cache, unless that would make its rows too short to stream.
_CACHE_BYTES, _LEAST_ROW_BYTES = 1 << 18, 1 << 10
# The most of a client that is read at a time: for a sum, for its products, and for all else.
_SUM_BYTES, _PRODUCT_BYTES, _ROW_BYTES = 1 << 17, 1 << 12, 1 << 14


def weighted_sum(host: HostRows, base: Sequence[np.ndarray] | None, kept: float) -> Flat:
    """The sum of rows that are not mixed, plus `kept` times `base`, which it may overwrite."""
    plan = jobs.plan_of(host)
    flat = Flat.buffers(base, host.specs) if base is not None else None
    if flat is None:
        flat = _allocate(host, plan)
        for leaf, own in zip(base, Flat(flat, plan), strict=True) if base and kept else ():
            own[...] = leaf
    kept = float(kept) if base else 0.0

    def work(tasks: Iterator[Task]) -> None:
        for job, tile, width, dtype, span in tasks:
            reading.add_up(job, tile, width, flat[dtype][span], kept)

    jobs.share(host, plan, Room(1, _SUM_BYTES), work)
    return Flat(flat, plan)


def rank_means(host: HostRows, first: int, last: int, is_central: bool = False) -> Flat:
    """As `Backend.rank_means`, or else as `central_means` of `last` values."""
    plan, rows = jobs.plan_of(host), host.clients
    pairs, flat = ranks.merges(rows, first, rows if is_central else last), _allocate(host, plan)

    def work(tasks: Iterator[Task]) -> None:
        for job, tile, width, dtype, span in tasks:
            means = flat[dtype][span]
            if ranks.rank_means(job, tile, width, rows, pairs, first, last, is_central, means) != 0:
                means[0] = np.nan

    jobs.share(host, plan, _room(host, ranks.BLOCK, _ROW_BYTES, np.inf), work)
    return Flat(flat, plan)


def sizes(host: HostRows, squares: bool) -> np.ndarray:
    """Each client's sum of squares, or else its largest absolute value."""

    def work(tasks: Iterator[Task]) -> np.ndarray:
        found = np.zeros(host.clients)
        for job, tile, width, _, _ in tasks:
            products.measure(job, tile, width, squares, found)
        return found

    parts = jobs.share(host, jobs.plan_of(host), _room(host, 1, _ROW_BYTES), work)
    return functools.reduce(np.add if squares else np.maximum, parts)


def gram(host: HostRows, centre: int) -> tuple[np.ndarray, np.ndarray]:
    """As `Backend.gram`, with -1 for no centre."""
    rows, room = host.clients, _room(host, products.BLOCK, _PRODUCT_BYTES)

    def work(tasks: Iterator[Task]) -> tuple[np.ndarray, np.ndarray]:
        lower, sums = np.zeros((room.rows, room.rows)), np.zeros(rows)
        for job, tile, width, _, _ in tasks:
            products.add_gram(job, tile, width, centre, lower, sums)
        return lower[:rows, :rows], sums

    parts = zip(*jobs.share(host, jobs.plan_of(host), room, work), strict=True)
    lower, sums = (functools.reduce(np.add, part) for part in parts)
    return np.where(np.tri(rows, dtype=bool), lower, lower.T), sums


def each(
    host: HostRows, work: Callable[[Iterator[tuple[Task, np.ndarray]]], T], last_only: bool = False
) -> list[T]:
    """The result of `work` on each thread's [clients, width] tiles, for NumPy."""

    def read(task: Task) -> tuple[Task, np.ndarray]:
        reading.read_tile(task.job, task.job.start, task.job.stop, task.tile)
        return task, task.tile[: host.clients, : task.span.stop - task.span.start]

    plan = jobs.plan_of(host)
    plan = plan._replace(tiles=plan.tiles[-1:]) if last_only else plan
    return jobs.share(host, plan, Room(host.clients, None), lambda tasks: work(map(read, tasks)))


def mapped(
    host: HostRows, function: Callable[[np.ndarray], np.ndarray], *axes: int
) -> tuple[Buffers, Tiling]:
    """The function's results on all tiles, which have these leading axes, end to end."""
    plan = jobs.plan_of(host)
    flat = _allocate(host, plan, *axes)

    def work(tiles: Iterator[tuple[Task, np.ndarray]]) -> None:
        for task, columns in tiles:
            flat[task.dtype][..., task.span] = function(columns)

    each(host, work)
    return flat, plan


def _room(host: HostRows, block: int, most_bytes: int, padding: float = 0) -> Room:
    rows = max(-(-host.clients // block), 1) * block
    held = rows + (host.steps[0].size if host.steps[1:] else 0)
    return Room(rows, min(max(_CACHE_BYTES // held, _LEAST_ROW_BYTES), most_bytes), padding)


def _allocate(host: HostRows, plan: Tiling, *axes: int) -> Buffers:
    working = host.sources.ops.working_dtype
    return {kind: np.empty((*axes, size), working(kind)) for kind, size in plan.sizes.items()}
