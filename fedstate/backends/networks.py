"""Sorting networks: fixed sequences of minima and maxima, which sort many columns at once."""

from __future__ import annotations

import functools
from typing import NamedTuple


class Comparator(NamedTuple):
    """Orders rows `low` and `high`; a result that nothing reads is not needed."""

    low: int
    high: int
    needs_low: bool
    needs_high: bool


@functools.lru_cache(maxsize=128)
def network(rows: int, first: int, last: int) -> tuple[Comparator, ...]:
    """Batcher's merge exchange (Knuth, 5.2.2 M), pruned to yield the ranks in [first, last)."""
    pairs = []
    top = p = 1 << max((rows - 1).bit_length() - 1, 0)
    while p:
        q, r, distance = top, 0, p
        while distance:
            pairs += [(i, i + distance) for i in range(rows - distance) if i & p == r]
            q, r, distance = q // 2, p, q - p
        p //= 2
    needed = set(range(first, last))
    kept = []
    for low, high in reversed(pairs):
        if low in needed or high in needed:
            kept.append(Comparator(low, high, low in needed, high in needed))
            needed |= {low, high}
    return tuple(reversed(kept))
