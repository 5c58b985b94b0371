"""Krum's scores in a cohort that loses one client after another, as Bulyan needs them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fedstate.aggregators.geometry import Geometry, identity, upper_median
from fedstate.backends import Array, Backend, dtypes
from fedstate.folds.cohort import ranks

# With so few neighbours equal scores are common, and they must come out equal to the last bit.
_FEW_NEIGHBOURS = 8
# How many of a client's neighbours are searched at a time for one that is left.
_WINDOW = 16


def neighbours(ops: Backend, members: Array, num_byzantine: int) -> Array:
    """How many count towards a score."""
    return ops.maximum(ops.count(members) - num_byzantine - 2, 1)


class Field(NamedTuple):
    """The clients that are `left`, and each one's Krum score among those.

    `edges` is the rank of the farthest neighbour that counts, and `exact` the score when it was
    last added up anew.
    """

    left: Array
    scores: Array
    edges: Array
    exact: Array


class Tournament:
    """Takes Krum's best client out, again and again. Each time, every score loses one term."""

    def __init__(
        self, ops: Backend, geometry: Geometry, present: Array, num_byzantine: int
    ) -> None:
        self._ops, self._num_byzantine, self._rows = ops, num_byzantine, ops.positions(present)
        distances, self._size = geometry.squared_distances(ops), ops.count(self._rows >= 0)
        self._ties = ranks(ops, present, upper_median(ops, distances, present), geometry.sums)
        # Finite, so that a term can be taken out again.
        dtype = ops.dtype(distances)
        far = ops.cast(np.finfo(dtype).max / 4, dtype) / ops.cast(self._size, dtype)
        self._distances = ops.where(
            identity(ops, present), ops.cast(-1, dtype), ops.minimum(distances, far)
        )
        self._nearest = ops.cast(ops.argsort(self._distances, 1), dtypes.INT32)
        self._ordered = ops.sort(self._distances, 1)

    def field(self, left: Array) -> Field:
        ops = self._ops
        others = ops.take(left, self._nearest, axis=0) & (self._rows > 0)
        count = neighbours(ops, left, self._num_byzantine)
        near = others & (ops.cumsum(ops.cast(others, dtypes.INT32), 1) <= count)
        scores = ops.sum(ops.where(near, self._ordered, ops.cast(0, ops.dtype(self._ordered))), 1)
        return Field(left, scores, ops.max(ops.cast(near, dtypes.INT32) * self._rows, 1), scores)

    def without_best(self, field: Field) -> Field:
        ops = self._ops
        is_best = _lowest(ops, self._ties, _lowest(ops, field.scores, field.left))
        left, best = field.left & ~is_best, ops.max(self._rows * ops.cast(is_best, dtypes.INT32))

        def updated() -> Field:
            own, farthest = (
                ops.take(self._distances, best, axis=0),
                self._at(self._ordered, field.edges),
            )
            # Equal distances are in the order of their rows.
            is_inside = (own < farthest) | (
                ops.equal(own, farthest) & (best < self._at(self._nearest, field.edges))
            )
            scores = field.scores - ops.where(is_inside, own, farthest)
            edges = self._last_left(left, field.edges - ops.cast(~is_inside, dtypes.INT32))
            # A score that has lost half of itself has lost digits too.
            is_worn = ops.any(left & (2 * scores < field.exact))
            return ops.cond(
                is_worn, lambda: self.field(left), lambda: Field(left, scores, edges, field.exact)
            )

        are_few = neighbours(ops, left, self._num_byzantine) <= _FEW_NEIGHBOURS
        return ops.cond(are_few, lambda: self.field(left), updated)

    def _at(self, matrix: Array, columns: Array) -> Array:
        """Each row's entry, or entries along a first axis."""
        flat = self._ops.reshape(matrix, (-1,))
        return self._ops.take(flat, self._rows * self._size + self._ops.maximum(columns, 0), axis=0)

    def _last_left(self, left: Array, edges: Array) -> Array:
        """For each client that is left, the highest rank up to its edge of one that is too."""
        ops, back = self._ops, self._ops.cast(np.arange(_WINDOW)[:, None], dtypes.INT32)

        def is_gone(columns: Array) -> Array:
            return left & ~ops.take(left, self._at(self._nearest, columns), axis=0)

        def stepped(edges: Array) -> Array:
            return edges - ops.min(
                back + _WINDOW * ops.cast(is_gone(edges - back), dtypes.INT32), 0
            )

        return ops.while_loop(lambda edges: ops.any(is_gone(edges)), stepped, edges)


def _lowest(ops: Backend, values: Array, members: Array) -> Array:
    """The members whose value is the lowest."""
    highest = ops.max(values)
    return members & ops.equal(values, ops.min(ops.where(members, values, highest)))
