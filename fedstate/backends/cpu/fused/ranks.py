"""Order statistics of each column, by one sorting network for cohorts of every size.

Blocks of eight rows are sorted in registers. Any network then sorts the blocks if its comparator is
a merge of two, which leaves the lower eight values in one and the higher in the other.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from fedstate.backends.cpu.fused.compiling import kernel
from fedstate.backends.cpu.fused.reading import Job, copy_bytes, read_tile
from fedstate.backends.cpu.fused.vectors import ADDRESS, VECTOR_BYTES, Emitter, Value, inner_loop
from fedstate.backends.networks import Comparator, network

BLOCK = 8
# So much of each row is sorted at a time, and stays in the first cache.
_STRIP_BYTES = 256
_SORT = network(BLOCK, 0, BLOCK)
# Batcher's network first sorts the even rows and the odd rows apart, and then merges them.
_MERGE = [pair for pair in network(2 * BLOCK, 0, 2 * BLOCK) if (pair.high - pair.low) % 2]


@functools.lru_cache(maxsize=64)
def merges(rows: int, first: int, last: int) -> np.ndarray:
    """The pairs of blocks whose merges put the ranks in [first, last) in their rows."""
    pairs = network(-(-rows // BLOCK), first // BLOCK, -(-last // BLOCK))
    return np.array([pair[:2] for pair in pairs], np.int64).reshape(-1, 2) * BLOCK


def _exchange(
    e: Emitter, sources: Sequence[Value], pairs: Sequence[Comparator], targets: Sequence[Value]
) -> None:
    with e.loop(_STRIP_BYTES) as offset:
        rows = [e.load(e.at(source, offset)) for source in sources]
        for low, high, _, _ in pairs:
            a, b = rows[low], rows[high]
            rows[low], rows[high] = e.minimum(a, b), e.maximum(a, b)
        for target, row in zip(targets, rows, strict=True):
            e.store(e.at(target, offset), row)


@inner_loop
def _sort_block(e: Emitter, block: Value, stride: Value) -> None:
    rows = [e.at(block, row, stride) for row in range(BLOCK)]
    _exchange(e, rows, _SORT, rows)


@inner_loop
def _merge_blocks(e: Emitter, low: Value, high: Value, stride: Value) -> None:
    in_turn = [e.at(block, row, stride) for row in range(BLOCK) for block in (low, high)]
    _exchange(e, in_turn, _MERGE, in_turn[::2] + in_turn[1::2])


@inner_loop
def _mean(e: Emitter, first: Value, stride: Value, count: Value, share: Value) -> None:
    """Of a strip of `count` rows, into the first. Dividing first keeps huge values finite."""
    sums = {offset: e.variable() for offset in range(0, _STRIP_BYTES, VECTOR_BYTES)}
    share = e.repeated(share)
    with e.loop(count, 1) as row:
        for offset, total in sums.items():
            values = e.load(e.at(e.at(first, row, stride), offset))
            total.value = e.multiply_add(values, share, total.value)
    for offset, total in sums.items():
        e.store(e.at(first, offset), total.value)


@inner_loop
def _keep_central(e: Emitter, first: Value, stride: Value, rows: Value, kept: Value) -> None:
    """Of a sorted strip, leaves the `kept` values nearest to the median in its first rows."""
    b, one, half = e.builder, ADDRESS(1), e.repeated(ir.DoubleType()(0.5))
    with e.loop(_STRIP_BYTES) as offset:

        def at(row: Value) -> Value:
            return e.at(e.at(first, row, stride), offset)

        middle = (e.load(at(b.lshr(x, one))) for x in (b.sub(rows, one), rows))
        median = e.add(*(e.multiply(x, half) for x in middle))
        # The window slides up by a row for as long as its lowest value is the farther one.
        with e.loop(b.sub(rows, kept), 1) as row:
            low, high, place = e.load(at(row)), e.load(at(b.add(row, kept))), at(b.srem(row, kept))
            slides = b.fcmp_ordered(">", e.subtract(median, low), e.subtract(high, median))
            e.store(place, b.select(slides, high, e.load(place)))


@kernel
def rank_means(
    job: Job,
    tile: np.ndarray,
    width: int,
    rows: int,
    pairs: np.ndarray,
    first: int,
    last: int,
    is_central: bool,
    means: np.ndarray,
) -> float:
    """Sets `means` to those of the ranks in [first, last); NaN unless all deltas were finite.

    The tile's rows from `rows` to the end of their block must hold infinity. With
    `is_central`, the ranks from 0 stand for as many of those nearest to the median.
    """
    top, stride, itemsize, check = np.int64(tile.ctypes.data), tile.strides[0], tile.itemsize, 0.0
    for start in range(job.start, job.stop, width):
        stop = min(start + width, job.stop)
        check += read_tile(job, start, stop, tile)
        for strip in range(top, top + (stop - start) * itemsize, _STRIP_BYTES):
            for block in range(0, rows, BLOCK):
                _sort_block(tile, strip + block * stride, stride)
            for pair in range(len(pairs)):
                low, high = strip + pairs[pair, 0] * stride, strip + pairs[pair, 1] * stride
                _merge_blocks(tile, low, high, stride)
            if is_central:
                _keep_central(tile, strip, stride, rows, last)
            _mean(tile, strip + first * stride, stride, last - first, 1 / (last - first))
        place = np.int64(means.ctypes.data) + (start - job.start) * itemsize
        copy_bytes(tile, place, top + first * stride, (stop - start) * itemsize)
    return check
