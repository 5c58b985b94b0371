"""Cuts a list of leaves into flat tiles: large leaves are split and small ones share a tile."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np


class Spec(NamedTuple):
    """The type of a leaf."""

    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        name = "string" if self.dtype.kind == "O" else self.dtype.name
        return f"{name}[{','.join(map(str, self.shape))}]"


class Piece(NamedTuple):
    """`leaves[leaf][where]`, which has `shape` and fills `columns` of its tile."""

    leaf: int
    where: tuple[int | slice, ...]
    shape: tuple[int, ...]
    columns: slice


class Tile(NamedTuple):
    """Pieces of one dtype, which fill `span` of that dtype's leaves laid end to end.

    If they are whole and adjacent leaves, `whole_leaves` says which.
    """

    dtype: np.dtype
    pieces: tuple[Piece, ...]
    span: slice
    width: int
    whole_leaves: slice | None

    @classmethod
    def of(cls, dtype: np.dtype, pieces: Sequence[Piece], start: int = 0) -> Tile:
        width, first, stop = pieces[-1].columns.stop, pieces[0].leaf, pieces[-1].leaf + 1
        is_whole = stop - first == len(pieces) and not any(piece.where for piece in pieces)
        whole_leaves = slice(first, stop) if is_whole else None
        return cls(dtype, tuple(pieces), slice(start, start + width), width, whole_leaves)


class Tiling(NamedTuple):
    """`tiles` cover the leaves of `specs`, which have `size` values, or `sizes` by dtype.

    `places` has each leaf's dtype, its span of that dtype's values, and its shape, and
    `first_leaves` the index of each dtype's first leaf.
    """

    specs: tuple[Spec, ...]
    tiles: tuple[Tile, ...]
    places: tuple[tuple[np.dtype, slice, tuple[int, ...]], ...]
    sizes: dict[np.dtype, int]
    size: int
    first_leaves: dict[np.dtype, int]


@functools.lru_cache(maxsize=64)
def tiling(specs: tuple[Spec, ...], width: int) -> Tiling:
    """Tiles of at most `width` values. They depend on nothing else, so sums are repeatable."""
    sizes: dict[np.dtype, int] = {}
    groups: dict[np.dtype, list[list[Piece]]] = {}
    places = []
    for leaf, spec in enumerate(specs):
        start = sizes.get(spec.dtype, 0)
        sizes[spec.dtype] = start + spec.size
        places.append((spec.dtype, slice(start, start + spec.size), spec.shape))
        group = groups.setdefault(spec.dtype, [])
        for where, shape in _split(spec.shape, width) if spec.size else ():
            size = math.prod(shape)
            used = group[-1][-1].columns.stop if group else width
            if used + size > width:
                group.append([])
                used = 0
            group[-1].append(Piece(leaf, where, shape, slice(used, used + size)))
    tiles = []
    for dtype, group in groups.items():
        start = 0
        for pieces in group:
            tiles.append(Tile.of(dtype, pieces, start))
            start += tiles[-1].width
    first_leaves = {spec.dtype: leaf for leaf, spec in reversed([*enumerate(specs)])}
    return Tiling(specs, tuple(tiles), tuple(places), sizes, sum(sizes.values()), first_leaves)


def _split(
    shape: tuple[int, ...], width: int
) -> Iterator[tuple[tuple[int | slice, ...], tuple[int, ...]]]:
    """Indexes along the leading axes, so that a strided leaf never has to be copied flat."""
    row = math.prod(shape[1:])
    if math.prod(shape) <= width:
        yield (), shape
    elif row > width:
        for index in range(shape[0]):
            for where, piece in _split(shape[1:], width):
                yield (index, *where), piece
    else:
        parts = math.ceil(shape[0] / (width // row))
        step = math.ceil(shape[0] / parts)
        for start in range(0, shape[0], step):
            yield (slice(start, start + step),), (min(step, shape[0] - start), *shape[1:])
