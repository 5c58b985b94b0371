"""Which variable each entry of a model's two lists of weights is, and matching by that."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Places(NamedTuple):
    """The names of a model's weights, in the order of its lists."""

    trainable: tuple[str, ...]
    non_trainable: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return self.trainable + self.non_trainable

    def arranged(self, values: Sequence[T], theirs: Places) -> dict[str, list[T]]:
        """Values that lie as `theirs` say, in these lists. Both must have the same names."""
        by_name = dict(zip(theirs.names, values, strict=True))
        return {part: [by_name[name] for name in own] for part, own in self._asdict().items()}

    def difference(self, theirs: Places) -> str | None:
        """Says which weights only one side has."""
        own, other = set(self.names), set(theirs.names)
        if own == other and len(theirs.names) == len(own):
            return None
        missing = [name for name in self.names if name not in other]
        unexpected = [name for name in theirs.names if name not in own]
        return f"names differ: missing {missing[:5]}, unexpected {unexpected[:5]}"


def within(names: Sequence[str], layers: Collection[str], separator: str = "/") -> list[str]:
    """The names that are among `layers`, or lie below one of them."""
    chosen: set[str] = set()
    for layer in layers:
        prefix = layer.rstrip(separator) + separator
        found = {name for name in names if (name + separator).startswith(prefix)}
        if not found:
            known = list(dict.fromkeys(name.partition(separator)[0] for name in names))
            raise ValueError(f"the model has no weights in {layer!r}; it has them in {known[:20]}")
        chosen |= found
    return [name for name in names if name in chosen]
