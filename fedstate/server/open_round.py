"""A round that takes updates as they arrive, from any thread."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from fedstate.backends.cpu import threads
from fedstate.privacy.accounting import Sampling
from fedstate.server.admission import Admission, Ticket
from fedstate.server.driver import NOT_FINITE, Driver
from fedstate.server.feeding import Feeder
from fedstate.server.report import ClientId, Report
from fedstate.server.updates import ClientUpdate
from fedstate.state import leaves
from fedstate.state.containers import ServerState

# Each update that is being folded has a partial result of its own. More would wait for memory.
_MOST_AT_ONCE = 4


class OpenRound:
    """What `Server.open` gives. A round that is never closed changes nothing.

    Attributes:
        accepted: How many updates count so far.
    """

    def __init__(self, admission: Admission, feeder: Feeder, sampling: Sampling) -> None:
        self.accepted = 0
        self._admission, self._feeder, self._sampling = admission, feeder, sampling
        self._changed, self._is_closed, self._calls = threading.Condition(), False, 0
        self._free = min(threads.cores(), _MOST_AT_ONCE)
        self._first: Driver | None = None
        self._idle: list[Driver] = []
        self._folding: set[ClientId] = set()

    def add(self, update: ClientUpdate) -> str | None:
        """Folds or copies the update, from any thread. Returns None, or why it was dropped.

        Nothing in an update makes this raise. The first sound update of a client counts.
        """
        with self._changed:
            if self._is_closed:
                return "the round is closed"
            self._calls += 1
        try:
            ticket = self._admission.examine(update)
            return ticket if isinstance(ticket, str) else self._fold(ticket)
        finally:
            with self._changed:
                self._calls -= 1
                if self._is_closed:
                    self._changed.notify_all()

    def close(self) -> tuple[ServerState, Report]:
        """Waits for the calls of `add` that have begun, and gives the next state and the report."""
        with self._changed:
            if self._is_closed:
                raise RuntimeError("the round is closed already")
            self._is_closed = True
            self._changed.wait_for(lambda: not self._calls)
        driver, *others = self._idle or [self._feeder.opened(None)]
        self._first, self._idle = None, []
        for other in others:
            driver.absorb(other)
        # `add` has named the clients that were not finite.
        return self._admission.conclude(driver.close()._replace(dropped=[]), self._sampling)

    def _fold(self, ticket: Ticket) -> str | None:
        with self._turn(ticket) as driver:
            if reason := self._admission.is_repeated(ticket):
                return reason
            if ticket.arrival.weight:
                sound = driver.add(self._feeder.kept(driver.fold, ticket.arrival))
                if not leaves.to_numpy(sound)[0]:
                    return self._admission.drop(ticket.client, NOT_FINITE)
            with self._changed:
                self._admission.accept(ticket)
                self.accepted += ticket.arrival.weight > 0
        return None

    @contextlib.contextmanager
    def _turn(self, ticket: Ticket) -> Iterator[Driver]:
        """A driver for this thread alone, once no other has an update of the same client."""
        with self._changed:
            self._changed.wait_for(lambda: self._free and ticket.client not in self._folding)
            if self._first is None:
                self._first = self._feeder.opened(ticket.arrival)
                self._idle.append(self._first)
            driver = self._idle.pop() if self._idle else self._first.sibling()
            self._free -= 1
            self._folding.add(ticket.client)
            has_company = self._calls > 1
        try:
            with threads.alone() if has_company else contextlib.nullcontext():
                yield driver
        finally:
            with self._changed:
                self._idle.append(driver)
                self._free += 1
                self._folding.remove(ticket.client)
                self._changed.notify_all()
