import math
import sys

import dp_accounting as dp
import numpy as np
import pytest
from scipy import optimize, stats

import fedstate as fs
from fedstate.privacy import accounting
from fedstate.privacy.epsilon import Rounds, epsilon_of


def event_of(parts):
    each = [dp.PoissonSampledDpEvent(q, dp.GaussianDpEvent(z)) for z, q, _ in parts]
    return dp.ComposedDpEvent([*map(dp.SelfComposedDpEvent, each, [n for *_, n in parts])])


@pytest.mark.parametrize(
    "parts",
    [
        [(1.0, 0.1, 100)],
        [(1.1, 0.01, 777)],
        [(0.7, 0.001, 5000)],
        [(2.0, 0.5, 1)],
        [(1.0, 0.02, 300), (3.0, 1.0, 2), (0.9, 0.05, 10)],
    ],
    ids=str,
)
def test_epsilon_is_that_of_a_fine_distribution_and_below_the_renyi_bound(parts):
    found = epsilon_of([Rounds(*part) for part in parts], 1e-5)
    fine = dp.pld.PLDAccountant(value_discretization_interval=5e-5).compose(event_of(parts))
    assert 0.9999 < found / fine.get_epsilon(1e-5) < 1.02
    assert found < 0.95 * dp.rdp.RdpAccountant().compose(event_of(parts)).get_epsilon(1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_without_sampling_it_is_just_above_the_exact_figure(seed):
    rng = np.random.default_rng(seed)
    count, delta = int(10 ** rng.uniform(0, 3.5)), 10 ** rng.uniform(-9, -3)
    mu = 10 ** rng.uniform(-1.5, 0.7)

    def excess(e):  # Balle and Wang 2018, theorem 8.
        return (
            stats.norm.cdf(mu / 2 - e / mu) - math.exp(e) * stats.norm.cdf(-mu / 2 - e / mu) - delta
        )

    found = epsilon_of([Rounds(count**0.5 / mu, 1.0, count)], delta)
    assert 1 <= found / optimize.brentq(excess, 0, 100) < 1.005


def test_extreme_settings_get_the_renyi_bound():
    for part, delta in [
        ((1.0, 0.1, 50), 1e-30),
        ((0.05, 0.5, 9), 1e-5),
        ((9.0, 1e-3, 10**9), 1e-5),
    ]:
        renyi = dp.rdp.RdpAccountant().compose(event_of([part])).get_epsilon(delta)
        assert epsilon_of([Rounds(*part)], delta) == pytest.approx(renyi)
    assert epsilon_of([Rounds(0.0, 1.0, 1)], 1e-5) == math.inf and epsilon_of([], 1e-5) == 0


def test_the_multiplier_for_a_budget_affords_exactly_its_rounds():
    multiplier = fs.aggregators.noise_multiplier_for(2, 1e-6, rounds=300, sampling_rate=0.02)
    rule = fs.aggregators.private_mean(1.0, multiplier, 10)
    state = fs.Server(rule).initialize(fs.ModelWeights([0.0]))
    how = accounting.Sampling(0.02)
    assert accounting.affordable_rounds(state, rule, how, (2, 1e-6), sys.maxsize) == 300
