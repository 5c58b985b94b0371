"""Feeds clients that arrive from outside to a fold, on the backend where their arrays are."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from fedstate.aggregators.base import Aggregator
from fedstate.backends import NUMPY, Array, Backend, backend_of, dtypes
from fedstate.backends.host_leaves import are_numpy
from fedstate.optimizers import Optimizer
from fedstate.server.fold import Chunk, Fold, Inputs
from fedstate.server.layout import Layout
from fedstate.server.runner import Fed, Runner
from fedstate.settings import real
from fedstate.state import leaves, nests

# Leaves room to add up weights in float32.
_LARGEST_WEIGHT = 1e30
# The most clients in a group. Lists are cut into powers of two, so that few sizes are compiled.
_GROUP = 32
# Streamed clients are copied and added together up to this size, since each addition has a cost.
_STREAM_GROUP_VALUES = 1 << 16

# One validated client's leaves, weight and position; or stacked leaves, with an array of each.
Arrival: TypeAlias = tuple[list[Array], Any, Any]


def valid_weight(client: Any, weight: Any) -> float:
    if type(weight) in (int, float) and 0 <= weight <= _LARGEST_WEIGHT:
        return float(weight)
    return real(f"the weight of client {client!r}", weight, 0, _LARGEST_WEIGHT, "[]")


class Feeder:
    """Runs one round of a model with this layout."""

    def __init__(
        self, layout: Layout, aggregator: Aggregator, optimizer: Optimizer | None, inputs: Inputs
    ) -> None:
        self._settings = layout, aggregator, optimizer
        self._layout, self._aggregator, self._inputs = layout, aggregator, inputs

    def all_at_once(self, arrivals: Sequence[Arrival]) -> Fed:
        """For clients that stay as they are until the round ends."""
        ops, runner, inputs = self._prepared(arrivals[0] if arrivals else None)
        chunks = [self._chunk(ops, group) for group in _groups(ops, arrivals)]
        return runner.held(inputs, chunks, stacked=False)

    def stacked(self, arrival: Arrival) -> Fed:
        ops, runner, inputs = self._prepared(arrival)
        trainable, others = ([_on(ops, x) for x in xs] for xs in self._layout.split(arrival[0]))
        return runner.held(inputs, [Chunk(trainable, others, *arrival[1:])], stacked=True)

    def one_by_one(self, arrivals: Iterator[Arrival]) -> Fed:
        """For a stream, which may reuse a client's arrays as soon as it is asked for the next."""
        first = [*itertools.islice(arrivals, 1)]
        ops, runner, inputs = self._prepared(first[0] if first else None)
        stream = itertools.chain((first.pop() for _ in range(len(first))), arrivals)
        size = _STREAM_GROUP_VALUES // sum((spec.size for spec in self._layout.specs), 1)
        if not ops.compiles and (size := min(size, _GROUP)) > 1:
            copies = (([np.array(_on(ops, x)) for x in one[0]], *one[1:]) for one in stream)
            groups = iter(lambda: [*itertools.islice(copies, size)], [])
            chunks = (self._chunk(ops, group) for group in groups)
        else:
            chunks = (self._kept(ops, self._chunk(ops, [one]), runner.fold.holds) for one in stream)
        return runner.streamed(inputs, chunks, stacked=False)

    def _prepared(self, first: Arrival | None) -> tuple[Backend, Runner, Inputs]:
        ops = NUMPY if first is None or are_numpy(first[0]) else self._backend(first)
        runner = (_compiled_runner if ops.compiles else _runner)(ops, *self._settings)
        arrays, structure = nests.flatten(self._inputs)
        if are_numpy(arrays):
            return ops, runner, self._inputs
        return ops, runner, structure.unflatten(_on(ops, array) for array in arrays)

    def _backend(self, arrival: Arrival) -> Backend:
        """NumPy for arrays in host memory, where it needs neither a copy nor a compiler."""
        for array in itertools.chain(*self._layout.split(arrival[0])):
            ops = backend_of(array)
            if not ops.is_traced(array) and not ops.in_host_memory(array):
                return NUMPY if self._aggregator.needs_host else ops
        return NUMPY

    def _chunk(self, ops: Backend, arrivals: Sequence[Arrival]) -> Chunk:
        clients, weights, positions = zip(*arrivals, strict=True)
        groups = self._layout.split_each(clients)
        if not are_numpy(itertools.chain.from_iterable(clients)):
            groups = [[[_on(ops, x) for x in one] for one in group] for group in groups]
        vectors = np.array(weights, dtypes.FLOAT64), np.array(positions, dtypes.INT32)
        return Chunk(groups[0], groups[1], *vectors)

    def _kept(self, ops: Backend, chunk: Chunk, holds: Sequence[bool]) -> Chunk:
        """Copies what the rules will hold, but for frozen leaves, which the server has already."""
        if ops.compiles:
            return chunk
        if holds[0]:
            chunk = chunk._replace(trainable=[list(map(np.array, chunk.trainable[0]))])
        if holds[1]:
            pairs = zip(
                map(leaves.to_numpy, self._inputs.statistics or ()),
                chunk.statistics[0],
                strict=True,
            )
            kept = [old if np.array_equal(old, new) else np.array(new) for old, new in pairs]
            chunk = chunk._replace(statistics=[kept])
        return chunk


def _runner(ops: Backend, *settings: Any) -> Runner:
    return Runner(Fold(ops, *settings), ops.compile)


@functools.lru_cache(maxsize=16)
def _compiled_runner(ops: Backend, layout: Layout, *rules: Any) -> Runner:
    with ops.computing_on(layout.specs):
        return _runner(ops, layout, *rules)


def _groups(ops: Backend, arrivals: Sequence[Arrival]) -> Iterator[Sequence[Arrival]]:
    while left := len(arrivals):
        size = min(1 << (left.bit_length() - 1), _GROUP) if ops.compiles else left
        yield arrivals[:size]
        arrivals = arrivals[size:]


def _on(ops: Backend, array: Array) -> Array:
    """The array as `ops` can take it: its own, or NumPy's."""
    if type(array) is np.ndarray:
        return array
    refuse_traced([array])
    owner = backend_of(array)
    return array if owner is ops else owner.to_numpy(array)


def refuse_traced(arrays: Sequence[Array]) -> None:
    if any(backend_of(array).is_traced(array) for array in arrays):
        raise TypeError(
            "a round cannot run inside tf.function or jax.jit, where it could neither report "
            "dropped clients nor draw fresh noise. Call it outside: it compiles itself."
        )
