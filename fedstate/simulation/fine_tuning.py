"""A personal copy of the model for every client."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np
from absl import logging

from fedstate.algorithms.base import ClientView, FedAvg, LocalOptimizer
from fedstate.backends import Array, Nest, dtypes
from fedstate.data.federated import FederatedData
from fedstate.privacy.accounting import Sampling
from fedstate.simulation.client import Client
from fedstate.simulation.cohorts.sampling import Draw
from fedstate.simulation.cohorts.schedule import Form, RoundSeed, Schedule
from fedstate.simulation.planning.memory import Job
from fedstate.simulation.planning.placement import Placement
from fedstate.simulation.planning.plan import Plan
from fedstate.simulation.planning.rules import make_plan
from fedstate.simulation.training.chunks import ChunkInput, ChunkLoader, CohortChunks
from fedstate.simulation.training.keeping import Keeping
from fedstate.simulation.training.local import modifiers, training_loop
from fedstate.simulation.training.loops import ClientLoops, ClientProgram, Work
from fedstate.simulation.training.memories import Memories, are_finite, own_weights, refuse_unfit
from fedstate.simulation.training.roles import Named, Roles, only
from fedstate.simulation.training.steps import Steps
from fedstate.state.clients.packing import Packing
from fedstate.state.clients.states import FINE_TUNED
from fedstate.state.clients.table import Table


class FineTuner:
    """Trains all clients of `data` as `client` says, on the devices of a simulation.

    It has a plan of its own, since its batches may differ, but the model stays in the form that
    it took for the simulation's.
    """

    def __init__(
        self, rounds: Placement, wanted: Plan, data: FederatedData, client: Client
    ) -> None:
        model, schedule, roles = rounds.model, Schedule(data, client), Roles(rounds.model)
        self.data, self.client = data, client
        self._steps = Steps(model, roles, model.ops.device_kind(rounds.device) == "cpu")
        self._packing, self._clients = roles.packing(roles.changing), np.flatnonzero(data.sizes)
        wanted = attrs.evolve(
            wanted,
            compile=rounds.plan.compile,
            rows=wanted.rows if data.resident is not None else None,
            vectorize=wanted.vectorize if rounds.plan.vectorize else False,
            convolutions=rounds.plan.convolutions,
        )
        job = Job(schedule, len(self._clients), kept_bytes=self._packing.nbytes)
        plan = make_plan(wanted, model, job, rounds.device, rounds.cluster)
        self._placement = Placement(model, plan, rounds.device, rounds.cluster)
        self._loader = ChunkLoader(
            self._placement, client.weighted(data, model), schedule, dtypes.FLOAT32
        )
        self._schedule, self._memories = schedule, Memories(self._placement)
        self._compiled: dict[tuple[tuple[str, Packing], ...], Nest] = {}

    def tuned(
        self,
        weights: Named,
        tables: Mapping[str, Table],
        rate: Array,
        round_seed: RoundSeed,
        resident: Nest = None,
    ) -> Table:
        """The copies, from the server's `weights` and the clients' own in `tables`.

        `resident` has the rows of the data, if they are on the device already.
        """
        placement, old = self._placement, tables.get(FINE_TUNED, Table(self._packing))
        refuse_unfit(FINE_TUNED, old, self._packing, "the weights that train")
        packings = {name: table.packing for name, table in tables.items()}
        if (key := tuple(packings.items())) not in self._compiled:
            program_of = functools.partial(self._program, packings)
            loops = ClientLoops.by_form(placement, self._schedule, program_of)
            self._compiled[key] = placement.compile_chunk(functools.partial(_chunk, loops))
        is_resident = placement.plan.rows == "resident"
        shared = weights, rate, (resident or self._loader.resident()) if is_resident else None

        def attempt(cohort: CohortChunks) -> Keeping:
            keeping = Keeping(self._memories, tables, {FINE_TUNED: old}, cohort.ids)
            makers = keeping.supplied(cohort.makers)
            for _ in placement.each(
                self._compiled[key], shared, makers, lambda x: keeping.take(*x)
            ):
                pass
            return keeping

        draw = Draw(self._clients, np.ones(len(self._clients)), Sampling())
        with ThreadPoolExecutor(1) as reader, placement.model.in_use(), placement.active():
            cohort = self._loader.chunks(round_seed, draw, reader)
            keeping = self._loader.fitting(attempt, cohort)
        if diverged := [cohort.ids[position] for position in keeping.missing()]:
            if len(diverged) == len(cohort.ids):
                raise ValueError("every client's weights became NaN or infinite: lower the rate")
            message = "%d clients diverged in fine_tune, and keep their weights: %r"
            logging.warning(message, len(diverged), diverged[:10])
        return keeping.tables()[FINE_TUNED]

    def _program(self, packings: Mapping[str, Packing], given: Nest) -> ClientProgram:
        (weights, rate), steps, ops = given, self._steps, self._steps.model.ops
        optimizer = LocalOptimizer(self.client.optimizer, self.client.proximal)

        def view(own: tuple[Named, Array]) -> ClientView:
            start = steps.wide(only(weights | own[0], steps.roles.trainable))
            return ClientView(ops, start, {}, {}, own[1], rate, optimizer)

        def close(_: Nest, ends: list[Nest]) -> tuple[dict[str, list[Array]], Array]:
            arrays = self._packing.arrays(steps.narrow(ends[0].weights))
            return {FINE_TUNED: arrays}, are_finite(ops, arrays)

        loop = training_loop(
            steps, lambda own: weights | own[0], view, [*modifiers(self.client), FedAvg()]
        )
        return ClientProgram(
            lambda held, lane: (own_weights(ops, weights, held, packings), lane.steps),
            [loop],
            close,
        )


def _chunk(
    loops: Callable[[Form], ClientLoops], form: Form, shared: Nest, chunk: ChunkInput
) -> Nest:
    work = Work(shared[2] or chunk.examples, chunk.order, chunk.lanes, chunk.held)  # type: ignore[arg-type]
    return *loops(form).run(shared[:2], work), chunk.weights, chunk.positions
