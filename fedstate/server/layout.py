"""Which leaves take which way through a round."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from fedstate.backends import dtypes
from fedstate.backends.tiles import Spec
from fedstate.state.validation import Template

T = TypeVar("T")

# The names of the two channels of a model's weights.
TRAINABLE, NON_TRAINABLE = "trainable", "non_trainable"


class Layout(NamedTuple):
    """Indexes into a model's leaves. Those in neither channel keep the server's value.

    Attributes:
        specs: The types of all leaves.
        trainable: Trainable floats, which pass the aggregator and the optimizer.
        non_trainable: Non-trainable floats and all integers, which never pass the optimizer.
        ties: Each leaf that is the same weight as an earlier one, and that one.
    """

    specs: tuple[Spec, ...]
    trainable: tuple[int, ...]
    non_trainable: tuple[int, ...]
    ties: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, template: Template, trainable_leaves: int, specs: Sequence[Spec] = ()) -> Layout:
        """The layout of a nest whose first leaves are the trainable ones."""
        layout, unfit = _layout(
            tuple(specs or template.specs), trainable_leaves, (*template.ties.items(),)
        )
        if unfit:
            path, dtype = template.paths[unfit[0]], layout.specs[unfit[0]].dtype
            raise TypeError(f"{path}: {dtype} values cannot be aggregated")
        return layout

    @classmethod
    def of_model(cls, template: Template) -> Layout:
        return cls.of(template, template.structure.child(0).num_leaves)

    @property
    def trainable_specs(self) -> tuple[Spec, ...]:
        return tuple(self.split(self.specs)[TRAINABLE])

    def split(self, leaves: Sequence[T]) -> dict[str, list[T]]:
        """By channel. That of the non-trainable leaves is left out if there are none."""
        if len(self.trainable) == len(leaves):
            return {TRAINABLE: list(leaves)}
        others = (
            {NON_TRAINABLE: [leaves[i] for i in self.non_trainable]} if self.non_trainable else {}
        )
        return {TRAINABLE: [leaves[i] for i in self.trainable], **others}

    def split_each(self, clients: Sequence[list[T]]) -> dict[str, list[list[T]]]:
        """For each channel, every client's leaves in it."""
        if len(self.trainable) == len(self.specs):
            return {TRAINABLE: list(clients)}
        parts = list(map(self.split, clients))
        return {name: [part[name] for part in parts] for name in parts[0]}

    def replace(self, leaves: Sequence[T], channels: Mapping[str, Sequence[T]]) -> list[T]:
        """`leaves` with the new values of these channels."""
        if len(self.trainable) == len(leaves):
            return list(channels[TRAINABLE])
        new = list(leaves)
        for name, values in channels.items():
            for index, value in zip(getattr(self, name), values, strict=True):
                new[index] = value
        for index, first in self.ties:
            new[index] = new[first]
        return new


@functools.lru_cache(maxsize=64)
def _layout(
    specs: tuple[Spec, ...], trainable_leaves: int, ties: tuple[tuple[int, int], ...]
) -> tuple[Layout, list[int]]:
    """Also the leaves that have no way through a round."""
    trainable, non_trainable, unfit = [], [], []
    tied = dict(ties)
    for index, (dtype, _) in enumerate(specs):
        if index in tied:
            continue
        if dtypes.is_float(dtype) and index < trainable_leaves:
            trainable.append(index)
        elif dtypes.is_float(dtype) or dtypes.is_integer(dtype):
            non_trainable.append(index)
        elif dtype.kind not in "bO":
            unfit.append(index)
    return Layout(specs, tuple(trainable), tuple(non_trainable), ties), unfit
