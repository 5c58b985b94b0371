"""Runs work that releases the interpreter's lock on every core."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from fedstate.backends.tiles import Tile

if TYPE_CHECKING:
    import threadpoolctl

T = TypeVar("T")

# Starting a thread costs about as much as reading this many values.
_LEAST_VALUES = 1 << 20
_OWN = threading.local()


class _SerialBlas:
    """Keeps BLAS from starting threads that compete with ours, while any thread is inside."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    @functools.cached_property
    def _libraries(self) -> threadpoolctl.ThreadpoolController:
        import threadpoolctl

        return threadpoolctl.ThreadpoolController().select(user_api="blas")

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit = self._libraries.limit(limits=1)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.restore_original_limits()


SERIAL_BLAS = _SerialBlas()


def cores() -> int:
    """The number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Within it this thread starts no others, since its caller keeps the cores busy."""
    before, _OWN.is_alone = getattr(_OWN, "is_alone", False), True
    try:
        yield
    finally:
        _OWN.is_alone = before


def threads_for(values: int) -> int:
    is_small = values < 2 * _LEAST_VALUES
    return (
        1 if is_small or getattr(_OWN, "is_alone", False) else min(cores(), values // _LEAST_VALUES)
    )


def share(work: Callable[[Sequence[Tile]], T], tiles: Sequence[Tile], threads: int) -> list[T]:
    """Gives every thread a fixed share of the tiles, and returns the threads' results."""
    threads = min(threads, len(tiles))
    if threads <= 1:
        return [work(tiles)]

    # Adjacent tiles, so that threads do not wait for each other on the same new pages.
    ends = np.cumsum([tile.width for tile in tiles])
    edges = np.searchsorted(ends, np.arange(threads + 1) * ends[-1] / threads, side="right")

    def run(thread: int) -> T:
        with np.errstate(all="ignore"):
            return work(tiles[edges[thread] : edges[thread + 1]])

    with SERIAL_BLAS, ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(run, range(1, threads))
        return [run(0), *others]
