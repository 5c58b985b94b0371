"""Unbiased rounding to a few levels, with a step for each block (as QSGD, Alistarh et al. 2017)."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from fedstate.backends import NUMPY, Array, Backend, draws, dtypes
from fedstate.backends.compiled import CompiledBackend
from fedstate.compression.codec import FLOAT, TILE, Codec
from fedstate.settings import checked, whole

BLOCK = 512
_WORD = np.dtype("<u8")


@attrs.frozen
class Quantize(Codec):
    """A value is (code - middle) * its block's step. The payload is all steps, then all codes."""

    bits: int = checked(whole, 1)
    name, setting_name, keeps_remainder = "quantize", "bits", False

    def __attrs_post_init__(self) -> None:
        self.payload_bytes(self.bits, ())

    def setting(self, values: int) -> int:
        return self.bits

    def pack(self, vectors: Sequence[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
        sizes = tuple(map(len, vectors))
        steps, codes = np.empty(_blocks_in(sizes), FLOAT), np.zeros(_whole_words(sizes), np.uint8)
        # Drawing costs more than all else. Each tile reads the same draws from another place.
        noise = rng.random(min(BLOCK * len(steps), 2 * TILE), np.float32)
        for pieces, blocks in _tiles(sizes):
            tile = _padded([vectors[x.leaf][x.of_leaf] for x in pieces], pieces)
            start = rng.integers(len(noise) - tile.size + 1)
            found, steps[blocks] = self._rounded(NUMPY, tile, noise[start : start + tile.size])
            _unpad(found, pieces, codes)
        return [steps, _packed(codes, self.bits)]

    def received(self, ops: CompiledBackend, vectors: Sequence[Array], key: Array) -> list[Array]:
        def one(index: int, vector: Array) -> Array:
            blocks = _as_blocks(ops, vector)
            counters = ops.positions(ops.reshape(blocks, (-1,)))
            noise = draws.uniform(ops, draws.words(ops, key, index), counters)
            values = _values(self.bits, *self._rounded(ops, blocks, noise))
            # A compiled maximum may lose a NaN, for which the client must be dropped.
            flat = ops.reshape(values, (-1,))[: vector.shape[0]]
            return ops.where(ops.isfinite(vector), flat, vector)

        return [one(index, x) if x.shape[0] else x for index, x in enumerate(vectors)]

    @staticmethod
    def payload_bytes(setting: int, sizes: Sequence[int]) -> int:
        if not 1 <= setting <= 8:
            raise ValueError(f"bits must be from 1 to 8, found {setting}")
        return 4 * _blocks_in(sizes) + _whole_words(sizes) // 8 * setting

    @staticmethod
    def unpack(setting: int, sizes: Sequence[int], payload: np.ndarray) -> np.ndarray:
        steps = payload[: 4 * _blocks_in(sizes)].view(FLOAT)
        codes, result = _unpacked(payload[steps.nbytes :], setting), np.empty(sum(sizes), FLOAT)
        for pieces, blocks in _tiles(tuple(sizes)):
            tile = _padded([codes[x.of_all] for x in pieces], pieces)
            _unpad(_values(setting, tile, steps[blocks]), pieces, result)
        return result

    def _rounded(self, ops: Backend, blocks: Array, noise: Array) -> tuple[Array, Array]:
        """The codes, as floats, and the steps. `noise` is uniform from 0 to 1."""
        middle = _middle(self.bits)
        steps = ops.max(ops.abs(blocks), 1) / middle
        levels = blocks / ops.where(steps > 0, steps, steps + 1)[:, None]
        levels = levels + middle % 1 if middle % 1 else levels
        # The middle is added last, so that no rounding moves a zero.
        codes = ops.floor(levels + ops.reshape(noise, tuple(blocks.shape))) + middle // 1
        return ops.clip(codes, 0.0, 2 * middle), steps


def _middle(bits: int) -> float:
    """The code of zero. One bit has none, but only the two signs."""
    return max(2.0 ** (bits - 1) - 1, 0.5)


def _values(bits: int, codes: Array, steps: Array) -> Array:
    return (codes - _middle(bits)) * steps[:, None]


def _as_blocks(ops: Backend, vector: Array) -> Array:
    size = vector.shape[0]
    if size > BLOCK and size % BLOCK:
        vector = ops.concatenate([vector, ops.full((-size % BLOCK,), 0, dtypes.FLOAT32)], 0)
    return ops.reshape(vector, (-1, min(size, BLOCK)))


def _blocks_in(sizes: Sequence[int]) -> int:
    return sum(-(-size // BLOCK) for size in sizes)


def _whole_words(sizes: Sequence[int]) -> int:
    """The number of codes, which zeros fill up to a multiple of eight."""
    return -(-sum(sizes) // 8) * 8


class _Piece(NamedTuple):
    """A span of a leaf, of all values and of its tile, in which it begins a block."""

    leaf: int
    of_leaf: slice
    of_all: slice
    of_tile: slice


@functools.lru_cache(maxsize=8)
def _tiles(sizes: tuple[int, ...]) -> list[tuple[list[_Piece], slice]]:
    """Each one's pieces and its span of all blocks. Small leaves share a tile."""
    tiles: list[tuple[list[_Piece], slice]] = []
    value = block = 0
    for leaf, size in enumerate(sizes):
        for start in range(0, size, TILE):
            count = min(TILE, size - start)
            end = block + _blocks_in([count])
            has_room = tiles and (end - tiles[-1][1].start) * BLOCK <= TILE
            pieces, blocks = tiles.pop() if has_room else ([], slice(block, end))
            starts = start, value, (block - blocks.start) * BLOCK
            pieces.append(_Piece(leaf, *(slice(x, x + count) for x in starts)))
            tiles.append((pieces, slice(blocks.start, end)))
            value, block = value + count, end
    return tiles


def _padded(parts: Sequence[np.ndarray], pieces: Sequence[_Piece]) -> np.ndarray:
    """A tile's blocks, in float32."""
    if len(parts) == 1:
        return _as_blocks(NUMPY, NUMPY.cast(parts[0], dtypes.FLOAT32))
    flat = np.zeros(BLOCK * _blocks_in([pieces[-1].of_tile.stop]), np.float32)
    for part, piece in zip(parts, pieces, strict=True):
        flat[piece.of_tile] = part
    return flat.reshape(-1, BLOCK)


def _unpad(blocks: np.ndarray, pieces: Sequence[_Piece], everything: np.ndarray) -> None:
    flat = blocks.reshape(-1)
    for piece in pieces:
        everything[piece.of_all] = flat[piece.of_tile]


def _moves(bits: int) -> list[tuple[np.uint64, np.uint64]]:
    """Eight codes in a word close up in pairs, fours and eights: what stays, and how far the rest
    moves.
    """
    moves = []
    for width in (8, 16, 32):
        used = bits * width // 8
        low = sum(((1 << used) - 1) << at for at in range(0, 64, 2 * width))
        moves.append((np.uint64(low), np.uint64(width - used)))
    return moves


def _packed(codes: np.ndarray, bits: int) -> np.ndarray:
    """A stream of bits, the lowest first. It overwrites `codes`."""
    if bits == 8:
        return codes
    for start in range(0, len(codes), 4 * TILE):
        words = codes[start : start + 4 * TILE].view(_WORD)
        for low, distance in _moves(bits):
            words[:] = (words & low) | ((words & ~low) >> distance)
    return np.ndarray(len(codes) // 8, f"V{bits}", codes, strides=8).copy().view(np.uint8)


def _unpacked(stream: np.ndarray, bits: int) -> np.ndarray:
    if bits == 8:
        return stream
    codes = np.zeros(len(stream) // bits * 8, np.uint8)
    np.ndarray(len(codes) // 8, f"V{bits}", codes, strides=8)[:] = stream.view(f"V{bits}")
    for start in range(0, len(codes), 4 * TILE):
        words = codes[start : start + 4 * TILE].view(_WORD)
        for low, distance in _moves(bits)[::-1]:
            words[:] = (words & low) | ((words & ~low) << distance)
    return codes


def quantize(bits: int = 8) -> Codec:
    """Rounds each value at random, up or down, so that it is right on average.

    Each block of 512 values has its own evenly spaced levels, up to its largest absolute value.
    """
    return Quantize(bits)
