"""Epsilon of noised rounds: the lesser of dp-accounting's two upper bounds."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from logging import LogRecord
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from absl import logging

from fedstate.settings import flag, import_extra, real, whole

# A `PrivacyLossDistribution` of dp-accounting, which is optional.
Distribution: TypeAlias = Any

# Beyond these a distribution has millions of points, and the Renyi bound stands alone.
_MOST_EPSILON, _MOST_ROUNDS = 100, 1 << 22
# Points of the grid of losses: within a typical round's loss, and up to the largest.
_FINE, _MOST_POINTS = 16, 1 << 14
# What each composition gives up, as an infinite loss, to keep its distribution short.
_TAIL_MASS = 1e-14


class Rounds(NamedTuple):
    """`number` Gaussian releases, each on a Poisson sample at `rate`."""

    multiplier: float
    rate: float
    number: int


def epsilon_of(parts: Sequence[Rounds], delta: float) -> float:
    """It depends on nothing but its arguments, and one more round costs one convolution."""
    delta, parts = real("delta", delta, 0, 1, "()"), [part for part in parts if part.number]
    orders, total = _divergences(None, 1.0)
    for multiplier, rate, count in parts:
        total = total + count * _divergences(multiplier, rate)[1]
    renyi = float(_library().rdp.compute_epsilon(orders, total, delta)[0])
    if not 0 < renyi <= _MOST_EPSILON or sum(part.number for part in parts) > _MOST_ROUNDS:
        return renyi
    spacing = _spacing(parts)
    losses = _repeated(parts[-1], spacing)
    if parts[1:]:
        losses = losses.compose(_joined(tuple(parts[:-1]), spacing), _TAIL_MASS)
    return min(renyi, float(losses.get_epsilon_for_delta(delta)))


def noise_multiplier_for(
    epsilon: float,
    delta: float,
    *,
    rounds: int,
    sampling_rate: float = 1.0,
    fixed_size: bool = False,
) -> float:
    """The least noise multiplier with which `rounds` rounds stay within (epsilon, delta).

    Args:
        epsilon: The target.
        delta: The target's delta.
        rounds: How many rounds will run.
        sampling_rate: For a `Simulation`, `clients_per_round` over the number of clients. Rounds
            whose clients are chosen in any other way get no amplification: leave it at 1.
        fixed_size: Whether cohorts are samples of a fixed size, as with Flower's `fraction_train`.
    """
    epsilon, delta = real("epsilon", epsilon, 0, math.inf, "()"), real("delta", delta, 0, 1, "()")
    rounds, rate = whole("rounds", rounds, 1), real("sampling_rate", sampling_rate, 0, 1, "(]")
    if flag("fixed_size", fixed_size) and rate < 1:
        raise ValueError("a sample of fixed size gets no amplification: leave sampling_rate at 1")
    enough = []

    @functools.cache
    def excess(power: float) -> float:
        spent = epsilon_of([Rounds(2.0**power, rate, rounds)], delta)
        if spent <= epsilon:
            enough.append(2.0**power)
        return math.log(max(spent / epsilon, 1e-9))

    power, step = 0, 1 if excess(0) > 0 else -1
    while (excess(power + step) > 0) == (step > 0):
        if abs(power := power + step) > 40:
            raise ValueError(f"no noise multiplier gives an epsilon of {epsilon:g}")
    # It ends with a try on each side of the root. Only one that was enough is returned.
    import_extra("scipy.optimize", "privacy").brentq(excess, power, power + step, xtol=1e-4)
    return (2 if fixed_size else 1) * min(enough)


def _spacing(parts: Sequence[Rounds]) -> float:
    """Of the grid. A coarse one still gives an upper bound, but a looser one."""
    typical = min(rate / multiplier for multiplier, rate, _ in parts)
    largest = max(
        np.logaddexp(0, math.log(rate) + 10 / multiplier + 0.5 / multiplier**2)
        for multiplier, rate, _ in parts
    )
    # A power of two, so that a schedule of multipliers seldom changes it.
    return float(2.0 ** math.floor(math.log2(max(typical / _FINE, largest / _MOST_POINTS))))


@functools.lru_cache(maxsize=128)
def _repeated(rounds: Rounds, spacing: float) -> Distribution:
    """By the binary digits of the count, so that earlier rounds have left both parts here."""
    multiplier, rate, count = rounds
    if count == 1:
        return _library().pld.privacy_loss_distribution.from_gaussian_mechanism(
            multiplier, value_discretization_interval=spacing, sampling_prob=rate
        )
    lowest = min(count & -count, count // 2)
    first, second = (
        _repeated(Rounds(multiplier, rate, n), spacing) for n in (count - lowest, lowest)
    )
    return first.compose(second, _TAIL_MASS)


@functools.lru_cache(maxsize=4)
def _joined(parts: tuple[Rounds, ...], spacing: float) -> Distribution:
    each = (_repeated(part, spacing) for part in parts)
    return functools.reduce(lambda first, second: first.compose(second, _TAIL_MASS), each)


@functools.lru_cache(maxsize=256)
def _divergences(multiplier: float | None, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """The Renyi orders, and one round's divergence at each; of no round without a multiplier."""
    dp = _library()
    accountant = dp.rdp.RdpAccountant()
    if multiplier is not None:
        event = dp.GaussianDpEvent(multiplier)
        with _quiet():
            accountant.compose(dp.PoissonSampledDpEvent(rate, event) if rate < 1 else event)
    return accountant.orders, accountant.rdp


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The library warns of each order that it leaves out, although the others still bound it."""

    def is_news(record: LogRecord) -> bool:
        return "failed to converge" not in str(record.msg)

    logging.get_absl_logger().addFilter(is_news)
    try:
        yield
    finally:
        logging.get_absl_logger().removeFilter(is_news)


def _library() -> ModuleType:
    return import_extra("dp_accounting", "privacy")
