"""The named kernels: the few passes over many clients' deltas that each backend tunes."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from fedstate.backends.base import Array, Arrays, Nest, T
from fedstate.backends.tiles import Spec

# One array a leaf, with a leading client axis. NumPy builds each only when it is indexed.
Rows: TypeAlias = Sequence[Array]


class Backend(Arrays):
    """A framework's operations, and its kernels.

    The arithmetic is in `weighted_sum`, `squared_norms`, `largest_sizes`, `rank_means`,
    `central_means`, `gram` and `all_finite`. The other methods form, select and walk over the
    deltas that those read.
    """

    @abc.abstractmethod
    def deltas(
        self, values: Nest, origin: Sequence[Array] | None, specs: tuple[Spec, ...], stacked: bool
    ) -> Rows:
        """`values` minus `origin`, in working dtypes. An infinity that stayed is a delta of zero.

        `values` is a list of leaves with a client axis if `stacked`, else a list of leaves for
        each client.
        """

    def leaf_specs(self, rows: Rows) -> tuple[Spec, ...]:
        """The types of one client's deltas."""
        return tuple(Spec(self.dtype(leaf), tuple(leaf.shape[1:])) for leaf in rows)

    @abc.abstractmethod
    def keep(self, rows: Rows, mask: Array) -> Rows:
        """Without the clients outside `mask`: NumPy removes them, static shapes zero them."""

    @abc.abstractmethod
    def keep_entries(self, vector: Array, mask: Array) -> Array:
        """As `keep`, for one number a client."""

    @abc.abstractmethod
    def scale(self, rows: Rows, factors: Array) -> Rows:
        """Each client times its factor."""

    @abc.abstractmethod
    def shift(self, rows: Rows, centre: Sequence[Array]) -> Rows:
        """Each client less one model's leaves."""

    @abc.abstractmethod
    def mix(self, rows: Rows, members: Array, shares: Array) -> Rows:
        """For each row of the mask `members`, its share times the sum of those clients."""

    def sample(self, rows: Rows) -> Rows:
        """The same values of every client, as few as makes a pass over them cheap."""
        return rows

    @abc.abstractmethod
    def join(self, chunks: Sequence[Rows]) -> Rows:
        """The clients of all chunks, in order."""

    @abc.abstractmethod
    def as_matrix(self, rows: Rows, present: Array, dtype: np.dtype) -> Array:
        """A new [clients, values] matrix of the present clients. Its shape is not static."""

    @abc.abstractmethod
    def map_columns(self, function: Callable[[Array], Array], rows: Rows) -> list[Array]:
        """Leaves made by a rule from [clients, k] to [k], which may overwrite its input."""

    @abc.abstractmethod
    def reduce_columns(
        self,
        function: Callable[[Array], Array],
        combine: Callable[..., Array],
        rows: Rows,
        start: T,
    ) -> T:
        """Combines `start` with the function's result on each [clients, k] part of the model."""

    @abc.abstractmethod
    def map_leaves(
        self, function: Callable[..., Sequence[Array]], outputs: int, *operands: Sequence[Array]
    ) -> list[list[Array]]:
        """New values, of the same types, for the first `outputs` operands, element by element."""

    @abc.abstractmethod
    def weighted_sum(
        self,
        rows: Rows,
        factors: Array,
        base: Sequence[Array] | None = None,
        base_factor: Array = 1,
    ) -> list[Array]:
        """`base_factor * base` plus each client times its factor. It may overwrite `base`."""

    @abc.abstractmethod
    def squared_norms(self, rows: Rows, start: Array) -> Array:
        """`start` plus each client's sum of squares."""

    @abc.abstractmethod
    def largest_sizes(self, rows: Rows, zeros: Array) -> Array:
        """Each client's largest absolute value, in the dtype of `zeros`, which has one for each."""

    @abc.abstractmethod
    def central_means(self, rows: Rows, present: Array, spare: int) -> list[Array]:
        """Each coordinate's mean without the `spare` values farthest from its median.

        Of two equally far values the lower stays.
        """

    @abc.abstractmethod
    def rank_means(self, rows: Rows, present: Array, first: Array, last: Array) -> list[Array]:
        """Each coordinate's mean of the ranks in [first, last). NaN shows any value not finite."""

    @abc.abstractmethod
    def gram(self, rows: Rows, zeros: Array, centre: Array = None) -> tuple[Array, Array]:
        """The products of all pairs of clients, and each one's sum, less the client `centre`.

        They have full precision, and the dtype of `zeros`, which has an entry for each client.
        """

    def along_rows(self, vector: Array, array: Array) -> Array:
        """`vector`, shaped to broadcast along the first axis of `array`."""
        return self.reshape(vector, (-1,) + (1,) * (len(array.shape) - 1))

    def all_finite(self, leaves: Sequence[Array]) -> Array:
        result = self.cast(True, np.dtype(bool))
        for leaf in leaves:
            result = result & self.all(self.isfinite(leaf))
        return result
