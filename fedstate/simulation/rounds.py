"""One simulated round: chunks of clients are trained and folded, then the server steps."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fedstate.backends import NUMPY, Array, offsets, threads
from fedstate.server.feeding import Arrival, Fed, Feeder
from fedstate.server.fold import Chunk, Fold, Inputs, Outcome, Partial
from fedstate.simulation.client import Client
from fedstate.simulation.data import FederatedData
from fedstate.simulation.examples import Examples
from fedstate.simulation.jobs import Job, Jobs
from fedstate.simulation.runtime import Runtime
from fedstate.simulation.scores import joined
from fedstate.simulation.training import Loops, Totals, Work
from fedstate.state import nests


class Start(NamedTuple):
    """What every chunk starts from: the server's side, all non-trainables, the clients' rate and
    the examples that stay on the device.
    """

    inputs: Inputs
    fixed: list[Array]
    rate: Array
    examples: Examples | None = None


class Done(NamedTuple):
    """A chunk's result, and for each lane its weight, place, totals and whether it counted."""

    result: Any
    weights: Array
    positions: Array
    totals: Totals
    sound: Array = ()


class RoundResult(NamedTuple):
    """What the fold gave, and the totals of the clients at `positions`, which counted."""

    fed: Fed
    positions: np.ndarray
    totals: Totals | None


class Rounds:
    def __init__(
        self, runtime: Runtime, fold: Fold, client: Client, data: FederatedData, loops: Loops
    ) -> None:
        self._runtime, self._fold, learner = runtime, fold, runtime.learner
        self._resident = data.resident and runtime.place(learner.prepared(data.resident))
        if runtime.cluster:
            self._resident = runtime.cluster.replicate(self._resident)
        first = len(learner.variables.trainable)
        aggregated = [learner.changing.index(i - first) for i in fold.layout.statistics]
        self._add: Any = functools.partial(_added, fold)
        self._finish = fold.finish
        if fold.ops.compiles:
            self._add = runtime.compile(self._add, calls_model=False)
            self._finish = runtime.compile(fold.finish, calls_model=False)

        def train(start: Start, job: Job) -> Done:
            assert start.inputs.trainable is not None
            work = Work(start.examples or job.examples, job.order, job.lanes)  # type: ignore[arg-type]
            trained = loops.train(client, start.inputs.trainable, start.fixed, start.rate, work)
            weights = trained.trainable, [trained.changing[index] for index in aggregated]
            return Done(weights, job.weights, job.positions, trained.totals)

        def train_and_add(start: Start, job: Job) -> Done:
            return self._add(start.inputs, train(start, job))

        def whole_round(start: Start, job: Job) -> Done:
            done = train_and_add(start, job)
            return done._replace(result=self._finish(start.inputs, done.result))

        self._train, self._train_and_add = map(runtime.compile_job, (train, train_and_add))
        self._whole_round = runtime.compile_job(whole_round)

    def run(self, start: Start, jobs: Jobs) -> RoundResult:
        """Partial results are merged in the chunks' order, whichever worker ends first."""
        fold, runtime, inputs = self._fold, self._runtime, start.inputs
        # A Poisson sample soon needs the other functions too, so it does not compile this one.
        is_whole = jobs.chunks == 1 and jobs.draw.sampling_rate == 1 and not runtime.cluster
        is_whole = is_whole and fold.ops.compiles
        function = self._whole_round if is_whole else self._train_and_add
        if not fold.ops.compiles:
            inputs, function = runtime.to_numpy(inputs), self._train

        def fetched(done: Done) -> Done:
            if fold.ops.compiles:
                return Done(done.result, *runtime.to_numpy(done[1:]))
            with NUMPY.computing_on(()):
                return self._add(inputs, runtime.to_numpy(done))

        result: Any = None
        dropped, positions, totals = [], [np.zeros(0, np.int32)], []
        start = start._replace(examples=self._resident)
        with runtime.active(), threads.SERIAL_BLAS, NUMPY.computing_on(()):
            for done in runtime.each(function, start, jobs.makers, fetched):
                result = done.result if result is None else fold.merge(result, done.result)
                dropped += done.positions[(done.weights > 0) & ~done.sound].tolist()
                positions.append(done.positions[done.sound])
                totals.append(_rows(done.totals, done.sound))
            counted = np.concatenate(positions)
            if not is_whole:
                result = self._finished(inputs, result, len(counted))
        fed = Fed(result, len(counted), dropped)
        return RoundResult(fed, counted, joined(totals) if totals else None)

    def run_transformed(
        self, start: Start, jobs: Jobs, transform: Callable[[list[np.ndarray]], Any]
    ) -> RoundResult:
        """Brings the whole cohort's deltas to the host for `transform`, and aggregates there."""
        fold, runtime = self._fold, self._runtime
        feeder = Feeder(fold.layout, fold.aggregator, fold.optimizer, start.inputs)
        if not jobs.chunks:
            return RoundResult(feeder.all_at_once([]), np.zeros(0, np.int32), None)
        start = start._replace(examples=self._resident)
        parts = list(runtime.each(self._train, start, jobs.makers, runtime.to_numpy))
        real = np.flatnonzero(np.concatenate([part.weights for part in parts]))
        order = real[np.argsort(np.concatenate([part.positions for part in parts])[real])]
        done = nests.map_leaves(lambda *arrays: np.concatenate(arrays)[order], *parts)
        (trainable, statistics), weights, positions = done[:3]
        origins = runtime.to_numpy(start.inputs.trainable)
        with NUMPY.computing_on(()):
            deltas = [offsets.subtract(NUMPY, *p) for p in zip(trainable, origins, strict=True)]
        changed = _checked(transform(deltas), [delta.shape for delta in deltas])
        with NUMPY.computing_on(()):
            values = [offsets.add(NUMPY, *pair) for pair in zip(origins, changed, strict=True)]
        leaves = fold.layout.replace([None] * len(fold.layout.specs), values, statistics)
        fed = feeder.stacked(Arrival(leaves, weights.astype(np.float64), positions))
        sound = ~np.isin(positions, fed.dropped)
        return RoundResult(fed, positions[sound], _rows(done.totals, sound))

    def _finished(self, inputs: Inputs, partial: Partial | None, clients: int) -> Outcome | None:
        if clients < self._fold.aggregator.min_clients:
            return None
        partial = self._fold.start(inputs) if partial is None else partial
        return self._finish(inputs, partial)


def _added(fold: Fold, inputs: Inputs, done: Done) -> Done:
    """With the partial result in place of the trained weights."""
    chunk = Chunk(done.result[0], done.result[1], done.weights, done.positions)
    if fold.reveals_non_finite and not fold.ops.compiles:
        partial, sound = fold.add(inputs, None, chunk, stacked=True, screen=False)
        if fold.ops.all_finite(nests.leaves_of(partial)):
            return done._replace(result=partial, sound=sound)
    partial, sound = fold.add(inputs, None, chunk, stacked=True)
    return done._replace(result=partial, sound=sound)


def _rows(nest: Any, mask: np.ndarray) -> Any:
    return nests.map_leaves(lambda array: array[mask], nest)


def _checked(deltas: Any, shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    arrays = list(map(np.asarray, deltas)) if isinstance(deltas, (list, tuple)) else None
    if arrays is None or [array.shape for array in arrays] != shapes:
        found = type(deltas).__name__ if arrays is None else [array.shape for array in arrays]
        raise ValueError(f"transform_updates must return arrays of shapes {shapes}, not {found}")
    return arrays
