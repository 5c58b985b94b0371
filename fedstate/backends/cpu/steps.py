"""Linear maps from some rows to others, such as a choice, a scaling or the means of groups."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Step(NamedTuple):
    """New row `rows[i]` has `weights[i]` times old row `columns[i]`. `rows` ascend."""

    size: int
    rows: np.ndarray
    columns: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, matrix: np.ndarray) -> Step:
        rows, columns = map(np.ascontiguousarray, np.nonzero(matrix))
        return cls(len(matrix), rows, columns, matrix[rows, columns].astype(np.float64))

    def scaled(self, factors: np.ndarray) -> Step:
        return Step(self.size, self.rows, self.columns, self.weights * factors[self.rows])

    def kept(self, mask: np.ndarray) -> Step:
        terms = mask[self.rows]
        rows = (np.cumsum(mask) - 1)[self.rows[terms]]
        return Step(int(np.count_nonzero(mask)), rows, self.columns[terms], self.weights[terms])


@functools.lru_cache(maxsize=16)
def identity(size: int) -> Step:
    return Step(size, np.arange(size), np.arange(size), np.ones(size))


def side_by_side(steps: Sequence[Step], inputs: Sequence[int]) -> Step:
    """One step that does each of these to its own number of old rows."""
    tops, lefts = (np.cumsum([0, *sizes]) for sizes in ([x.size for x in steps], inputs))
    return Step(
        int(tops[-1]),
        np.concatenate([x.rows + top for x, top in zip(steps, tops, strict=False)]),
        np.concatenate([x.columns + left for x, left in zip(steps, lefts, strict=False)]),
        np.concatenate([x.weights for x in steps]),
    )


def subtracting_last(size: int) -> Step:
    """From `size` rows and one more to each of those less that one."""
    columns = np.stack([np.arange(size), np.full(size, size)], 1).ravel()
    return Step(size, np.arange(2 * size) // 2, columns, np.tile([1.0, -1.0], size))


def mixing(members: np.ndarray, shares: np.ndarray) -> list[Step]:
    """As `Backend.mix`. Rows that most groups have are added up once, and the groups start there.

    So only such a row is ever subtracted, and no outlier of a few groups can drown the others.
    """
    groups, old = members.shape
    common, top = 2 * members.sum(0) > groups, shares.max(initial=0)
    if groups < 4 or not common.any() or not top > 0:
        plain = Step.of(members)
        return [plain.scaled(shares)]
    changes = Step.of(np.c_[members.astype(np.int8) - common, np.ones(groups, np.int8)])
    changes.weights[changes.columns == old] /= top
    total = Step.of(common[None] * top)
    return [side_by_side([identity(old), total], [0, old]), changes.scaled(shares)]
