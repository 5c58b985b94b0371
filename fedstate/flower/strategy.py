"""Flower samples and messages the clients; a `Server` makes the round."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, cast

import attrs
import numpy as np
from absl import logging
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result

from fedstate import aggregators, optimizers
from fedstate.backends import dtypes
from fedstate.checkpoint.files import Path
from fedstate.checkpoint.folder import Folder
from fedstate.fingerprints.details import Details, details_of
from fedstate.flower.nodes import AllNodes
from fedstate.flower.records import record_of, views_of
from fedstate.flower.replies import metrics_of, weight_of
from fedstate.flower.results import ResultLog
from fedstate.privacy.accounting import Sampling
from fedstate.runs import identity, rows
from fedstate.runs.journal import Journal, Storage
from fedstate.server.report import Report
from fedstate.server.server import Server
from fedstate.server.transition import log_dropped
from fedstate.server.updates import ClientUpdate
from fedstate.settings import instance, local_path
from fedstate.state import leaves
from fedstate.state.containers import ModelWeights, ServerState
from fedstate.state.swap import model_template, state_with_new_model_weights
from fedstate.state.torch_modules import is_module, tensors_of

_SERVER = Server()
_TREAT_ALL_ALIKE = (aggregators.mean(), aggregators.mean(weighted=False), aggregators.median())
_OPTIMIZER_OPTIONS = frozenset({"eta", "beta_1", "beta_2", "tau", "server_momentum"})


class Strategy(FedAvg):
    """Any aggregator and optimizer as a strategy. A client that sends a bad reply is dropped.

    Args:
        server: The aggregator and the server's optimizer.
        non_trainable: The PyTorch module; or the keys of buffers, such as BatchNorm statistics, or
            a function that says whether a key is one; `()` if there are none. It is required unless
            the server treats both kinds alike: the mean or the median, with `sgd(1.0)`.
        checkpoint_dir: A folder in which `start` saves every round, and from which it resumes.
        keep_checkpoints: How many stay; None keeps all.
        **options: Those of Flower's `FedAvg`, such as `fraction_train`.

    Attributes:
        state: The `ServerState`, once there are initial arrays.
        report: The last round's `Report`, in which a client's id is its node's.
    """

    def __init__(
        self,
        server: Server = _SERVER,
        non_trainable: Collection[str] | Callable[[str], bool] | None = None,
        *,
        checkpoint_dir: Path | None = None,
        keep_checkpoints: int | None = 3,
        **options: Any,
    ) -> None:
        rule = instance("server", server, Server, "fs.Server(optimizer=...)").aggregator
        if theirs := sorted(_OPTIMIZER_OPTIONS.intersection(options)):
            raise TypeError(
                f"{', '.join(theirs)}: the optimizer belongs to the server, as in "
                "Strategy(fs.Server(optimizer=fedstate.flower.fed_adam(eta=0.1)), ...)"
            )
        if rule.private_rule:
            # Flower would log the clients' exact results.
            options.setdefault("fraction_evaluate", 0.0)
        super().__init__(**options)
        if non_trainable is None and (
            server.optimizer != optimizers.sgd(1.0) or rule not in _TREAT_ALL_ALIKE
        ):
            raise ValueError(
                "this server treats buffers, such as BatchNorm statistics, unlike trained weights, "
                "and arrays do not say which they are. Pass the PyTorch module, their keys as "
                "non_trainable=, or non_trainable=() if there are none."
            )
        if isinstance(non_trainable, str):
            raise TypeError(f"non_trainable must be a list of keys, found {non_trainable!r}")
        self._tied: dict[str, str] = {}
        if is_module(non_trainable):
            tensors = tensors_of(non_trainable)
            non_trainable, self._tied = tensors.non_trainable.__contains__, tensors.aliases
        is_listed = not (non_trainable is None or callable(non_trainable))
        self._non_trainable: Any = set(non_trainable) if is_listed else non_trainable  # type: ignore[arg-type]
        self.server = attrs.evolve(server, on_mismatch="drop")
        self.state: ServerState | None = None
        self.report: Report | None = None
        directory = None if checkpoint_dir is None else local_path("checkpoint_dir", checkpoint_dir)
        self._checkpoints = directory, keep_checkpoints
        self._journal: Journal | None = None
        self._arrays = ArrayRecord()
        self._resumed_rounds = 0
        self._log: ResultLog | None = None

    def initialize(self, arrays: ArrayRecord) -> None:
        """Starts a new state from these arrays. `start` and `configure_train` call it for you."""
        views, chosen = views_of(arrays), self._non_trainable
        self._aliases = {k: first for k, first in self._tied.items() if {k, first} <= views.keys()}
        self._complex = {key: x.dtype for key, x in views.items() if x.dtype.kind == "c"}
        if isinstance(chosen, set) and (unknown := chosen - set(views)):
            raise ValueError(f"non_trainable has keys that the arrays lack: {sorted(unknown)[:5]}")
        if chosen is None:
            # Both kinds get the same result, but only a non-trainable may be infinite.
            floats = (k for k, x in views.items() if k in self._complex or dtypes.is_float(x.dtype))
            chosen = views.keys() - {key for key in floats if not np.isinf(views[key]).any()}
        self._non_trainable_keys = set(filter(chosen, views) if callable(chosen) else chosen)
        self.state = self.server.initialize(self._weights(views))
        self._arrays, self._keys = ArrayRecord(dict(arrays)), list(views)

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
        should_stop: Callable[[int, Result], bool] | None = None,
    ) -> Result:
        """As Flower's. After a resume, it runs the rounds that are left of `num_rounds`."""
        self.initialize(initial_arrays)
        directory, keep = self._checkpoints
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_journal", None)
            journal = self._resume(None if directory is None else Folder(directory, keep), stack)
            done = self._resumed_rounds = int(self._current().round_num)
            stack.callback(setattr, self, "_resumed_rounds", 0)
            if done > num_rounds:
                raise ValueError(f"num_rounds is {num_rounds}, but the run has reached {done}")
            # Under a private rule, exact metrics are not written.
            if directory is not None and not self.server.aggregator.private_rule:
                self._log = ResultLog(directory, done)
                stack.callback(setattr, self, "_log", None)
            earlier = self._log.earlier if self._log else Result()

            def evaluate(number: int, arrays: ArrayRecord) -> MetricRecord | None:
                metrics = evaluate_fn(done + number, arrays) if evaluate_fn else None
                return self._logged(number, "evaluate_metrics_serverapp", metrics)

            def whole(result: Result) -> Result:
                """With the earlier rounds, and the true numbers of Flower's."""
                metrics = {
                    name: getattr(earlier, name) | {done + number: x for number, x in own.items()}
                    for name, own in vars(result).items()
                    if "metrics" in name
                }
                return Result(ArrayRecord(dict(self._arrays)), **metrics)

            def stops(number: int, result: Result) -> bool:
                return should_stop is not None and should_stop(done + number, whole(result))

            options = train_config, evaluate_config, evaluate_fn and evaluate, stops
            result = super().start(grid, self._arrays, num_rounds - done, timeout, *options)
        if self.fraction_train:
            journal.refuse_untrained(self.report)
        return whole(result)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Arrays other than the last round's result are swapped into the state."""
        self._refuse_unsaved()
        if self.state is None:
            self.initialize(arrays)
        elif set(arrays) != set(self._keys) or any(
            arrays[key].data is not self._arrays[key].data for key in self._keys
        ):
            weights = attrs.astuple(self._weights(views_of(arrays)), recurse=False)
            self.state = state_with_new_model_weights(self.state, *weights)
            self._arrays = ArrayRecord(dict(arrays))
        if self.server.aggregator.private_rule and self.fraction_train >= 1:
            least = max(self.min_available_nodes, self.min_train_nodes)
            grid = cast(Grid, AllNodes(grid, least))
        return super().configure_train(self._resumed_rounds + server_round, arrays, config, grid)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return super().configure_evaluate(self._resumed_rounds + server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """The new arrays, and the metrics of the clients that counted."""
        self._refuse_unsaved()
        state, is_private = self._current(), self.server.aggregator.private_rule is not None
        updates, messages, unreadable = {}, {}, {}
        for reply in replies:
            node = reply.metadata.src_node_id
            try:
                if node in updates:
                    raise ValueError("it replied twice, and its first reply counts")
                updates[node], messages[node] = self._update(reply), reply
            except (TypeError, ValueError) as error:
                unreadable[node] = str(error)
        log_dropped(self.server.aggregator, int(state.round_num) + 1, unreadable)
        fixed_size = self._sampling().fixed_size
        state, report = self.server.next(state, list(updates.values()), fixed_size=fixed_size)
        counted = [
            messages[n] for n, u in updates.items() if u.num_examples and n not in report.dropped
        ]
        try:
            # Flower logs what is returned, and exact metrics are outside a privacy guarantee.
            combine = self.train_metrics_aggr_fn
            metrics = None if is_private else metrics_of(counted, self.weighted_by_key, combine)
            self._logged(server_round, "train_metrics_clientapp", metrics)
        finally:
            if self._journal is not None:
                self._journal.record(state, rows.entry_of(report, is_private))
                self._journal.save()
            self._adopt(state)
        self.report = attrs.evolve(report, dropped=unreadable | report.dropped)
        return ArrayRecord(dict(self._arrays)), metrics

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """The metrics of the clients whose replies are sound."""
        counted = []
        for reply in replies:
            try:
                counted += [reply] if weight_of(reply, self.weighted_by_key) else []
            except (TypeError, ValueError) as error:
                logging.warning("Left out client %r: %s", reply.metadata.src_node_id, error)
        metrics = metrics_of(counted, self.weighted_by_key, self.evaluate_metrics_aggr_fn)
        return self._logged(server_round, "evaluate_metrics_clientapp", metrics)

    def _logged(self, number: int, field: str, metrics: MetricRecord | None) -> MetricRecord | None:
        if self._log is not None and metrics is not None:
            self._log.add(self._resumed_rounds + number, field, metrics)
        return metrics

    def _current(self) -> ServerState:
        if self.state is None:
            raise RuntimeError("the strategy has no arrays yet: call start, or initialize(arrays)")
        return self.state

    def _sampling(self) -> Sampling:
        """Flower samples a set number of nodes, and not in secret."""
        return Sampling(fixed_size=self.fraction_train < 1)

    def _refuse_unsaved(self) -> None:
        if self._checkpoints[0] is not None and self._journal is None:
            raise ValueError(
                "checkpoint_dir needs this strategy's own start, which a wrapper strategy does not "
                "call, so nothing would be saved. Start it without the wrapper (fs.aggregators has "
                "clipped and private_mean), or leave out checkpoint_dir."
            )

    def _as_in_state(self, arrays: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """The state has a tied weight once, and a complex array as pairs of floats."""
        once = ((key, x) for key, x in arrays.items() if key not in self._aliases)
        return {key: leaves.as_real(x) if key in self._complex else x for key, x in once}

    def _weights(self, arrays: Mapping[str, np.ndarray]) -> ModelWeights:
        arrays = self._as_in_state(arrays)
        others = {key: array for key, array in arrays.items() if key in self._non_trainable_keys}
        return ModelWeights({k: array for k, array in arrays.items() if k not in others}, others)

    def _adopt(self, state: ServerState) -> None:
        arrays = {**state.model.trainable, **state.model.non_trainable}
        arrays |= {key: arrays[first] for key, first in self._aliases.items()}
        arrays |= {key: arrays[key].view(dtype)[..., 0] for key, dtype in self._complex.items()}
        self.state, self._arrays = state, record_of({key: arrays[key] for key in self._keys})

    def _resume(self, folder: Folder | None, stack: contextlib.ExitStack) -> Journal:
        first, server, storage = self._current(), self.server, None

        def check(state: ServerState) -> ServerState:
            model_template(first).match(state.model, "the checkpoint does not fit the arrays")
            return state

        def describe() -> Details:
            return details_of({"rule": (server.aggregator, server.optimizer)})

        if folder is not None:
            stack.callback(folder.close)
            outline = identity.outline_of_server(server)
            storage = Storage(folder, identity.Identity(folder.directory, outline, describe))
        journal = self._journal = Journal(first, storage, server.aggregator.private_rule)
        journal.resume(check, self._sampling())
        if storage:
            stack.callback(storage.identity.end_run)
            self._adopt(journal.state)
        return journal

    def _update(self, reply: Message) -> ClientUpdate:
        weight, records = weight_of(reply, self.weighted_by_key), reply.content.array_records
        if len(records) != 1:
            raise ValueError("its reply must have one ArrayRecord")
        ((label, record),), node = records.items(), reply.metadata.src_node_id
        arrays = views_of(record)
        if label == "delta":
            return ClientUpdate.from_delta(self._as_in_state(arrays), weight, node)
        if label == "compressed":
            if [x.dtype for x in arrays.values()] != [np.uint8]:
                raise ValueError("a compressed reply must have one array, of the message's bytes")
            return ClientUpdate.from_delta(arrays.popitem()[1].ravel().data, weight, node)
        return ClientUpdate(self._weights(arrays), weight, node)
