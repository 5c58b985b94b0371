"""A run's state and history, and the checkpoints that keep them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from math import inf
from typing import NamedTuple

from absl import logging

from fedstate.backends import Array, Nest
from fedstate.checkpoint import files
from fedstate.checkpoint.container import CorruptCheckpointError
from fedstate.checkpoint.folder import Folder
from fedstate.checkpoint.history_files import HistoryFiles
from fedstate.data.federated import FederatedData
from fedstate.folds.aggregator import PrivateRule
from fedstate.privacy import accounting
from fedstate.runs import rows
from fedstate.runs.history import History
from fedstate.runs.identity import Identity
from fedstate.runs.monitoring import Monitor
from fedstate.runs.rows import Entry
from fedstate.server.report import Report
from fedstate.state.containers import ServerState
from fedstate.state.validation import Template


class Storage(NamedTuple):
    """Where a run is saved.

    Attributes:
        folder: The checkpoints.
        identity: What those that are there must be of.
        writes: False in all but one of the processes that share the folder.
    """

    folder: Folder
    identity: Identity
    writes: bool = True


class _Best(NamedTuple):
    """A state, the number of rows that lead to it, and the monitor's cost of the last."""

    state: ServerState
    rounds: int
    cost: float


class _Progress(NamedTuple):
    """The state, the number of rows that lead to it, and whether any of their rounds trained."""

    state: ServerState
    rounds: int
    has_trained: bool
    best: _Best | None = None


class Journal:
    """Holds the last finished round. Any call may be interrupted, and made again.

    Args:
        state: Where the run starts, unless `storage` has a later round.
        storage: The checkpoints, if there are to be any.
        private: The run's private rule, if it has one.
        data: The clients whose ids the history may hold.
        monitor: What makes a round the best, whose state is then kept too.
    """

    def __init__(
        self,
        state: ServerState,
        storage: Storage | None,
        private: PrivateRule | None,
        data: FederatedData | None = None,
        monitor: Monitor | None = None,
    ) -> None:
        self._monitor = monitor
        self._storage, self._private, self._data = storage, private, data
        # A row is None if the file that held it is lost.
        self._rows: list[rows.Row | None] = []
        self._lines: list[bytes] = []
        # One assignment ends a round, so that a Ctrl-C finds either this round or the last.
        self._last, self._saved_round = _Progress(state, 0, False), 0
        if storage is not None:
            specs = Template(state.model.trainable).specs
            size = sum(spec.nbytes for spec in specs)
            self._files = HistoryFiles(storage.folder.directory, size)

    @property
    def state(self) -> ServerState:
        return self._last.state

    @property
    def history(self) -> History:
        last = self._last
        history = History(filter(None, self._rows[: last.rounds]))
        if last.best and self._private:
            # Choosing it has looked at every round, so it has spent what the last one has.
            history.best = accounting.with_ledger(last.best.state, accounting.ledger_of(last.state))
        elif last.best:
            history.best = last.best.state
        return history

    @property
    def is_exhausted(self) -> bool:
        """Whether the monitor's patience has run out."""
        _, rounds, _, best = self._last
        if not (self._monitor and rounds and (row := self._rows[rounds - 1])):
            return False
        since = int(best.state.round_num) if best else row["round"] - rounds
        return self._monitor.is_exhausted(row, since)

    def resume(
        self, check: Callable[[ServerState], ServerState], sampling: accounting.Sampling
    ) -> tuple[ServerState, rows.Row] | None:
        """Claims the folder and goes on from its newest sound checkpoint.

        Args:
            check: Raises unless a state fits the run.
            sampling: How the run draws its cohorts.

        Returns:
            That checkpoint's state and the row of its round, if there are both.
        """
        if self._storage is None:
            return None
        folder, identity, writes = self._storage
        if writes:
            folder.claim()
        if (found := folder.resume()) is None:
            return None
        notes = found.notes or {}
        identity.check(notes)
        state = saved = check(found.value)
        ledger = _migrated_ledger(accounting.ledger_of(state), notes, sampling)
        # The rounds of damaged checkpoints may have been released.
        for _ in range(found.newest_round - found.round_num) if self._private else ():
            ledger = accounting.charged(ledger, self._private, sampling)  # type: ignore[arg-type]
        if int(self.state.round_num) >= found.round_num:
            state = self.state
        else:
            logging.warning("Resuming after round %d in %s", found.round_num, folder.directory)
        own = accounting.rounds(accounting.ledger_of(state))
        if len(ledger) and accounting.rounds(ledger) >= own + (state is not saved):
            state = accounting.with_ledger(state, ledger)
        self._lines = self._files.read(notes)
        self._rows = [rows.decoded(line, self._data) if line else None for line in self._lines]
        has_trained = not self._rows or not all(row and row["skipped"] for row in self._rows)
        folder.pinned = notes.get("best")
        best = self._saved_best(folder, saved, check)
        self._last = _Progress(state, len(self._rows), has_trained, best)
        self._saved_round = found.round_num
        last = self._rows[-1] if self._rows else None
        return (saved, last) if last else None

    def record(self, state: ServerState, entry: Entry) -> None:
        """Ends a round or, given the same state again, replaces its row."""
        index = self._last.rounds - (state is self.state)
        line = rows.encoded(entry.row, self._data)
        self._rows[index:] = [rows.decoded(line, self._data)]
        if self._storage is not None:
            is_all_public = len(entry.public) == len(entry.row)
            self._lines[index:] = [
                line if is_all_public else rows.encoded(entry.public, self._data)
            ]
        best, has_trained = self._last.best, self._last.has_trained or not entry.row["skipped"]
        if self._monitor and (cost := self._monitor.cost(entry.row)) < (best.cost if best else inf):
            best = _Best(state, index + 1, cost)
        self._last = _Progress(state, index + 1, has_trained, best)
        if self._monitor:
            self._monitor.refuse_unknown(entry.row)

    def save(self) -> None:
        """Makes the last finished round durable, unless it is."""
        state, rounds, has_trained, best = self._last
        round_num = int(state.round_num)
        if self._storage is None or not self._storage.writes or round_num <= self._saved_round:
            return
        # A run that has only skipped has nothing to keep, and leaves the folder to its next try.
        if rounds and not (has_trained or self._private):
            return
        if best:
            self._storage.folder.pinned = int(best.state.round_num)
            self._write(self._storage, best.state, best.rounds)
        self._write(self._storage, state, rounds)

    def _write(self, storage: Storage, state: ServerState, rounds: int) -> None:
        (folder, identity, _), round_num = storage, int(state.round_num)
        if round_num > self._saved_round and not folder.finish_save(round_num):
            notes = identity.notes() | self._files.notes(self._lines, rounds)
            folder.save(
                round_num, state, notes | ({"best": folder.pinned} if folder.pinned else {})
            )
        self._saved_round = max(round_num, self._saved_round)

    def _saved_best(
        self, folder: Folder, newest: ServerState, check: Callable[[ServerState], ServerState]
    ) -> _Best | None:
        """The best of the rounds whose checkpoints are still there."""
        if (monitor := self._monitor) is None:
            return None
        ranked = sorted((monitor.cost(x), x["round"], i) for i, x in enumerate(self._rows) if x)
        kept, last = set(folder.rounds()), int(newest.round_num)
        for cost, number, index in ranked:
            if cost < inf and number in kept:
                with contextlib.suppress(CorruptCheckpointError):
                    state = newest if number == last else check(files.load(folder.path(number)))
                    if number != ranked[0][1]:
                        logging.warning("The best round, %d, has no checkpoint", ranked[0][1])
                    return _Best(state, index + 1, cost)
        return None

    def refuse_untrained(self, last: Report | None) -> None:
        """Raises if there were rounds, and every one was skipped. `last` is the last one's."""
        if self._last.has_trained or not self._last.rounds:
            return
        reasons = list(dict.fromkeys(self.history["skipped"]))[:3]
        dropped = list(last.dropped.items()) if last and not self._private else []
        reasons += [
            f"in the last, client {client!r} was dropped: {why}" for client, why in dropped[:5]
        ]
        reasons += [f"and so were {len(dropped) - 5} more"] * (len(dropped) > 5)
        raise ValueError(
            "\n  ".join(
                [
                    f"nothing was trained: every round was skipped ({self._last.rounds} in all)",
                    *reasons,
                ]
            )
        )


def _migrated_ledger(
    ledger: Array, notes: Mapping[str, Nest], sampling: accounting.Sampling
) -> Nest:
    """0.2.0 wrote no details, and charged samples of a fixed size at the full multiplier."""
    is_understated = sampling.fixed_size and "identity" in notes and "details" not in notes
    return ledger / [2, 1, 1, 1] if is_understated else ledger
