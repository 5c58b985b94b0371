"""Rules that select clients by their distances: Krum and Bulyan."""

from __future__ import annotations

import attrs
import numpy as np

from fedstate.aggregators.average import share
from fedstate.aggregators.geometry import Geometry, from_distances
from fedstate.aggregators.tournament import Tournament, neighbours
from fedstate.backends import Array, Backend, dtypes
from fedstate.folds.aggregator import Aggregator, Context, Result, WholeCohort
from fedstate.folds.cohort import Cohort, Selection, ranks
from fedstate.settings import checked, whole


@attrs.frozen
class Krum(WholeCohort):
    num_byzantine: int = checked(whole)
    num_selected: int = checked(whole, 1)
    reveals_non_finite = True

    @property
    def min_clients(self) -> int:
        return max(2 * self.num_byzantine + 3, self.num_selected)

    def combine(self, context: Context, cohort: Cohort) -> Result:
        ops, present = context.ops, cohort.present
        # The first distance is the client's own.
        near = ops.positions(present) <= neighbours(ops, present, self.num_byzantine)

        def score(ordered: Array) -> Array:
            return ops.sum(ops.where(near, ordered, ops.cast(0, ops.dtype(ordered))), 1)

        # Equal scores are common: two clients are each other's nearest neighbour. The values
        # decide them, so that the order of arrival does not.
        *keys, doubt = from_distances(context, cohort, score)
        chosen = present & (ranks(ops, present, *keys) < self.num_selected)
        delta = ops.weighted_sum(cohort.deltas, context.number(chosen) / self.num_selected + doubt)
        return Result(delta, measurements={"selected": Selection(cohort.positions, chosen)})


@attrs.frozen
class Bulyan(WholeCohort):
    num_byzantine: int = checked(whole)
    reveals_non_finite = True

    @property
    def min_clients(self) -> int:
        return 4 * self.num_byzantine + 3

    def combine(self, context: Context, cohort: Cohort) -> Result:
        ops, spare, geometry = context.ops, 2 * self.num_byzantine, Geometry.of(context, cohort)
        tournament = Tournament(ops, geometry, cohort.present, self.num_byzantine)
        last = ops.while_loop(
            lambda field: ops.count(field.left) > spare,
            tournament.without_best,
            tournament.field(cohort.present),
        )
        chosen = cohort.present & ~last.left
        selected = cohort.keep(ops, chosen)
        delta = ops.map_columns(
            lambda x: (
                _mean_around_median(ops, x, selected.present, spare)
                + ops.cast(geometry.doubt, ops.dtype(x))
            ),
            selected.deltas,
        )
        return Result(delta, measurements={"selected": Selection(cohort.positions, chosen)})


def _mean_around_median(ops: Backend, columns: Array, present: Array, spare: int) -> Array:
    """Each column's mean without the `spare` values farthest from its median.

    In sorted order the rest are adjacent; of two equally far values the lower stays.
    """
    ordered, n, dtype = ops.sort_columns(columns, present), ops.count(present), ops.dtype(columns)

    def rank(index: Array) -> Array:
        return ops.take(ordered, ops.maximum(ops.minimum(index, n - 1), 0), axis=0)

    median = rank((n - 1) // 2) / 2 + rank(n // 2) / 2
    lower, kept = ops.cast(np.arange(spare), dtypes.INT32), n - spare
    drops_lower = median - rank(lower) > rank(lower + kept) - median
    first = ops.cast(ops.sum(ops.cast(drops_lower, dtypes.INT32), 0), dtypes.INT32)
    rows = ops.positions(present)[:, None]
    inside = ops.where((rows >= first) & (rows < first + kept), ordered, ops.cast(0, dtype))
    return ops.sum(inside * share(ops, ops.cast(1, dtype), ops.cast(kept, dtype)), 0)


def krum(num_byzantine: int, num_selected: int = 1) -> Aggregator:
    """Krum, or with `num_selected` above 1 Multi-Krum (Blanchard et al. 2017).

    A client's score is its sum of squared distances to its n - f - 2 nearest neighbours, and the
    result is the unweighted mean of the best. Needs n >= 2f + 3. Measures `selected`.
    """
    return Krum(num_byzantine, num_selected)


def bulyan(num_byzantine: int) -> Aggregator:
    """Bulyan (El Mhamdi et al. 2018).

    Krum selects n - 2f clients, one at a time; each coordinate is the mean of their n - 4f values
    nearest to its median. Needs n >= 4f + 3. Measures `selected`.
    """
    return Bulyan(num_byzantine)
