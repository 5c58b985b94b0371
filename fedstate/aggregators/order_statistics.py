"""The coordinate-wise median and trimmed mean (Yin et al. 2018)."""

from __future__ import annotations

import functools
from fractions import Fraction

import attrs

from fedstate.backends import Array, Backend
from fedstate.backends.kernels import Rows
from fedstate.folds.aggregator import Aggregator, Context, Result, WholeCohort
from fedstate.folds.cohort import Cohort
from fedstate.settings import checked, real


def coordinate_median(ops: Backend, deltas: Rows, present: Array) -> list[Array]:
    """Of the present rows; of an even number, the mean of the middle two."""
    n = ops.count(present)
    return ops.rank_means(deltas, present, (n - 1) // 2, n // 2 + 1)


@attrs.frozen
class Median(WholeCohort):
    reveals_non_finite = True

    def combine(self, context: Context, cohort: Cohort) -> Result:
        return Result(coordinate_median(context.ops, cohort.deltas, cohort.present))


@attrs.frozen
class TrimmedMean(WholeCohort):
    fraction: float = checked(real, 0, 0.5)
    reveals_non_finite = True

    @property
    def min_clients(self) -> int:
        return 3

    def combine(self, context: Context, cohort: Cohort) -> Result:
        ops, present = context.ops, cohort.present
        cut = self._cut(ops, n := ops.count(present))
        delta = ops.rank_means(cohort.deltas, present, cut, n - cut)
        return Result(delta, measurements={"trimmed": cut})

    def _cut(self, ops: Backend, n: Array) -> Array:
        top, bottom = _ratio(self.fraction)
        return ops.minimum(
            ops.maximum(n // bottom * top + n % bottom * top // bottom, 1), (n - 1) // 2
        )


@functools.lru_cache(maxsize=16)
def _ratio(fraction: float) -> tuple[int, int]:
    """As integers, since 0.29 * 100 is less than 29 in floats."""
    return Fraction(fraction).limit_denominator(10_000).as_integer_ratio()


def median() -> Aggregator:
    """The median of each coordinate. It ignores the numbers of examples."""
    return Median()


def trimmed_mean(fraction: float) -> Aggregator:
    """The mean of each coordinate without its floor(fraction * n) lowest and highest values.

    It cuts at least one from each end, so it needs three clients, and ignores the numbers of
    examples. Measures `trimmed`, the number cut from each end.
    """
    return TrimmedMean(fraction)
