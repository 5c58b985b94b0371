"""The kernels on arrays of static shape, which TensorFlow and JAX share and XLA fuses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fedstate.backends import dtypes, offsets
from fedstate.backends.base import Array, T
from fedstate.backends.kernels import Backend, Rows
from fedstate.backends.networks import network
from fedstate.backends.tiles import Spec, Tile, Tiling, tiling

# A network is unrolled for every tile, so larger ones take too long to compile.
_NETWORK_ROWS = 32
# Few tiles compile quickly; several keep the temporaries a small part of the cohort.
_TILES = 8
_LEAST_TILE_WIDTH = 1 << 18


class StaticKernels(Backend):
    is_eager = False
    has_static_shapes = fuses = True

    def deltas(
        self, values: Array, origin: Sequence[Array] | None, specs: tuple[Spec, ...], stacked: bool
    ) -> Rows:
        if origin is None and not stacked:  # Some clients' deltas may be wider than others'.
            kinds = [spec.dtype for spec in self.working_specs(specs)]
            values = [list(map(self.cast, one, kinds)) for one in values]
        leaves = values if stacked else [self.stack(leaf) for leaf in zip(*values, strict=True)]
        origins = [None] * len(leaves) if origin is None else origin
        return [offsets.subtract(self, *pair) for pair in zip(leaves, origins, strict=True)]

    def keep(self, rows: Rows, mask: Array) -> Rows:
        return [self.keep_entries(leaf, self.along_rows(mask, leaf)) for leaf in rows]

    def keep_entries(self, vector: Array, mask: Array) -> Array:
        return self.where(mask, vector, self.cast(0, self.dtype(vector)))

    def scale(self, rows: Rows, factors: Array) -> Rows:
        return [leaf * self.along_rows(self.cast(factors, self.dtype(leaf)), leaf) for leaf in rows]

    def shift(self, rows: Rows, centre: Sequence[Array]) -> Rows:
        return [leaf - own for leaf, own in zip(rows, centre, strict=True)]

    def mix(self, rows: Rows, members: Array, shares: Array) -> Rows:
        matrix = self.cast(members, self.dtype(shares)) * shares[:, None]

        def mixed(leaf: Array, spec: Spec) -> Array:
            if not spec.size:
                return self.take(leaf, self.positions(shares) * 0, axis=0)
            flat = self.matmul(self.cast(matrix, spec.dtype), self.reshape(leaf, (-1, spec.size)))
            return self.reshape(flat, (-1, *spec.shape))

        return list(map(mixed, rows, self.leaf_specs(rows)))

    def join(self, chunks: Sequence[Rows]) -> Rows:
        return [self.concatenate(leaves, 0) for leaves in zip(*chunks, strict=True)]

    def as_matrix(self, rows: Rows, present: Array, dtype: np.dtype) -> Array:
        pairs = zip(rows, self.leaf_specs(rows), strict=True)
        flat = [
            self.cast(self.reshape(x, (-1, spec.size)), dtype) for x, spec in pairs if spec.size
        ]
        return self.concatenate(flat, 1)[present]

    def map_columns(self, function: Callable[[Array], Array], rows: Rows) -> list[Array]:
        plan = self._tiling(rows)
        parts = {dtype: [self.full((0,), 0, dtype)] for dtype in plan.sizes}
        for tile, columns in self._read(rows, plan):
            parts[tile.dtype].append(function(columns))
        flat = {dtype: self.concatenate(results, 0) for dtype, results in parts.items()}
        return [self.reshape(flat[dtype][span], shape) for dtype, span, shape in plan.places]

    def reduce_columns(
        self,
        function: Callable[[Array], Array],
        combine: Callable[..., Array],
        rows: Rows,
        start: T,
    ) -> T:
        for _, columns in self._read(rows, self._tiling(rows)):
            start = combine(start, self.cast(function(columns), self.dtype(start)))
        return start

    def map_leaves(
        self, function: Callable[..., Sequence[Array]], outputs: int, *operands: Sequence[Array]
    ) -> list[list[Array]]:
        results = [function(*leaves) for leaves in zip(*operands, strict=True)]
        return [[result[output] for result in results] for output in range(outputs)]

    def weighted_sum(
        self,
        rows: Rows,
        factors: Array,
        base: Sequence[Array] | None = None,
        base_factor: Array = 1,
    ) -> list[Array]:
        sums = [self.sum(leaf, 0) for leaf in self.scale(rows, factors)]
        if base is None:
            return sums
        pairs = zip(base, sums, strict=True)
        return [self.cast(base_factor, self.dtype(old)) * old + new for old, new in pairs]

    def squared_norms(self, rows: Rows, start: Array) -> Array:
        for leaf in rows:
            squares = self.sum(leaf * leaf, tuple(range(1, len(leaf.shape))))
            start = start + self.cast(squares, self.dtype(start))
        return start

    def largest_sizes(self, rows: Rows, zeros: Array) -> Array:
        return self.reduce_columns(lambda x: self.max(self.abs(x), 1), self.maximum, rows, zeros)

    def gram(self, rows: Rows, zeros: Array, centre: Array = None) -> tuple[Array, Array]:
        products, sums, dtype = zeros[:, None] + zeros, zeros, self.dtype(zeros)
        for _, columns in self._read(rows, self._tiling(rows)):
            columns = columns if centre is None else columns - self.take(columns, centre, axis=0)
            products += self.cast(self.matmul(columns, self.transpose(columns)), dtype)
            sums += self.cast(self.sum(columns, 1), dtype)
        return products / 2 + self.transpose(products) / 2, sums

    def central_means(self, rows: Rows, present: Array, spare: int) -> list[Array]:
        n, ranks = self.count(present), self.positions(present)[:, None]
        lower, kept = self.cast(np.arange(spare), dtypes.INT32), n - spare

        def mean(columns: Array) -> Array:
            ordered, dtype = self._sorted(columns, present, stack=True), self.dtype(columns)

            def rank(index: Array) -> Array:
                return self.take(ordered, self.maximum(self.minimum(index, n - 1), 0), axis=0)

            # In sorted order, the values that stay are adjacent.
            median = rank((n - 1) // 2) / 2 + rank(n // 2) / 2
            drops_lower = median - rank(lower) > rank(lower + kept) - median
            first = self.cast(self.sum(self.cast(drops_lower, dtypes.INT32), 0), dtypes.INT32)
            inside = self.keep_entries(ordered, (ranks >= first) & (ranks < first + kept))
            return self.sum(inside * (1 / self.cast(self.maximum(kept, 1), dtype)), 0)

        return self.map_columns(mean, rows)

    def rank_means(self, rows: Rows, present: Array, first: Array, last: Array) -> list[Array]:
        ranks = self.positions(present)
        inside = (ranks >= first) & (ranks < last)

        def mean(columns: Array) -> Array:
            dtype = self.dtype(columns)
            share = 1 / self.cast(self.maximum(last - first, 1), dtype)
            ordered = self._sorted(columns, present, stack=False)
            if isinstance(ordered, list):
                # One expression with one result, which XLA fuses into a single pass.
                total = sum(self.keep_entries(x, inside[i]) * share for i, x in enumerate(ordered))
            else:
                total = self.sum(self.keep_entries(ordered, inside[:, None]) * share, 0)
            return self.where(self.all(self.isfinite(columns), 0), total, self.cast(np.nan, dtype))

        return self.map_columns(mean, rows)

    def _sorted(self, columns: Array, present: Array, stack: bool) -> Array:
        columns = self.where(
            present[:, None], columns, self.cast(float("inf"), self.dtype(columns))
        )
        clients = columns.shape[0]
        if not self.fuses or clients > _NETWORK_ROWS:
            return self.sort(columns, 0)
        rows = [columns[client] for client in range(clients)]
        for low, high, _, _ in network(clients, 0, clients):
            a, b = rows[low], rows[high]
            rows[low], rows[high] = self.minimum(a, b), self.maximum(a, b)
        return self.stack(rows) if stack else rows

    def _tiling(self, rows: Rows) -> Tiling:
        specs = self.leaf_specs(rows)
        width = max(sum(spec.size for spec in specs) // _TILES, _LEAST_TILE_WIDTH)
        return tiling(specs, width)

    def _read(self, rows: Rows, plan: Tiling) -> Iterator[tuple[Tile, Array]]:
        for tile in plan.tiles:
            parts = [
                self.reshape(rows[leaf][(slice(None), *where)], (-1, columns.stop - columns.start))
                for leaf, where, _, columns in tile.pieces
            ]
            yield tile, self.concatenate(parts, 1)
