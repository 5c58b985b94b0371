"""A run's state and history, and the checkpoints that keep them."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from absl import logging

from fedstate.aggregators import accounting
from fedstate.aggregators.privacy import PrivateMean
from fedstate.checkpoint.folder import Folder
from fedstate.simulation.history import History
from fedstate.state.containers import ServerState

_EXPLAINED = {"rule": "rule (aggregator or server optimizer)", "data": "set of examples"}


class Journal:
    """Holds the last finished round.

    Args:
        state: Where the run starts, unless the folder has a later round.
        folder: The checkpoints, if there are to be any.
        identity: Digests that must equal those of the checkpoints there.
        writes: False in all but one of the processes that share the folder.
    """

    def __init__(
        self,
        state: ServerState,
        folder: Folder | None,
        identity: Mapping[str, str],
        writes: bool = True,
    ) -> None:
        self._folder, self._identity = folder, dict(identity)
        self._rows: list[dict[str, Any]] = []
        self._lines: list[bytes] = []
        # One assignment ends a round, so that a Ctrl-C finds either this round or the last.
        self._last = state, 0
        self._saved_round, self._writes = 0, writes

    @property
    def state(self) -> ServerState:
        return self._last[0]

    @property
    def history(self) -> History:
        return History(self._rows[: self._last[1]])

    def resume(
        self,
        check: Callable[[ServerState], ServerState],
        private: PrivateMean | None,
        sampling_rate: float,
    ) -> None:
        """Claims the folder and goes on from its newest sound checkpoint.

        Args:
            check: Raises unless a state fits the run.
            private: The run's private rule, if it has one.
            sampling_rate: The rate of that rule's Poisson sample.
        """
        if self._folder is None:
            return
        if self._writes:
            self._folder.claim()
        if (found := self._folder.resume()) is None:
            return
        notes = found.notes or {}
        known = notes.get("identity", {})
        if other := [name for name, own in self._identity.items() if known.get(name, own) != own]:
            raise ValueError(
                f"the checkpoints in {self._folder.directory} come from another "
                f"{' and '.join(_EXPLAINED.get(name, name) for name in other)}. Use a new "
                "checkpoint_dir; fs.checkpoint.Manager(old).latest() gives the state to go on from."
            )
        state = check(found.value)
        ledger = accounting.ledger_of(state)
        if private:
            # The rounds of damaged checkpoints may have been released.
            for _ in range(found.newest_round - found.round_num):
                ledger = accounting.charged(ledger, private, sampling_rate)
        if int(self.state.round_num) >= found.round_num:
            state = self.state
        else:
            logging.warning(
                "Resuming after round %d in %s", found.round_num, self._folder.directory
            )
        if accounting.rounds(ledger) > accounting.rounds(accounting.ledger_of(state)):
            state = accounting.with_ledger(state, ledger)
        self._lines = notes.get("history", b"").splitlines()
        self._rows = list(map(json.loads, self._lines))
        self._last, self._saved_round = (state, len(self._rows)), found.round_num

    def record(self, state: ServerState, row: dict[str, Any], public: dict[str, Any]) -> None:
        """Ends a round, or adds to the last. Only the `public` part of its row is ever written."""
        index = self._last[1] - (state is self.state)
        self._rows[index:] = [json.loads(_line(row))]
        if self._folder is not None:
            self._lines[index:] = [_line(public)]
        self._last = state, len(self._rows)

    def save(self) -> None:
        """Makes the last finished round durable, unless it is."""
        state, rows = self._last
        round_num = int(state.round_num)
        if self._folder is None or not self._writes or round_num <= self._saved_round:
            return
        if not self._folder.has_written(round_num):
            notes = {"identity": self._identity, "history": b"\n".join(self._lines[:rows])}
            self._folder.save(round_num, state, notes)
        self._saved_round = round_num


def _line(row: dict[str, Any]) -> bytes:
    return json.dumps(row, default=repr).encode()
