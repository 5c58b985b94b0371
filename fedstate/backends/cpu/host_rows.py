"""The deltas of many clients, never formed as a whole: a copy costs more than most rules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from fedstate.backends.base import Array
from fedstate.backends.cpu import steps
from fedstate.backends.cpu.sources import Block, Sources
from fedstate.backends.cpu.steps import Step
from fedstate.backends.kernels import Backend, Rows
from fedstate.backends.tiles import Spec


class Mixing(NamedTuple):
    """The steps after the first, as sums of a tile's rows: see `fused.reading.Job`."""

    source_row: int
    rows: np.ndarray
    edges: np.ndarray
    sources: np.ndarray
    weights: np.ndarray


_NONE = np.zeros(0, np.int64)
_NO_MIXING = Mixing(0, _NONE, _NONE, _NONE, np.zeros(0))


@attrs.define(eq=False)
class HostRows(Sequence[np.ndarray]):
    """What some steps make of the sources. The first only chooses among them and scales them."""

    sources: Sources
    steps: tuple[Step, ...]

    @classmethod
    def of(cls, ops: Backend, rows: Rows) -> HostRows:
        if type(rows) is HostRows:
            return rows
        clients = len(rows[0]) if rows else 0
        specs = tuple(Spec(ops.dtype(leaf), leaf.shape[1:]) for leaf in rows)
        sources = Sources(ops, specs, [Block(list(rows), clients, True, False)], None)
        return cls(sources, (steps.identity(clients),))

    @classmethod
    def joined(cls, parts: Sequence[HostRows]) -> HostRows:
        """All have the first one's leaves and, if any, the same origin."""
        first, inputs, joined = parts[0].sources, [x.sources.count for x in parts], []
        for depth in range(max(len(x.steps) for x in parts)):
            own = [x.steps[depth] if x.steps[depth:] else steps.identity(x.clients) for x in parts]
            joined.append(steps.side_by_side(own, inputs))
            inputs = [step.size for step in own]
        origin = next((x.sources.origin for x in parts if x.sources.origin), None)
        blocks = [block for x in parts for block in x.sources.blocks]
        return cls(Sources(first.ops, first.specs, blocks, origin), tuple(joined))

    @property
    def specs(self) -> tuple[Spec, ...]:
        return self.sources.specs

    @property
    def clients(self) -> int:
        return self.steps[-1].size

    def __len__(self) -> int:
        return len(self.specs)

    def __getitem__(self, leaf: Array) -> Array:
        if isinstance(leaf, slice):
            return [self[index] for index in range(len(self))[leaf]]
        ops, (dtype, shape) = self.sources.ops, self.specs[leaf]
        alone, everyone = (
            HostRows(self.sources.of_leaf(leaf), self.steps),
            np.ones(self.clients) > 0,
        )
        return ops.as_matrix(alone, everyone, ops.working_dtype(dtype)).reshape(
            self.clients, *shape
        )

    def then(self, *more: Step) -> HostRows:
        return HostRows(self.sources, (*self.steps, *more))

    def scaled(self, factors: np.ndarray) -> HostRows:
        return HostRows(self.sources, (*self.steps[:-1], self.steps[-1].scaled(factors)))

    def kept(self, mask: np.ndarray) -> HostRows:
        if not self.specs or np.count_nonzero(mask) == len(mask):
            return self
        return HostRows(self.sources, (*self.steps[:-1], self.steps[-1].kept(mask)))

    def mixing(self, reserved: int) -> tuple[Mixing, int]:
        """For a tile with the result in its `reserved` first rows; and the rows that it needs."""
        if len(self.steps) == 1:
            return _NO_MIXING, reserved
        places, free = reserved + np.arange(self.steps[0].size), reserved + self.steps[0].size
        targets, counts, sources, weights = [], [], [], []
        for depth, step in enumerate(self.steps[1:], 2):
            terms, new = np.bincount(step.rows, minlength=step.size), np.arange(step.size)
            is_copy = np.zeros(step.size, bool)
            if depth < len(self.steps):
                # On the way, a row that only repeats another needs no place of its own.
                repeats = (terms[step.rows] == 1) & (step.weights == 1)
                is_copy[step.rows[repeats]] = True
                new = free + np.cumsum(~is_copy) - 1
                new[is_copy] = places[step.columns[repeats]]
                free += int(np.count_nonzero(~is_copy))
            used = ~is_copy[step.rows]
            targets.append(new[~is_copy])
            counts.append(terms[~is_copy])
            sources.append(places[step.columns[used]])
            weights.append(step.weights[used])
            places = new
        rows, edges = np.concatenate(targets), np.cumsum(np.concatenate([[0], *counts]))
        return Mixing(reserved, rows, edges, np.concatenate(sources), np.concatenate(weights)), free
