"""The record of privacy spent, which a state carries."""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping
from typing import NamedTuple

import attrs
import numpy as np

from fedstate.backends import NUMPY, Array, Backend, Nest
from fedstate.folds.aggregator import PrivateRule
from fedstate.privacy.epsilon import Rounds, epsilon_of
from fedstate.state.containers import ServerState

# A ledger is a float64 matrix with a row for each setting that was used. Its columns are the
# multiplier, the sampling rate, whether the noise had a seed, and the number of rounds.
SEEDED, ROUNDS = 2, 3


class Sampling(NamedTuple):
    """How a cohort was drawn.

    Attributes:
        rate: Below 1 only for a secret Poisson sample.
        fixed_size: Whether one client's presence keeps another out. The sum then moves by up to
            twice the clip, so the round counts as one with half the noise.
    """

    rate: float = 1.0
    fixed_size: bool = False

    def setting(self, rule: PrivateRule) -> list[float]:
        """The first three columns of the ledger for such a round."""
        multiplier = rule.noise_multiplier / (2 if self.fixed_size else 1)
        return [multiplier, self.rate, float(rule.seed is not None)]


def empty_ledger() -> np.ndarray:
    return np.zeros((0, 4))


def has_ledger(state: ServerState) -> bool:
    """A private server's aggregator state is {"rule": the rule's own, "privacy": a ledger}."""
    found = state.delta_aggregate_state
    return isinstance(found, Mapping) and set(found) == {"rule", "privacy"}


def ledger_of(state: ServerState) -> np.ndarray:
    if not has_ledger(state):
        return empty_ledger()
    return np.asarray(state.delta_aggregate_state["privacy"], np.float64)


def rule_state_of(state: ServerState) -> Nest:
    return state.delta_aggregate_state["rule"] if has_ledger(state) else state.delta_aggregate_state


def with_ledger(state: ServerState, ledger: np.ndarray) -> ServerState:
    # Every dict in a state has its keys in order, since TFF matches them by position.
    both = {"privacy": ledger, "rule": rule_state_of(state)}
    return attrs.evolve(state, delta_aggregate_state=both)


def rounds(ledger: np.ndarray) -> int:
    return int(ledger[:, ROUNDS].sum())


def charged(
    ledger: Array, rule: PrivateRule, sampling: Sampling, ops: Backend = NUMPY, count: int = 1
) -> Array:
    """The ledger with `count` more rounds."""
    setting = np.array(sampling.setting(rule), np.float64)
    same = ops.all(ops.equal(ledger[:, :ROUNDS], setting), 1)
    row = ops.concatenate([setting, [ops.sum(ledger[same][:, ROUNDS]) + count]], 0)
    return ops.concatenate([ledger[~same], [row]], 0)


def epsilon(ledger: np.ndarray, delta: float) -> float:
    """That of all recorded rounds."""
    return epsilon_of([Rounds(x[0], x[1], int(x[ROUNDS])) for x in ledger.tolist()], delta)


def unrecorded(state: ServerState) -> int:
    """How many of the state's rounds were not private."""
    return max(int(state.round_num) - rounds(ledger_of(state)), 0)


def spent(state: ServerState, delta: float) -> float:
    recorded = epsilon(ledger_of(state), delta)
    return math.inf if unrecorded(state) else recorded


def affordable_rounds(
    state: ServerState, rule: PrivateRule, how: Sampling, budget: tuple[float, float], most: int
) -> int:
    """How many more rounds, up to `most`, stay within a budget of (epsilon, delta)."""

    def cost(more: int) -> float:
        return epsilon(charged(ledger_of(state), rule, how, count=more), budget[1])

    if missing := unrecorded(state):
        raise ValueError(
            f"no max_epsilon can hold: {missing} of the state's rounds were not private. If they "
            "used only public data, start from sim.initialize(state.model)."
        )
    # From below, since a distribution of very many rounds is slow to make.
    most, reach = min(most, 2**53), 1
    while reach < most and cost(reach) <= budget[0]:
        reach *= 2
    return bisect.bisect(range(1, min(most, reach) + 1), budget[0], key=cost)
