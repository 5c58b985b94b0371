"""The clients' positions relative to each other, from one pass over their deltas."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedstate.aggregators.order_statistics import coordinate_median
from fedstate.backends import Array, Backend, dtypes
from fedstate.backends.kernels import Rows
from fedstate.folds.aggregator import Context
from fedstate.folds.cohort import Cohort, l2_norms, zeros_like

# If most norms are above this, all are scaled down, so that only outliers overflow.
_LARGE_NORM = 1e12
# A centre may be this many times farther, squared, from most clients than the best client is.
_OFF_CENTRE = 64.0
# Beyond this many clients, the products of all pairs take too much memory and time.
MOST_PAIRED = 1024
_BLOCK_ROWS = 256


class Geometry(NamedTuple):
    """Products of the deltas after centring, up to one common factor.

    Far from the centre, the distances of close models would be rounding noise. The centre is the
    client of median norm if that proves central, and else the coordinate median, which costs more
    but which no attacker can move.

    Attributes:
        gram: The products of all pairs.
        squares: Its diagonal, with infinity where that overflowed.
        sums: Each client's sum over all coordinates.
        doubt: 0, or NaN if a delta is not finite. A rule adds it to what it makes.
    """

    gram: Array
    squares: Array
    sums: Array
    doubt: Array

    @classmethod
    def of(cls, context: Context, cohort: Cohort) -> Geometry:
        ops, present, zeros = context.ops, cohort.present, zeros_like(context.ops, cohort.weights)

        def around(rows: Rows, doubt: Array, centre: Array = None) -> Geometry:
            gram, sums = ops.gram(rows, zeros, centre)
            squares = ops.sum(ops.where(identity(ops, zeros), gram, context.number(0)), 1)
            return cls(gram, far_unless_finite(ops, squares), far_unless_finite(ops, sums), doubt)

        sizes = far_unless_finite(ops, ops.squared_norms(ops.sample(cohort.deltas), zeros))
        is_typical = present & ops.equal(sizes, upper_median(ops, sizes, present))
        guess = ops.max(ops.positions(zeros) * ops.cast(is_typical, dtypes.INT32))
        quick = around(cohort.deltas, context.number(0), guess)
        radii = upper_median(ops, quick.squared_distances(ops), present)
        own = ops.take(radii, guess, axis=0)
        is_sound = ops.isfinite(quick.squares) & (own <= _OFF_CENTRE * radii)
        is_central = (own < _LARGE_NORM**2) & ops.all(~present | is_sound)
        return ops.cond(is_central, lambda: quick, lambda: around(*centred(context, cohort)))

    def squared_distances(self, ops: Backend) -> Array:
        return _distances(ops, self.squares, self.squares, self.gram)


def centred(context: Context, cohort: Cohort) -> tuple[Rows, Array]:
    """The deltas less their coordinate median, up to a common factor; and `Geometry.doubt`."""
    ops, present = context.ops, cohort.present
    norms, finite = l2_norms(ops, cohort.deltas, cohort.weights)
    typical = upper_median(
        ops, ops.minimum(far_unless_finite(ops, norms), _largest(context)), present
    )
    factor = ops.where(typical > _LARGE_NORM, 1 / typical, context.number(1))
    scaled = ops.scale(cohort.deltas, zeros_like(ops, norms) + factor)
    doubt = ops.where(ops.all(finite), context.number(0), context.number(np.nan))
    return ops.shift(scaled, coordinate_median(ops, scaled, present)), doubt


def is_large(cohort: Cohort, most: int = MOST_PAIRED) -> bool:
    """False where the number of rows is not known, as inside TFF."""
    return bool((cohort.weights.shape[0] or 0) > most)


def from_distances(
    context: Context, cohort: Cohort, function: Callable[[Array], Array]
) -> tuple[Array, Array, Array, Array]:
    """For each client, `function` of its ascending squared distances, and their median; and
    `Geometry.sums` and `doubt`. A large cohort's distances are taken a few rows at a time.
    """
    ops, present = context.ops, cohort.present
    if not is_large(cohort):
        geometry = Geometry.of(context, cohort)
        return *_summaries(ops, geometry.squared_distances(ops), present, function), *geometry[2:]
    (deltas, doubt), zeros = centred(context, cohort), zeros_like(ops, cohort.weights)
    squares, count = far_unless_finite(ops, ops.squared_norms(deltas, zeros)), zeros.shape[0]
    sums = ops.reduce_columns(lambda x: ops.sum(x, 1), operator.add, deltas, zeros)

    def with_block(carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        first, old = carry
        rows = ops.minimum(first + ops.cast(np.arange(_BLOCK_ROWS), dtypes.INT32), count - 1)
        products = ops.reduce_columns(
            lambda x: ops.matmul(ops.take(x, rows, axis=0), ops.transpose(x)),
            operator.add,
            deltas,
            ops.full((_BLOCK_ROWS, count), 0, max(leaf.dtype for leaf in context.leaves)),
        )
        wide = ops.cast(squares, ops.dtype(products))
        distances = _distances(ops, ops.take(wide, rows, axis=0), wide, products)
        places = ops.positions(zeros) - first
        inside, places = (
            (places >= 0) & (places < _BLOCK_ROWS),
            ops.clip(places, 0, _BLOCK_ROWS - 1),
        )
        pairs = zip(_summaries(ops, distances, present, function), old, strict=True)
        new = [ops.where(inside, context.number(ops.take(x, places, axis=0)), y) for x, y in pairs]
        return first + ops.cast(_BLOCK_ROWS, dtypes.INT32), new

    start = ops.cast(0, dtypes.INT32), [zeros, zeros]
    found, radii = ops.while_loop(lambda carry: carry[0] < count, with_block, start)[1]
    return found, radii, far_unless_finite(ops, sums), doubt


def _summaries(
    ops: Backend, distances: Array, present: Array, function: Callable[[Array], Array]
) -> tuple[Array, Array]:
    ordered = _ascending(ops, distances, present)
    return function(ordered), ops.take(ordered, ops.count(present) // 2, axis=1)


def _distances(ops: Backend, own: Array, others: Array, products: Array) -> Array:
    return ops.maximum(far_unless_finite(ops, own[:, None] + others - 2 * products), 0.0)


def _ascending(ops: Backend, values: Array, present: Array) -> Array:
    return ops.sort(ops.where(present, values, ops.cast(np.inf, ops.dtype(values))), -1)


def upper_median(ops: Backend, values: Array, present: Array) -> Array:
    """Along the last axis, which has an entry for each client."""
    return ops.take(_ascending(ops, values, present), ops.count(present) // 2, axis=-1)


def identity(ops: Backend, vector: Array) -> Array:
    rows = ops.positions(vector)
    return ops.equal(rows[:, None], rows)


def far_unless_finite(ops: Backend, values: Array) -> Array:
    return ops.where(ops.isfinite(values), values, ops.cast(np.inf, ops.dtype(values)))


def _largest(context: Context) -> float:
    """A norm whose reciprocal every leaf can still hold."""
    narrowest = min((leaf.dtype for leaf in context.leaves), default=context.dtype)
    return float(np.finfo(narrowest).max) / 1e8
