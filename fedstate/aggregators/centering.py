"""Centered clipping."""

from __future__ import annotations

import math

import attrs
import numpy as np

from fedstate.aggregators.average import Mean, share
from fedstate.backends import Array, Backend, Nest, dtypes
from fedstate.backends.tiles import Spec
from fedstate.folds.aggregator import Aggregator, Context, Result, WholeCohort
from fedstate.folds.cohort import Cohort, l2_norms
from fedstate.folds.norms import clip_factor
from fedstate.settings import checked, instance, real, whole

_MEAN = Mean(weighted=False)


@attrs.frozen
class CenteredClipping(Aggregator):
    """v <- v + mean(c (x - v)), where each client's c is at most 1.

    That is (1 - mean(c)) v + mean(c x), so the partial result is the mean of c x and the sum of c.
    """

    radius: float = checked(real, 0, math.inf, "()")
    holds_cohort = False

    def initialize_for(self, leaves: tuple[Spec, ...]) -> Nest:
        return {"centre": [np.zeros(shape, dtype) for dtype, shape in leaves]}

    def start(self, context: Context) -> Nest:
        return _MEAN.start(context), context.number(0)

    def add(self, context: Context, partial: Nest, cohort: Cohort) -> Nest:
        ops = context.ops
        norms, _ = l2_norms(ops, ops.shift(cohort.deltas, _centre(context)), cohort.weights)
        factors = clip_factor(ops, norms, context.number(self.radius)) * context.number(
            cohort.present
        )
        return _MEAN.add(context, partial[0], cohort.scale(ops, factors)), partial[1] + ops.sum(
            factors
        )

    def merge(self, ops: Backend, left: Nest, right: Nest) -> Nest:
        return _MEAN.merge(ops, left[0], right[0]), left[1] + right[1]

    def finish(self, context: Context, partial: Nest) -> Result:
        ops, ((mean, clients), factors) = context.ops, partial
        kept = 1 - share(ops, factors, clients)

        def moved(new: Array, old: Array) -> tuple[Array]:
            return (new + ops.cast(kept, ops.dtype(old)) * old,)

        (centre,) = ops.map_leaves(moved, 1, list(mean), _centre(context))
        return Result(centre, {"centre": list(centre)})


@attrs.frozen
class Iterated(WholeCohort):
    """Applies centered clipping several times to one cohort."""

    step: CenteredClipping = checked(instance, CenteredClipping, "centered_clipping(1.0)")
    iterations: int = checked(whole, 1)

    def initialize_for(self, leaves: tuple[Spec, ...]) -> Nest:
        return self.step.initialize_for(leaves)

    def combine(self, context: Context, cohort: Cohort) -> Result:
        def iterate(carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            own = context._replace(state={"centre": carry[1]})
            result = self.step.finish(own, self.step.add(own, self.step.start(own), cohort))
            return carry[0] + 1, list(result.delta)

        start = context.ops.cast(0, dtypes.INT32), _centre(context)
        _, centre = context.ops.while_loop(lambda x: x[0] < self.iterations, iterate, start)
        return Result(centre, {"centre": centre})


def _centre(context: Context) -> list[Array]:
    pairs = zip(context.state["centre"], context.leaves, strict=True)
    return [context.ops.cast(leaf, spec.dtype) for leaf, spec in pairs]


def centered_clipping(radius: float, iterations: int = 1) -> Aggregator:
    """Centered clipping (Karimireddy et al. 2021). It ignores the numbers of examples.

    The result v starts at the last round's, which stays in the state, and moves `iterations`
    times by the mean of each delta less v, clipped to the L2 norm `radius`. With one iteration it
    holds no cohort.
    """
    step = CenteredClipping(radius)
    return step if whole("iterations", iterations, 1) == 1 else Iterated(step, iterations)
