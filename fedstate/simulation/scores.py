"""From the clients' totals to losses and metrics."""

from __future__ import annotations

from typing import Any

import numpy as np

from fedstate.backends import Array
from fedstate.simulation.runtime import Runtime
from fedstate.simulation.schedule import bucket
from fedstate.simulation.training import Totals
from fedstate.state import nests

Scores = dict[str, Any]


class Scorer:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, learner = runtime, runtime.learner
        ops = learner.ops

        def results(states: list[Array]) -> dict[str, Array]:
            if learner.is_pure:
                found: dict[str, Array] = ops.vectorize(learner.results, states)
            else:
                found = ops.map(learner.results, states, learner.results(learner.no_totals()))
            return found

        # On an accelerator, these few numbers would wait for the round that is training.
        self._device = next(iter(ops.devices("cpu")), runtime.device)
        self._results = ops.compile(results, xla=runtime.plan.compile == "xla")

    def __call__(self, totals: Totals) -> tuple[Scores, list[Scores]]:
        """The scores of all clients together and of each, from their stacked NumPy totals."""
        clients = len(totals.rows)
        if not clients:
            return {}, []

        def with_sum(array: np.ndarray) -> np.ndarray:
            return np.concatenate([array, array.sum(0, np.float64)[None]])

        columns = {"loss": with_sum(totals.loss) / with_sum(totals.rows)}
        if totals.metrics:
            rows = np.minimum(np.arange(max(bucket(clients + 1), 16)), clients)
            states = [with_sum(state).astype(state.dtype)[rows] for state in totals.metrics]
            with self._runtime.learner.ops.on(self._device):
                columns |= self._runtime.to_numpy(self._results(states))
        values = (column[: clients + 1].tolist() for column in columns.values())
        *each, pooled = (dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True))
        return pooled, each


def joined(parts: list[Totals]) -> Totals:
    totals: Totals = nests.map_leaves(lambda *arrays: np.concatenate(arrays), *parts)
    return totals
