"""Formulas on one model's leaves, value by value: in tiles that fit the cache, on every core."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fedstate.backends import dtypes
from fedstate.backends.base import Array
from fedstate.backends.cpu import threads
from fedstate.backends.cpu.host_leaves import Flat, Reader, specs_of
from fedstate.backends.tiles import Tile, tiling

TILE_WIDTH = 1 << 16


def map_leaves(
    function: Callable[..., Sequence[Array]], outputs: int, *operands: Sequence[Array]
) -> list[list[Array]]:
    """As `Backend.map_leaves`."""
    plan = tiling(specs_of(operands[0]), TILE_WIDTH)
    readers = [Reader(leaves, plan.specs) for leaves in operands]
    if len(plan.tiles) == len(plan.sizes) == 1:
        (tile,) = plan.tiles
        given = [read(tile) for read in readers]
        pairs = zip(function(*given), given, strict=False)
        return [Flat({tile.dtype: np.array(x, dtypes.standard(y.dtype))}, plan) for x, y in pairs]
    flats = [
        {
            kind: np.empty(plan.sizes[kind], dtypes.standard(leaves[leaf].dtype))
            for kind, leaf in plan.first_leaves.items()
        }
        for leaves in operands[:outputs]
    ]

    def work(tiles: Sequence[Tile]) -> None:
        for tile in tiles:
            results = function(*[read(tile) for read in readers])
            for flat, result in zip(flats, results, strict=True):
                flat[tile.dtype][tile.span] = result

    threads.share(work, plan.tiles, threads.threads_for(plan.size))
    return [Flat(flat, plan) for flat in flats]


def all_finite(leaves: Sequence[Array]) -> bool:
    if buffers := Flat.buffers(leaves, None):
        leaves = [*buffers.values()]
    if len(leaves) == 1 and leaves[0].size <= TILE_WIDTH:
        return _is_finite(leaves[0])
    plan = tiling(specs_of(leaves), TILE_WIDTH)
    read = Reader(leaves, plan.specs)

    def work(tiles: Sequence[Tile]) -> bool:
        with np.errstate(all="ignore"):
            # A sum of squares is the fastest pass, but it can overflow where no value does.
            columns = map(read, tiles)
            return all(
                (x.dtype.char in "fd" and np.isfinite(x @ x)) or _is_finite(x) for x in columns
            )

    return all(threads.share(work, plan.tiles, threads.threads_for(plan.size)))


def _is_finite(array: np.ndarray) -> bool:
    return bool(np.count_nonzero(np.isfinite(array)) == array.size)
