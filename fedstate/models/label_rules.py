"""Which labels a loss takes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

# Scaling to [0, 1] can overshoot by rounding.
SLACK = 1e-3


class LabelRule(NamedTuple):
    """Labels lie from `low` to `high`, or equal `ignored`. `demand` says so in words."""

    low: float
    high: float
    is_whole: bool
    ignored: int | None
    demand: str

    def first_wrong(self, labels: np.ndarray) -> tuple[int, ...] | None:
        """The index of the first label that breaks the rule."""
        may_have_fractions = self.is_whole and labels.dtype.kind not in "biu"
        if not labels.size or (
            not may_have_fractions and self.low <= labels.min() and labels.max() <= self.high
        ):
            return None
        values = labels if labels.dtype.kind == "f" else labels.astype(np.float64)
        is_right = (values >= self.low) & (values <= self.high)
        if may_have_fractions:
            is_right &= values == np.floor(values)
        if self.ignored is not None:
            is_right |= values == self.ignored
        if is_right.all():
            return None
        return tuple(map(int, np.unravel_index(is_right.argmin(), labels.shape)))


def binary_rule(loss: str) -> LabelRule:
    return LabelRule(-SLACK, 1 + SLACK, False, None, f"{loss} takes labels from 0 to 1")
