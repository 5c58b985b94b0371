"""One simulated round: chunks of clients are trained and folded, then the server steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedstate.backends import NUMPY, Array, offsets, threads
from fedstate.server.feeding import Arrival, Fed, Feeder
from fedstate.server.fold import Chunk, Fold, Inputs, Outcome, Partial
from fedstate.simulation.client import Client
from fedstate.simulation.data import FederatedData
from fedstate.simulation.runtime import Runtime
from fedstate.simulation.schedule import Moment, Schedule, bucket
from fedstate.simulation.scores import joined
from fedstate.simulation.training import Loops, Totals, Trained, Work
from fedstate.state import nests


class Start(NamedTuple):
    """What every chunk starts from: the server's side, all non-trainables and the clients' rate."""

    inputs: Inputs
    fixed: list[Array]
    rate: Array


class Job(NamedTuple):
    """A chunk's work, and each lane's weight and place in the cohort."""

    work: Work
    weights: Array
    positions: Array


class RoundResult(NamedTuple):
    """What the fold gave, and the totals of the clients at `positions`, which counted."""

    fed: Fed
    positions: np.ndarray
    totals: Totals | None


class Rounds:
    def __init__(
        self, runtime: Runtime, fold: Fold, client: Client, data: FederatedData, schedule: Schedule
    ) -> None:
        self._runtime, self._fold, self._data, self._schedule = runtime, fold, data, schedule
        learner, plan = runtime.learner, runtime.plan
        self._size, self._workers = plan.chunk_size or 1, plan.workers or 1
        self._resident = data.resident and runtime.place(learner.prepared(data.resident))
        loops = Loops(learner, plan, schedule.batch_sizes)
        first = len(learner.variables.trainable)
        self._aggregated = [learner.changing.index(i - first) for i in fold.layout.statistics]
        add = runtime.compile(functools.partial(fold.add, stacked=True), calls_model=False)
        self._finish = fold.finish
        if fold.ops.compiles:
            self._finish = runtime.compile(fold.finish, calls_model=False)

        def train(start: Start, work: Work) -> Trained:
            assert start.inputs.trainable is not None
            return loops.train(client, start.inputs.trainable, start.fixed, start.rate, work)

        def train_and_add(start: Start, job: Job) -> tuple[Partial, Array, Totals]:
            trained = train(start, job.work)
            return (*add(start.inputs, None, self._chunk(trained, job)), trained.totals)

        def whole_round(start: Start, job: Job) -> tuple[Outcome, Array, Totals]:
            partial, sound, totals = train_and_add(start, job)
            return self._finish(start.inputs, partial), sound, totals

        self._train = runtime.compile(train, calls_model=True)
        self._train_and_add = runtime.compile(train_and_add, calls_model=True)
        self._whole_round = runtime.compile(whole_round, calls_model=True)

    def jobs(
        self, moment: Moment, cohort: np.ndarray, weights: np.ndarray
    ) -> list[Callable[[], Job]]:
        """For each chunk, a function that reads its data and lays out its batches."""
        plan = self._runtime.plan
        chunks = self._schedule.chunks(cohort, self._size, self._workers, bool(plan.vectorize))
        return [
            functools.partial(self._job, moment, cohort[places], weights[places], places)
            for places in chunks
        ]

    def run(
        self, start: Start, jobs: Sequence[Callable[[], Job]], size_is_fixed: bool
    ) -> RoundResult:
        """Partial results are merged in the chunks' order, whichever worker ends first."""
        fold, runtime = self._fold, self._runtime
        is_whole = size_is_fixed and len(jobs) == 1 and fold.ops.compiles
        function = self._whole_round if is_whole else self._train_and_add
        inputs = start.inputs
        if not fold.ops.compiles:
            inputs = runtime.to_numpy(inputs)
            function = functools.partial(self._train_and_add_on_host, inputs)

        def run_job(make: Callable[[], Job]) -> tuple[Any, ...]:
            job = make()
            result, *rest = function(start, job)
            return result, job.weights > 0, job.positions, *runtime.to_numpy(rest)

        result: Any = None
        dropped, positions, totals = [], [np.zeros(0, np.int32)], []
        with runtime.active(), threads.SERIAL_BLAS, NUMPY.computing_on(()):
            for more, real, places, sound, sums in runtime.in_order(run_job, jobs):
                result = more if result is None else fold.merge(result, more)
                dropped += places[real & ~sound].tolist()
                positions.append(places[sound])
                totals.append(_rows(sums, sound))
            counted = np.concatenate(positions)
            if not is_whole:
                result = self._finished(inputs, result, len(counted))
        fed = Fed(result, len(counted), dropped)
        return RoundResult(fed, counted, joined(totals) if totals else None)

    def run_transformed(
        self,
        start: Start,
        jobs: Sequence[Callable[[], Job]],
        transform: Callable[[list[np.ndarray]], Any],
    ) -> RoundResult:
        """Brings the whole cohort's deltas to the host for `transform`, and aggregates there."""
        fold, runtime = self._fold, self._runtime
        feeder = Feeder(fold.layout, fold.aggregator, fold.optimizer, start.inputs)
        if not jobs:
            return RoundResult(feeder.all_at_once([]), np.zeros(0, np.int32), None)

        def run_job(make: Callable[[], Job]) -> Any:
            job = make()
            trained = runtime.to_numpy(self._train(start, job.work))
            return _rows((trained, job.weights, job.positions), job.weights > 0)

        parts = list(runtime.in_order(run_job, jobs))
        order = np.argsort(np.concatenate([part[2] for part in parts]))
        trained, weights, positions = nests.map_leaves(lambda *x: np.concatenate(x)[order], *parts)
        origins = runtime.to_numpy(start.inputs.trainable)
        with NUMPY.computing_on(()):
            deltas = [
                offsets.subtract(NUMPY, *p) for p in zip(trained.trainable, origins, strict=True)
            ]
        changed = _checked(transform(deltas), [delta.shape for delta in deltas])
        with NUMPY.computing_on(()):
            values = [offsets.add(NUMPY, *pair) for pair in zip(origins, changed, strict=True)]
        leaves = fold.layout.replace(
            [None] * len(fold.layout.specs), values, self._statistics(trained)
        )
        fed = feeder.stacked(Arrival(leaves, weights.astype(np.float64), positions))
        sound = ~np.isin(positions, fed.dropped)
        return RoundResult(fed, positions[sound], _rows(trained.totals, sound))

    def _finished(self, inputs: Inputs, partial: Partial | None, clients: int) -> Outcome | None:
        if clients < self._fold.aggregator.min_clients:
            return None
        partial = self._fold.start(inputs) if partial is None else partial
        return self._finish(inputs, partial)

    def _train_and_add_on_host(
        self, inputs: Inputs, start: Start, job: Job
    ) -> tuple[Partial, Array, Totals]:
        trained = self._runtime.to_numpy(self._train(start, job.work))
        with NUMPY.computing_on(()):
            return (*self._fold.add(inputs, None, self._chunk(trained, job), True), trained.totals)

    def _chunk(self, trained: Trained, job: Job) -> Chunk:
        return Chunk(trained.trainable, self._statistics(trained), job.weights, job.positions)

    def _statistics(self, trained: Trained) -> list[Array]:
        return [trained.changing[index] for index in self._aggregated]

    def _job(
        self, moment: Moment, clients: np.ndarray, weights: np.ndarray, places: np.ndarray
    ) -> Job:
        data, examples = self._data, self._resident
        first_rows = data.starts[clients]
        if examples is None:
            sizes = data.sizes[clients]
            first_rows = np.cumsum(sizes) - sizes
            examples = self._runtime.staged([*map(data.load, clients)], bucket(int(sizes.sum())))
        order, lanes = self._schedule.lanes(moment, clients, first_rows, self._size)
        lane_weights, positions = np.zeros(self._size, self._fold.dtype), np.zeros(self._size, "i4")
        lane_weights[: len(clients)], positions[: len(clients)] = weights, places
        return Job(Work(examples, order, lanes), lane_weights, positions)


def _rows(nest: Any, mask: np.ndarray) -> Any:
    return nests.map_leaves(lambda array: array[mask], nest)


def _checked(deltas: Any, shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    arrays = list(map(np.asarray, deltas)) if isinstance(deltas, (list, tuple)) else None
    if arrays is None or [array.shape for array in arrays] != shapes:
        found = type(deltas).__name__ if arrays is None else [array.shape for array in arrays]
        raise ValueError(f"transform_updates must return arrays of shapes {shapes}, not {found}")
    return arrays
