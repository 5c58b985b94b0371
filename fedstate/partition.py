"""Splits a data set among clients. Each function returns one client id, from 0, for every row."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from fedstate.settings import real, whole

__all__ = ["dirichlet", "iid", "shards"]


def iid(y: Any, num_clients: int, seed: int = 0) -> np.ndarray:
    """Deals out the rows at random, in equal shares. `y` is the labels, or their number."""
    rows = whole("y", y) if isinstance(y, numbers.Integral) else len(y)
    _check_enough(rows, whole("num_clients", num_clients, 1))
    return np.random.default_rng(seed).permutation(rows) % num_clients


def shards(y: Any, num_clients: int, shards_per_client: int = 2, seed: int = 0) -> np.ndarray:
    """Sorts the rows by label, and deals them out in equal shards (McMahan et al. 2017)."""
    classes, rng = _classes(y), np.random.default_rng(seed)
    count = whole("num_clients", num_clients, 1) * whole("shards_per_client", shards_per_client, 1)
    _check_enough(len(classes), count)
    owners = rng.permutation(count) % num_clients
    ids = np.empty(len(classes), np.int64)
    ids[_by_class(classes, rng)] = owners[np.arange(len(ids)) * count // len(ids)]
    return ids


def dirichlet(y: Any, num_clients: int, alpha: float = 0.5, seed: int = 0) -> np.ndarray:
    """Splits each class among the clients in shares drawn from Dirichlet(alpha).

    A small `alpha` gives clients of few classes and uneven size (Yurochkin et al. 2019). A client
    that the draw leaves empty gets one row of the largest.
    """
    classes, rng = _classes(y), np.random.default_rng(seed)
    _check_enough(len(classes), whole("num_clients", num_clients, 1))
    concentration = np.full(num_clients, real("alpha", alpha, 0, math.inf, "()"))
    owners = [
        rng.choice(num_clients, size, p=rng.dirichlet(concentration))
        for size in np.bincount(classes)
    ]
    ids = np.empty(len(classes), np.int64)
    ids[_by_class(classes, rng)] = np.concatenate(owners)
    _fill_empty(ids, num_clients)
    return ids


def _fill_empty(ids: np.ndarray, num_clients: int) -> None:
    sizes = np.bincount(ids, minlength=num_clients)
    empty = np.flatnonzero(sizes == 0)
    if len(empty):
        # A row's depth is its place within its client; the deepest rows are of the largest ones.
        order = np.argsort(ids, kind="stable")
        depths = np.arange(len(ids)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        ids[order[np.argsort(-depths, kind="stable")[: len(empty)]]] = empty


def _classes(y: Any) -> np.ndarray:
    """A class number for each row, from labels of any type, or from one-hot rows."""
    labels = np.asarray(y)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.ndim != 1:
        raise ValueError(f"y must be a label, or a one-hot row, an example; found {labels.shape}")
    return np.unique(labels, return_inverse=True)[1]


def _by_class(classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    shuffled = rng.permutation(len(classes))
    return shuffled[np.argsort(classes[shuffled], kind="stable")]


def _check_enough(rows: int, parts: int) -> None:
    if rows < parts:
        raise ValueError(f"{rows} rows cannot be split into {parts} parts")
