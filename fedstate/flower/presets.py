"""Flower's FedAdam, whose bias correction is a round ahead of Adam's."""

from __future__ import annotations

import attrs

from fedstate import optimizers
from fedstate.backends import NUMPY


@attrs.frozen
class _RoundAhead:
    adam: optimizers.Optimizer

    def __call__(self, round_num: int) -> float:
        return float(self.adam.corrected(NUMPY, self.adam.rate_at(round_num), round_num + 2))


def fed_adam(
    eta: float = 0.1, beta_1: float = 0.9, beta_2: float = 0.99, tau: float = 1e-3
) -> optimizers.Optimizer:
    """A server optimizer with the steps, the names and the defaults of Flower's `FedAdam`."""
    rate = _RoundAhead(optimizers.adam(eta, beta_1, beta_2, tau))
    return optimizers.adam(rate, beta_1, beta_2, tau, bias_correction=False)
