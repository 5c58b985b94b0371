"""Attacks for which a client needs to know nothing of the others."""

from __future__ import annotations

from collections.abc import Iterable

import attrs
import numpy as np

from fedstate.attacks.base import Attack
from fedstate.backends import Array, draws, dtypes
from fedstate.backends.kernels import Rows
from fedstate.folds.aggregator import Context
from fedstate.folds.cohort import Cohort, zeros_like
from fedstate.server.report import ClientId
from fedstate.settings import checked, real, whole


@attrs.frozen
class SignFlip(Attack):
    scale: float = checked(real)

    def deltas(self, context: Context, cohort: Cohort, hostile: Array) -> Rows:
        return context.ops.scale(
            cohort.deltas, zeros_like(context.ops, cohort.weights) - self.scale
        )


@attrs.frozen
class Gaussian(Attack):
    stddev: float = checked(real)

    def deltas(self, context: Context, cohort: Cohort, hostile: Array) -> Rows:
        ops, noise = context.ops, []
        keys = draws.words(ops, context.extras.key, cohort.positions)
        # Where shapes may change, only the attackers' noise is worth drawing.
        places = None if ops.has_static_shapes else np.cumsum(hostile) * hostile
        keys = keys if places is None else np.r_[keys[:1], keys[hostile]]
        for index, (dtype, shape) in enumerate(context.leaves):
            counters = ops.positions(ops.full((int(np.prod(shape)),), 0, dtypes.INT32))
            flat = draws.normal(ops, draws.words(ops, keys, index)[:, None], counters)
            flat = flat if places is None else flat[places]
            noise.append(ops.reshape(ops.cast(flat, dtype), (flat.shape[0], *shape)) * self.stddev)
        return noise


@attrs.frozen
class LabelFlip(Attack):
    classes: int | None = checked(whole, 2, optional=True)

    def labels(self, labels: np.ndarray, known: np.ndarray | None) -> np.ndarray:
        is_one_hot = labels.ndim > 1 and labels.shape[-1] > 1 and labels.dtype.kind in "biuf"
        if is_one_hot and np.allclose((labels if known is None else known).sum(-1), 1):
            return labels[..., ::-1]
        if labels.dtype.kind not in "biuf" or (labels % 1).any():
            raise ValueError("label_flip needs labels that are class numbers, or one-hot rows")
        if self.classes is None and known is None:
            raise ValueError("for clients that are read when sampled, give label_flip(classes=)")
        last = self.classes - 1 if self.classes else int(np.max(known))  # type: ignore[arg-type]
        # A label outside the classes, such as -1, marks padding.
        return np.where((labels >= 0) & (labels <= last), last - labels, labels).astype(
            labels.dtype
        )


def sign_flip(ids: Iterable[ClientId], scale: float = 1.0) -> Attack:
    """Each sends `-scale` times its own delta."""
    return SignFlip(ids, scale)  # type: ignore[arg-type]


def gaussian(ids: Iterable[ClientId], stddev: float = 1.0) -> Attack:
    """Each sends its own normal noise, which the simulation's seed and the round decide."""
    return Gaussian(ids, stddev)  # type: ignore[arg-type]


def label_flip(ids: Iterable[ClientId], classes: int | None = None) -> Attack:
    """Each trains on `classes - 1 - label`. By default the largest label is the last class."""
    return LabelFlip(ids, classes)  # type: ignore[arg-type]
