"""Reads examples, in the forms that people hold them, into nests of NumPy arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedstate.backends import dtypes
from fedstate.state import nests


class Examples(NamedTuple):
    """Nests of arrays, which all have the same number of rows."""

    x: Any
    y: Any
    sample_weight: Any = None

    @property
    def rows(self) -> int:
        return len(nests.leaves_of(self)[0])

    def take(self, rows: Any) -> Examples:
        taken: Examples = nests.map_leaves(lambda array: array[rows], self)
        return taken


def read(source: Any, owner: str, rows: int | None = None) -> Examples:
    """From `(x, y)`, `(x, y, sample_weight)` or a `tf.data.Dataset` of those, without a copy."""
    if hasattr(source, "element_spec"):
        return _read_dataset(source, owner)
    if isinstance(source, Mapping) and {"x", "y"} <= set(source) <= set(Examples._fields):
        source = Examples(**source)
    if not isinstance(source, (tuple, list)) or len(source) not in (2, 3):
        keys = f" with the keys {list(source)[:5]}" if isinstance(source, Mapping) else ""
        raise TypeError(
            f"{owner} must be (x, y), (x, y, sample_weight), a mapping with those keys, or a "
            f"tf.data.Dataset of such; found {type(source).__name__}{keys}"
        )
    x, y, sample_weight = (*source, None)[:3]
    y = read_arrays(y, f"y of {owner}", rows)
    rows = len(nests.leaves_of(y)[0]) if rows is None else rows
    if sample_weight is not None:
        sample_weight = read_arrays(sample_weight, f"sample_weight of {owner}", rows)
    examples = Examples(read_arrays(x, f"x of {owner}", rows), y, sample_weight)
    for name, part in examples._asdict().items():
        for array in nests.leaves_of(part):
            if len(array) != rows:
                raise ValueError(f"{name} of {owner} has {len(array)} rows; expected {rows}")
    return examples


def concatenate(parts: Sequence[Examples], owners: Sequence[str]) -> Examples:
    """All rows in order. A part without sample weights gets ones, if another has them."""
    weights = next((p.sample_weight for p in parts if p.sample_weight is not None), None)
    parts = [with_weights_like(part, weights) for part in parts]
    for part, owner in zip(parts[1:], owners[1:], strict=True):
        check_alike(part, parts[0], owner)
    joined: Examples = nests.map_leaves(lambda *arrays: np.concatenate(arrays), *parts)
    return joined


def with_weights_like(examples: Examples, weights: Any) -> Examples:
    if weights is None or examples.sample_weight is not None:
        return examples
    rows = examples.rows
    ones = nests.map_leaves(lambda w: np.ones((rows, *w.shape[1:]), w.dtype), weights)
    return examples._replace(sample_weight=ones)


def check_alike(examples: Examples, first: Examples, owner: str) -> None:
    def form(nest: Examples) -> tuple[Any, list[Any]]:
        arrays, structure = nests.flatten(nest)
        return structure, [(array.shape[1:], dtypes.is_text(array.dtype)) for array in arrays]

    def describe(nest: Examples) -> Any:
        return nests.map_leaves(lambda a: f"{a.dtype}{list(a.shape[1:])}", nest)._asdict()

    if form(examples) != form(first):
        raise ValueError(
            f"the rows of {owner} differ from the first client's: found {describe(examples)}, "
            f"expected {describe(first)}. Pad sequences to one length."
        )


def read_arrays(value: Any, name: str, rows: int | None = None) -> Any:
    """An array, or a dict or list of them. `rows` tells a list of rows from a list of inputs."""
    if isinstance(value, Mapping) and value:
        return {key: read_arrays(part, f"{name}[{key!r}]", rows) for key, part in value.items()}
    if isinstance(value, (list, tuple)) and value and _are_columns(value, rows):
        return [read_arrays(part, f"{name}[{index}]", rows) for index, part in enumerate(value)]
    try:
        array = value if isinstance(value, np.memmap) else np.asarray(value)
        if array.dtype.kind == "O" and array.ndim and not _is_text(array):
            # As a DataFrame of mixed columns gives, or a Series of arrays.
            array = np.array(array.tolist())
    except ValueError as error:
        raise ValueError(f"the rows of {name} differ in shape; pad them to one length") from error
    if array.ndim == 0 or (array.dtype.kind == "O" and not _is_text(array)):
        raise TypeError(f"{name} must be an array of numbers or text, found {type(value).__name__}")
    return array


def _is_text(array: np.ndarray) -> bool:
    return all(isinstance(item, (str, bytes)) for item in array.flat)


def _are_columns(items: Sequence[Any], rows: int | None) -> bool:
    """Whether a list is a model's several inputs, as in Keras, rather than a list of rows."""
    if not all(getattr(item, "ndim", 0) or isinstance(item, Mapping) for item in items):
        return False
    return len(items) != rows or len(items[0]) == rows


def _read_dataset(dataset: Any, owner: str) -> Examples:
    """A data set counts as batched if the first dimension of all its parts is unknown."""
    import tensorflow as tf

    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError(f"the data set of {owner} repeats forever; use Client(epochs=) instead")
    shapes = [spec.shape for spec in tf.nest.flatten(dataset.element_spec)]
    if not all(shape.rank and shape[0] is None for shape in shapes):
        dataset = dataset.batch(1024)
    batches = [read(batch, owner) for batch in dataset.as_numpy_iterator()]
    return concatenate(batches, [owner] * len(batches)) if batches else read(([], []), owner)
