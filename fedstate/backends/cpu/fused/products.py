"""Each client's size, and the products of all pairs of clients."""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from fedstate.backends.cpu.fused.compiling import kernel
from fedstate.backends.cpu.fused.reading import Job, copy_bytes, read_tile
from fedstate.backends.cpu.fused.vectors import VECTOR_BYTES, Emitter, Value, inner_loop

BLOCK = 4
# The sums of a block's products with so many rows fit the registers.
_OTHERS = 4 if VECTOR_BYTES == 64 else 2
_TURN_BYTES = 4 * VECTOR_BYTES


@inner_loop
def _squares(e: Emitter, row: Value, count: Value) -> Value:
    sums = {offset: e.variable() for offset in range(0, _TURN_BYTES, VECTOR_BYTES)}
    with e.loop(count, _TURN_BYTES) as at:
        for offset, total in sums.items():
            values = e.load(e.at(e.at(row, at), offset))
            total.value = e.multiply_add(values, values, total.value)
    a, b, c, d = (total.value for total in sums.values())
    return e.across(e.add, e.add(e.add(a, b), e.add(c, d)))


@inner_loop
def _largest(e: Emitter, row: Value, count: Value) -> Value:
    high, low = e.variable(), e.variable()
    with e.loop(count) as at:
        values = e.load(e.at(row, at))
        high.value, low.value = e.maximum(values, high.value), e.minimum(values, low.value)
    return e.across(e.maximum, e.maximum(high.value, e.subtract(e.zero, low.value)))


@inner_loop
def _centre(e: Emitter, row: Value, centre: Value, count: Value) -> Value:
    """Subtracts `centre` from the row, and gives the sum of what is left."""
    total = e.variable()
    with e.loop(count) as at:
        values = e.subtract(e.load(e.at(row, at)), e.load(e.at(centre, at)))
        e.store(e.at(row, at), values)
        total.value = e.add(total.value, values)
    return e.across(e.add, total.value)


@inner_loop
def _add_products(
    e: Emitter, left: Value, right: Value, stride: Value, count: Value, out: Value, across: Value
) -> None:
    """Of `BLOCK` rows with `_OTHERS`, onto float64 rows that lie `across` bytes apart."""
    sums = {(i, j): e.variable() for i in range(BLOCK) for j in range(_OTHERS)}
    with e.loop(count) as at:
        own = [e.load(e.at(e.at(left, i, stride), at)) for i in range(BLOCK)]
        others = [e.load(e.at(e.at(right, j, stride), at)) for j in range(_OTHERS)]
        for (i, j), total in sums.items():
            total.value = e.multiply_add(own[i], others[j], total.value)
    for (i, j), total in sums.items():
        place = e.at(e.at(out, i, across), j, 8)
        e.store(place, e.add(e.load(place, ir.DoubleType()), e.across(e.add, total.value)))


@kernel
def measure(job: Job, tile: np.ndarray, width: int, squares: bool, sizes: np.ndarray) -> None:
    """Adds each row's squares to `sizes`, or else raises those to its largest absolute value."""
    top, stride = np.int64(tile.ctypes.data), tile.strides[0]
    for start in range(job.start, job.stop, width):
        stop = min(start + width, job.stop)
        read_tile(job, start, stop, tile)
        for row in range(len(sizes)):
            place, count = top + row * stride, (stop - start) * tile.itemsize
            if squares:
                sizes[row] += _squares(tile, place, count)
            else:
                sizes[row] = max(sizes[row], _largest(tile, place, count))


@kernel
def add_gram(
    job: Job, tile: np.ndarray, width: int, centre: int, gram: np.ndarray, sums: np.ndarray
) -> None:
    """Adds the rows' sums, and their products to the lower triangle of `gram`, which has whole
    blocks. Unless `centre` is negative, that row is first subtracted from all.
    """
    top, stride, across = np.int64(tile.ctypes.data), tile.strides[0], gram.strides[0]
    spare = top + (len(tile) - 1) * stride
    for start in range(job.start, job.stop, width):
        stop = min(start + width, job.stop)
        read_tile(job, start, stop, tile)
        count = (stop - start) * tile.itemsize + 63 & -64
        copy_bytes(tile, spare, top + max(centre, 0) * stride, count)
        if centre < 0:
            _centre(tile, spare, spare, count)
        for row in range(0, len(sums), BLOCK):
            for own in range(row, min(row + BLOCK, len(sums))):
                sums[own] += _centre(tile, top + own * stride, spare, count)
            for other in range(0, row + BLOCK, _OTHERS):
                left, right = top + row * stride, top + other * stride
                out = np.int64(gram.ctypes.data) + row * across + other * 8
                _add_products(tile, left, right, stride, count, out, across)
