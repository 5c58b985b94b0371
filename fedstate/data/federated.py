"""The clients' examples."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, TypeVar

import numpy as np

from fedstate.data import classes as class_numbers
from fedstate.data import examples, frames, plotting, splitting
from fedstate.data.arrays import UserData
from fedstate.data.classes import Classes
from fedstate.data.examples import Columns, Examples, Reader
from fedstate.data.owners import factorize
from fedstate.server.report import ClientId
from fedstate.server.updates import plain_id
from fedstate.settings import local_path, real, whole
from fedstate.state import leaves, nests

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fedstate.data.files.sources import Source

Id = TypeVar("Id", bound=ClientId)


class FederatedData:
    """Examples by client. Build it with one of the methods `from_...`.

    Attributes:
        client_ids: The clients, in a fixed order.
        sizes: Each client's number of rows, in that order.
        resident: All rows, client after client; None if clients are read when they are sampled.
        columns: The names of the columns, for the arrays that came as DataFrames.
        classes: The name of each class, if the labels were text and have been numbered.
    """

    classes: Classes | None = None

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
        ids, owners = factorize(client_ids)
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
        """From `{id: (x, y)}`, `{id: (x, y, sample_weight)}` or `{id: data set}`.

        A data set of TensorFlow or PyTorch is read once. The columns of DataFrames are matched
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
                # The error keeps its type, for those who catch it.
                error.add_note(f"Raised by load for {owner}.")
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

    @classmethod
    def from_frame(
        cls,
        frame: UserData,
        client: Hashable,
        label: UserData,
        features: UserData = None,
        sample_weight: Hashable = None,
    ) -> FederatedData:
        """From a DataFrame with a row for each example. Labels that are text become `classes`.

        Args:
            frame: Of pandas, or anything that has `to_pandas`.
            client: The column, or the index, that has each row's client.
            label: The column of labels, or a list of columns.
            features: A list of columns; by default all others. For a model with several inputs or
                outputs, this and `label` may be dicts of lists.
            sample_weight: The column of the rows' weights, if there is one.
        """
        picked = frames.pick(frame, client, label, features, sample_weight)
        data = cls.from_arrays(*picked[:4])
        data.classes = picked.classes
        return data

    @classmethod
    def from_leaf(
        cls,
        path: str | os.PathLike[str],
        parse: Callable[[UserData, UserData], UserData] | None = None,
    ) -> FederatedData:
        """From a JSON file of LEAF, or a folder of them. They may be compressed.

        `parse(x, y)` turns a user's two lists into its `(x, y)`, as from text to tokens. Labels
        that are all whole become integers, and text becomes `classes`.
        """
        from fedstate.data.files import leaf

        return cls._from_source(leaf.read(local_path("path", path), parse))

    @classmethod
    def from_tff_sqlite(
        cls,
        path: str | os.PathLike[str],
        split: str,
        parse: Callable[[dict[str, np.ndarray]], UserData] | None = None,
    ) -> FederatedData:
        """From a split of one of TFF's downloads, such as `emnist_all.sqlite.lzma`, without TFF.

        `parse(features)` turns a client's arrays, by name, into its `(x, y)`. It is needed unless
        the examples have a `label` and one other feature.
        """
        from fedstate.data.files import tff_sqlite

        return cls._from_source(tff_sqlite.read(local_path("path", path), split, parse))

    @classmethod
    def _from_source(cls, source: Source) -> FederatedData:
        from fedstate.data.files import sources

        if source.nbytes > sources.RESIDENT_BYTES:
            data = cls.from_function(source.sizes, source.load)
        else:
            data = cls.from_clients({client: source.load(client) for client in source.sizes})
        data.classes = source.classes
        return data

    def split(
        self, share: float, seed: int = 0, *, by: Literal["row", "client"] = "row"
    ) -> tuple[FederatedData, FederatedData]:
        """The training data, and a random `share` for testing: of each client's rows, or of the
        clients. Of two or more, each side gets at least one.
        """
        share, seed = real("share", share, 0, 1, "()"), whole("seed", seed)
        if by not in ("row", "client"):
            raise ValueError(f"by must be 'row' or 'client', found {by!r}")
        active, everyone = np.flatnonzero(self.sizes), np.arange(len(self))
        if (len(active) if by == "client" else self.sizes.max()) < 2:
            raise ValueError(f"a split by {by} needs {'a client with ' * (by == 'row')}two {by}s")
        if by == "client":
            test = active[splitting.held_out(np.zeros(1), np.array([len(active)]), share, seed)]
            return self._of_clients(np.setdiff1d(everyone, test)), self._of_clients(test)
        counts = splitting.held_out_counts(self.sizes, share)

        @functools.lru_cache(1)
        def is_test(first: int, last: int) -> np.ndarray:
            return splitting.held_out(everyone[first:last], self.sizes[first:last], share, seed)

        return (
            self._of_rows(self.sizes - counts, lambda *span: ~is_test(*span)),
            self._of_rows(counts, is_test),
        )

    def plot(self, most: int = 60) -> Figure:
        """Draws how often each client has each label, and returns the matplotlib figure.

        Of more than `most` clients it shows a spread from the largest to the smallest.
        """
        shown, title = np.flatnonzero(self.sizes), ""
        if len(shown) > whole("most", most, 1):
            title = f"{most} of {len(shown):,} clients, by size"
            by_size = shown[np.argsort(-self.sizes[shown], kind="stable")]
            shown = by_size[np.linspace(0, len(shown) - 1, most).astype(int)]
        ids, labels = [self.client_ids[i] for i in shown], [self.load(int(i)).y for i in shown]
        return plotting.labels_by_client(ids, labels, self.classes, title)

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
            f"{self.sizes.max():,} rows, median {np.median(self.sizes):,.10g}, "
            f"{self.sizes.sum():,} in all)"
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

    def with_class_weights(
        self, weights: Sequence[tuple[Hashable, float]], is_sparse: bool
    ) -> FederatedData:
        """The same data, with sample weights as `classes.weighted` gives them."""
        by_number = class_numbers.numbered(weights, self.classes)
        return self._changed(lambda rows: class_numbers.weighted(rows, by_number, is_sparse))

    def with_columns_of(self, other: FederatedData, owner: str) -> FederatedData:
        """The same data, with the order of columns and the numbers of classes that `other` has."""
        _ = self.sample  # Clients that are read when sampled have no columns until one is.
        own, numbers = self.columns, None
        moved = {p: names for p, names in other.columns.items() if own.get(p, names) != names}
        if self.classes and other.classes and self.classes != other.classes:
            numbers = class_numbers.renumbering(self.classes, other.classes, owner)
        elif not moved:
            return self

        def reordered(rows: Examples) -> Examples:
            rows = nests.flatten(rows)[1].unflatten(
                examples.in_order(array, own[place], moved[place], place, owner)
                if place in moved
                else array
                for place, array in rows.by_place().items()
            )
            return rows if numbers is None else rows._replace(y=numbers[rows.y])

        new = self._changed(reordered)
        new.columns, new.classes = own | moved, self.classes and (other.classes or self.classes)
        return new

    def _changed(self, change: Callable[[Examples], Examples]) -> FederatedData:
        """`change` treats each row by itself."""
        new = copy.copy(self)
        new.sample, new.resident = change(self.sample), self.resident and change(self.resident)
        new._source = new.resident or (lambda index: change(self.load(index)))
        return new

    def _of_clients(self, indexes: np.ndarray) -> FederatedData:
        rows = (
            np.repeat(np.isin(np.arange(len(self)), indexes), self.sizes) if self.resident else None
        )
        return self._part(indexes, self.sizes[indexes], rows, lambda i: self.load(indexes[i]))

    def _of_rows(
        self, sizes: np.ndarray, mask_of: Callable[[int, int], np.ndarray]
    ) -> FederatedData:
        """`mask_of(first, last)` marks the rows that stay, of the clients in that range."""
        rows = mask_of(0, len(self)) if self.resident else None
        return self._part(
            np.arange(len(self)), sizes, rows, lambda i: self.load(i).take(mask_of(i, i + 1))
        )

    def _part(
        self,
        indexes: np.ndarray,
        sizes: np.ndarray,
        mask: np.ndarray | None,
        load: Callable[[int], Examples],
    ) -> FederatedData:
        """Of the rows in `mask` if they are in memory, and else of those that `load` gives."""
        source: Examples | Callable[[int], Examples] = load
        given = None
        if self.resident and mask is not None:
            rows = np.flatnonzero(mask)
            source = nests.map_leaves(leaves.freeze, examples.reordered(self.resident, rows))
            given = None if self._given_rows is None else self._given_rows[rows]
        new = FederatedData(
            [self.client_ids[i] for i in indexes], sizes, source, self.columns, given
        )
        new.classes = self.classes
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
