"""The one driver of a round, whoever feeds it: open, add, merge, close."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fedstate.backends import Array, Nest
from fedstate.folds.aggregator import with_inner
from fedstate.folds.cohort import Selection
from fedstate.server.channels import Contributions, ServerInputs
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

    def __init__(self, fold: Fold, inputs: ServerInputs) -> None:
        self._fold, self._inputs = fold, inputs
        self._result: Nest = None
        self._waiting: list[Contributions] = []
        # These are read last, since a device may be busy.
        self._screened: list[tuple[Array, Array, Array]] = []
        self._named: list[dict[str, Selection]] = []

    def add(self, clients: Contributions) -> None:
        """Folds the clients before it returns, unless a transform needs them all at once."""
        if self._fold.needs_cohort:
            self._waiting.append(clients)
        else:
            self._fold_in(clients, screen=True)

    def hold(self, clients: Contributions) -> None:
        """For clients that stay as they are until `close`. They are screened only if need be."""
        self._waiting.append(clients)

    def merge(self, folded: Folded) -> None:
        self._note(folded, folded.findings)
        is_first = self._result is None
        self._result = folded.result if is_first else self._fold.merge(self._result, folded.result)  # type: ignore[arg-type]

    def expected(self) -> Outcome:
        """The outcome of what was merged, unread: the device may still be at work on it.

        It counts only if `close` then says so. The clients must be enough for the rule.
        """
        if not isinstance(self._result, Outcome):
            with self._fold.ops.computing_on(self._fold.specs):
                partial = self._result or self._fold.start(self._inputs)
                self._result = self._fold.compiled["finish"](self._inputs, partial)
        outcome: Outcome = self._result
        return outcome

    def close(self) -> Verdict:
        fold, waiting = self._fold, self._waiting
        if fold.needs_cohort and waiting:
            waiting = [_in_order(waiting)]
        if waiting and self._result is None and fold.reveals_non_finite:
            verdict = self._closed_with(waiting, screen=False)
            if not verdict.skipped:
                return verdict
            self._result, self._screened, self._named = None, [], []
        return self._closed_with(waiting, screen=True)

    def _closed_with(self, waiting: list[Contributions], screen: bool) -> Verdict:
        fold, inputs = self._fold, self._inputs
        if not fold.ops.is_eager and self._result is None and len(waiting) == 1:
            with fold.ops.computing_on(fold.specs):
                self._result, findings = fold.compiled["whole"](inputs, waiting[0], screen)
            self._note(waiting[0], findings)
        else:
            for clients in waiting:
                self._fold_in(clients, screen)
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

    def _fold_in(self, clients: Contributions, screen: bool) -> None:
        fold = self._fold
        with fold.ops.computing_on(fold.specs):
            # NumPy adds in place. A compiled `add` always starts afresh, so it has one signature.
            start = self._result if fold.ops.is_eager else None
            partial, findings = fold.compiled["add"](self._inputs, start, clients, screen)
            is_all = start is self._result
            self._result = partial if is_all else fold.merge(self._result, partial)
        self._note(clients, findings)

    def _note(self, clients: Contributions | Folded, findings: Findings) -> None:
        self._screened.append((clients.weights, clients.positions, findings.sound))
        self._named += [findings.named] if findings.named else []

    def _unsound(self, *arrays: Array) -> list[int]:
        weights, positions, sound = map(leaves.to_numpy, arrays)
        return list(positions[(weights > 0) & ~sound].tolist())


def _in_order(parts: list[Contributions]) -> Contributions:
    """The real clients of all parts, which are stacked NumPy arrays, by position."""
    real = np.flatnonzero(np.concatenate([part.weights for part in parts]))
    order = real[np.argsort(np.concatenate([part.positions for part in parts])[real])]
    return nests.map_leaves(lambda *arrays: np.concatenate(arrays)[order], *parts)
