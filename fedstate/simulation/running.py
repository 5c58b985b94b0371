"""Many rounds, with evaluation, checkpoints and logs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, NamedTuple

import attrs
import numpy as np

from fedstate.server.report import Report
from fedstate.simulation import watchers
from fedstate.simulation.jobs import Jobs
from fedstate.simulation.journal import Journal
from fedstate.state.containers import ServerState


class Run(NamedTuple):
    """The settings of `Simulation.run`."""

    prepare: Callable[[int, None, Executor], Jobs]
    advance: Callable[[ServerState, Jobs], tuple[ServerState, Report]]
    agree: Callable[[Sequence[np.ndarray]], list[np.ndarray]]
    evaluate: Callable[[ServerState], dict[str, Any]] | None
    on_round: Callable[[ServerState, Report], Any] | None
    rounds: int
    eval_every: int
    checkpoint_every: int
    log_dir: Any
    progress: bool | None
    is_private: bool
    evaluation_is_private: bool

    def continue_from(self, journal: Journal) -> None:
        first = int(journal.state.round_num)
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
        ):
            coming = (self.prepare(number, None, reader) for number in range(first, self.rounds))
            following = next(coming, None)
            for round_num in range(first + 1, self.rounds + 1):
                # The next cohort is read while this one trains.
                jobs, following = following, next(coming, None)
                assert jobs is not None
                state, report = self.advance(journal.state, jobs)
                row, public = self._rows(report)
                journal.record(state, row, public)
                if self.evaluate and (round_num % self.eval_every == 0 or round_num == self.rounds):
                    report = attrs.evolve(report, evaluation=self.evaluate(state))
                    row, public = self._rows(report)
                    journal.record(state, row, public)
                # Nobody sees a private round until a restart can no longer forget its cost.
                if self.is_private or round_num % self.checkpoint_every == 0:
                    journal.save()
                if self.is_private:
                    self._of_first_process(0)
                log(public)
                show(row)
                if self._of_first_process(bool(self.on_round and self.on_round(state, report))):
                    break

    def _of_first_process(self, number: int) -> int:
        """The other processes wait for it here."""
        return int(self.agree([np.array(number, np.int64)])[0])

    def _rows(self, report: Report) -> tuple[dict[str, Any], dict[str, Any]]:
        """The round's row of the history, and the part of it that may be written."""
        evaluation = {f"val_{name}": value for name, value in report.evaluation.items()}
        row = {"round": report.round_num, **report.metrics, **evaluation, **report.measurements}
        row |= {"dropped": len(report.dropped), "skipped": report.skipped}
        secret = [*report.metrics, "dropped", *(evaluation if self.evaluation_is_private else ())]
        return row, {k: v for k, v in row.items() if not (self.is_private and k in secret)}
