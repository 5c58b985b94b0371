"""Which leaves take which way through a round."""

from __future__ import annotations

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
        trainable, statistics = [], []
        specs = tuple(specs or template.specs)
        for index, (dtype, _) in enumerate(specs):
            if dtypes.is_float(dtype) and index < trainable_leaves:
                trainable.append(index)
            elif dtypes.is_float(dtype) or dtypes.is_integer(dtype):
                statistics.append(index)
            elif dtype.kind not in "bO":
                raise TypeError(f"{template.paths[index]}: {dtype} values cannot be aggregated")
        return cls(specs, tuple(trainable), tuple(statistics))

    @classmethod
    def of_model(cls, template: Template) -> Layout:
        return cls.of(template, template.structure.child(0).num_leaves)

    def split(self, leaves: Sequence[T]) -> tuple[list[T], list[T]]:
        return [leaves[i] for i in self.trainable], [leaves[i] for i in self.statistics]

    def replace(
        self, leaves: Sequence[T], trainable: Sequence[T], statistics: Sequence[T]
    ) -> list[T]:
        """`leaves` with new values in both groups."""
        new = dict(zip(self.trainable + self.statistics, [*trainable, *statistics], strict=True))
        return [new.get(index, leaf) for index, leaf in enumerate(leaves)]
