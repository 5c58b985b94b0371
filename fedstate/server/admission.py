"""Decides which of a round's updates reach the driver, and remembers why others did not."""

from __future__ import annotations

import itertools
import reprlib
from typing import NamedTuple

import attrs

from fedstate.privacy.accounting import Sampling
from fedstate.server.deltas import DeltaReader
from fedstate.server.driver import Verdict
from fedstate.server.feeding import Arrival, valid_weight
from fedstate.server.report import ClientId, Report
from fedstate.server.transition import Transition
from fedstate.server.updates import ClientUpdate, plain_id
from fedstate.settings import whole
from fedstate.state.containers import ServerState


class Policy(NamedTuple):
    """Whether a malformed update raises, and what becomes of late ones: see `Server`."""

    raises: bool
    max_staleness: int
    staleness_exponent: float


class Ticket(NamedTuple):
    """An update that fits. Only a client with an id of its own `is_named`, and can be repeated."""

    client: ClientId
    is_named: bool
    staleness: int
    arrival: Arrival


class _LateError(ValueError):
    """An update began from another round. That is no fault of the program, so it never raises."""


class Admission:
    """`examine` may be called from any thread; `is_repeated` and `accept` one client at a time.

    Attributes:
        ids: Those of the accepted updates, by position.
    """

    def __init__(self, transition: Transition, policy: Policy) -> None:
        self._transition, self._policy = transition, policy
        self._deltas = DeltaReader(transition.template, transition.layout)
        self._positions = itertools.count()
        self.ids: dict[int, ClientId] = {}
        self._accepted: set[ClientId] = set()
        self._dropped: dict[ClientId, str] = {}
        self._staleness: dict[ClientId, int] = {}
        self._rows: dict[ClientId, float] = {}

    def admit(self, update: ClientUpdate) -> Arrival | None:
        """All steps in one, for a single thread. None if the update counts for nothing."""
        if isinstance(ticket := self.examine(update), str) or self.is_repeated(ticket):
            return None
        self.accept(ticket)
        return ticket.arrival if ticket.arrival.weight else None

    def examine(self, update: ClientUpdate) -> Ticket | str:
        """A ticket, or the reason why the update is dropped."""
        position = next(self._positions)
        client: ClientId = position
        if not isinstance(update, ClientUpdate):
            raise TypeError(f"update {position} is no ClientUpdate but {type(update).__name__}")
        try:
            if is_named := update.client_id is not None:
                if _is_unfit(update.client_id):
                    client = reprlib.repr(update.client_id)
                    raise TypeError(f"a client id must be hashable and not NaN, found {client}")
                client = plain_id(update.client_id)
            weight = valid_weight(client, update.num_examples)
            staleness = 0 if update.base_round is None else self._staleness_of(update, client)
            subject = f"the update of client {client!r} does not fit the model"
            if update.is_delta:
                scale = (1 + staleness) ** -self._policy.staleness_exponent
                arrival = Arrival(self._deltas.read(update.model, subject), weight, position, scale)
            else:
                template = self._transition.template
                arrays = template.match_plain(update.model) or template.match(update.model, subject)
                arrival = Arrival(arrays, weight, position)
        # A client's objects may raise anything when they are read.
        except Exception as error:
            if self._policy.raises and type(error) is not _LateError:
                raise
            return self.drop(client, str(error) or repr(error))
        return Ticket(client, is_named, staleness, arrival)

    def is_repeated(self, ticket: Ticket) -> str | None:
        """Drops an update whose client has one that was accepted, and gives the reason."""
        if not (ticket.is_named and ticket.client in self._accepted):
            return None
        reason = f"client id {ticket.client!r} is repeated"
        if self._policy.raises:
            raise ValueError(reason)
        return self.drop(ticket.client, reason)

    def accept(self, ticket: Ticket) -> None:
        self.ids[ticket.arrival.position] = ticket.client
        self._staleness[ticket.client] = ticket.staleness
        self._rows[ticket.client] = ticket.arrival.weight
        if ticket.is_named:
            self._accepted.add(ticket.client)

    def drop(self, client: ClientId, reason: str) -> str:
        self._dropped.setdefault(client, reason)
        return reason

    def conclude(self, verdict: Verdict, sampling: Sampling) -> tuple[ServerState, Report]:
        dropped = {
            client: reason + "; another of its updates counts" * (client in self._accepted)
            for client, reason in self._dropped.items()
        }
        state, report = self._transition.conclude(verdict, self.ids, dropped, sampling)
        return state, attrs.evolve(report, staleness=self._staleness, rows=self._rows)

    def _staleness_of(self, update: ClientUpdate, client: ClientId) -> int:
        base = whole(f"base_round of client {client!r}", plain_id(update.base_round))
        now, most = self._transition.number, self._policy.max_staleness
        if base > now:
            raise _LateError(f"it began from a later round than the server's, which is {now}")
        self._staleness.setdefault(client, now - base)
        if base < now and not update.is_delta:
            raise _LateError(
                f"its whole weights began from round {base}, and would undo the rounds up to "
                f"{now}; send a delta"
            )
        if now - base > most:
            raise _LateError(f"its staleness is {now - base}, and max_staleness is {most}")
        return now - base


def _is_unfit(client_id: object) -> bool:
    """An id that does not equal itself could be repeated unnoticed."""
    try:
        hash(client := plain_id(client_id))
        return bool(client != client)
    except (TypeError, ValueError):
        return True
