"""Feeds clients that arrive from outside to a fold, on the backend where their arrays are."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedstate.aggregators.base import Aggregator
from fedstate.backends import NUMPY, Array, Backend, backend_of
from fedstate.optimizers import Optimizer
from fedstate.server.fold import Chunk, Fold, Inputs, Outcome, Partial
from fedstate.server.layout import Layout
from fedstate.settings import real
from fedstate.state import leaves, nests

# Leaves room to add up weights in float32.
_LARGEST_WEIGHT = 1e30
# Lists are cut into powers of two up to this, so that few sizes are ever compiled.
_COMPILED_GROUP = 32


class Arrival(NamedTuple):
    """One validated client, or with an array of weights and positions, stacked ones."""

    leaves: list[Array]
    weight: Any
    position: Any


class Fed(NamedTuple):
    """The outcome, unless clients were too few; their number; the non-finite ones' positions."""

    outcome: Outcome | None
    clients: int
    dropped: list[int]


def valid_weight(client: Any, weight: Any) -> float:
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
        ops = self._backend(arrivals[0] if arrivals else None)
        chunks = [self._chunk(ops, group) for group in _groups(ops, arrivals)]
        return self._run_held(ops, chunks, stacked=False)

    def stacked(self, arrival: Arrival) -> Fed:
        ops = self._backend(arrival)
        trainable, statistics = self._values(ops, arrival)
        return self._run_held(ops, [Chunk(trainable, statistics, *arrival[1:])], stacked=True)

    def one_by_one(self, arrivals: Iterator[Arrival]) -> Fed:
        """For a stream, which may reuse a client's arrays as soon as it is asked for the next."""
        first = [*itertools.islice(arrivals, 1)]
        ops = self._backend(first[0] if first else None)
        holds = _runner(ops, *self._settings).fold.holds
        stream = itertools.chain((first.pop() for _ in range(len(first))), arrivals)
        chunks = (self._kept(ops, self._chunk(ops, [arrival]), holds) for arrival in stream)
        return self._run(ops, chunks, stacked=False, screen=True)

    def _run_held(self, ops: Backend, chunks: list[Chunk], stacked: bool) -> Fed:
        if _runner(ops, *self._settings).fold.reveals_non_finite:
            fed = self._run(ops, chunks, stacked, screen=False)
            if fed.outcome is None or fed.outcome.finite:
                return fed
        return self._run(ops, chunks, stacked, screen=True)

    def _run(self, ops: Backend, chunks: Iterable[Chunk], stacked: bool, screen: bool) -> Fed:
        runner = _runner(ops, *self._settings)
        inputs = nests.map_leaves(functools.partial(_on, ops), self._inputs)
        return runner.run(inputs, chunks, stacked, screen)

    def _backend(self, arrival: Arrival | None) -> Backend:
        """NumPy for arrays in host memory, where it needs neither a copy nor a compiler."""
        for array in itertools.chain(*self._layout.split(arrival.leaves)) if arrival else ():
            ops = backend_of(array)
            if not ops.is_traced(array) and not ops.in_host_memory(array):
                return NUMPY if self._aggregator.needs_host else ops
        return NUMPY

    def _values(self, ops: Backend, arrival: Arrival) -> tuple[list[Array], list[Array]]:
        trainable, statistics = self._layout.split(arrival.leaves)
        return [_on(ops, x) for x in trainable], [_on(ops, x) for x in statistics]

    def _chunk(self, ops: Backend, arrivals: Sequence[Arrival]) -> Chunk:
        trainable, statistics = zip(*(self._values(ops, one) for one in arrivals), strict=True)
        weights = np.array([arrival.weight for arrival in arrivals], np.float64)
        positions = np.array([arrival.position for arrival in arrivals], np.int32)
        return Chunk(list(trainable), list(statistics), weights, positions)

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


class _Runner:
    """A fold with its compiled functions."""

    def __init__(self, fold: Fold) -> None:
        self.fold = fold
        self._add: Callable[..., Any] = fold.ops.compile(fold.add, static=(3, 4))
        self._finish = fold.ops.compile(fold.finish)
        self._whole = fold.ops.compile(self._add_and_finish, static=(2, 3))

    def run(self, inputs: Inputs, chunks: Iterable[Chunk], stacked: bool, screen: bool) -> Fed:
        fold, ops = self.fold, self.fold.ops
        dropped: list[int] = []

        def note(chunk: Chunk, sound: Array) -> None:
            dropped.extend(chunk.positions[(chunk.weights > 0) & ~ops.to_numpy(sound)].tolist())

        def scope() -> Any:
            return ops.computing_on(fold.layout.specs)

        if ops.compiles and isinstance(chunks, list) and len(chunks) == 1:
            with scope():
                outcome, sound = self._whole(inputs, chunks[0], stacked, screen)
            note(chunks[0], sound)
            return Fed(outcome, int(outcome.clients), dropped)
        partial: Partial | None = None
        # The scope stays closed while the caller's generator runs.
        for chunk in chunks:
            with scope():
                if ops.compiles and partial is not None:
                    more, sound = self._add(inputs, None, chunk, stacked, screen)
                    partial = fold.merge(partial, more)
                else:
                    partial, sound = self._add(inputs, partial, chunk, stacked, screen)
            note(chunk, sound)
            del chunk
        with scope():
            partial = fold.start(inputs) if partial is None else partial
            clients = int(partial.clients)
            is_enough = clients >= fold.aggregator.min_clients
            return Fed(self._finish(inputs, partial) if is_enough else None, clients, dropped)

    def _add_and_finish(
        self, inputs: Inputs, chunk: Chunk, stacked: bool, screen: bool
    ) -> tuple[Outcome, Array]:
        partial, sound = self.fold.add(inputs, None, chunk, stacked, screen)
        return self.fold.finish(inputs, partial), sound


def _runner(ops: Backend, layout: Layout, *rules: Any) -> _Runner:
    return (_compiled_runner if ops.compiles else _new_runner)(ops, layout, *rules)


def _new_runner(ops: Backend, layout: Layout, *rules: Any) -> _Runner:
    with ops.computing_on(layout.specs):
        return _Runner(Fold(ops, layout, *rules))


_compiled_runner = functools.lru_cache(maxsize=16)(_new_runner)


def _groups(ops: Backend, arrivals: Sequence[Arrival]) -> Iterator[Sequence[Arrival]]:
    while left := len(arrivals):
        size = min(1 << (left.bit_length() - 1), _COMPILED_GROUP) if ops.compiles else left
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
