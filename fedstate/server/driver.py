"""The one driver of a round, whoever feeds it: open, add, merge, close."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fedstate.backends import NUMPY, Array, Nest
from fedstate.folds.aggregator import with_inner
from fedstate.folds.cohort import Selection
from fedstate.server.channels import Clients, ServerInputs, Unstacked
from fedstate.server.fold import Findings, Fold, Outcome, Partial
from fedstate.state import leaves, nests

NOT_FINITE = "its update is NaN or infinite"


class Folded(NamedTuple):
    """Clients that were folded elsewhere, such as on the device that trained them.

    Attributes:
        result: Their partial result, or the round's outcome if they were all of its clients.
        weights: As in `Contributions`.
        positions: As in `Contributions`.
        findings: Which of them counted, and whom the rule named.
    """

    result: Partial | Outcome
    weights: Array
    positions: Array
    findings: Findings


class Verdict(NamedTuple):
    """A closed round: its outcome, or why it is skipped; and the dropped clients' positions."""

    outcome: Outcome | None
    skipped: str | None
    dropped: list[int]


class Driver:
    """An open round. It changes nothing but itself, so one that is never closed has no effect."""

    _result: Nest

    def __init__(self, fold: Fold, inputs: ServerInputs) -> None:
        self.fold, self._inputs = fold, inputs
        self._waiting: list[Clients] = []
        self._forget()

    def add(self, clients: Clients) -> Array | None:
        """Folds the clients before it returns, unless a transform needs them all at once.

        Returns which of them were sound, if it has folded them.
        """
        if self.fold.needs_cohort:
            self._waiting.append(clients)
            return None
        return self._fold_in(clients, screen=True)

    def hold(self, clients: Clients) -> None:
        """For clients that stay as they are until `close`. They are screened only if need be."""
        self._waiting.append(clients)

    def merge(self, folded: Folded) -> None:
        self._note(folded, folded.findings)
        self._join(folded.result)

    def sibling(self) -> Driver:
        """An empty driver of the same round, for another thread."""
        return Driver(self.fold, self._inputs)

    def absorb(self, sibling: Driver) -> None:
        """Takes over what was added to it."""
        self._screened += sibling._screened
        self._named += sibling._named
        self._abridged += sibling._abridged
        if sibling._result is not None:
            with self.fold.ops.computing_on(self.fold.specs):
                self._join(sibling._result)

    def expected(self) -> Outcome:
        """The outcome of what was merged, unread: the device may still be at work on it.

        It counts only if `close` then says so. The clients must be enough for the rule.
        """
        if not isinstance(self._result, Outcome):
            with self.fold.ops.computing_on(self.fold.specs):
                partial = self._result or self.fold.start(self._inputs)
                self._result = self.fold.compiled["finish"](self._inputs, partial)
        outcome: Outcome = self._result
        return outcome

    def close(self) -> Verdict:
        fold, waiting = self.fold, self._waiting
        if fold.needs_cohort and waiting:
            waiting = [_in_order(waiting)]
        if waiting and self._result is None and fold.reveals_non_finite:
            verdict = self._closed_with(waiting, screen=False)
            if not verdict.skipped:
                return verdict
            self._forget()
        return self._closed_with(waiting, screen=True)

    def _closed_with(self, waiting: list[Clients], screen: bool) -> Verdict:
        fold, inputs = self.fold, self._inputs
        if fold.ops is not NUMPY and self._result is None and len(waiting) == 1:
            with fold.ops.computing_on(fold.specs):
                self._result, findings = fold.compiled["whole"](inputs, waiting[0], screen)
            self._note(waiting[0], findings)
        else:
            for clients in waiting:
                self._fold_in(clients, screen)
        self._add_left_out()
        dropped = [position for screened in self._screened for position in self._unsound(*screened)]
        if (counted := 0 if self._result is None else int(self._result.clients)) < fold.min_clients:
            why = (
                f"too few clients: {counted} had examples and a sound update, "
                f"and the rule needs {fold.min_clients}"
            )
            return Verdict(None, why, dropped)
        if not (outcome := self.expected()).counts:
            return Verdict(None, "the result would not be finite", dropped)
        if self._named:
            named = nests.concatenated(nests.map_leaves(leaves.to_numpy, self._named))
            outcome = outcome._replace(measurements=with_inner(named, outcome.measurements))
        return Verdict(outcome, None, dropped)

    def _forget(self) -> None:
        self._result = None
        # These are read last, since a device may be busy.
        self._screened: list[tuple[Array, Array, Array]] = []
        self._named: list[dict[str, Selection]] = []
        # Those of `_screened` that left channels out, with the names of the ones that they sent.
        self._abridged: list[tuple[set[str], tuple[Array, Array, Array]]] = []

    def _join(self, result: Nest) -> None:
        self._result = result if self._result is None else self.fold.merge(self._result, result)

    def _fold_in(self, clients: Clients, screen: bool) -> Array:
        findings = self._added(clients, screen)
        self._note(clients, findings)
        if len(clients.channels) < len(self.fold.channels):
            self._abridged.append((set(clients.channels), self._screened[-1]))
        return findings.sound

    def _added(self, clients: Clients, screen: bool) -> Findings:
        fold = self.fold
        with fold.ops.computing_on(fold.specs):
            # NumPy adds in place. A compiled `add` always starts afresh, so it has one signature.
            start = self._result if fold.ops.is_eager else None
            partial, findings = fold.compiled["add"](self._inputs, start, clients, screen)
            is_all = start is self._result
            self._result = partial if is_all else fold.merge(self._result, partial)
        found: Findings = findings
        return found

    def _add_left_out(self) -> None:
        """A channel that some clients sent gets zeros from the others. Otherwise one client alone
        could move weights that all the rest hold frozen.
        """
        for sent, screened in self._abridged:
            pairs = zip(self.fold.channels, self._result.channels, strict=True)
            zeros = {
                c.name: [[np.zeros(x.shape, x.dtype) for x in self.fold.ops.working_specs(c.specs)]]
                for c, own in pairs
                if c.aggregator and own is not None and c.name not in sent
            }
            weights, positions, sound = map(leaves.to_numpy, screened)
            counted = self._result.clients
            for row in np.flatnonzero(sound)[:, None] if zeros else ():
                self._added(Unstacked(zeros, weights[row], positions[row], np.ones(1)), False)
            self._result = self._result._replace(clients=counted)

    def _note(self, clients: Clients | Folded, findings: Findings) -> None:
        self._screened.append((clients.weights, clients.positions, findings.sound))
        self._named += [findings.named] if findings.named else []

    def _unsound(self, *arrays: Array) -> list[int]:
        weights, positions, sound = map(leaves.to_numpy, arrays)
        return list(positions[(weights > 0) & ~sound].tolist())


def _in_order(parts: list[Clients]) -> Clients:
    """The real clients of all parts, which are stacked NumPy arrays, by position."""
    real = np.flatnonzero(np.concatenate([part.weights for part in parts]))
    order = real[np.argsort(np.concatenate([part.positions for part in parts])[real])]
    return nests.map_leaves(lambda *arrays: np.concatenate(arrays)[order], *parts)
