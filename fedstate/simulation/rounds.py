"""One simulated round, from a state and a cohort to the next state."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import attrs
import numpy as np

from fedstate.algorithms.base import Algorithm, LocalOptimizer
from fedstate.algorithms.vector import Parts
from fedstate.attacks import Attack
from fedstate.backends import NUMPY, Array, Device
from fedstate.backends.cluster import Cluster
from fedstate.compression import Codec
from fedstate.data.federated import FederatedData
from fedstate.folds.transform import CohortFunction, UpdatesFunction
from fedstate.models.base import Execution, Model
from fedstate.server.channels import ServerInputs, model_channels
from fedstate.server.exchange import Exchange
from fedstate.server.fold import Fold
from fedstate.server.layout import NON_TRAINABLE, TRAINABLE
from fedstate.server.report import Report
from fedstate.server.server import Server
from fedstate.server.transition import Transition, inputs_of
from fedstate.simulation.client import Client
from fedstate.simulation.cohorts.sampling import Sampler
from fedstate.simulation.cohorts.schedule import Schedule, bucket
from fedstate.simulation.evaluation.scores import Scorer
from fedstate.simulation.planning.memory import Job
from fedstate.simulation.planning.placement import Placement
from fedstate.simulation.planning.plan import Plan, explained
from fedstate.simulation.planning.rules import make_plan
from fedstate.simulation.training.chunks import ChunkLoader, CohortChunks
from fedstate.simulation.training.keeping import Keeping
from fedstate.simulation.training.local import LocalTraining
from fedstate.simulation.training.memories import Memories, refuse_unfit
from fedstate.simulation.training.queue import Queue
from fedstate.simulation.training.roles import Named, Roles, only
from fedstate.simulation.training.steps import Steps
from fedstate.simulation.training.trainer import Broadcast, CohortResult, Launched, Trainer
from fedstate.simulation.training.uplink import Uplink
from fedstate.state import nests
from fedstate.state.clients.keys import stand_ins
from fedstate.state.clients.states import FINE_TUNED, ClientStates
from fedstate.state.clients.table import Table
from fedstate.state.containers import ServerState, with_client_states
from fedstate.state.validation import WeightMismatchError

# A new state, and a function that works out its report.
Advanced = tuple[ServerState, Callable[[], Report]]


@attrs.frozen
class Method:
    """How a simulation trains. The rates may change without a new compilation."""

    client: Client
    server: Server
    algorithm: Algorithm
    transform: UpdatesFunction | None
    attack: Attack | None
    compression: Codec | None


class SimulatedRounds:
    """Plans and compiles the rounds of a model, some data and a method.

    Attributes:
        data: What the clients train on, under any attack.
        steps: The model's steps, and the roles of its weights.
        placement: Where they run, by which plan.
        loader: Reads a cohort's rows.
        resident: The rows that stay on the device, if any do.
        memories: Moves the clients' states.
        scorer: Turns totals into metrics.
    """

    def __init__(
        self,
        model: Model,
        roles: Roles,
        method: Method,
        data: FederatedData,
        sampler: Sampler,
        wanted: Plan,
        where: tuple[Device, Cluster | None],
    ) -> None:
        ops, client, rule = model.ops, method.client, method.server.aggregator
        if rule.private_rule:
            _refuse_shared_statistics(model, roles)
        self.data = data = client.weighted(_poisoned(data, method.attack), model)
        kind, schedule = ops.device_kind(where[0]), Schedule(data, client)
        self.steps, specs = Steps(model, roles, kind == "cpu"), only(roles.specs, roles.shared)
        optimizer = LocalOptimizer(client.optimizer, client.proximal)
        population = int(np.count_nonzero(data.sizes))
        self._exchange = Exchange(ops, method.algorithm, optimizer, rule, specs, population)
        self._uplink = Uplink(ops, roles, self._exchange, method.compression)
        local = LocalTraining(self.steps, client, self._exchange, self._uplink)
        self._packings = local.packings
        self._ids = stand_ins(data.client_ids) if local.packings else {}
        trainable, *others = self._exchange.channels(
            model_channels(roles.layout, rule, method.server.optimizer)
        )
        assert trainable.aggregator is not None
        rule = method.attack.before(trainable.aggregator) if method.attack else trainable.aggregator
        channels = [
            trainable._replace(aggregator=rule, takes_deltas=self._uplink.sends_deltas),
            *others,
        ]
        job = Job(
            schedule,
            # Side by side, a second chunk for a few more clients takes as long as the first.
            sampler.size if kind == "cpu" else sampler.usual_most,
            rule.needs_host or method.transform is not None,
            rule.holds_cohort,
            sum(packing.nbytes for packing in local.packings.values()),
            sum(packing.nbytes for packing in self._exchange.sent.values()),
        )
        unused = model.unused_optimizer
        optimizer_in_use = f"clients use {client.optimizer!r}"
        optimizer_in_use += f", not the model's compiled {unused}" if unused else ""
        plan = explained(make_plan(wanted, model, job, *where), optimizer=optimizer_in_use)
        products = plan.convolutions == "products"
        model.adapt(Execution(kind, plan.compile == "xla", bool(plan.vectorize), products))
        placement = self.placement = Placement(model, plan, *where)
        if plan.aggregate == "host":
            fold = Fold(NUMPY, channels, None, self._exchange.blend)
        else:
            fold = Fold(ops, channels, placement.compile_arithmetic, self._exchange.blend)
        self.loader = ChunkLoader(placement, data, schedule, fold.dtype)
        self.resident, self.memories = self.loader.resident(), Memories(placement)
        self._trainer = Trainer(placement, fold, roles, local, self.resident, schedule)
        self.scorer = Scorer(placement)

    def first_algorithm_state(self, state: ServerState) -> dict[str, Array]:
        shared = self.steps.roles.layout.split(nests.leaves_of(state.model))[TRAINABLE]
        return self._exchange.resumed((), shared)

    def rate(self, client: Client, round_num: int) -> np.ndarray:
        """The clients' learning rate, in the widest of the weights' working dtypes."""
        roles, ops = self.steps.roles, self.steps.model.ops
        dtype = max(map(ops.working_dtype, {roles.specs[name].dtype for name in roles.trainable}))
        return np.asarray(client.optimizer.rate_at(round_num), dtype)

    def with_own_ids(self, states: ClientStates) -> ClientStates:
        """After a load, ids of other classes than a file can hold are those of the data again."""
        return states.with_tables(states.tables, self._ids) if states and self._ids else states

    def advance(
        self, method: Method, state: ServerState, cohort: CohortChunks, queue: Queue | None = None
    ) -> Advanced:
        """A round from a state that is on the device. It starts that of `queue.following`."""
        server, roles, ids = method.server, self.steps.roles, cohort.ids
        transition = Transition(state, server.aggregator, server.optimizer, roles.layout)
        tables, inputs = self._tables(state.client_states), transition.inputs
        shared_weights = inputs.channels[TRAINABLE].values or ()
        memory = self._exchange.resumed(state.algorithm_state, shared_weights)
        if not state.client_states:
            self._exchange.refuse_forgotten_clients(memory, shared_weights)
        weights = roles.named(transition.template.arrays)
        others = only(weights, weights.keys() - {*roles.shared})
        shared = self._broadcast(method, cohort, transition.number, inputs, memory, others)
        transforms = [] if method.transform is None else [CohortFunction(method.transform, ids)]

        def attempt(chunks: CohortChunks) -> tuple[CohortResult, Keeping]:
            if not (launched := queue and queue.take(cohort)):
                chunks = self.loader.again(chunks) if queue and queue.has_used(chunks) else chunks
                keeping = Keeping(self.memories, tables, tables, ids)
                launched = self._trainer.launch(shared, chunks, transforms, keeping)
            if queue and self.can_queue and len(ids) >= max(server.aggregator.min_clients, 1):
                queue.put(
                    functools.partial(self._following, method, transition.number, shared, launched)
                )
            result = launched.finish()
            if queue and result.verdict.outcome:
                queue.confirm()
            return result, launched.keeping

        (verdict, positions, totals), keeping = self.loader.fitting(attempt, cohort)
        state, report = transition.conclude(verdict, ids, {}, cohort.draw.sampling)
        if tables and verdict.outcome:
            clients = state.client_states.with_tables(keeping.tables(verdict.dropped), self._ids)
            state = with_client_states(state, clients)

        def reported() -> Report:
            pooled, each = self.scorer(totals) if totals else ({}, [])
            by_id = {ids[positions[i]]: each[i] for i in np.argsort(positions)}
            up, down = (len(ids) * x for x in (self._uplink.bytes_up, self._uplink.bytes_down))
            rows = dict(zip(ids, self.data.sizes[cohort.draw.clients].tolist(), strict=True))
            return attrs.evolve(
                report,
                metrics=pooled,
                client_metrics=by_id,
                bytes_up=up,
                bytes_down=down,
                rows=rows,
            )

        return state, reported

    @property
    def can_queue(self) -> bool:
        """Whether a round can start from the last one's outcome before the host has read it."""
        plan = self.placement.plan
        is_alone = self.placement.cluster is None and self.steps.model.traits.is_pure
        return is_alone and plan.aggregate == "device" and not self._packings

    def _following(
        self,
        method: Method,
        number: int,
        shared: Broadcast,
        launched: Launched,
        cohort: CohortChunks,
    ) -> Launched:
        """Starts the round after `launched`, as if that one will count."""
        outcome, server = launched.expected(), method.server
        channels = shared.server.channels | outcome.channels
        inputs = inputs_of(channels, server.aggregator, server.optimizer, number + 1)
        changed = channels[NON_TRAINABLE].values if NON_TRAINABLE in channels else None
        others = shared.others | dict(zip(self.steps.roles.sent, changed or (), strict=True))
        shared = self._broadcast(
            method, cohort, number + 1, inputs, outcome.algorithm_state, others
        )
        return self._trainer.launch(shared, cohort, (), Keeping(self.memories, {}, {}, cohort.ids))

    def _broadcast(
        self,
        method: Method,
        cohort: CohortChunks,
        number: int,
        inputs: ServerInputs,
        memory: Parts,
        others: Named,
    ) -> Broadcast:
        placement, inputs = self.placement, self._exchange.inputs(inputs, memory)
        if attack := method.attack:
            rows, seed = bucket(max(len(cohort.ids), 1)), cohort.round_seed.seed
            inputs = inputs._replace(extras=attack.briefing(cohort.ids, rows, seed, number))
        if inputs.keys is not None:
            inputs = inputs._replace(keys=placement.agree([inputs.keys])[0])
        if placement.plan.aggregate == "device":
            # As a round leaves them, or JAX would compile twice.
            channels, memory = placement.place((inputs.channels, memory))
            inputs = inputs._replace(channels=channels, algorithm_state=memory)
        return Broadcast(inputs, others, self.rate(method.client, number))

    def _tables(self, states: ClientStates) -> Mapping[str, Table]:
        """One for each part that clients keep."""
        if others := sorted(states.tables.keys() - self._packings.keys() - {FINE_TUNED}):
            raise WeightMismatchError(
                f"the state's clients keep {others[0]!r}, which this simulation would not train: "
                "it has another algorithm, personal= or compression=. Start from "
                "sim.initialize(state.model)."
            )
        tables = {k: states.tables.get(k) or Table(x) for k, x in self._packings.items()}
        for name, table in tables.items():
            refuse_unfit(name, table, self._packings[name], "this simulation")
        return tables


def _poisoned(data: FederatedData, attack: Attack | None) -> FederatedData:
    if attack is None:
        return data
    data.indices_of(attack.ids)  # It raises for an id that no client has.
    return (
        data
        if type(attack).labels is Attack.labels
        else data.with_labels(attack.ids, attack.labels)
    )


def _refuse_shared_statistics(model: Model, roles: Roles) -> None:
    if (layer := model.traits.batch_statistics) and (roles.sent or not roles.personal):
        raise ValueError(
            f"under private_mean the statistics of {layer!r} could not be updated: use "
            "GroupNormalization for BatchNormalization, freeze the layer, or make it personal"
        )
