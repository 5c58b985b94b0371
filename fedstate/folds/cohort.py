"""Some of a round's clients, as an aggregator sees them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedstate.backends import Array, Backend, dtypes
from fedstate.backends.kernels import Rows


class Cohort(NamedTuple):
    """Rows of finite deltas. A row of weight 0 is no client, and its deltas are zero.

    Attributes:
        deltas: For each leaf, a float array with a leading client axis.
        weights: Each client's number of examples.
        positions: Each client's place in the round, as int32.
        norms: The L2 norm of each client's deltas.
    """

    deltas: Rows
    weights: Array
    positions: Array
    norms: Array

    @property
    def present(self) -> Array:
        """Which rows are clients."""
        return self.weights > 0

    def count(self, ops: Backend) -> Array:
        return ops.count(self.present)

    def keep(self, ops: Backend, mask: Array) -> Cohort:
        """Only the clients in `mask`."""
        if not ops.has_static_shapes and ops.count(mask) == len(mask):
            return self
        vectors = (ops.keep_entries(vector, mask) for vector in self[1:])
        return Cohort(ops.keep(self.deltas, mask), *vectors)

    def scale(self, ops: Backend, factors: Array) -> Cohort:
        """Each client's deltas times its factor."""
        norms = ops.where(factors > 0, self.norms * factors, factors)
        return self._replace(deltas=ops.scale(self.deltas, factors), norms=norms)

    @classmethod
    def join(cls, ops: Backend, chunks: Sequence[Cohort]) -> Cohort:
        if len(chunks) == 1:
            return chunks[0]
        deltas, *vectors = zip(*chunks, strict=True)
        return cls(ops.join(deltas), *(ops.concatenate(parts, 0) for parts in vectors))


class Selection(NamedTuple):
    """A measurement that names clients. A report gives it as a list of their ids."""

    positions: Array
    chosen: Array


def l2_norms(ops: Backend, deltas: Rows, weights: Array) -> tuple[Array, Array]:
    """Each client's norm, in the dtype of `weights`, and whether all its values are finite."""
    dtype = ops.dtype(weights)
    zeros = zeros_like(ops, weights)
    plain = ops.squared_norms(deltas, zeros)

    def with_huge_values() -> tuple[Array, Array]:
        # Squares overflow where values do not. Scaled down, only NaN and infinity leave the range.
        narrowest = min((spec.dtype for spec in ops.leaf_specs(deltas)), default=dtype)
        factor = 2.0 ** (-5 * np.finfo(narrowest).maxexp // 8)
        # Not a constant, which XLA would move out of the square.
        factors = ops.where(weights >= 0, zeros + factor, zeros)
        small = ops.squared_norms(ops.scale(deltas, factors), zeros)
        norms = ops.where(ops.isfinite(plain), ops.sqrt(plain), ops.sqrt(small) / factor)
        return norms, ops.isfinite(small)

    if ops.fuses:
        return with_huge_values()
    finite = ops.isfinite(plain)
    return ops.cond(ops.all(finite), lambda: (ops.sqrt(plain), finite), with_huge_values)


def zeros_like(ops: Backend, vector: Array) -> Array:
    return ops.cast(ops.positions(vector) * 0, ops.dtype(vector))


def unknown_norms(weights: Array) -> Array:
    """For a rule that says that it needs none."""
    return weights * np.nan


def ranks(ops: Backend, present: Array, *keys: Array) -> Array:
    """How many present clients precede each, by the first key in which they differ, or by row."""
    order = ops.positions(present)
    for key in (*keys[::-1], ops.cast(~present, dtypes.INT32)):
        order = ops.take(order, ops.argsort(ops.take(key, order, axis=0), 0), axis=0)
    return ops.cast(ops.argsort(order, 0), dtypes.INT32)
