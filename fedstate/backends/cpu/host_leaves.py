"""One model's leaves in host memory, read as flat tiles."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence

import numpy as np

from fedstate.backends import dtypes
from fedstate.backends.tiles import Spec, Tile, Tiling

Buffers = dict[np.dtype, np.ndarray]

# Up to this size, NumPy takes longer to set up a leaf's copy than to make it.
SMALL_LEAF = 2048

_NUMPY_ONLY = frozenset([np.ndarray])
_DTYPE, _TYPE = operator.attrgetter("dtype"), operator.attrgetter("dtype", "shape")


class Flat(list[np.ndarray]):
    """Leaves that are views of one buffer for each dtype, which the next primitive reads as is."""

    def __init__(self, buffers: Buffers, plan: Tiling) -> None:
        self._own = [buffers[dtype][span].reshape(shape) for dtype, span, shape in plan.places]
        self._buffers, self._specs = buffers, plan.specs
        super().__init__(self._own)

    def __reduce__(self) -> tuple[type, tuple[list[np.ndarray]]]:
        """A copy's leaves would be no views of its buffers."""
        return list, (list(self),)

    @staticmethod
    def buffers(leaves: Sequence[np.ndarray], specs: tuple[Spec, ...] | None) -> Buffers | None:
        """The buffers, if `leaves` is a `Flat` that nobody has changed, laid out for `specs`."""
        if type(leaves) is not Flat or specs not in (None, leaves._specs):
            return None
        is_intact = len(leaves) == len(leaves._own) and all(map(operator.is_, leaves, leaves._own))
        return leaves._buffers if is_intact else None


class Reader:
    """Gives the values of a tile, as a view if that is possible."""

    def __init__(self, leaves: Sequence[np.ndarray], specs: tuple[Spec, ...]) -> None:
        self._leaves = leaves
        self._buffers = Flat.buffers(leaves, specs)

    def __call__(self, tile: Tile) -> np.ndarray:
        if self._buffers is not None:
            return self._buffers[tile.dtype][tile.span]
        return read_flat(self._leaves, tile)


def read_flat(leaves: Sequence[np.ndarray], tile: Tile) -> np.ndarray:
    if len(tile.pieces) > 1:
        return end_to_end(parts_of([leaves], tile), tile)
    leaf, where, _, _ = tile.pieces[0]
    return (leaves[leaf][where] if where else leaves[leaf]).reshape(-1)


def parts_of(models: Sequence[Sequence[np.ndarray]], tile: Tile) -> list[np.ndarray]:
    """The tile's pieces of one model after another."""
    if tile.whole_leaves is not None:
        return [*itertools.chain(*map(operator.itemgetter(tile.whole_leaves), models))]
    pieces = tile.pieces
    return [x[leaf][where] if where else x[leaf] for x in models for leaf, where, _, _ in pieces]


def end_to_end(parts: Sequence[np.ndarray], tile: Tile) -> np.ndarray:
    """A new flat array of the parts of a tile, of one client or of several."""
    if tile.width <= SMALL_LEAF * len(tile.pieces) and len(kinds := set(map(_DTYPE, parts))) == 1:
        # Eight times as fast, but only for contiguous arrays of NumPy's own dtypes.
        try:
            return np.frombuffer(bytearray().join(parts), kinds.pop())
        except TypeError:
            pass
    return np.concatenate(parts, axis=None)


def are_numpy(leaves: Iterable[object]) -> bool:
    return _NUMPY_ONLY.issuperset(map(type, leaves))


def specs_of(leaves: Sequence[np.ndarray]) -> tuple[Spec, ...]:
    return _specs(types_of(leaves))


def types_of(leaves: Sequence[np.ndarray]) -> tuple[tuple[np.dtype, tuple[int, ...]], ...]:
    """Each leaf's own dtype and shape, which compare equal to its `Spec` if it is of numbers."""
    return tuple(map(_TYPE, leaves))


@functools.lru_cache(maxsize=64)
def _specs(types: tuple[tuple[np.dtype, tuple[int, ...]], ...]) -> tuple[Spec, ...]:
    return tuple(Spec(dtypes.standard(dtype), shape) for dtype, shape in types)
