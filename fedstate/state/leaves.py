"""One leaf: its type, a safe copy of it, and a new value in its likeness."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence

import numpy as np

from fedstate.backends import NUMPY, Array, backend_of
from fedstate.backends.tiles import Spec

_PYTHON_LEAVES = (bool, int, float, complex, bytes, str)


def as_array(leaf: Array) -> Array | None:
    """The array that a leaf stands for, uncopied; None for what is no leaf."""
    if type(leaf) is np.ndarray:
        return leaf if leaf.dtype.kind != "O" or _holds_text(leaf) else None
    if isinstance(leaf, (bytes, str)):
        # As an object, since NumPy's own strings lose trailing zero bytes.
        return np.array(leaf, dtype=object)
    if isinstance(leaf, int) and not isinstance(leaf, bool):
        return np.array(leaf, np.int64) if -(2**63) <= leaf < 2**63 else None
    if _is_keras_variable(leaf):
        leaf = leaf.value
    if backend_of(leaf) is not NUMPY:
        return (
            None if getattr(leaf, "is_sparse", False) or getattr(leaf, "is_meta", False) else leaf
        )
    masked = sys.modules.get("numpy.ma")
    if masked and masked.is_masked(leaf):
        return None
    if isinstance(leaf, _PYTHON_LEAVES) or hasattr(leaf, "__array__"):
        return as_array(np.asarray(leaf))
    return None


def spec_of(array: Array) -> Spec:
    return backend_of(array).spec(array)


def to_numpy(array: Array) -> np.ndarray:
    return backend_of(array).to_numpy(array)


def as_real(array: np.ndarray) -> np.ndarray:
    """A complex array as pairs of floats along one more axis; any other as it is."""
    return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array


def snapshot(leaf: Array) -> Array:
    """The leaf's present value, which nothing that happens to `leaf` can change."""
    if isinstance(leaf, (*_PYTHON_LEAVES, np.generic)) or (array := as_array(leaf)) is None:
        return leaf
    return freeze(backend_of(array).snapshot(array))


def ties(arrays: Sequence[Array]) -> dict[int, int]:
    """For each tensor that is the same weight as an earlier one, the index of that."""
    firsts: dict[Hashable, int] = {}
    addresses = (backend_of(array).address(array) for array in arrays)
    found = {i: firsts.setdefault(x, i) for i, x in enumerate(addresses) if x is not None}
    return {index: first for index, first in found.items() if first != index}


def snapshots(found: Sequence[Array], only_changing: bool = False) -> list[Array]:
    """As `snapshot` of each. Tied tensors stay one."""
    tied, copies = ties(found), list(found)
    for index, leaf in enumerate(found):
        if index in tied:
            copies[index] = copies[tied[index]]
        elif not only_changing or may_change(leaf):
            copies[index] = snapshot(leaf)
    return copies


def may_change(leaf: Array) -> bool:
    """True for variables, and for arrays whose memory someone can write to."""
    if isinstance(leaf, np.ndarray):
        while isinstance(leaf, np.ndarray) and not leaf.flags.writeable:
            leaf = leaf.base
        return not (leaf is None or isinstance(leaf, bytes))
    tf = sys.modules.get("tensorflow")
    is_variable = _is_keras_variable(leaf) or (tf is not None and isinstance(leaf, tf.Variable))
    return is_variable or backend_of(leaf).may_change(leaf)


def freeze(leaf: Array) -> Array:
    """Makes an array that we own read-only, where it can be, so that states can share it."""
    backend_of(array := leaf).freeze(leaf)
    while isinstance(array, np.ndarray):
        array.flags.writeable = False
        array = array.base
    return leaf


def like(model: Array, array: Array) -> Array:
    """`array` as the same kind of thing as the leaf `model`; it may share memory with `array`."""
    if type(model) is type(array) is np.ndarray:
        return array
    source = backend_of(array)
    if source.is_traced(array):
        return array
    if isinstance(model, np.generic):
        return type(model)(source.to_numpy(array)[()])
    if isinstance(model, _PYTHON_LEAVES):
        return source.to_numpy(array).item()
    model = as_array(model)
    target = backend_of(model)
    return target.place_like(array if source is target else source.to_numpy(array), model)


def _is_keras_variable(leaf: Array) -> bool:
    variable = getattr(sys.modules.get("keras"), "Variable", None)
    return variable is not None and isinstance(leaf, variable)


def _holds_text(array: np.ndarray) -> bool:
    return all(isinstance(item, (bytes, str)) for item in array.flat)
