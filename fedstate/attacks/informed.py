"""Attacks that know the mean and the standard deviation of the cohort's honest deltas."""

from __future__ import annotations

import abc
import operator
import statistics
from collections.abc import Iterable

import attrs
import numpy as np

from fedstate.aggregators.average import share
from fedstate.aggregators.geometry import identity
from fedstate.attacks.base import Attack
from fedstate.backends import Array, Backend
from fedstate.backends.kernels import Rows
from fedstate.folds.aggregator import Context
from fedstate.folds.cohort import Cohort
from fedstate.server.report import ClientId
from fedstate.settings import checked, real


@attrs.frozen
class _Informed(Attack, abc.ABC):
    """All attackers send one sum of multiples of the two."""

    is_informed = True

    @abc.abstractmethod
    def factors(self, context: Context, cohort: Cohort, honest: Array) -> tuple[Array, Array]:
        """Those of the mean and of the standard deviation."""

    def deltas(self, context: Context, cohort: Cohort, hostile: Array) -> Rows:
        ops, honest = context.ops, cohort.present & ~hostile
        a, b = self.factors(context, cohort, honest)

        def sent(columns: Array) -> Array:
            (mean, _, stddev), dtype = _moments(ops, columns, honest), ops.dtype(columns)
            return ops.cast(a, dtype) * mean + ops.cast(b, dtype) * stddev

        return ops.map_columns(sent, cohort.deltas)


def _moments(ops: Backend, columns: Array, honest: Array) -> tuple[Array, Array, Array]:
    """The honest rows' mean, those rows less it, and their sample standard deviation."""
    ones = ops.cast(honest, ops.dtype(columns))[:, None]
    mean = ops.sum(columns * share(ops, ones, ops.sum(ones)), 0)
    offsets = (columns - mean) * ones
    return (
        mean,
        offsets,
        ops.sqrt(ops.sum(offsets * offsets, 0) / ops.maximum(ops.sum(ones) - 1, 1)),
    )


@attrs.frozen
class InnerProduct(_Informed):
    epsilon: float = checked(real)

    def factors(self, context: Context, cohort: Cohort, honest: Array) -> tuple[Array, Array]:
        return -self.epsilon, 0


@attrs.frozen
class Alie(_Informed):
    z: float | None = checked(real, -np.inf, np.inf, "()", optional=True)

    def strength(self, clients: int, attackers: int) -> float:
        if self.z is not None or not 0 < attackers < clients:
            return self.z or 0.0
        supporters = max(clients // 2 + 1 - attackers, 1)
        return statistics.NormalDist().inv_cdf((clients - supporters) / clients)

    def factors(self, context: Context, cohort: Cohort, honest: Array) -> tuple[Array, Array]:
        return 1, context.extras.strength


@attrs.frozen
class MinMax(_Informed):
    def factors(self, context: Context, cohort: Cohort, honest: Array) -> tuple[Array, Array]:
        """With d a client less the mean, |d + g stddev|^2 is a quadratic in g."""
        ops, zero, size = context.ops, context.number(0), honest.shape[0] + 1

        def products(columns: Array) -> Array:
            _, offsets, stddev = _moments(ops, columns, honest)
            rows = ops.concatenate([offsets, stddev[None]], 0)
            return ops.matmul(rows, ops.transpose(rows))

        start = ops.full((size, size), 0, context.dtype)
        both = ops.reduce_columns(products, operator.add, cohort.deltas, start)
        gram, along, length = both[:-1, :-1], both[-1, :-1], both[-1, -1]
        squares = ops.sum(ops.where(identity(ops, honest), gram, zero), 1)
        widest = ops.max(
            ops.where(honest[:, None] & honest, squares[:, None] + squares - 2 * gram, zero)
        )
        roots = ops.sqrt(along * along + length * ops.maximum(widest - squares, zero)) - along
        return 1, -share(ops, ops.min(ops.where(honest, roots, ops.max(roots))), length)


def inner_product(ids: Iterable[ClientId], epsilon: float = 0.1) -> Attack:
    """Inner product manipulation (Xie et al. 2020): all send `-epsilon` times the honest mean."""
    return InnerProduct(ids, epsilon)  # type: ignore[arg-type]


def alie(ids: Iterable[ClientId], z: float | None = None) -> Attack:
    """A Little Is Enough (Baruch et al. 2019): all send the mean plus z standard deviations.

    By default z is the normal quantile of (n - s) / n, where s = floor(n / 2) + 1 - f, and at
    least 1, for the f attackers in a cohort of n.
    """
    return Alie(ids, z)  # type: ignore[arg-type]


def min_max(ids: Iterable[ClientId]) -> Attack:
    """Min-Max (Shejwalkar and Houmansadr 2021): all send the mean less g standard deviations.

    g is the largest that leaves no honest client farther from that than two are from each other.
    """
    return MinMax(ids)  # type: ignore[arg-type]
