"""Reads the clients' arrays: into a weighted sum, or into a tile that stays in the cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from fedstate.backends.cpu.fused import addresses
from fedstate.backends.cpu.fused.compiling import kernel, subroutine
from fedstate.backends.cpu.fused.vectors import (
    ADDRESS,
    HALF_WORD,
    READS_FLOAT16,
    VECTOR_BYTES,
    WORD,
    Emitter,
    Value,
    inner_loop,
)

# Eight sums at once keep the processor's adders busy.
_MIXED_BYTES = 8 * VECTOR_BYTES
# A source is asked for this far ahead of its turn.
_AHEAD_BYTES = 1024
# Memory is read fastest from several places at once.
_STREAMS = 4
_BIT = ir.IntType(1)


class Job(NamedTuple):
    """The columns from `start` to `stop` of some sources, whose leaves lie end to end.

    Attributes:
        table: An entry of `addresses` for each source and leaf.
        origin: The same for the origin: one row, or none if no source has it.
        edges: The column at which each leaf begins, and the last one's end.
        factors: 1 for the origin, and then what each source is multiplied by.
        source_row: The tile's row for the first source.
        mix_rows: The tile's rows that are then made, in turn, as sums of others.
        mix_edges: Where each one's terms begin, and the last one's end.
        mix_sources: For each term, its row.
        mix_weights: For each term, its factor.
        start: See above.
        stop: See above.
    """

    table: np.ndarray
    origin: np.ndarray
    edges: np.ndarray
    factors: np.ndarray
    source_row: int
    mix_rows: np.ndarray
    mix_edges: np.ndarray
    mix_sources: np.ndarray
    mix_weights: np.ndarray
    start: int
    stop: int


def _reading(streams: int) -> Callable[..., float]:
    @inner_loop
    def read_runs(
        e: Emitter,
        target: Value,
        stride: Value,
        adds: Value,
        entries: Value,
        step: Value,
        lead: Value,
        factors: Value,
        first: Value,
        count: Value,
        origin: Value,
    ) -> Value:
        """Reads `count` values, from `first`, of sources of one kind whose entries are `step` bytes
        apart, and prefetches those whose entries lie `lead` bytes further on.

        Each one's `factor * (values - origin)` goes `stride` bytes after the last one's, with zeros
        to fill a vector. With a stride of 0 they are added up, and with `adds` onto the target.
        The result is 0 if all deltas were finite, and else NaN.
        """
        b, check, spare = e.builder, e.variable(), cgutils.alloca_once(e.builder, e.vector, streams)
        places = [e.at(entries, stream, step) for stream in range(streams)]
        own, coming = ([e.load(e.at(x, by), ADDRESS) for x in places] for by in (0, lead))
        factors = [e.repeated(e.load(e.at(factors, i, 8), ir.DoubleType())) for i in range(streams)]
        has_origin = b.trunc(b.lshr(own[0], ADDRESS(2)), _BIT)
        adds, is_sum = b.trunc(adds, _BIT), b.icmp_signed("==", stride, ADDRESS(0))

        def put(index: Value, vectors: list[Value]) -> None:
            place = e.at(target, index, e.itemsize)
            start = b.select(has_origin, e.load(e.at(origin, index, e.itemsize)), e.zero)
            # An infinity that stayed is a delta of zero.
            deltas = [
                b.select(b.fcmp_ordered("==", x, start), e.zero, e.subtract(x, start))
                for x in vectors
            ]
            with b.if_else(is_sum) as (as_sum, as_rows):
                with as_sum:
                    total = b.select(adds, e.load(place), e.zero)
                    for delta, factor in zip(deltas, factors, strict=True):
                        total = e.multiply_add(delta, factor, total)
                    e.store(place, total)
                with as_rows:
                    zeros = e.zero
                    for row, (delta, factor) in enumerate(zip(deltas, factors, strict=True)):
                        e.store(e.at(place, row, stride), e.multiply(delta, factor))
                        zeros = e.multiply_add(delta, e.zero, zeros)
                    check.value = e.add(check.value, zeros)

        def run(itemsize: int, widened: Callable[[Value], Value]) -> None:
            sources, ahead = (
                [e.at(b.lshr(x, ADDRESS(3)), first, itemsize) for x in part]
                for part in (own, coming)
            )
            whole = b.and_(count, ADDRESS(-e.lanes))
            with e.loop(whole, e.lanes) as index:
                for source in ahead:
                    e.prefetch(e.at(source, index, itemsize))
                put(index, [widened(e.at(source, index, itemsize)) for source in sources])
            with b.if_then(b.icmp_signed("<", whole, count)):
                rests = [e.at(b.ptrtoint(spare, ADDRESS), i, VECTOR_BYTES) for i in range(streams)]
                for source, rest in zip(sources, rests, strict=True):
                    e.store(rest, e.zero)
                    ends = e.pointer(rest), e.pointer(e.at(source, whole, itemsize))
                    cgutils.raw_memcpy(b, *ends, b.sub(count, whole), itemsize)
                put(whole, list(map(widened, rests)))

        kind = b.and_(own[0], ADDRESS(addresses.KIND_BITS))
        for known, reader in _readers(e).items():
            with b.if_then(b.icmp_signed("==", kind, ADDRESS(known))):
                run(*reader)
        return e.across(e.add, check.value)

    return read_runs


def _readers(e: Emitter) -> dict[int, tuple[int, Callable[[Value], Value]]]:
    """For each kind of entry, its bytes a value and how a vector is loaded."""
    b, words = e.builder, ir.VectorType(WORD, e.lanes)

    def bfloat16(address: Value) -> Value:
        bits = b.zext(e.load(address, ir.VectorType(HALF_WORD, e.lanes)), words)
        return b.bitcast(b.shl(bits, words([16] * e.lanes)), e.vector)

    def float16(address: Value) -> Value:
        return b.fpext(e.load(address, ir.VectorType(ir.HalfType(), e.lanes)), e.vector)

    halves = {addresses.BFLOAT16: (2, bfloat16)}
    halves |= {addresses.FLOAT16: (2, float16)} if READS_FLOAT16 else {}
    return {addresses.WORKING: (e.itemsize, e.load), **(halves if e.itemsize == 4 else {})}


_read_one, _read_several = _reading(1), _reading(_STREAMS)


@inner_loop
def copy_bytes(e: Emitter, target: Value, source: Value, count: Value) -> None:
    cgutils.raw_memcpy(e.builder, e.pointer(target), e.pointer(source), count, 1)


@inner_loop
def _clear_bytes(e: Emitter, target: Value, count: Value) -> None:
    cgutils.memset(e.builder, e.pointer(target), count, 0)


@inner_loop
def _scale(e: Emitter, row: Value, count: Value, factor: Value) -> None:
    with e.loop(count) as at:
        e.store(e.at(row, at), e.multiply(e.load(e.at(row, at)), e.repeated(factor)))


@inner_loop
def _mix(
    e: Emitter,
    target: Value,
    first: Value,
    stride: Value,
    rows: Value,
    weights: Value,
    count: Value,
) -> None:
    """Sets `_MIXED_BYTES` of `target` to the sum of `count` rows times their weights."""
    sums = {offset: e.variable() for offset in range(0, _MIXED_BYTES, VECTOR_BYTES)}
    with e.loop(count, 1) as term:
        row = e.at(first, e.load(e.at(rows, term, 8), ADDRESS), stride)
        weight = e.repeated(e.load(e.at(weights, term, 8), ir.DoubleType()))
        for offset, total in sums.items():
            total.value = e.multiply_add(e.load(e.at(row, offset)), weight, total.value)
    for offset, total in sums.items():
        e.store(e.at(target, offset), total.value)


@subroutine
def _read_sources(
    job: Job, start: int, stop: int, tile: np.ndarray, target: Value, stride: Value, keeps: Value
) -> float:
    """Puts each source's columns `stride` bytes after the last one's; with 0, adds them all up.

    `keeps` says that the first is added too. The tile's last row is used for the origin.
    """
    table, edges, itemsize, step = job.table, job.edges, tile.itemsize, job.table.strides[0]
    sources, origin = len(table), tile.ctypes.data + (len(tile) - 1) * tile.strides[0]
    leaf, beyond, check = 0, len(edges) - 1, 0.0
    while beyond - leaf > 1:
        middle = (leaf + beyond) >> 1
        leaf, beyond = (middle, beyond) if edges[middle] <= start else (leaf, middle)
    while start < stop:
        first, count = start - edges[leaf], min(edges[leaf + 1], stop) - start
        lead, source = _STREAMS * (1 + _AHEAD_BYTES // (itemsize * count + 256)), -len(job.origin)
        while source < sources:
            place, apart, adds = target + source * stride, stride, source + keeps > 0
            entries = np.int64(table.ctypes.data) + source * step + 8 * leaf
            factors = np.int64(job.factors.ctypes.data) + 8 * source + 8
            ahead = max(min(lead, sources - source - _STREAMS), 0) * step
            alike = 0
            if source < 0:
                place, apart, adds, ahead = np.int64(origin), 0, False, 0
                entries = np.int64(job.origin.ctypes.data) + 8 * leaf
            else:
                for other in range(source, min(source + _STREAMS, sources)):
                    alike += (table[other, leaf] ^ table[source, leaf]) & 7 == 0
            if alike == _STREAMS:
                check += _read_several(
                    tile, place, apart, adds, entries, step, ahead, factors, first, count, origin
                )
                source += _STREAMS
            else:
                check += _read_one(
                    tile, place, apart, adds, entries, step, ahead, factors, first, count, origin
                )
                source += 1
        target, start, leaf = target + count * itemsize, start + count, leaf + 1
    return check


@kernel
def read_tile(job: Job, start: int, stop: int, tile: np.ndarray) -> float:
    """Fills the tile's rows with these columns, and zeros up to the next 512 bytes.

    Its last row is used for the origin. The result is NaN unless all deltas were finite.
    """
    top, stride, used = np.int64(tile.ctypes.data), tile.strides[0], (stop - start) * tile.itemsize
    first = top + job.source_row * stride
    check = _read_sources(job, start, stop, tile, first, stride, np.int64(0))
    for source in range(len(job.table) if used & 511 else 0):
        _clear_bytes(tile, first + source * stride + used, -used & 511)
    for at in range(0, used if len(job.mix_rows) else 0, _MIXED_BYTES):
        for line in range(len(job.mix_rows)):
            term, count = job.mix_edges[line], job.mix_edges[line + 1] - job.mix_edges[line]
            which, weights = job.mix_sources.ctypes.data, job.mix_weights.ctypes.data
            place = top + job.mix_rows[line] * stride + at
            _mix(tile, place, top + at, stride, which + 8 * term, weights + 8 * term, count)
    return check


@kernel
def add_up(job: Job, tile: np.ndarray, width: int, total: np.ndarray, kept: float) -> None:
    """Sets `total`, which has the job's columns, to `kept` times itself plus the sources."""
    sums, itemsize, leaf = np.int64(tile.ctypes.data), tile.itemsize, 0
    start, keeps = job.start, np.int64(kept != 0)
    while start < job.stop:
        while job.edges[leaf + 1] <= start:
            leaf += 1
        stop = min(start + width, job.edges[leaf + 1], job.stop)
        place = np.int64(total.ctypes.data) + (start - job.start) * itemsize
        if keeps:
            copy_bytes(tile, sums, place, (stop - start) * itemsize)
            _scale(tile, sums, (stop - start) * itemsize, kept)
        _read_sources(job, start, stop, tile, sums, np.int64(0), keeps)
        copy_bytes(tile, place, sums, (stop - start) * itemsize)
        start = stop
