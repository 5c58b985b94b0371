"""The geometric median."""

from __future__ import annotations

import attrs

from fedstate.aggregators import geometry
from fedstate.aggregators.average import share
from fedstate.backends import Array, dtypes
from fedstate.folds.aggregator import Aggregator, Context, Result, WholeCohort
from fedstate.folds.cohort import Cohort, zeros_like
from fedstate.settings import checked, flag, real, whole

_LEAST_DISTANCE = 1e-18
# With more clients, their Gram matrix costs more than a few passes in each iteration.
_MOST_PAIRED = 512


class _Products:
    """Distances to mixes of the clients, from their Gram matrix. The deltas are read once."""

    def __init__(self, context: Context, cohort: Cohort) -> None:
        ops, found = context.ops, geometry.Geometry.of(context, cohort)
        self.squares, self.doubt, self._ops = found.squares, found.doubt, ops
        self.near = cohort.present & ops.isfinite(4 * self.squares)
        self._gram = ops.where(self.near[:, None] & self.near, found.gram, context.number(0))

    def squared_distances(self, shares: Array) -> Array:
        products = self._ops.matmul(self._gram, shares[:, None])[:, 0]
        return self.squares - 2 * products + self._ops.sum(shares * products)

    def squared_length(self, shares: Array) -> Array:
        return self._ops.sum(shares * self._ops.matmul(self._gram, shares[:, None])[:, 0])


class _Passes:
    """The same from the deltas themselves, in time and memory that are linear in the clients."""

    def __init__(self, context: Context, cohort: Cohort) -> None:
        ops = self._ops = context.ops
        self._zeros, (rows, self.doubt) = (
            zeros_like(ops, cohort.weights),
            geometry.centred(context, cohort),
        )
        self.squares = geometry.far_unless_finite(ops, ops.squared_norms(rows, self._zeros))
        self.near, self._rows = cohort.present & ops.isfinite(4 * self.squares), rows

    def squared_distances(self, shares: Array) -> Array:
        moved = self._ops.shift(self._rows, self._ops.weighted_sum(self._rows, shares))
        return self._ops.squared_norms(moved, self._zeros)

    def squared_length(self, shares: Array) -> Array:
        point = [leaf[None] for leaf in self._ops.weighted_sum(self._rows, shares)]
        return self._ops.squared_norms(point, self._zeros[:1])[0]


@attrs.frozen
class GeometricMedian(WholeCohort):
    """Weiszfeld's iteration: z <- sum(w x / |x - z|) / sum(w / |x - z|).

    Every z is a mix of the clients, so the iteration runs on their shares.
    """

    weighted: bool = checked(flag)
    max_iterations: int = checked(whole, 1)
    tolerance: float = checked(real, 0, 1, "()")
    reveals_non_finite = True

    def combine(self, context: Context, cohort: Cohort) -> Result:
        ops, zero = context.ops, context.number(0)
        space: _Passes | _Products
        space = (_Passes if geometry.is_large(cohort, _MOST_PAIRED) else _Products)(context, cohort)
        near, squares = space.near, ops.where(space.near, space.squares, zero)
        weights = ops.where(near, cohort.weights if self.weighted else zero + 1, zero)
        weights = share(ops, weights, ops.sum(weights))
        spread = ops.sqrt(geometry.upper_median(ops, squares, cohort.present))

        def pulls(squared_distances: Array, least: Array) -> Array:
            distances = ops.sqrt(ops.maximum(ops.where(near, squared_distances, zero), zero))
            forces = weights / ops.maximum(distances, ops.maximum(least, _LEAST_DISTANCE))
            return forces / ops.sum(forces)

        def iterate(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            shares, _, iterations = carry
            new = pulls(space.squared_distances(shares), self.tolerance * spread)
            moved = space.squared_length(new - shares)
            return new, moved > (self.tolerance * spread) ** 2, iterations + 1

        # A smoothed first step, since the iteration is slow to leave a client that it starts on.
        start = pulls(squares, spread), ops.equal(zero, 0), ops.cast(0, dtypes.INT32)
        shares, _, iterations = ops.while_loop(
            lambda carry: carry[1] & (carry[2] < self.max_iterations), iterate, start
        )
        delta = ops.weighted_sum(cohort.deltas, shares + space.doubt)
        return Result(delta, measurements={"iterations": iterations})


def geometric_median(
    weighted: bool = False, max_iterations: int = 500, tolerance: float = 1e-6
) -> Aggregator:
    """The point with the least sum of distances to the clients (Pillutla et al. 2022).

    Args:
        weighted: Whether distances count by the numbers of examples, which clients report.
        max_iterations: The most steps of Weiszfeld's iteration; `iterations` measures them.
        tolerance: It stops at a step shorter than this part of the clients' spread.
    """
    return GeometricMedian(weighted, max_iterations, tolerance)
