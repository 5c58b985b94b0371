"""Labels that are text, as numbers; and a weight for each class."""

from __future__ import annotations

import unicodedata
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from fedstate.data.examples import Examples

# The name of each class, in the order of their numbers.
Classes = tuple[Hashable, ...]


def refuse_near_twins(names: Iterable[Hashable], column: str) -> None:
    """Text that differs only in case, spaces, a full stop or the form of its letters was probably
    meant to be the same.
    """
    seen: dict[str, str] = {}
    for name in (name for name in names if isinstance(name, str)):
        key = unicodedata.normalize("NFKC", name).strip().removesuffix(".").casefold()
        if (first := seen.setdefault(key, name)) != name:
            raise ValueError(
                f"{column} has both {first!a} and {name!a}. If they are one, spell them alike, as "
                "with .str.strip().str.lower(); if not, number them with pandas.factorize."
            )


def renumbering(own: Classes, wanted: Classes, owner: str) -> np.ndarray:
    """For each of the classes `own`, its number among `wanted`."""
    numbers = {name: number for number, name in enumerate(wanted)}
    if unknown := [name for name in own if name not in numbers]:
        raise ValueError(f"{owner} has classes that the training data lacks: {unknown[:5]}")
    return np.array([numbers[name] for name in own], np.int64)


def numbered(
    weights: Sequence[tuple[Hashable, float]], classes: Classes | None
) -> dict[int, float]:
    """Class weights by number, from weights by number or by name."""
    names = {name: number for number, name in enumerate(classes or ())}
    found = {}
    for key, weight in weights:
        number = names.get(key, key)
        if not isinstance(number, (int, float)) or number % 1:
            known = f", or one of {list(names)[:10]}" if names else ""
            raise ValueError(f"class_weight has the key {key!r}, which must be a number{known}")
        found[int(number)] = weight
    return found


def weighted(rows: Examples, weights: dict[int, float], is_sparse: bool) -> Examples:
    """With each row's sample weight times its class's, which is 1 where none is given.

    Unless the labels are known to be sparse, a last axis of several values is one-hot.
    """
    labels, old = rows.y, rows.sample_weight
    if not isinstance(labels, np.ndarray) or not isinstance(old, np.ndarray | None):
        raise ValueError("class_weight is for a model with one output; give sample weights")
    if labels.ndim > 1 and (labels.shape[-1] == 1 or not is_sparse):
        labels = labels[..., 0] if labels.shape[-1] == 1 else labels.argmax(-1)
    keys, values = map(np.array, zip(*sorted(weights.items()), strict=True))
    labels = np.rint(labels) if labels.dtype.kind == "f" else labels
    places = np.minimum(np.searchsorted(keys, labels), len(keys) - 1)
    new = np.where(keys[places] == labels, values[places], 1.0)
    if old is not None:
        old = old[..., 0] if old.ndim > new.ndim and old.shape[-1] == 1 else old
        new = (new.T * old.T).T
    return rows._replace(sample_weight=new)
