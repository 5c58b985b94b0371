"""Which leaves take which way through a round."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from fedstate.backends import dtypes
from fedstate.backends.tiles import Spec
from fedstate.state.validation import Template

T = TypeVar("T")


class Layout(NamedTuple):
    """Indexes into a model's leaves. Those in neither group keep the server's value.

    Attributes:
        specs: The types of all leaves.
        trainable: Trainable floats, which pass the aggregator and the optimizer.
        statistics: Non-trainable floats and all integers, which never pass the optimizer.
    """

    specs: tuple[Spec, ...]
    trainable: tuple[int, ...]
    statistics: tuple[int, ...]

    @classmethod
    def of(cls, template: Template, trainable_leaves: int, specs: Sequence[Spec] = ()) -> Layout:
        """The layout of a nest whose first leaves are the trainable ones."""
        layout, unfit = _layout(tuple(specs or template.specs), trainable_leaves)
        if unfit:
            path, dtype = template.paths[unfit[0]], layout.specs[unfit[0]].dtype
            raise TypeError(f"{path}: {dtype} values cannot be aggregated")
        return layout

    @classmethod
    def of_model(cls, template: Template) -> Layout:
        return cls.of(template, template.structure.child(0).num_leaves)

    def split(self, leaves: Sequence[T]) -> tuple[list[T], list[T]]:
        if len(self.trainable) == len(leaves):
            return list(leaves), []
        return [leaves[i] for i in self.trainable], [leaves[i] for i in self.statistics]

    def split_each(self, clients: Sequence[list[T]]) -> list[list[list[T]]]:
        """For both groups, every client's leaves in it."""
        if len(self.trainable) == len(self.specs):
            return [list(clients), [[]] * len(clients)]
        return list(map(list, zip(*map(self.split, clients), strict=True)))

    def replace(
        self, leaves: Sequence[T], trainable: Sequence[T], statistics: Sequence[T]
    ) -> list[T]:
        """`leaves` with new values in both groups."""
        if len(self.trainable) == len(leaves):
            return list(trainable)
        new = dict(zip(self.trainable + self.statistics, [*trainable, *statistics], strict=True))
        return [new.get(index, leaf) for index, leaf in enumerate(leaves)]


@functools.lru_cache(maxsize=64)
def _layout(specs: tuple[Spec, ...], trainable_leaves: int) -> tuple[Layout, list[int]]:
    """Also the leaves that have no way through a round."""
    trainable, statistics, unfit = [], [], []
    for index, (dtype, _) in enumerate(specs):
        if dtypes.is_float(dtype) and index < trainable_leaves:
            trainable.append(index)
        elif dtypes.is_float(dtype) or dtypes.is_integer(dtype):
            statistics.append(index)
        elif dtype.kind not in "bO":
            unfit.append(index)
    return Layout(specs, tuple(trainable), tuple(statistics)), unfit
