"""Federated training of a model on simulated clients."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from types import NoneType
from typing import Literal, TypeVar

import attrs
import numpy as np

from fedstate.algorithms.base import Algorithm, FedAvg
from fedstate.attacks import Attack
from fedstate.backends import NUMPY, Device, Nest
from fedstate.backends.compiled import CompiledBackend
from fedstate.checkpoint.files import Path
from fedstate.checkpoint.folder import Folder
from fedstate.compression import Codec
from fedstate.data.arrays import UserData
from fedstate.data.federated import FederatedData
from fedstate.folds.transform import UpdatesFunction
from fedstate.models.base import Objective
from fedstate.models.frameworks import UserModel, adapted, backend_for
from fedstate.optimizers import Rate
from fedstate.privacy.accounting import affordable_rounds
from fedstate.runs.history import History
from fedstate.runs.journal import Journal, Storage
from fedstate.runs.monitoring import Monitor
from fedstate.server.report import ByClient, ClientId, Measurement, Report
from fedstate.server.server import Server
from fedstate.server.updates import plain_id
from fedstate.settings import flag, instance, local_path, whole
from fedstate.simulation.client import Client
from fedstate.simulation.cohorts.sampling import ClientWeights, Sampler, Select
from fedstate.simulation.evaluation.evaluator import Evaluator, as_federated
from fedstate.simulation.evaluation.predictor import Predictor, as_inputs
from fedstate.simulation.fine_tuning import FineTuner
from fedstate.simulation.planning.devices import find_devices
from fedstate.simulation.planning.plan import Plan
from fedstate.simulation.rounds import Advanced, Method, SimulatedRounds
from fedstate.simulation.run_identity import identity_of
from fedstate.simulation.run_loop import RunLoop, budget_of, refuse_unfit_monitor
from fedstate.simulation.training.chunks import CohortChunks
from fedstate.simulation.training.memories import weight_tables
from fedstate.simulation.training.queue import Queue
from fedstate.simulation.training.roles import Named, Roles
from fedstate.state import leaves, nests, slots
from fedstate.state.clients.keys import key_of, stand_ins
from fedstate.state.clients.states import FINE_TUNED
from fedstate.state.containers import ModelWeights, ServerState, as_lists, with_client_states
from fedstate.state.swap import model_template

_CLIENT, _SERVER, _FED_AVG, _PLAN = Client(), Server(), FedAvg(), Plan()
_Owner = TypeVar("_Owner", Client, Server)
_UNFIT = "the state does not fit the model"


class Simulation:
    """The round loop, compiled, on the best device there is.

    Args:
        model: A Keras model, a PyTorch module or one of `fs.models`. It keeps its own weights.
        loss: For Keras as in `compile`, like `metrics`, `weighted_metrics` and `loss_weights`.
            Otherwise a function of outputs and labels, as is each metric but "accuracy".
        data: The clients' examples.
        client: How clients train.
        server: How their updates are combined.
        algorithm: What clients do differently from FedAvg, and what they and the server remember.
        personal: Layers, their names or their classes. Those weights start from the model's, stay
            with each client and never reach the server.
        clients_per_round: How many are sampled; by default all. Under `private_mean` it is the
            expected size of a secret Poisson sample, and must be that rule's `clients_per_round`.
        select: `select(round_num, ids, rng)` gives each round's cohort. The plan is made for
            `clients_per_round` or, without that, for the size of one more call for round 0.
        seed: With the round, it decides the cohort, the order of rows and dropout. Under
            `private_mean` a secret does.
        device: "cpu", "gpu", "tpu" or such as "gpu:1"; by default the best one. Several are a
            list, such as `jax.devices()`, or a `tf.distribute.Strategy`.
        plan: Fields of the plan to set, instead of leaving them to its rules.
        client_weights: `{id: weight}`, or a function of a client's id and number of rows. By
            default a client's weight is its number of rows.
        compression: One of `fs.compression`, which each client's delta passes.
        attack: One of `fs.attacks`, which makes some clients hostile.
        transform_updates: `fn(deltas, ids)` returns changed deltas before they are aggregated.
            `deltas` has a NumPy array for each trainable weight, with a row for each of `ids`.

    Attributes:
        interrupted: The state and history of the last `run`, if an exception ended it.
    """

    def __init__(
        self,
        model: UserModel,
        loss: Nest,
        data: FederatedData,
        *,
        client: Client = _CLIENT,
        server: Server = _SERVER,
        algorithm: Algorithm = _FED_AVG,
        personal: Nest = None,
        clients_per_round: int | None = None,
        select: Select | None = None,
        metrics: Nest = None,
        weighted_metrics: Nest = None,
        loss_weights: Nest = None,
        seed: int = 0,
        device: Device = None,
        plan: Plan = _PLAN,
        client_weights: ClientWeights = None,
        compression: Codec | None = None,
        attack: Attack | None = None,
        transform_updates: UpdatesFunction | None = None,
    ) -> None:
        self._data = instance("data", data, FederatedData, "fs.FederatedData.from_clients(...)")
        self._method = Method(
            instance("client", client, Client, "fs.Client()"),
            instance("server", server, Server, "fs.Server(optimizer=...)"),
            instance("algorithm", algorithm, Algorithm, "fs.algorithms.scaffold()"),
            transform_updates,
            instance("attack", attack, (Attack, NoneType), "fs.attacks.alie(ids)"),
            instance("compression", compression, (Codec, NoneType), "fs.compression.quantize(8)"),
        )
        self._wanted = instance("plan", plan, Plan, "fs.Plan(chunk_size=8)")
        self._seed = whole("seed", seed)
        self.interrupted: tuple[ServerState, History] | None = None
        self._sampler = Sampler(data, server.aggregator, clients_per_round, client_weights, select)
        # A backend of the caller's stands for its best device. Through one, the benchmarks see
        # the programs that are built for a GPU where there is none.
        ops, device = (
            (device, None) if isinstance(device, CompiledBackend) else (backend_for(model), device)
        )
        found, cluster = find_devices(ops, device)
        ops = ops.at(found)
        ops.reuse_compilations()
        objective = Objective(loss, loss_weights, metrics, weighted_metrics)
        pure = adapted(ops, found, model, objective, data)
        self._roles = Roles(pure, personal)
        rounds = self._rounds = SimulatedRounds(
            pure, self._roles, self._method, data, self._sampler, plan, (found, cluster)
        )
        self._placement = rounds.placement
        self._evaluator = Evaluator(rounds.placement, rounds.steps, rounds.memories)
        self._predictor = Predictor(rounds.placement)
        self._tuner: FineTuner | None = None
        # A list, so that the copies that `varied` makes share it.
        self._first_weights: list[ModelWeights] = []

    @property
    def plan(self) -> Plan:
        """What runs where, and why."""
        return self._rounds.loader.plan

    @property
    def server(self) -> Server:
        """The one that was given, for its `epsilon` and `reset_optimizer`."""
        return self._method.server

    def initialize(self, weights: ModelWeights | None = None) -> ServerState:
        """The state before the first round.

        Without `weights`, it has those that the model had at the first such call, also for the
        simulations from `varied`. Assigning a result to the model changes no later start.
        """
        template = self._placement.model.template
        if weights is None:
            own = self._placement.model.own_weights()
            if own.places != template.places:
                raise ValueError(
                    "layers were frozen or unfrozen after this Simulation was made; make a new one"
                )
            if not self._first_weights:
                # Each process has drawn its own random weights.
                agreed = self._placement.agree(self._placement.to_numpy(nests.leaves_of(own)))
                self._first_weights.append(template.structure.unflatten(agreed))
            weights = self._first_weights[0]
        instance("weights", weights, ModelWeights, "fs.ModelWeights.from_model(model)")
        weights = slots.in_places(ServerState(weights), template.places, _UNFIT).model
        state = self._on_device(self.server.initialize(weights))
        return attrs.evolve(state, algorithm_state=self._rounds.first_algorithm_state(state) or ())

    def next(
        self,
        state: ServerState,
        clients: Iterable[ClientId] | None = None,
        *,
        fixed_size: bool = False,
    ) -> tuple[ServerState, Report]:
        """Runs one round, on a sampled cohort or on `clients`. `state` stays as it is.

        `fixed_size` says of `clients` what it says of the updates in `Server.next`.
        """
        state, fixed_size = self._on_device(state), flag("fixed_size", fixed_size)
        with ThreadPoolExecutor(1) as reader:
            ahead = reader if self.plan.rows == "sampled" else None
            cohort = self._chunks(int(state.round_num), ahead, clients, fixed_size)
            state, reported = self._advance(state, cohort)
        return state, reported()

    def varied(
        self,
        *,
        seed: int | None = None,
        client_learning_rate: Rate | None = None,
        server_learning_rate: Rate | None = None,
    ) -> Simulation:
        """A simulation with other settings, which shares this one's compiled rounds and data."""

        def with_rate(owner: _Owner, rate: Rate | None) -> _Owner:
            rate = owner.optimizer.learning_rate if rate is None else rate
            return attrs.evolve(owner, optimizer=attrs.evolve(owner.optimizer, learning_rate=rate))

        other = copy.copy(self)
        other._seed = self._seed if seed is None else whole("seed", seed)
        other._method = attrs.evolve(
            self._method,
            client=with_rate(self._method.client, client_learning_rate),
            server=with_rate(self.server, server_learning_rate),
        )
        other.interrupted = None
        return other

    def run(
        self,
        state: ServerState,
        rounds: int,
        *,
        eval_data: UserData = None,
        eval_every: int = 1,
        eval_is_public: bool = False,
        checkpoint_dir: Path | None = None,
        checkpoint_every: int = 1,
        keep_checkpoints: int | None = 3,
        log_dir: Path | None = None,
        on_round: Callable[[ServerState, Report], object] | None = None,
        progress: bool | None = None,
        delta: float | None = None,
        max_epsilon: float | None = None,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        patience: int | None = None,
    ) -> tuple[ServerState, History]:
        """Runs until `state.round_num == rounds`, and returns that state and the history.

        After a Ctrl-C or an error, the last finished round is saved and is in `interrupted`.

        Args:
            state: Where to start, unless `checkpoint_dir` has a later round.
            rounds: The round to reach.
            eval_data: What `evaluate` takes. The last round is always evaluated.
            eval_every: Rounds between evaluations.
            eval_is_public: Under `private_mean`, says that `eval_data` holds nothing of the
                clients, so that its scores may be saved, logged and shown.
            checkpoint_dir: A folder to save in and to resume from.
            checkpoint_every: Rounds between checkpoints. A private run saves every round.
            keep_checkpoints: How many stay; None keeps all.
            log_dir: A folder for TensorBoard scalars.
            on_round: `on_round(state, report)` follows each round, and returns True to stop.
            progress: Whether to show a progress bar; by default, on a terminal or in a notebook.
            delta: Under `private_mean`, gives the history a column `epsilon` for this delta.
            max_epsilon: Ends the run before the round that would take epsilon beyond this.
            monitor: A column, such as "val_loss". `history.best` is the state of its best round.
            mode: Whether its least or its greatest value is best; by default its name says.
            patience: Ends the run once so many rounds have passed since the best.

        Raises:
            ValueError: Every round was skipped, or `checkpoint_dir` holds another run.
        """
        private = self.server.aggregator.private_rule
        budget = budget_of(private, max_epsilon, delta)
        if watched := Monitor.of(monitor, mode, patience):
            refuse_unfit_monitor(watched, eval_data is not None, bool(private), eval_is_public)
        waits = on_round is not None or patience is not None
        evaluate, writes = None, self._placement.is_first_process
        if eval_data is not None:
            eval_data = as_federated(eval_data, self._data)
            evaluate = functools.partial(self.evaluate, data=eval_data)
            if eval_every != 1:
                # So that data which does not fit is found now, and not many rounds later.
                self._evaluator.check(eval_data)
                self.evaluate(state, tuple(eval_data.sample))
        run = RunLoop(
            self._chunks,
            self._advance,
            self._placement.agree,
            evaluate,
            on_round,
            whole("rounds", rounds),
            whole("eval_every", eval_every, 1),
            whole("checkpoint_every", checkpoint_every, 1),
            local_path("log_dir", log_dir) if writes and log_dir is not None else None,
            progress if writes else False,
            delta,
            overlaps=not waits and self._gains_by_overlap(saves=checkpoint_dir is not None),
            is_private=private is not None,
            evaluation_is_public=flag("eval_is_public", eval_is_public) or private is None,
            looks_ahead=not (on_round and self._sampler.select),
            has_patience=patience is not None,
        )
        state, self.interrupted = self._on_device(state), None
        with contextlib.ExitStack() as stack:
            storage = None
            if checkpoint_dir is not None:
                folder = Folder(local_path("checkpoint_dir", checkpoint_dir), keep_checkpoints)
                parts = self._rounds.steps, self._method, self._data, self._sampler, self._seed
                storage = Storage(folder, identity_of(folder.directory, *parts), writes)
                stack.callback(folder.close)
            journal = Journal(state, storage, private, self._data, watched)
            resumed = journal.resume(self._on_device, sampling := self._sampler.sampling)
            if storage:
                stack.callback(storage.identity.end_run)
            if private and budget:
                done = int(journal.state.round_num)
                left = affordable_rounds(
                    journal.state, private, sampling, budget, run.rounds - done
                )
                run = run._replace(rounds=min(run.rounds, done + left))

            def failed() -> None:
                self.interrupted = journal.state, journal.history

            run.finish(journal, resumed, failed)
        return journal.state, journal.history

    def evaluate(
        self, state: ServerState, data: UserData, *, per_client: bool = False, batch_size: int = 32
    ) -> Measurement:
        """The loss and metrics of the state's weights, as `keras.Model.evaluate` gives them.

        Each client of a `FederatedData` is scored with the weights that `weights_for` gives it.

        Args:
            state: Holds the weights.
            data: `(x, y)`, `(x, y, sample_weight)`, a framework's data set or `FederatedData`.
            per_client: Gives `{id: {name: value}}` for the clients that have rows. It has their
                numbers as `rows`, and `to_dataframe()`.
            batch_size: Rows a step.
        """
        if per_client and not isinstance(data, FederatedData):
            raise TypeError("per_client needs FederatedData")
        batch_size, state = whole("batch_size", batch_size, 1), self._on_device(state)
        data = as_federated(data, self._data)
        # Plain rows have become one client without an id.
        tables = (
            {} if data.client_ids == (None,) else weight_tables(state.client_states, self._roles)
        )
        with self._placement.model.in_use():
            totals = self._evaluator.totals(self._named(state), tables, data, batch_size)
        pooled, each = self._rounds.scorer(totals)
        if not per_client:
            return pooled
        pairs = zip(data.client_ids, data.sizes.tolist(), strict=True)
        rows: dict[ClientId, float] = {client: size for client, size in pairs if size}
        by_client = ByClient(zip(rows, each, strict=True))
        by_client.rows = rows
        return by_client

    def predict(self, state: ServerState, x: UserData, client: ClientId = None) -> Nest:
        """The model's outputs in inference mode, in NumPy, as `keras.Model.predict` gives them.

        Args:
            state: Holds the weights.
            x: Inputs like the data's. Of a DataFrame, the columns that were trained on are taken.
            client: Whose weights to use, as `weights_for` gives them; by default the server's.
        """
        own = self._on_device(state).model if client is None else self.weights_for(state, client)
        weights = self._roles.lists(self._roles.named(self._placement.place(nests.leaves_of(own))))
        return self._predictor(weights, as_inputs(x, self._data))

    def weights_for(self, state: ServerState, client_id: ClientId) -> ModelWeights:
        """The server's weights, with those that this client has of its own, in NumPy.

        A client that has none, as one that has never trained, gets the server's.
        """
        state, key = self._on_device(state), key_of(plain_id(client_id))
        weights = self._named(state)
        for table in weight_tables(state.client_states, self._roles).values():
            if record := table.get(key):
                weights |= table.packing.unpacked(NUMPY, table.packing.vectors(record.row()))
        arrays = (np.array(leaves.to_numpy(array)) for array in weights.values())
        own: ModelWeights = self._placement.model.template.structure.unflatten(arrays)
        return own

    def fine_tune(
        self, state: ServerState, client: Client | None = None, data: FederatedData | None = None
    ) -> ServerState:
        """The state with a personal copy of the model for every client, until the next round.

        Each client trains all weights, from those that `weights_for` gives it, and sends nothing.

        Args:
            state: Stays as it is.
            client: How they train; by default as in a round.
            data: The clients, which may be new ones; by default the simulation's.
        """
        client = self._method.client if client is None else client
        instance("client", client, Client, "fs.Client()")
        if data is not None:
            instance("data", data, FederatedData, "fs.FederatedData.from_clients(...)")
        data = self._data if data is None else data.with_columns_of(self._data, "the data")
        state, tuner, ids = self._on_device(state), self._tuner, stand_ins(data.client_ids)
        if tuner is None or tuner.data is not data or tuner.client != client:
            self._placement.model.refuse_unfit_text(data.sample, data.columns)
            tuner = self._tuner = FineTuner(self._placement, self._wanted, data, client)
        states, number = state.client_states, int(state.round_num)
        table = tuner.tuned(
            self._named(state),
            weight_tables(states, self._roles),
            self._rounds.rate(client, number),
            self._sampler.round_seed(self._seed, number, self._placement.agree),
            self._rounds.resident
            if data is self._rounds.data and not client.class_weight
            else None,
        )
        return with_client_states(
            state, states.with_tables({**states.tables, FINE_TUNED: table}, ids)
        )

    def _named(self, state: ServerState) -> Named:
        return self._roles.named(nests.leaves_of(state.model))

    def _chunks(
        self,
        round_num: int,
        reader: Executor | None,
        clients: Iterable[ClientId] | None = None,
        fixed_size: bool = False,
    ) -> CohortChunks:
        sampler = self._sampler
        round_seed = sampler.round_seed(self._seed, round_num, self._placement.agree)
        draw = (
            sampler.sample(round_seed) if clients is None else sampler.choose(clients, fixed_size)
        )
        return self._rounds.loader.chunks(round_seed, draw, reader)

    def _advance(
        self, state: ServerState, cohort: CohortChunks, queue: Queue | None = None
    ) -> Advanced:
        return self._rounds.advance(self._method, state, cohort, queue)

    def _gains_by_overlap(self, saves: bool) -> bool:
        """On a CPU only a disk is worth waiting for in another thread."""
        placement = self._placement
        # An impure model scores through variables, and processes wait for a private round's save.
        is_private = self.server.aggregator.private_rule is not None
        is_safe = placement.model.traits.is_pure and not (is_private and placement.cluster)
        return is_safe and (saves or placement.model.ops.device_kind(placement.device) != "cpu")

    def _on_device(self, state: ServerState) -> ServerState:
        wanted, own = self._placement.model.template, model_template(state).structure
        state = slots.in_places(state, wanted.places, _UNFIT)
        arrays = self._placement.place(wanted.match(as_lists(state.model), _UNFIT))
        # Lists take the model's places, and other containers stay as the user made them.
        is_lists = all(
            isinstance(x, list) for x in (state.model.trainable, state.model.non_trainable)
        )
        model = (wanted.structure if is_lists else own).unflatten(arrays)
        return attrs.evolve(
            state, model=model, client_states=self._rounds.with_own_ids(state.client_states)
        )
