"""A run's state and history, and the checkpoints that keep them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from absl import logging

from fedstate.backends import Array, Nest
from fedstate.checkpoint.folder import Folder
from fedstate.checkpoint.history_files import HistoryFiles
from fedstate.data.federated import FederatedData
from fedstate.folds.aggregator import PrivateRule
from fedstate.privacy import accounting
from fedstate.runs import rows
from fedstate.runs.history import History
from fedstate.runs.identity import Identity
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


class _Progress(NamedTuple):
    """The state, the number of rows that lead to it, and whether any of their rounds trained."""

    state: ServerState
    rounds: int
    has_trained: bool


class Journal:
    """Holds the last finished round. Any call may be interrupted, and made again.

    Args:
        state: Where the run starts, unless `storage` has a later round.
        storage: The checkpoints, if there are to be any.
        private: The run's private rule, if it has one.
        data: The clients whose ids the history may hold.
    """

    def __init__(
        self,
        state: ServerState,
        storage: Storage | None,
        private: PrivateRule | None,
        data: FederatedData | None = None,
    ) -> None:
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
        return History(filter(None, self._rows[: self._last.rounds]))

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
        self._last = _Progress(state, len(self._rows), has_trained)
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
        self._last = _Progress(state, index + 1, self._last.has_trained or not entry.row["skipped"])

    def save(self) -> None:
        """Makes the last finished round durable, unless it is."""
        state, rounds, has_trained = self._last
        round_num = int(state.round_num)
        if self._storage is None or not self._storage.writes or round_num <= self._saved_round:
            return
        # A run that has only skipped has nothing to keep, and leaves the folder to its next try.
        if rounds and not (has_trained or self._private):
            return
        folder, identity, _ = self._storage
        if not folder.finish_save(round_num):
            folder.save(round_num, state, identity.notes() | self._files.notes(self._lines, rounds))
        self._saved_round = round_num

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
