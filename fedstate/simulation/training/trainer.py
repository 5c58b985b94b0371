"""Trains a round's cohort, chunk by chunk, and hands the results to the driver."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedstate.algorithms.vector import Parts
from fedstate.backends import NUMPY, Array
from fedstate.backends.cpu import threads
from fedstate.data.examples import Examples
from fedstate.folds.transform import Transform
from fedstate.server.channels import Contributions, ServerInputs
from fedstate.server.driver import Driver, Folded, Verdict
from fedstate.server.fold import Fold, Outcome, Partial
from fedstate.server.layout import TRAINABLE
from fedstate.simulation.cohorts.schedule import Form, Schedule
from fedstate.simulation.planning.placement import Placement
from fedstate.simulation.training.chunks import ChunkInput, CohortChunks
from fedstate.simulation.training.keeping import Keeping
from fedstate.simulation.training.local import LocalTraining, Trained
from fedstate.simulation.training.loops import ClientLoops, ClientProgram, Work
from fedstate.simulation.training.roles import Named, Roles
from fedstate.simulation.training.steps import Totals
from fedstate.state import nests


class Broadcast(NamedTuple):
    """What every chunk of a round starts from.

    Attributes:
        server: The server's side of the round, which has the shared trainable weights.
        others: All other weights, also those that no client changes.
        rate: The clients' learning rate.
        examples: The rows that stay on the device, if any do.
    """

    server: ServerInputs
    others: Named
    rate: Array
    examples: Examples | None = None


class ChunkResult(NamedTuple):
    """A chunk's clients, as they are or already folded; and of each the rest, as in `Trained`."""

    clients: Contributions | Folded
    totals: Totals
    kept: dict[str, list[Array]]
    is_sound: Array


class CohortResult(NamedTuple):
    """The closed round, and the totals of the clients at `positions`, which counted."""

    verdict: Verdict
    positions: np.ndarray
    totals: Totals | None


class Trainer:
    """Compiles three versions of a chunk's training, of which a round uses one.

    `train` gives the trained weights to a fold on the host. On a device, `train_and_add` folds
    them where they are, and `whole_round` also finishes a round that has only one chunk.
    """

    def __init__(
        self,
        placement: Placement,
        fold: Fold,
        roles: Roles,
        local: LocalTraining,
        resident: Examples | None,
        schedule: Schedule,
    ) -> None:
        self._placement, self._fold, self._resident = placement, fold, resident

        def program_of(given: tuple[Named, Parts, Array]) -> ClientProgram:
            return local.program(*given)

        loops = ClientLoops.by_form(placement, schedule, program_of)

        def train(form: Form, shared: Broadcast, chunk: ChunkInput) -> ChunkResult:
            work = Work(shared.examples or chunk.examples, chunk.order, chunk.lanes, chunk.held)  # type: ignore[arg-type]
            own = zip(roles.shared, shared.server.channels[TRAINABLE].values or (), strict=True)
            given = shared.others | dict(own), shared.server.algorithm_state, shared.rate
            trained: Trained = loops(form).run(given, work)
            channels = {channel.name: trained.channels[channel.name] for channel in fold.channels}
            return ChunkResult(
                Contributions(channels, chunk.weights, chunk.positions), *trained[1:]
            )

        def train_and_add(form: Form, shared: Broadcast, chunk: ChunkInput) -> ChunkResult:
            result = train(form, shared, chunk)
            assert isinstance(result.clients, Contributions)
            partial, findings = fold.add(shared.server, None, result.clients, screen=True)
            return result._replace(
                clients=Folded(partial, chunk.weights, chunk.positions, findings)
            )

        def whole_round(form: Form, shared: Broadcast, chunk: ChunkInput) -> ChunkResult:
            result = train_and_add(form, shared, chunk)
            folded = result.clients
            assert isinstance(folded, Folded) and isinstance(folded.result, Partial)
            outcome = fold.finish(shared.server, folded.result)
            return result._replace(clients=folded._replace(result=outcome))

        versions = map(placement.compile_chunk, (train, train_and_add, whole_round))
        self._train, self._train_and_add, self._whole_round = versions

    def launch(
        self,
        shared: Broadcast,
        cohort: CohortChunks,
        transforms: Sequence[Transform],
        keeping: Keeping,
    ) -> Launched:
        """The chunks are added in their order, whichever worker ends first."""
        fold, placement, inputs = self._fold, self._placement, shared.server
        if transforms:
            fold = fold.transformed(TRAINABLE, transforms)
        if fold.ops is NUMPY:
            function, inputs = self._train, placement.to_numpy(inputs)
        else:
            # Where rounds may have more chunks, the other functions are compiled anyway.
            is_usual = cohort.draw.sampling.rate == 1 and len(cohort.plan.forms) == 1
            is_whole = cohort.chunks == 1 and is_usual and not placement.cluster
            function = self._whole_round if is_whole else self._train_and_add
        launched = Launched(placement, Driver(fold, inputs), keeping)
        shared, makers = shared._replace(examples=self._resident), keeping.supplied(cohort.makers)
        with _computing(placement):
            for result in placement.each(function, shared, makers, launched.fetched):
                launched.add(result)
                del result  # Or it would stay in memory while the next chunk trains.
        return launched


class Launched:
    """A round whose chunks have all been started. A device may still be at work on the last two."""

    def __init__(self, placement: Placement, driver: Driver, keeping: Keeping) -> None:
        self._placement, self._driver, self.keeping = placement, driver, keeping
        self._unread: collections.deque[ChunkResult] = collections.deque()
        self._lanes: list[tuple[np.ndarray, np.ndarray, Totals]] = []

    def fetched(self, result: ChunkResult) -> ChunkResult:
        """In a worker's thread, for clients that the host will fold."""
        if isinstance(result.clients, Folded):
            return result
        clients = self._placement.to_numpy(result.clients)
        self.keeping.take(result.kept, result.is_sound, clients.weights, clients.positions)
        return ChunkResult(clients, result.totals, {}, None)

    def add(self, result: ChunkResult) -> None:
        if isinstance(clients := result.clients, Folded):
            self._driver.merge(clients)
        else:
            self._driver.add(clients)
        self._unread.append(
            result._replace(clients=Contributions({}, clients.weights, clients.positions))
        )
        # With one chunk behind the running one, the device never idles and memory is bounded.
        self._read(keep=2)

    def expected(self) -> Outcome:
        """As `Driver.expected`."""
        with _computing(self._placement):
            return self._driver.expected()

    def finish(self) -> CohortResult:
        with _computing(self._placement):
            verdict = self._driver.close()
            self._read(keep=0)
        if not self._lanes:
            return CohortResult(verdict, np.zeros(0, np.int32), None)
        weights, positions, totals = nests.concatenated(self._lanes)
        counted = (weights > 0) & ~np.isin(positions, verdict.dropped)
        return CohortResult(
            verdict, positions[counted], nests.map_leaves(lambda x: x[counted], totals)
        )

    def _read(self, keep: int) -> None:
        while len(self._unread) > keep:
            clients, totals, kept, is_sound = self._unread.popleft()
            lanes = self._placement.to_numpy((clients.weights, clients.positions, totals))
            if kept:
                self.keeping.take(kept, is_sound, *lanes[:2])
            self._lanes.append(lanes)


@contextlib.contextmanager
def _computing(placement: Placement) -> Iterator[None]:
    with placement.model.in_use(), placement.active(), threads.SERIAL_BLAS, NUMPY.computing_on(()):
        yield
