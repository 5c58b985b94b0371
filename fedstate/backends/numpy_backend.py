"""NumPy: for updates in host memory. It reads them where they lie, in tiles, on every core."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import attrs
import numpy as np

from fedstate.backends import dtypes, host_kernels, threads
from fedstate.backends.base import Array, Backend, Rows, T
from fedstate.backends.host_rows import Block, HostRows, read_flat
from fedstate.backends.tiles import Spec, Tile, Tiling, tiling

# A tile is wide enough to hide the cost of a NumPy call, and small enough to stay in cache.
_TILE_WIDTH = 1 << 17
_TILE_VALUES = 1 << 21
# Rows a power of two apart would evict each other from the cache.
_ROW_PADDING = 16
# A sum takes the clients in groups, so that its tiles stay wide.
_SUM_GROUP = 8


class NumpyBackend(Backend):
    name = "numpy"
    compiles = fuses = False

    def __init__(self) -> None:
        self.use_numpy_names(np)
        self.take = _take

    def cast(self, value: Any, dtype: np.dtype) -> Array:
        return np.asarray(value).astype(dtype, copy=False)

    def positions(self, vector: Array) -> Array:
        return np.arange(len(vector), dtype=np.int32)

    def dtype(self, array: Array) -> np.dtype:
        dtype: np.dtype = array.dtype
        if dtype.kind in "SUOT":
            return dtypes.STRING
        return dtype if dtype.isnative else dtype.newbyteorder("=")

    def place_like(self, value: Any, model: Array) -> Array:
        return np.asarray(value)

    def snapshot(self, array: Array) -> Array:
        return np.array(array, dtype=array.dtype if array.dtype.isnative else self.dtype(array))

    def computing_on(self, specs: Sequence[Spec]) -> contextlib.AbstractContextManager[Any]:
        return np.errstate(all="ignore")

    def compile(
        self, function: Callable[..., T], static: Sequence[int] = (), xla: bool = True
    ) -> Callable[..., T]:
        return function

    def cond(self, condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        return if_true() if condition else if_false()

    def while_loop(self, condition: Callable[[T], Array], body: Callable[[T], T], start: T) -> T:
        while condition(start):
            start = body(start)
        return start

    def normal(self, key: Array, shape: Sequence[int], dtype: np.dtype) -> Array:
        return np.random.default_rng(key.view(np.uint32)).standard_normal(shape, dtype)

    def deltas(
        self,
        values: Any,
        origin: Sequence[Array] | None,
        specs: tuple[Spec, ...],
        stacked: bool,
        is_finite: bool,
    ) -> Rows:
        blocks = HostRows.of(self, values).blocks if stacked else list(map(Block, values))
        clients = len(values[0]) if stacked and values else len(values)
        return HostRows(self, specs, blocks, clients, origin, is_finite=is_finite)

    def leaf_specs(self, rows: Rows) -> tuple[Spec, ...]:
        return self.working_specs(HostRows.of(self, rows).specs)

    def keep(self, rows: Rows, mask: Array) -> Rows:
        return HostRows.of(self, rows).select(mask)

    def keep_entries(self, vector: Array, mask: Array) -> Array:
        return vector[mask]

    def scale(self, rows: Rows, factors: Array) -> Rows:
        host = HostRows.of(self, rows)
        if (factors == 1).all():
            return host
        return attrs.evolve(host, scales=factors if host.scales is None else host.scales * factors)

    def join(self, chunks: Sequence[Rows]) -> Rows:
        hosts = [HostRows.of(self, chunk) for chunk in chunks]
        scales = [np.ones(h.clients) if h.scales is None else h.scales for h in hosts]
        return attrs.evolve(
            hosts[0],
            blocks=[block for host in hosts for block in host.blocks],
            clients=sum(host.clients for host in hosts),
            scales=np.concatenate(scales) if any(h.scales is not None for h in hosts) else None,
        )

    def as_matrix(self, rows: Rows, present: Array, dtype: np.dtype) -> Array:
        host = HostRows.of(self, rows).select(present)
        ends = np.cumsum([0, *(spec.size for spec in host.specs)])
        matrix = np.empty((host.clients, ends[-1]), dtype)
        for leaf in range(len(host)):
            host.read_leaf(leaf, matrix[:, ends[leaf] : ends[leaf + 1]])
        return matrix

    def map_columns(self, function: Callable[[Array], Array], rows: Rows) -> list[Array]:
        host = HostRows.of(self, rows)
        plan, thread_count = _plan(host)
        flat = self._allocate(plan)

        def work(tiles: Sequence[Tile]) -> None:
            buffers = _Buffers(host, tiles)
            for tile in tiles:
                flat[tile.dtype][tile.span] = function(buffers.read(host, tile))

        threads.share(work, plan.tiles, thread_count)
        return _leaves(flat, plan, host.specs)

    def reduce_columns(
        self,
        function: Callable[[Array], Array],
        combine: Callable[..., Array],
        rows: Rows,
        start: T,
    ) -> T:
        host = HostRows.of(self, rows)
        plan, thread_count = _plan(host)

        def work(tiles: Sequence[Tile]) -> T:
            buffers = _Buffers(host, tiles)
            results = (function(buffers.read(host, tile)) for tile in tiles)
            return functools.reduce(combine, results, start)

        return functools.reduce(combine, threads.share(work, plan.tiles, thread_count))

    def map_leaves(
        self, function: Callable[..., Sequence[Array]], outputs: int, *operands: Sequence[Array]
    ) -> list[list[Array]]:
        specs = tuple(map(self.spec, operands[0]))
        plan = tiling(specs, _TILE_WIDTH)
        flats = [
            {
                dtype: np.empty(plan.sizes[dtype], self.dtype(leaf))
                for dtype, leaf in dict(zip((s.dtype for s in specs), leaves, strict=True)).items()
            }
            for leaves in operands[:outputs]
        ]

        def work(tiles: Sequence[Tile]) -> None:
            for tile in tiles:
                results = function(*(read_flat(leaves, tile) for leaves in operands))
                for flat, result in zip(flats, results, strict=True):
                    flat[tile.dtype][tile.span] = result

        threads.share(work, plan.tiles, threads.threads_for(sum(plan.sizes.values())))
        return [_leaves(flat, plan, specs) for flat in flats]

    def weighted_sum(
        self,
        rows: Rows,
        factors: Array,
        base: Sequence[Array] | None = None,
        base_factor: Array = 1,
    ) -> list[Array]:
        host = HostRows.of(self, rows)
        if not host.specs:
            return []
        if host.scales is not None:
            factors, host = factors * host.scales, attrs.evolve(host, scales=None)
        plan = tiling(host.specs, _TILE_VALUES // _SUM_GROUP)
        groups = [(host.select(mask), factors[mask]) for mask in _groups(factors != 0, plan)]
        is_reusable = isinstance(base, _Sum) and base.specs == host.specs
        flat = cast(_Sum, base).flat if is_reusable else self._allocate(plan)
        has_base = base is not None and base_factor != 0

        def work(tiles: Sequence[Tile]) -> None:
            buffers = _Buffers(groups[0][0] if groups else host, tiles)
            for tile in tiles:
                total = flat[tile.dtype][tile.span]
                if base is not None and has_base:
                    old = total if is_reusable else read_flat(base, tile)
                    np.multiply(old, total.dtype.type(base_factor), out=total)
                elif not groups:
                    total.fill(0)
                for index, (group, weights) in enumerate(groups):
                    is_stacked = len(weights) > 1 and group.blocks[0].rows is not None
                    columns = group.views(tile) if is_stacked else None
                    columns = buffers.read(group, tile) if columns is None else columns
                    weights = weights.astype(total.dtype)
                    if has_base or index:
                        total += _mix(weights, columns, None)
                    else:
                        _mix(weights, columns, total)

        threads.share(work, plan.tiles, threads.threads_for(_values(host)))
        result = _Sum(_leaves(flat, plan, host.specs))
        result.flat, result.specs = flat, host.specs
        return result

    def squared_norms(self, rows: Rows, start: Array) -> Array:
        host = HostRows.of(self, rows)
        plan, thread_count = _plan(host)

        def work(tiles: Sequence[Tile]) -> Array:
            total, buffers = np.zeros_like(start), _Buffers(host, tiles)
            for tile in tiles:
                if isinstance(views := host.views(tile), list):
                    total += [np.dot(view, view) for view in views]
                else:
                    columns = buffers.read(host, tile) if views is None else views
                    total += np.matmul(columns[:, None, :], columns[:, :, None])[:, 0, 0]
            return total

        return sum(threads.share(work, plan.tiles, thread_count), start)

    def sort_columns(self, columns: Array, present: Array) -> Array:
        matrix, rows = host_kernels.ranks(columns, 0, len(columns))
        return matrix[rows]

    def rank_mean(self, columns: Array, present: Array, first: Array, last: Array) -> Array:
        matrix, rows = host_kernels.ranks(columns, int(first), int(last))
        # Dividing first keeps a sum of huge values finite.
        if len(rows) <= 2:
            return matrix[rows[0]] / 2 + matrix[rows[1]] / 2 if rows[1:] else matrix[rows[0]]
        shares = np.zeros(len(matrix), columns.dtype)
        shares[rows] = 1 / len(rows)
        return shares @ matrix

    def gram(self, columns: Array) -> Array:
        return host_kernels.gram(columns)

    def row_sums(self, columns: Array) -> Array:
        return columns @ np.ones(columns.shape[1], columns.dtype)

    def all_finite(self, leaves: Sequence[Array]) -> Array:
        plan = tiling(tuple(map(self.spec, leaves)), _TILE_WIDTH)

        def work(tiles: Sequence[Tile]) -> bool:
            return all(np.isfinite(read_flat(leaves, tile)).all() for tile in tiles)

        thread_count = threads.threads_for(sum(plan.sizes.values()))
        return np.bool_(all(threads.share(work, plan.tiles, thread_count)))

    def _allocate(self, plan: Tiling) -> dict[np.dtype, np.ndarray]:
        return {kind: np.empty(size, self.working_dtype(kind)) for kind, size in plan.sizes.items()}


class _Buffers:
    """One thread's room for the deltas of any of its tiles."""

    def __init__(self, host: HostRows, tiles: Sequence[Tile]) -> None:
        width = max((tile.width for tile in tiles), default=0) + _ROW_PADDING
        self._shape = (host.clients, width)
        self._by_dtype: dict[np.dtype, np.ndarray] = {}

    def read(self, host: HostRows, tile: Tile) -> np.ndarray:
        dtype = host.ops.working_dtype(tile.dtype)
        if dtype not in self._by_dtype:
            self._by_dtype[dtype] = np.empty(self._shape, dtype)
        return host.read(tile, self._by_dtype[dtype][: host.clients, : tile.width])


class _Sum(list[Array]):
    """The leaves of a weighted sum, with the flat buffers that the next sum can add to."""

    flat: dict[np.dtype, np.ndarray]
    specs: tuple[Spec, ...] = ()


def _take(array: np.ndarray, indices: Any, axis: int) -> np.ndarray:
    """As `np.take`, which would first copy the whole of a strided array."""
    return np.array(array[(slice(None),) * (axis % array.ndim) + (indices,)])


def _mix(weights: np.ndarray, columns: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    """`weights @ columns`. For a single row NumPy's product is slow."""
    if len(weights) == 1:
        return np.multiply(columns[0], weights[0], out=columns[0] if out is None else out)
    return np.matmul(weights, columns, out=out)


def _values(host: HostRows) -> int:
    return host.clients * sum(spec.size for spec in host.specs)


def _plan(host: HostRows) -> tuple[Tiling, int]:
    """Tiles that hold every client, and together only a small part of the cohort."""
    values = _values(host)
    thread_count = threads.threads_for(values)
    budget = min(_TILE_VALUES, max(values // (16 * thread_count), _TILE_WIDTH))
    width = min(_TILE_WIDTH, max(budget // max(host.clients, 1), 1))
    return tiling(host.specs, width), thread_count


def _groups(used: np.ndarray, plan: Tiling) -> list[np.ndarray]:
    """Masks that split the used clients into groups, the largest first."""
    size = max(_SUM_GROUP, _TILE_VALUES // max(sum(plan.sizes.values()), 1))
    order = np.cumsum(used) - 1
    return [used & (order // size == group) for group in range(-(-int(used.sum()) // size))]


def _leaves(flat: dict[np.dtype, np.ndarray], plan: Tiling, specs: Sequence[Spec]) -> list[Array]:
    spans = zip(specs, plan.spans, strict=True)
    return [flat[spec.dtype][span].reshape(spec.shape) for spec, span in spans]


BACKEND = NumpyBackend()
