"""The clients' examples."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from fedstate.data import examples
from fedstate.data.arrays import UserData, refuse_masked
from fedstate.data.examples import Columns, Examples, Reader
from fedstate.server.report import ClientId
from fedstate.server.updates import plain_id
from fedstate.settings import whole
from fedstate.state import leaves, nests

Id = TypeVar("Id", bound=ClientId)


class FederatedData:
    """Examples by client. Build it with `from_arrays`, `from_clients` or `from_function`.

    Attributes:
        client_ids: The clients, in a fixed order.
        sizes: Each client's number of rows, in that order.
        resident: All rows, client after client; None if clients are read when they are sampled.
        columns: The names of the columns, for the arrays that came as DataFrames.
    """

    def __init__(
        self,
        client_ids: Sequence[ClientId],
        sizes: UserData,
        source: Examples | Callable[[int], Examples],
        columns: Columns | None = None,
        given_rows: np.ndarray | None = None,
    ) -> None:
        self.client_ids = tuple(client_ids)
        self.sizes = leaves.freeze(np.array(sizes, np.int64))
        if not self.sizes.any():
            raise ValueError("no client has any examples")
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.resident = source if isinstance(source, Examples) else None
        self.columns = {} if columns is None else columns
        self._source, self._given_rows = source, given_rows

    @classmethod
    def from_arrays(
        cls, x: UserData, y: UserData, client_ids: UserData, sample_weight: UserData = None
    ) -> FederatedData:
        """From rows and the id of each row's client.

        `x` and `y` may be dicts or lists of arrays. The rows are copied, unless some array is a
        `numpy.memmap`: then a client's rows are read when it is sampled.
        """
        ids, owners = _factorize(client_ids)
        columns: Columns = {}

        def locate(row: int) -> str:
            return f"row {row} (client {ids[owners[row]]!r})" if row < len(owners) else f"row {row}"

        reader = Reader("the data", columns, locate)
        rows = reader.examples((x, y, sample_weight), len(owners))
        reader.pair_by_position("client_ids", getattr(client_ids, "index", None))
        order, sizes = np.argsort(owners, kind="stable"), np.bincount(owners)
        if any(isinstance(array, np.memmap) for array in nests.leaves_of(rows)):
            ends = np.cumsum(sizes)

            def read(index: int) -> Examples:
                return rows.take(order[ends[index] - sizes[index] : ends[index]])

            return cls(ids, sizes, read, columns, order)
        return cls(
            ids,
            sizes,
            nests.map_leaves(leaves.freeze, examples.reordered(rows, order)),
            columns,
            order,
        )

    @classmethod
    def from_clients(cls, clients: Mapping[Id, UserData] | list[UserData]) -> FederatedData:
        """From `{id: (x, y)}`, `{id: (x, y, sample_weight)}` or `{id: tf.data.Dataset}`.

        A data set is read once, and may be batched or not. The columns of DataFrames are matched
        by name. In a list of clients, their positions are their ids.
        """
        by_id: UserData = dict(enumerate(clients)) if isinstance(clients, list) else clients
        ids = _keys("clients", by_id)
        owners = [f"client {client!r}" for client in ids]
        columns: Columns = {}
        pairs = zip(owners, by_id.values(), strict=True)
        parts = [Reader(owner, columns).examples(source) for owner, source in pairs]
        sizes = [part.rows for part in parts]
        if not (used := np.flatnonzero(sizes)).size:
            raise ValueError("no client has any examples")
        rows = examples.concatenate([parts[i] for i in used], [owners[i] for i in used])
        return cls(ids, sizes, nests.map_leaves(leaves.freeze, rows), columns)

    @classmethod
    def from_function(
        cls, sizes: Mapping[Id, int], load: Callable[[Id], UserData]
    ) -> FederatedData:
        """From `{id: number of rows}` and `load(id)`, which is called when a client is sampled.

        It returns what `from_clients` takes for a client, and may be called from other threads.
        """
        ids = _keys("sizes", sizes)
        counts = np.array(list(sizes.values()))
        if counts.dtype.kind not in "iu" or (counts < 0).any():
            for client, count in zip(ids, sizes.values(), strict=True):
                whole(f"the size of client {client!r}", count)

        columns: Columns = {}

        def read(index: int) -> Examples:
            owner = f"client {ids[index]!r}"
            try:
                source = load(ids[index])
            except StopIteration as error:
                # Left as it is, it would quietly end whichever loop reads the clients.
                raise ValueError(f"load raised StopIteration for {owner}") from error
            except Exception as error:
                # The error keeps its type, for those who catch it. Python 3.11 shows the note.
                vars(error).setdefault("__notes__", []).append(f"Raised by load for {owner}.")
                raise
            return Reader(owner, columns).examples(source, int(counts[index]))

        return cls(ids, counts, read, columns)

    @classmethod
    def from_client_data(cls, client_data: UserData, client_ids: UserData = None) -> FederatedData:
        """From all or some clients of a `tff.simulation.datasets.ClientData`.

        Its elements must be `(x, y)` or `{"x": x, "y": y}`; its `preprocess` can make them so.
        """
        ids = client_data.client_ids if client_ids is None else client_ids
        return cls.from_clients({i: client_data.create_tf_dataset_for_client(i) for i in ids})

    def __len__(self) -> int:
        return len(self.client_ids)

    def __getitem__(self, client_id: ClientId) -> tuple[UserData, ...]:
        """A client's `(x, y)`, or `(x, y, sample_weight)`."""
        rows = self.load(int(self.indices_of([client_id])[0]))
        return tuple(rows)[: 2 if rows.sample_weight is None else 3]

    def __contains__(self, client_id: object) -> bool:
        return isinstance(client_id, Hashable) and plain_id(client_id) in self._indices

    def __iter__(self) -> Iterator[ClientId]:
        return iter(self.client_ids)

    def __repr__(self) -> str:
        return (
            f"FederatedData({len(self):,} clients of {self.sizes.min():,} to "
            f"{self.sizes.max():,} rows, {self.sizes.sum():,} in all)"
        )

    def indices_of(self, client_ids: Iterable[ClientId]) -> np.ndarray:
        try:
            return np.array([self._indices[plain_id(client)] for client in client_ids], np.int64)
        except KeyError as error:
            raise ValueError(f"there is no client {error.args[0]!r}") from None

    def load(self, index: int) -> Examples:
        """The rows of the client at `index` of `client_ids`."""
        if isinstance(self._source, Examples):
            start = self.starts[index]
            return self._source.take(slice(start, start + self.sizes[index]))
        if not self.sizes[index]:
            return self.sample.take(slice(0))
        first = self.sample  # Before any other client, since it sets the order of columns.
        rows = examples.with_weights_like(self._source(index), first.sample_weight)
        examples.check_alike(rows, first, f"client {self.client_ids[index]!r}")
        return rows

    def locate(self, position: int) -> str:
        """Words for a row, from its position among all rows, client after client."""
        index = int(np.searchsorted(self.starts, position, "right")) - 1
        client = self.client_ids[index]
        if self._given_rows is not None:
            return f"row {self._given_rows[position]} (client {client!r})"
        row = f"row {position - self.starts[index]}"
        return row if client is None else f"{row} of client {client!r}"

    def with_labels(
        self,
        client_ids: Iterable[ClientId],
        change: Callable[[np.ndarray, np.ndarray | None], np.ndarray],
    ) -> FederatedData:
        """The same data, but these clients have `change(labels, all labels or None)`."""
        chosen, new = np.zeros(len(self), bool), copy.copy(self)
        chosen[self.indices_of(client_ids)] = True

        def in_rows(labels: np.ndarray) -> np.ndarray:
            rows, changed = np.repeat(chosen, self.sizes), np.array(labels)
            changed[rows] = change(labels[rows], labels)
            return changed

        def of_client(rows: Examples) -> Examples:
            return rows._replace(y=nests.map_leaves(lambda y: change(y, None), rows.y))

        if self.resident:
            new._source = new.resident = self.resident._replace(
                y=nests.map_leaves(in_rows, self.resident.y)
            )
        else:
            of_client(self.sample)  # So that labels which do not fit raise now.
            new._source = lambda i: of_client(self.load(i)) if chosen[i] else self.load(i)
        return new

    def with_columns_of(self, other: FederatedData, owner: str) -> FederatedData:
        """The same data, with the columns of its DataFrames in the order of those of `other`."""
        structure = nests.flatten(self.sample)[1]
        own = self.columns
        moved = {p: names for p, names in other.columns.items() if own.get(p, names) != names}
        if not moved:
            return self

        def reordered(rows: Examples) -> Examples:
            return structure.unflatten(
                examples.in_order(array, own[place], moved[place], place, owner)
                if place in moved
                else array
                for place, array in rows.by_place().items()
            )

        new = copy.copy(self)
        new.sample, new.columns = reordered(self.sample), own | moved
        new.resident = self.resident and reordered(self.resident)
        new._source = new.resident or (lambda index: reordered(self.load(index)))
        return new

    @functools.cached_property
    def sample(self) -> Examples:
        """One row, which shows the form of all."""
        source = self._source
        rows = source if isinstance(source, Examples) else source(int(np.argmax(self.sizes > 0)))
        return rows.take([0])

    @functools.cached_property
    def _indices(self) -> dict[ClientId, int]:
        return {client: index for index, client in enumerate(self.client_ids)}


def _keys(name: str, mapping: Mapping[Id, object]) -> list[Id]:
    if not isinstance(mapping, Mapping):
        raise TypeError(f"{name} must map client ids to values, found {type(mapping).__name__}")
    return list(map(plain_id, mapping))


def _factorize(client_ids: UserData) -> tuple[list[ClientId], np.ndarray]:
    """The distinct ids, sorted if they can be, and each row's index among them."""
    refuse_masked(client_ids, "client_ids")
    # A list stays one: NumPy would make text of mixed ids, and a matrix of tuples.
    is_array = hasattr(client_ids, "__array__")
    rows = np.asarray(client_ids) if is_array else list(map(plain_id, client_ids))
    if isinstance(rows, np.ndarray) and rows.shape[1:] not in ((), (1,)):
        raise ValueError(f"client_ids must hold one id a row, found shape {rows.shape}")
    if isinstance(rows, np.ndarray) and rows.dtype.kind != "O":
        distinct, owners = np.unique(rows.ravel(), return_inverse=True)
        ids = list(map(plain_id, distinct))
    else:
        rows = list(map(plain_id, rows.ravel())) if isinstance(rows, np.ndarray) else rows
        ids = list(dict.fromkeys(rows))
        if len(set(map(type, ids))) == 1 and isinstance(ids[0], (int, float, str, bytes)):
            ids.sort()
        indices = {client: index for index, client in enumerate(ids)}
        owners = np.array([indices[client] for client in rows], np.int64)
    # Through `str`, since the NA of pandas is neither equal nor unequal to itself.
    missing = [
        i for i, client in enumerate(ids) if client is None or str(client == client) != "True"
    ]
    if missing:
        row = np.argmax(np.isin(owners, missing))
        raise ValueError(f"client_ids has missing values (None or NaN), first in row {row}")
    return ids, owners
