"""Only the largest values (Stich et al. 2018)."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import attrs
import numpy as np

from fedstate.backends import NUMPY, Array, dtypes
from fedstate.backends.compiled import CompiledBackend
from fedstate.compression.codec import FLOAT, TILE, Codec
from fedstate.settings import checked, real

_INDEX = np.dtype("<u4")
# Every so many values are looked at for a bound. It is prime, and so meets every column.
_STRIDE = 61


@attrs.frozen
class TopK(Codec):
    """The payload is the ascending places among all values, then the values there."""

    fraction: float = checked(real, 0, 1, "(]")
    name, setting_name, keeps_remainder = "top_k", "count", True

    def setting(self, values: int) -> int:
        return min(max(round(self.fraction * values), 1), values)

    def pack(self, vectors: Sequence[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
        sizes = [len(vector) for vector in vectors]
        if not self.payload_bytes(count := self.setting(sum(sizes)), sizes):
            return []
        # Selecting from all values is slow. A sample gives a bound that few more than `count` pass.
        sample = _sizes(np.concatenate([x[::_STRIDE].astype(np.float32) for x in vectors]))
        rank = count / _STRIDE
        bound = _nth_largest(sample, min(int(rank + 4 * math.sqrt(rank)) + 4, len(sample)))
        places, values = _reaching(vectors, max(bound, 1))
        if len(places) < count and bound > 1:
            places, values = _reaching(vectors, 1)
        if len(places) < count:
            # Zeros fill the message, so that its length depends only on the model.
            zeros = np.setdiff1d(np.arange(count), places, True)[: count - len(places)]
            order = np.argsort(places := np.r_[places, zeros], kind="stable")
            places, values = places[order], np.r_[values, np.zeros(len(zeros), FLOAT)][order]
        least = _nth_largest(found := _sizes(values), count)
        kept = found > least
        kept[np.flatnonzero(found == least)[: count - np.count_nonzero(kept)]] = True
        chosen = np.flatnonzero(kept)
        return [places[chosen].astype(_INDEX), values[chosen]]

    def received(self, ops: CompiledBackend, vectors: Sequence[Array], key: Array) -> list[Array]:
        flat = ops.concatenate(list(vectors), 0)
        sizes = ops.abs(flat)
        last = ops.place_of_rank(sizes, self.setting(flat.shape[0]))
        least = ops.take(sizes, last, axis=0)
        is_left = (sizes < least) | (ops.equal(sizes, least) & (ops.positions(flat) > last))
        kept = ops.keep_entries(flat, ~is_left)
        edges = itertools.accumulate((x.shape[0] for x in vectors), initial=0)
        return [kept[start:stop] for start, stop in itertools.pairwise(edges)]

    @staticmethod
    def payload_bytes(setting: int, sizes: Sequence[int]) -> int:
        if sum(sizes) > 2**32:
            raise ValueError("top_k takes at most 2**32 values")
        if not 0 <= setting <= sum(sizes):
            raise ValueError(f"count must be from 0 to {sum(sizes)}, found {setting}")
        return 8 * setting

    @staticmethod
    def check(setting: int, sizes: Sequence[int], payload: np.ndarray) -> None:
        places = payload[: 4 * setting].view(_INDEX)
        if setting and (int(places[-1]) >= sum(sizes) or (places[1:] <= places[:-1]).any()):
            raise ValueError("its places must ascend, and lie within the model")

    @staticmethod
    def unpack(setting: int, sizes: Sequence[int], payload: np.ndarray) -> np.ndarray:
        result = np.zeros(sum(sizes), FLOAT)
        result[payload[: 4 * setting].view(_INDEX)] = payload[4 * setting :].view(FLOAT)
        return result


def _sizes(values: np.ndarray) -> np.ndarray:
    """Integers in the order of the absolute values, with NaN above all."""
    return values.view(np.int32) & 0x7FFFFFFF


def _nth_largest(sizes: np.ndarray, rank: int) -> int:
    return int(np.partition(sizes, -rank)[-rank])


def _reaching(vectors: Sequence[np.ndarray], bound: int) -> tuple[np.ndarray, np.ndarray]:
    """The places and the values whose size is at least `bound`."""
    places, values, first = [], [], 0
    for vector in vectors:
        for start in range(0, len(vector), TILE):
            tile = NUMPY.cast(vector[start : start + TILE], dtypes.FLOAT32)
            found = np.flatnonzero(_sizes(tile) >= bound)
            places.append(found + (first + start))
            values.append(tile[found])
        first += len(vector)
    return np.concatenate(places), np.concatenate(values)


def top_k(fraction: float) -> Codec:
    """Sends this share of all values, those of the largest size, at eight bytes each.

    That is biased, so a client should add what it left out to its next delta, as simulated ones do.
    """
    return TopK(fraction)
