"""Wrappers that average clients before a robust rule, so that honest ones differ less."""

from __future__ import annotations

import attrs
import numpy as np

from fedstate.aggregators.average import share
from fedstate.aggregators.geometry import Geometry, identity
from fedstate.backends import Array, Backend, draws, dtypes
from fedstate.folds.aggregator import Aggregator, Context, Result
from fedstate.folds.cohort import Cohort, Selection, ranks
from fedstate.folds.wrapping import CohortWrapper, cohort_for
from fedstate.settings import checked, whole


@attrs.frozen
class _Averaging(CohortWrapper):
    @property
    def reveals_non_finite(self) -> bool:
        """Each client is in some mean."""
        return self.inner.reveals_non_finite

    def of_means(self, context: Context, cohort: Cohort, members: Array, like: Cohort) -> Result:
        """The inner rule's result on the mean of each row's `members`, in the places of `like`."""
        ops = context.ops
        shares = share(ops, context.number(like.present), ops.sum(context.number(members), 1))
        means = cohort_for(self.inner, context, like, ops.mix(cohort.deltas, members, shares))
        return self.inner_result(context, means)


@attrs.frozen
class Mixed(_Averaging):
    num_byzantine: int = checked(whole)

    @property
    def min_clients(self) -> int:
        return max(self.inner.min_clients, 2 * self.num_byzantine + 1)

    def combine(self, context: Context, cohort: Cohort) -> Result:
        ops, present = context.ops, cohort.present
        distances = Geometry.of(context, cohort).squared_distances(ops)
        # First the client itself, and last the rows that are no clients.
        distances = ops.minimum(distances, context.number(np.finfo(context.dtype).max))
        distances = ops.where(present, distances, context.number(np.inf))
        distances = ops.where(identity(ops, present), context.number(-1), distances)
        order = ops.cast(ops.argsort(ops.argsort(distances, 1), 1), dtypes.INT32)
        members = order < ops.maximum(cohort.count(ops) - self.num_byzantine, 1)
        return self.of_means(context, cohort, members, cohort)


@attrs.frozen
class Bucketed(_Averaging):
    size: int = checked(whole, 1)
    seed: int = checked(whole)

    @property
    def min_clients(self) -> int:
        return (max(self.inner.min_clients, 1) - 1) * self.size + 1

    def own_state(self) -> dict[str, Array]:
        return {"draws": np.zeros((), np.int32)}

    def combine(self, context: Context, cohort: Cohort) -> Result:
        ops, present, done = context.ops, cohort.present, context.state["draws"]
        lots = draws.uniform(ops, draws.words(ops, draws.key_of(self.seed), done), cohort.positions)
        buckets = ranks(ops, present, lots, cohort.positions) // self.size
        numbers = ops.positions(present[:: self.size])
        members = ops.equal(numbers[:, None], buckets) & present
        weights = ops.sum(ops.where(members, cohort.weights, context.number(0)), 1)
        inner = self.of_means(context, cohort, members, Cohort((), weights, numbers, weights))
        measurements = {
            name: _members_of(ops, value, cohort, buckets)
            if isinstance(value, Selection)
            else value
            for name, value in inner.measurements.items()
        }
        state = {**dict(inner.state), "draws": ops.cast(done + 1, dtypes.INT32)}
        return Result(inner.delta, state, measurements)


def _members_of(ops: Backend, chosen: Selection, cohort: Cohort, buckets: Array) -> Selection:
    is_in = ops.equal(buckets[:, None], chosen.positions) & chosen.chosen
    return Selection(cohort.positions, cohort.present & ops.any(is_in, 1))


def mixed(inner: Aggregator, num_byzantine: int) -> Aggregator:
    """Nearest-neighbour mixing, or NNM (Allouah et al. 2023), and then `inner`.

    Each delta becomes the unweighted mean of the n - f nearest, itself included, and keeps its
    client's weight. Needs n >= 2f + 1.
    """
    return Mixed(inner, num_byzantine)


def bucketed(inner: Aggregator, size: int, seed: int = 0) -> Aggregator:
    """`inner` on the unweighted means of random buckets (Karimireddy et al. 2022).

    The last bucket may be smaller. A bucket weighs as much as its clients, and a measurement that
    names it names them all. `seed` and a count in the state decide each round's buckets.
    """
    return Bucketed(inner, size, seed)
