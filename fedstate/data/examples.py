"""Reads examples, in the forms that people hold them, into nests of NumPy arrays."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import optree

from fedstate.backends import Array, Nest, dtypes
from fedstate.backends.cpu import aligned
from fedstate.data import arrays
from fedstate.data.arrays import BadCellError, ColumnNames, UserData
from fedstate.state import nests

# The way to one array of `Examples`: the number of the field, then keys and indexes.
Place: TypeAlias = tuple[Hashable, ...]
# The names of the columns, for each array that came as a DataFrame.
Columns: TypeAlias = dict[Place, ColumnNames]
# Says in words which row has this number, such as "row 3 of client 'a'".
Locate: TypeAlias = Callable[[int], str]


class Examples(NamedTuple):
    """Nests of arrays, which all have the same number of rows."""

    x: Nest
    y: Nest
    sample_weight: Nest = None

    @property
    def rows(self) -> int:
        return len(self.y if type(self.y) is np.ndarray else nests.leaves_of(self)[0])

    def take(self, rows: Array) -> Examples:
        taken: Examples = nests.map_leaves(lambda array: array[rows], self)
        return taken

    def by_place(self) -> dict[Place, np.ndarray]:
        """The arrays, in the order of `nests.flatten`."""
        paths, found, _ = optree.tree_flatten_with_path(self)  # type: ignore[arg-type,var-annotated]
        return dict(zip(paths, found, strict=True))


def name_of(place: Place, column: int | None = None, columns: Columns | None = None) -> str:
    """Such as `x['size']`, or `column 'age' of x`."""
    name = Examples._fields[place[0]] + "".join(f"[{key!r}]" for key in place[1:])  # type: ignore[call-overload]
    if column is None:
        return name
    return (
        f"column {columns[place][column] if columns and place in columns else column!r} of {name}"
    )


class Reader:
    """Reads what one owner holds.

    Args:
        owner: Whose rows they are, for errors.
        columns: The columns that DataFrames must have; it gains those of new ones.
        locate: Words for a row, if "row 3 of the owner" would not do.
    """

    def __init__(
        self, owner: str, columns: Columns | None = None, locate: Locate | None = None
    ) -> None:
        self._owner, self._columns = owner, {} if columns is None else columns
        self._locate = locate or (lambda row: f"row {row} of {owner}")
        self._first_labels: tuple[str, Nest] | None = None

    def examples(self, source: UserData, rows: int | None = None) -> Examples:
        """From `(x, y)`, `(x, y, sample_weight)` or a framework's data set of those, uncopied."""
        owner = self._owner
        if _is_plain_pair(source, rows):
            return Examples(*source)
        if is_dataset(source):
            source = self._dataset(source)
        if isinstance(source, Mapping) and {"x", "y"} <= set(source) <= set(Examples._fields):
            source = Examples(**source)
        if not isinstance(source, (tuple, list)) or len(source) not in (2, 3):
            keys = f" with the keys {list(source)[:5]}" if isinstance(source, Mapping) else ""
            raise TypeError(
                f"{owner} must be (x, y), (x, y, sample_weight), a mapping with those keys, or a "
                f"data set of such; found {type(source).__name__}{keys}"
            )
        x, y, sample_weight = (*source, None)[:3]
        y = self.arrays(y, (1,), rows)
        rows = len(nests.leaves_of(y)[0]) if rows is None else rows
        if sample_weight is not None:
            sample_weight = self.arrays(sample_weight, (2,), rows)
        examples = Examples(self.arrays(x, (0,), rows), y, sample_weight)
        for place, array in examples.by_place().items():
            if len(array) != rows:
                name = name_of(place)
                raise ValueError(f"{name} of {owner} has {len(array)} rows; expected {rows}")
        return examples

    def arrays(self, value: UserData, place: Place = (0,), rows: int | None = None) -> Nest:
        """An array, or a dict or list of them. `rows` tells a list of rows from one of inputs."""
        if isinstance(value, Mapping) and value:
            return {key: self.arrays(part, (*place, key), rows) for key, part in value.items()}
        if isinstance(value, (list, tuple)) and value and _are_inputs(value, rows):
            return [self.arrays(part, (*place, index), rows) for index, part in enumerate(value)]
        if _is_plain(value):
            return value
        try:
            array, names, labels = arrays.read(value, f"{name_of(place)} of {self._owner}")
        except BadCellError as bad:
            own = {place: tuple(value.columns)} if hasattr(value, "columns") else None
            cell = name_of(place, bad.column, own)
            if isinstance(getattr(value, "name", None), str) and value.name not in place:
                cell = f"column {value.name!r} of {cell}"
            raise ValueError(f"in {self._locate(bad.row)}, {cell} {bad.problem}") from None
        self.pair_by_position(name_of(place), labels)
        if names is None or not len(array):
            return array
        return in_order(array, names, self._columns.setdefault(place, names), place, self._owner)

    def pair_by_position(self, name: str, labels: UserData) -> None:
        """Raises if a pandas index says that rows belong together otherwise than by position."""
        if not hasattr(labels, "equals"):
            return
        other, first = self._first_labels = self._first_labels or (name, labels)
        is_other_order = len(labels) == len(first) and not labels.equals(first)
        if is_other_order and labels.isin(first).all() and first.isin(labels).all():
            raise ValueError(
                f"{name} and {other} of {self._owner} have the same index labels in another order. "
                "Align them, as with y.loc[x.index], or pair them by position with .to_numpy()."
            )

    def _dataset(self, dataset: UserData) -> Examples:
        if hasattr(dataset, "element_spec"):
            from fedstate.data import datasets

            found = datasets.batches_of(dataset, self._owner)
        else:
            from fedstate.data import torch_datasets

            found = torch_datasets.batches_of(dataset)
        batches = list(map(self.examples, found))
        if not batches:
            return self.examples(([], []))
        return concatenate(batches, [self._owner] * len(batches))


def is_dataset(source: UserData) -> bool:
    """Of TensorFlow or of PyTorch."""
    data = sys.modules.get("torch.utils.data")
    is_torch = data is not None and isinstance(source, (data.Dataset, data.DataLoader))
    return is_torch or hasattr(source, "element_spec")


def in_order(
    array: np.ndarray, names: ColumnNames, wanted: ColumnNames, place: Place, owner: str
) -> np.ndarray:
    """The array whose columns have `names`, with them in the order of `wanted`."""
    if names == wanted:
        return array
    positions = {name: position for position, name in enumerate(names)}
    known = set(wanted)
    if set(positions) != known or not len(names) == len(positions) == len(wanted):
        missing = [name for name in wanted if name not in positions]
        unexpected = [name for name in names if name not in known]
        problem = f"missing {missing[:5]}, unexpected {unexpected[:5]}"
        raise ValueError(
            f"the columns of {name_of(place)} of {owner} differ from the first client's: "
            f"{problem if missing or unexpected else 'a name is repeated'}"
        )
    return array[:, [positions[name] for name in wanted]]


def concatenate(parts: Sequence[Examples], owners: Sequence[str]) -> Examples:
    """All rows in order. A part without sample weights gets ones, if another has them."""
    weights = next((p.sample_weight for p in parts if p.sample_weight is not None), None)
    parts = [with_weights_like(part, weights) for part in parts]
    first = _form(parts[0])
    for part, owner in zip(parts, owners, strict=True):
        if _form(part) != first:
            check_alike(part, parts[0], owner)

    def joined(*arrays: np.ndarray) -> np.ndarray:
        shape = sum(map(len, arrays)), *arrays[0].shape[1:]
        return np.concatenate(
            arrays, out=aligned.empty(shape, np.result_type(*{x.dtype for x in arrays}))
        )

    whole: Examples = nests.map_leaves(joined, *parts)
    return whole


def reordered(examples: Examples, order: np.ndarray) -> Examples:
    """As `take`, into memory that a framework need not copy."""

    def taken(array: np.ndarray) -> np.ndarray:
        out = aligned.empty((len(order), *array.shape[1:]), array.dtype)
        # Block by block, since `np.take` would first copy all of a strided array.
        step = max((1 << 20) // max(array[:1].nbytes, 1), 1)
        for start in range(0, len(order), step):
            out[start : start + step] = array[order[start : start + step]]
        return out

    whole: Examples = nests.map_leaves(taken, examples)
    return whole


def with_weights_like(examples: Examples, weights: Nest) -> Examples:
    if weights is None or examples.sample_weight is not None:
        return examples
    rows = examples.rows
    ones = nests.map_leaves(lambda w: np.ones((rows, *w.shape[1:]), w.dtype), weights)
    return examples._replace(sample_weight=ones)


def check_alike(examples: Examples, first: Examples, owner: str) -> None:
    def describe(nest: Examples) -> Nest:
        return nests.map_leaves(lambda a: f"{a.dtype}{list(a.shape[1:])}", nest)._asdict()

    if _form(examples) != _form(first):
        has_more = first.sample_weight is None and examples.sample_weight is not None
        raise ValueError(
            f"the rows of {owner} differ from the first client's: found {describe(examples)}, "
            f"expected {describe(first)}. "
            + ("Give every client sample weights." if has_more else "Pad sequences to one length.")
        )


def _form(examples: Examples) -> tuple[Nest, list[Nest]]:
    found, structure = nests.flatten(examples)
    return structure, [(array.shape[1:], dtypes.is_text(array.dtype)) for array in found]


def _is_plain(value: UserData) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "biuf" and value.ndim > 0


def _is_plain_pair(source: UserData, rows: int | None) -> bool:
    """The usual client, of whom there may be millions."""
    is_pair = isinstance(source, tuple) and len(source) in (2, 3) and (*source, None)[2] is None
    if not (is_pair and _is_plain(source[0]) and _is_plain(source[1])):
        return False
    return len(source[0]) == len(source[1]) and rows in (None, len(source[0]))


def _are_inputs(items: Sequence[UserData], rows: int | None) -> bool:
    """Whether a list is a model's several inputs, as in Keras, rather than a list of rows."""
    if not all(getattr(item, "ndim", 0) or isinstance(item, Mapping) for item in items):
        return False
    return len(items) != rows or len(items[0]) == rows
