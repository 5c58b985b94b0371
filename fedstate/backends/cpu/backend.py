"""NumPy and Numba: for updates in host memory, which are read where they lie, on every core."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fedstate.backends import dtypes
from fedstate.backends.base import Array, Nest, T
from fedstate.backends.cpu import elementwise, steps
from fedstate.backends.cpu.host_leaves import Flat, specs_of
from fedstate.backends.cpu.host_rows import HostRows
from fedstate.backends.cpu.sources import Block, Sources
from fedstate.backends.kernels import Backend, Rows
from fedstate.backends.tiles import Spec
from fedstate.settings import imported_on_use

if TYPE_CHECKING:
    from fedstate.backends.cpu import passes
else:
    passes = imported_on_use("fedstate.backends.cpu.passes")


class NumpyBackend(Backend):
    name = "numpy"
    is_eager = True
    has_static_shapes = fuses = False

    def __init__(self) -> None:
        self.use_numpy_names(np)
        self.take, self.sum, self.all = _take, _reduction(np.add), _reduction(np.logical_and)
        self.argsort = functools.partial(np.argsort, kind="stable")
        # A small round would spend much of its time on these.
        self._zeros = functools.lru_cache(64)(super().zeros)
        self.working_specs = functools.lru_cache(64)(super().working_specs)  # type: ignore[method-assign]

    def cast(self, value: Array, dtype: np.dtype) -> Array:
        return np.asarray(value).astype(dtype, copy=False)

    def positions(self, vector: Array) -> Array:
        return np.arange(len(vector), dtype=np.int32)

    def zeros(self, specs: tuple[Spec, ...]) -> list[Array]:
        return list(self._zeros(specs))

    def count(self, mask: Array) -> Array:
        return np.int32(np.count_nonzero(mask))

    def dtype(self, array: Array) -> np.dtype:
        return dtypes.standard(array.dtype)

    def specs(self, leaves: Sequence[Array]) -> tuple[Spec, ...]:
        return specs_of(leaves)

    def place_like(self, value: Array, model: Array) -> Array:
        return np.asarray(value)

    def snapshot(self, array: Array) -> Array:
        return np.array(array, dtype=array.dtype if array.dtype.isnative else self.dtype(array))

    def computing_on(self, specs: Sequence[Spec]) -> contextlib.AbstractContextManager[object]:
        return np.errstate(all="ignore")

    def compile(
        self, function: Callable[..., T], static: Sequence[int] = (), xla: bool | None = None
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
        self, values: Nest, origin: Sequence[Array] | None, specs: tuple[Spec, ...], stacked: bool
    ) -> Rows:
        clients = len(values[0]) if stacked and values else len(values)
        block = Block(values, clients, stacked, from_origin=bool(origin))
        return HostRows(Sources(self, specs, [block], origin), (steps.identity(clients),))

    def leaf_specs(self, rows: Rows) -> tuple[Spec, ...]:
        return self.working_specs(HostRows.of(self, rows).specs)

    def keep(self, rows: Rows, mask: Array) -> Rows:
        return HostRows.of(self, rows).kept(mask)

    def keep_entries(self, vector: Array, mask: Array) -> Array:
        return vector[mask]

    def scale(self, rows: Rows, factors: Array) -> Rows:
        return HostRows.of(self, rows).scaled(factors) if rows else rows

    def shift(self, rows: Rows, centre: Sequence[Array]) -> Rows:
        host = HostRows.of(self, rows)
        both = HostRows.joined([host, HostRows.of(self, [x[None] for x in centre])])
        return both.then(steps.subtracting_last(host.clients)) if rows else rows

    def mix(self, rows: Rows, members: Array, shares: Array) -> Rows:
        return HostRows.of(self, rows).then(*steps.mixing(members, shares)) if rows else rows

    def join(self, chunks: Sequence[Rows]) -> Rows:
        return HostRows.joined([HostRows.of(self, chunk) for chunk in chunks])

    def sample(self, rows: Rows) -> Rows:
        (parts,) = passes.each(HostRows.of(self, rows), lambda x: [y for _, y in x], last_only=True)
        return parts

    def as_matrix(self, rows: Rows, present: Array, dtype: np.dtype) -> Array:
        host = HostRows.of(self, rows).kept(present)
        flat, plan = passes.mapped(host, lambda columns: columns, host.clients)
        if len(flat) == 1:
            return flat.popitem()[1].astype(dtype, copy=False)
        return np.concatenate(
            [flat[kind][:, span] for kind, span, _ in plan.places], 1, dtype=dtype
        )

    def map_columns(self, function: Callable[[Array], Array], rows: Rows) -> list[Array]:
        return Flat(*passes.mapped(HostRows.of(self, rows), function))

    def reduce_columns(
        self,
        function: Callable[[Array], Array],
        combine: Callable[..., Array],
        rows: Rows,
        start: T,
    ) -> T:
        parts = passes.each(
            HostRows.of(self, rows),
            lambda tiles: functools.reduce(combine, (function(x) for _, x in tiles), start),
        )
        return functools.reduce(combine, parts)

    def map_leaves(
        self, function: Callable[..., Sequence[Array]], outputs: int, *operands: Sequence[Array]
    ) -> list[list[Array]]:
        return elementwise.map_leaves(function, outputs, *operands)

    def weighted_sum(
        self,
        rows: Rows,
        factors: Array,
        base: Sequence[Array] | None = None,
        base_factor: Array = 1,
    ) -> list[Array]:
        if not (host := HostRows.of(self, rows)).specs:
            return []
        if len(host.steps) > 1:
            total = passes.rank_means(host.then(steps.Step.of(factors[None])), 0, 1)
            host, factors = HostRows.of(self, [x[None] for x in total]), np.ones(1)
        if not np.count_nonzero(factors):
            host, factors = (
                HostRows.of(self, [x[None] for x in self.zeros(self.leaf_specs(host))]),
                np.ones(1),
            )
        return passes.weighted_sum(host.scaled(factors).kept(factors != 0), base, base_factor)

    def squared_norms(self, rows: Rows, start: Array) -> Array:
        return start + passes.sizes(HostRows.of(self, rows), squares=True) if rows else start

    def largest_sizes(self, rows: Rows, zeros: Array) -> Array:
        return zeros + passes.sizes(HostRows.of(self, rows), squares=False) if rows else zeros

    def central_means(self, rows: Rows, present: Array, spare: int) -> list[Array]:
        host = HostRows.of(self, rows).kept(present)
        return passes.rank_means(host, 0, host.clients - spare, is_central=True)

    def rank_means(self, rows: Rows, present: Array, first: Array, last: Array) -> list[Array]:
        return passes.rank_means(HostRows.of(self, rows).kept(present), int(first), int(last))

    def gram(self, rows: Rows, zeros: Array, centre: Array = None) -> tuple[Array, Array]:
        if not rows:
            return zeros[:, None] + zeros, zeros
        return passes.gram(HostRows.of(self, rows), -1 if centre is None else int(centre))

    def all_finite(self, leaves: Sequence[Array]) -> Array:
        return np.bool_(elementwise.all_finite(leaves))


def _reduction(function: np.ufunc) -> Callable[..., Array]:
    """As `np.sum` or `np.all`, in half the time for a few numbers."""
    return lambda array, axis=None, **options: function.reduce(array, axis, **options)


def _take(array: np.ndarray, indices: Array, axis: int) -> np.ndarray:
    """As `np.take`, which would first copy the whole of a strided array."""
    return np.array(array[(slice(None),) * (axis % array.ndim) + (indices,)])


BACKEND = NumpyBackend()
