"""The clients' positions relative to each other, from one pass over their deltas."""

from __future__ import annotations

import operator
from typing import NamedTuple

import numpy as np

from fedstate.aggregators.base import Context
from fedstate.aggregators.cohort import Cohort, zeros_like
from fedstate.aggregators.order_statistics import column_median
from fedstate.backends import Array, Backend

# If most norms are above this, all are scaled down, so that only outliers overflow.
_LARGE_NORM = 1e12


class Geometry(NamedTuple):
    """Products of the deltas after centring, up to one common factor.

    The centre is the coordinate median. Without one, the distances of close models would be
    rounding noise; with the mean or any one client, an attacker could make them so.
    """

    gram: Array
    # The diagonal of `gram`, with infinity where it overflowed.
    squares: Array
    # Each client's sum over all coordinates.
    sums: Array

    @classmethod
    def of(cls, context: Context, cohort: Cohort) -> Geometry:
        ops, present = context.ops, cohort.present
        zeros = zeros_like(ops, cohort.weights)
        typical = median_of(ops, ops.minimum(cohort.norms, _largest(context)), present)
        factor = ops.where(typical > _LARGE_NORM, 1 / typical, context.number(1))

        def products(columns: Array) -> Array:
            columns -= column_median(ops, columns, present)
            ones = ops.full((columns.shape[1], 1), 1, ops.dtype(columns))
            return ops.concatenate([ops.gram(columns), ops.matmul(columns, ones)], 1)

        start = zeros[:, None] + ops.concatenate([zeros, ops.full((1,), 0, context.dtype)], 0)
        deltas = ops.scale(cohort.deltas, zeros + factor)
        both = ops.reduce_columns(products, operator.add, deltas, start)
        gram, sums = both[:, :-1] / 2 + ops.transpose(both[:, :-1]) / 2, both[:, -1]
        squares = ops.sum(ops.where(identity(ops, present), gram, context.number(0)), 1)
        return cls(gram, far_unless_finite(ops, squares), far_unless_finite(ops, sums))

    def squared_distances(self, ops: Backend) -> Array:
        distances = self.squares[:, None] + self.squares - 2 * self.gram
        return ops.maximum(far_unless_finite(ops, distances), 0.0)


def median_of(ops: Backend, vector: Array, present: Array) -> Array:
    return column_median(ops, vector[:, None], present)[0]


def identity(ops: Backend, vector: Array) -> Array:
    rows = ops.positions(vector)
    return rows[:, None] == rows


def far_unless_finite(ops: Backend, values: Array) -> Array:
    return ops.where(ops.isfinite(values), values, ops.cast(np.inf, ops.dtype(values)))


def _largest(context: Context) -> float:
    """A norm whose reciprocal every leaf can still hold."""
    narrowest = min((leaf.dtype for leaf in context.leaves), default=context.dtype)
    return float(np.finfo(narrowest).max) / 1e8
