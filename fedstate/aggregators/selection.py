"""Rules that select clients by their distances: Krum and Bulyan."""

from __future__ import annotations

import attrs

from fedstate.aggregators.geometry import Geometry, from_distances
from fedstate.aggregators.tournament import Tournament, neighbours
from fedstate.backends import Array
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
        doubtful = ops.scale(selected.deltas, context.number(selected.present) + geometry.doubt)
        delta = ops.central_means(doubtful, selected.present, spare)
        return Result(delta, measurements={"selected": Selection(cohort.positions, chosen)})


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
