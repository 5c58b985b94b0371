"""Wrappers that bound each client's delta before another rule sees it."""

from __future__ import annotations

import abc
from typing import ClassVar

import attrs

from fedstate.aggregators.average import share
from fedstate.backends import Array, Backend, Nest, dtypes
from fedstate.folds import norms
from fedstate.folds.aggregator import Aggregator, Context, Result, with_inner
from fedstate.folds.cohort import Cohort, Selection, zeros_like
from fedstate.folds.wrapping import CohortWrapper, Wrapper
from fedstate.settings import checked, whole


@attrs.frozen
class _Bounded(Wrapper):
    """The partial result is the inner one, and counts of all, small and too large clients."""

    norm: norms.Norm = checked(norms.valid_norm)
    # The measurements' names: the bound, and the number of clients beyond it.
    names: ClassVar[tuple[str, str]]

    def __attrs_post_init__(self) -> None:
        if self.private_rule and isinstance(self.norm, norms.Adaptive):
            raise ValueError(
                "an adaptive norm around private_mean would follow exact counts, outside the "
                "privacy guarantee; give it to private_mean as clip_norm, or use a fixed norm"
            )

    @abc.abstractmethod
    def sizes(self, context: Context, cohort: Cohort) -> Array:
        """What is compared with the bound."""

    @abc.abstractmethod
    def limited(self, context: Context, cohort: Cohort, sizes: Array, limit: Array) -> Cohort:
        """The cohort with the bound enforced."""

    @property
    def holds_cohort(self) -> bool:
        return self.inner.holds_cohort

    def own_state(self) -> dict[str, Array]:
        return norms.first_state(self.norm)

    def start(self, context: Context) -> Nest:
        return self.inner.start(self.inside(context)), context.ops.full((3,), 0, context.dtype)

    def add(self, context: Context, partial: Nest, cohort: Cohort) -> Nest:
        ops, limit = context.ops, norms.bound(context, self.norm)
        sizes = self.sizes(context, cohort)
        beyond = Selection(cohort.positions, cohort.present & (sizes > limit))
        if context.named is not None and not self.private_rule:
            context.named.update(with_inner(context.named, {f"{self.names[1]}_clients": beyond}))
        counts = [
            context.number(cohort.count(ops)),
            norms.count_below(context, self.norm, cohort, sizes),
            ops.sum(context.number(beyond.chosen)),
        ]
        limited = self.limited(context, cohort, sizes, limit)
        return self.inner.add(self.inside(context), partial[0], limited), partial[1] + ops.stack(
            counts
        )

    def merge(self, ops: Backend, left: Nest, right: Nest) -> Nest:
        return self.inner.merge(ops, left[0], right[0]), left[1] + right[1]

    def finish(self, context: Context, partial: Nest) -> Result:
        ops, counts = context.ops, partial[1]
        inner = self.inner.finish(self.inside(context), partial[0])
        state = {}
        if isinstance(self.norm, norms.Adaptive):
            state = self.norm.updated(context, share(ops, counts[1], counts[0]))
        measurements = {self.names[0]: norms.bound(context, self.norm)}
        if not self.private_rule:
            measurements[self.names[1]] = ops.cast(counts[2], dtypes.INT32)
        measurements = with_inner(measurements, dict(inner.measurements))
        return Result(inner.delta, self.state(state, inner.state), measurements)


@attrs.frozen
class Clipped(_Bounded):
    names = ("clip_norm", "clipped")

    def sizes(self, context: Context, cohort: Cohort) -> Array:
        return cohort.norms

    def limited(self, context: Context, cohort: Cohort, sizes: Array, limit: Array) -> Cohort:
        return norms.clip(context, cohort, limit)


@attrs.frozen
class Zeroed(_Bounded):
    names = ("zero_norm", "zeroed")

    def sizes(self, context: Context, cohort: Cohort) -> Array:
        return context.ops.largest_sizes(cohort.deltas, zeros_like(context.ops, cohort.weights))

    def limited(self, context: Context, cohort: Cohort, sizes: Array, limit: Array) -> Cohort:
        return cohort.scale(context.ops, context.number(sizes <= limit))


@attrs.frozen
class RankClipped(CohortWrapper):
    num_byzantine: int = checked(whole)

    @property
    def min_clients(self) -> int:
        return max(self.inner.min_clients, 2 * self.num_byzantine + 1)

    def combine(self, context: Context, cohort: Cohort) -> Result:
        ops, f, n = context.ops, self.num_byzantine, cohort.count(context.ops)
        cut = ops.maximum(2 * f * (n - f) // ops.maximum(n, 1), 0)
        descending = -ops.sort(-ops.where(cohort.present, cohort.norms, context.number(0)), 0)
        limit = ops.take(descending, ops.minimum(cut, ops.maximum(n - 1, 0)), axis=0)
        beyond = cohort.present & (cohort.norms > limit)
        factors = ops.where(beyond, limit / cohort.norms, context.number(1))
        inner = self.inner_result(context, cohort.scale(ops, factors))
        own = {
            "clip_norm": limit,
            "clipped": ops.count(beyond),
            "clipped_clients": Selection(cohort.positions, beyond),
        }
        return inner._replace(measurements=with_inner(own, inner.measurements))


def clipped(inner: Aggregator, norm: norms.Norm) -> Aggregator:
    """Scales each delta down to one L2 norm over all trainable leaves, then applies `inner`.

    Measures `clip_norm`, this round's bound; `clipped`, the number of clients beyond it; and
    `clipped_clients`, their ids.
    """
    return Clipped(inner, norm)


def zeroed(inner: Aggregator, norm: norms.Norm) -> Aggregator:
    """Replaces a delta by zeros if any of its values exceeds `norm` in size, then applies `inner`.

    The client keeps its weight, as in TFF. Measures `zero_norm`, `zeroed` and `zeroed_clients`.
    """
    return Zeroed(inner, norm)


def rank_clipped(inner: Aggregator, num_byzantine: int) -> Aggregator:
    """Adaptive robust clipping, or ARC (Allouah et al. 2025), and then `inner`.

    The floor(2f(n - f) / n) largest norms are cut to the next one. Needs n >= 2f + 1, and
    measures what `clipped` does.
    """
    return RankClipped(inner, num_byzantine)
