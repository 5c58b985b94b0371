"""Many rounds, with evaluation, checkpoints and logs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import attrs
import numpy as np

from fedstate.aggregators import accounting
from fedstate.aggregators.privacy import PrivateMean
from fedstate.server.report import Report
from fedstate.settings import real
from fedstate.simulation import watchers
from fedstate.simulation.jobs import Jobs
from fedstate.simulation.journal import Journal
from fedstate.state.containers import ServerState

# A new state, and a function that works out its report.
Advanced = tuple[ServerState, Callable[[], Report]]


class Run(NamedTuple):
    """The settings of `Simulation.run`.

    With `overlaps`, another thread scores, saves and logs a round while the next one trains.
    """

    prepare: Callable[[int, None, Executor], Jobs]
    advance: Callable[[ServerState, Jobs], Advanced]
    agree: Callable[[Sequence[np.ndarray]], list[np.ndarray]]
    evaluate: Callable[[ServerState], dict[str, Any]] | None
    on_round: Callable[[ServerState, Report], Any] | None
    rounds: int
    eval_every: int
    checkpoint_every: int
    log_dir: Any
    progress: bool | None
    delta: float | None
    overlaps: bool
    is_private: bool
    evaluation_is_private: bool

    def continue_from(self, journal: Journal) -> None:
        state = journal.state
        first = int(state.round_num)
        if self._of_first_process(first) != first:
            raise ValueError(
                "the processes are at different rounds: they must share checkpoint_dir"
            )
        if first > self.rounds:
            raise ValueError(f"rounds is {self.rounds}, but the run has already reached {first}")
        with (
            watchers.progress_bar(first, self.rounds, self.progress) as show,
            watchers.tensorboard(self.log_dir, first) as log,
            ThreadPoolExecutor(1) as reader,
            _in_turn(self.overlaps) as submit,
        ):

            def close(state: ServerState, reported: Callable[[], Report], found: Any) -> None:
                report = attrs.evolve(reported(), evaluation=found)
                row, public = self._record(journal, state, report)
                # Nobody sees a private round until a restart can no longer forget its cost.
                if self.is_private or report.round_num % self.checkpoint_every == 0:
                    journal.save()
                if self.is_private and not self.overlaps:
                    self._of_first_process(0)
                log(public)
                show(row)
                reports[:] = [report]

            reports: list[Report] = []
            coming = (self.prepare(number, None, reader) for number in range(first, self.rounds))
            following = next(coming, None)
            for round_num in range(first + 1, self.rounds + 1):
                # The next cohort is read while this one trains.
                jobs, following = following, next(coming, None)
                assert jobs is not None
                (state, reported), evaluation = self.advance(state, jobs), {}
                try:
                    if self.evaluate and (round_num % self.eval_every == 0 or not following):
                        evaluation = self.evaluate(state)
                finally:
                    submit(close, state, reported, evaluation)
                if self.on_round and self._stops(self.on_round(state, reports[0])):
                    if self.evaluate and not evaluation:
                        report = attrs.evolve(reports[0], evaluation=self.evaluate(state))
                        log(self._record(journal, state, report)[1])
                    break

    def _stops(self, answer: Any) -> bool:
        if isinstance(answer, ServerState):
            raise TypeError(
                "on_round returned a state, but it can only stop the run, by returning True. "
                "Stop it, change the state, and call run again."
            )
        return bool(self._of_first_process(bool(answer)))

    def _of_first_process(self, number: int) -> int:
        """The other processes wait for it here."""
        return int(self.agree([np.array(number, np.int64)])[0])

    def _record(
        self, journal: Journal, state: ServerState, report: Report
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the round's row of the history, and the part of it that may be written."""
        evaluation = {f"val_{name}": value for name, value in report.evaluation.items()}
        row = {"round": report.round_num, **report.metrics, **evaluation, **report.measurements}
        if self.delta is not None:
            row["epsilon"] = accounting.spent(state, self.delta)
        row |= {"dropped": len(report.dropped), "skipped": report.skipped}
        secret = [*report.metrics, "dropped", *(evaluation if self.evaluation_is_private else ())]
        public = {k: v for k, v in row.items() if not (self.is_private and k in secret)}
        journal.record(state, row, public)
        return row, public


def budget_of(rule: PrivateMean | None, epsilon: Any, delta: Any) -> tuple[float, float] | None:
    if delta is None and epsilon is None:
        return None
    if rule is None or delta is None:
        raise ValueError("max_epsilon needs delta, and both need a server with private_mean")
    delta = real("delta", delta, 0, 1, "()")
    return None if epsilon is None else (real("max_epsilon", epsilon), delta)


@contextlib.contextmanager
def _in_turn(in_background: bool) -> Iterator[Callable[..., None]]:
    """Gives `submit(function, *arguments)`, which first waits for the last call and its errors."""
    if not in_background:
        yield lambda function, *arguments: function(*arguments)
        return
    last: list[Future[None]] = []

    def submit(*call: Any) -> None:
        for future in last:
            future.result()
        last[:] = [pool.submit(*call)]

    with ThreadPoolExecutor(1) as pool:
        yield submit
    for future in last:
        future.result()
