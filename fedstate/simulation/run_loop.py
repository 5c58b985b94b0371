"""Many rounds, with evaluation, checkpoints and logs."""

from __future__ import annotations

import collections
import contextlib
import functools
import pathlib
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple

import attrs
import numpy as np

from fedstate.folds.aggregator import PrivateRule
from fedstate.privacy import accounting
from fedstate.runs import rows, watchers
from fedstate.runs.helper import Helper
from fedstate.runs.journal import Journal
from fedstate.runs.monitoring import Monitor
from fedstate.runs.rows import Entry, Row
from fedstate.server.report import Measurement, Report
from fedstate.settings import real
from fedstate.simulation.rounds import Advanced
from fedstate.simulation.training.chunks import CohortChunks
from fedstate.simulation.training.memories import read_ahead
from fedstate.simulation.training.queue import Queue
from fedstate.state.containers import ServerState


class RunLoop(NamedTuple):
    """The settings of `Simulation.run`.

    A round is finished, and reaches the journal, only together with its evaluation. With
    `overlaps`, the helper's thread scores, saves and logs it while the next one trains.
    """

    prepare: Callable[[int, Executor], CohortChunks]
    advance: Callable[[ServerState, CohortChunks, Queue], Advanced]
    agree: Callable[[Sequence[np.ndarray]], list[np.ndarray]]
    evaluate: Callable[[ServerState], dict[str, Measurement]] | None
    on_round: Callable[[ServerState, Report], object] | None
    rounds: int
    eval_every: int
    checkpoint_every: int
    log_dir: pathlib.Path | None
    progress: bool | None
    delta: float | None
    overlaps: bool
    is_private: bool
    evaluation_is_public: bool
    # False if the next cohort may depend on what `on_round` does.
    looks_ahead: bool
    has_patience: bool

    def finish(
        self, journal: Journal, resumed: tuple[ServerState, Row] | None, failed: Callable[[], None]
    ) -> None:
        """Runs and saves the rounds. After an exception it calls `failed`, and saves the last."""
        helper = Helper()
        try:
            self._continue_from(journal, resumed, helper)
            journal.save()
        except BaseException:
            helper.stop()
            if self.is_private:
                journal.save()
            failed()
            journal.save()
            raise

    def _continue_from(
        self, journal: Journal, resumed: tuple[ServerState, Row] | None, helper: Helper
    ) -> None:
        """`resumed` is what the journal found. After an exception, stop the helper again."""
        state = journal.state
        first = int(state.round_num)
        if self._of_first_process(first) != first:
            raise ValueError(
                "the processes are at different rounds: they must share checkpoint_dir"
            )
        if first > self.rounds:
            raise ValueError(f"rounds is {self.rounds}, but the run has already reached {first}")
        # The last saved round may have ended before its log did, so it is logged again.
        again = self._completed(journal, *resumed) if resumed else None
        report: Report | None = None
        with contextlib.ExitStack() as stack:
            show = stack.enter_context(watchers.progress_bar(first, self.rounds, self.progress))
            first_logged = again["round"] if again else first + 1
            log = stack.enter_context(watchers.tensorboard(self.log_dir, first_logged))
            reader = ThreadPoolExecutor(1)
            stack.callback(reader.shutdown, cancel_futures=True)
            stack.callback(helper.stop)
            if again:
                log(again)
            if self.overlaps:
                helper.start()

            def close(
                state: ServerState, reported: Callable[[], Report], found: dict[str, Measurement]
            ) -> None:
                nonlocal report
                report = attrs.evolve(reported(), evaluation=found)
                journal.record(state, entry := self._entry(state, report))
                # Nobody sees a private round until a restart can no longer forget its cost.
                if self.is_private or report.round_num % self.checkpoint_every == 0:
                    journal.save()
                if self.is_private and not self.overlaps:
                    self._of_first_process(0)
                log(entry.public)
                show(entry.public)

            coming = (self.prepare(number, reader) for number in range(first, self.rounds))
            following, queue = next(coming, None), Queue()
            ahead: collections.deque[object] = collections.deque(maxlen=2)
            while (cohort := following or next(coming, None)) and not self._is_exhausted(journal):
                # The next cohort is read while this one trains.
                following = next(coming, None) if self.looks_ahead else None
                if following and state.client_states:
                    # The clients' states stay in memory while `ahead` has them.
                    ahead.append(reader.submit(read_ahead, state.client_states, following.ids))
                # `on_round` may stop the run, or change what the next round reads.
                queue.following = None if self.on_round else following
                state, reported = self.advance(state, cohort, queue)
                is_due = self._is_evaluated(int(state.round_num))
                evaluation = self.evaluate(state) if self.evaluate and is_due else {}
                helper.submit(functools.partial(close, state, reported, evaluation))
                if self.on_round and report and self._stops(self.on_round(state, report)):
                    if self.evaluate and not evaluation:
                        report = attrs.evolve(report, evaluation=self.evaluate(state))
                        journal.record(state, entry := self._entry(state, report))
                        columns = rows.evaluation_columns(report.evaluation).keys() | {"round"}
                        log({k: v for k, v in entry.public.items() if k in columns})
                    break
            helper.wait()
        journal.refuse_untrained(report)

    def _is_exhausted(self, journal: Journal) -> bool:
        return self.has_patience and bool(self._of_first_process(journal.is_exhausted))

    def _is_evaluated(self, round_num: int) -> bool:
        return round_num % self.eval_every == 0 or round_num == self.rounds

    def _completed(self, journal: Journal, saved: ServerState, row: Row) -> Row:
        """The public row of the resumed round, with its evaluation if that is due and missing."""
        if not self.evaluate or "val_loss" in row or not self._is_evaluated(row["round"]):
            return row
        columns = rows.evaluation_columns(self.evaluate(saved))
        entry = Entry(row, row).adding(columns, self.evaluation_is_public)
        journal.record(journal.state, entry)
        return entry.public

    def _stops(self, answer: object) -> bool:
        if isinstance(answer, ServerState):
            raise TypeError(
                "on_round returned a state, but it can only stop the run, by returning True. "
                "Stop it, change the state, and call run again."
            )
        return bool(self._of_first_process(bool(answer)))

    def _of_first_process(self, number: int) -> int:
        """The other processes wait for it here."""
        return int(self.agree([np.array(number, np.int64)])[0])

    def _entry(self, state: ServerState, report: Report) -> Entry:
        epsilon = None if self.delta is None else accounting.spent(state, self.delta)
        return rows.entry_of(report, self.is_private, self.evaluation_is_public, epsilon)


def budget_of(
    rule: PrivateRule | None, epsilon: float | None, delta: float | None
) -> tuple[float, float] | None:
    if delta is None and epsilon is None:
        return None
    if rule is None or delta is None:
        raise ValueError("max_epsilon needs delta, and both need a server with private_mean")
    delta = real("delta", delta, 0, 1, "()")
    return None if epsilon is None else (real("max_epsilon", epsilon), delta)


def refuse_unfit_monitor(
    monitor: Monitor, evaluates: bool, is_private: bool, is_public: bool
) -> None:
    is_of_evaluation = monitor.name.startswith("val_")
    if is_of_evaluation and not evaluates:
        raise ValueError(f"monitor={monitor.name!r} needs eval_data")
    if is_private and not (is_of_evaluation and is_public):
        raise ValueError(
            "under private_mean, the choice of a round would reveal exact scores: monitor a "
            "val_ column of data that holds nothing of the clients, with eval_is_public=True"
        )
