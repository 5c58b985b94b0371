"""The record of privacy spent, and what dp-accounting makes of it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fedstate.aggregators.privacy import PrivateMean
from fedstate.settings import import_extra, real, whole

# A ledger is a float64 matrix with these columns, and a row for each setting that was used.
MULTIPLIER, SAMPLING_RATE, SEEDED, ROUNDS = range(4)


def empty_ledger() -> np.ndarray:
    return np.zeros((0, 4))


def charged(ledger: np.ndarray, rule: PrivateMean, sampling_rate: float) -> np.ndarray:
    """The ledger with one more round."""
    setting = [rule.noise_multiplier, sampling_rate, rule.seed is not None]
    same = (ledger[:, :ROUNDS] == setting).all(axis=1)
    rounds = ledger[same, ROUNDS].sum() + 1
    return np.concatenate([ledger[~same], [[*setting, rounds]]], dtype=np.float64)


def epsilon(ledger: np.ndarray, delta: float) -> float:
    """The epsilon of all recorded rounds, by Renyi accounting."""
    delta = real("delta", delta, 0, 1, "()")
    accountant = import_extra("dp_accounting", "privacy").rdp.RdpAccountant()
    for multiplier, sampling_rate, _, rounds in ledger[ledger[:, ROUNDS] > 0].tolist():
        accountant.compose(_event(multiplier, sampling_rate, int(rounds)))
    return float(accountant.get_epsilon(delta))


def noise_multiplier_for(
    epsilon: float, delta: float, *, rounds: int, sampling_rate: float = 1.0
) -> float:
    """The least noise multiplier with which `rounds` rounds stay within (epsilon, delta).

    Args:
        epsilon: The target.
        delta: The target's delta.
        rounds: How many rounds will run.
        sampling_rate: For a `Simulation`, `clients_per_round` over the number of clients. Rounds
            whose clients are chosen in any other way get no amplification: leave it at 1.
    """
    epsilon, delta = real("epsilon", epsilon, 0, math.inf, "()"), real("delta", delta, 0, 1, "()")
    rounds, rate = whole("rounds", rounds, 1), real("sampling_rate", sampling_rate, 0, 1, "(]")
    dp = import_extra("dp_accounting", "privacy")
    return float(
        dp.calibrate_dp_mechanism(
            dp.rdp.RdpAccountant,
            lambda multiplier: _event(multiplier, rate, rounds),
            epsilon,
            delta,
            tol=1e-4,
        )
    )


def _event(multiplier: float, sampling_rate: float, rounds: int) -> Any:
    dp = import_extra("dp_accounting", "privacy")
    event = dp.GaussianDpEvent(multiplier)
    if sampling_rate < 1:
        event = dp.PoissonSampledDpEvent(sampling_rate, event)
    return dp.SelfComposedDpEvent(event, rounds)
