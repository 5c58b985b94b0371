import math

import numpy as np
import pytest
from oracles import pld_epsilon
from support import assert_close, assert_identical, update

import fedstate as fs
from fedstate import aggregators as a

SIZE = 20_000


def advance(server, state, rounds):
    for _ in range(rounds):
        state, _ = server.next(state, [])
    return state


def assert_gaussian(noise, stddev):
    """Bounds are six standard errors, so a sound generator fails once in 10^8 runs."""
    noise = np.asarray(noise, float) / stddev
    error = 6 / math.sqrt(noise.size)
    assert abs(noise.mean()) < error and abs(noise.std() - 1) < error / math.sqrt(2)
    assert abs((noise**4).mean() - 3) < error * math.sqrt(96)


@pytest.mark.parametrize("clients", [0, 4, 7])
@pytest.mark.parametrize("wrap", [list, iter])
def test_noise_is_added_once_and_never_reused(engine, clients, wrap):
    server, zeros = fs.Server(a.private_mean(1, 1, 4)), [engine(np.zeros(SIZE, "f4"))] * 2
    state = server.initialize(fs.ModelWeights(zeros))
    first, again = (server.next(state, wrap([update(zeros)] * clients))[0] for _ in range(2))
    draws = np.array([*first.model.trainable, *again.model.trainable])
    for draw in draws:
        assert_gaussian(draw, 0.25)
    assert np.abs(np.corrcoef(draws) - np.eye(4)).max() < 6 / math.sqrt(SIZE)


def test_the_mean_is_unweighted_over_a_fixed_number_and_keeps_other_leaves(arrays):
    server = fs.Server(a.private_mean(1, 0, 4))
    fixed = [arrays(3, "i8"), arrays(0.5)]
    state = server.initialize(fs.ModelWeights([arrays(0), arrays(7, "i4")], fixed))
    updates = [
        update([arrays(x), arrays(9, "i4")], n, [arrays(8, "i8"), arrays(2)])
        for x, n in [(0.5, 1000), (30, 1), (np.nan, 1)]
    ]
    state, report = server.next(state, updates)
    assert_close(state.model.trainable, [1.5 / 4, 7])
    assert_identical(state.model.non_trainable, fixed)
    assert list(report.dropped) == [2]


def test_an_adaptive_clip_splits_the_noise_with_its_count(engine):
    rule = a.private_mean(a.adaptive(2, 0.5, count_stddev=1), 1.2, 10)
    server, zeros = fs.Server(rule), [engine(np.zeros(SIZE, "f4"))]
    state = server.initialize(fs.ModelWeights(zeros))
    rounds = [server.next(state, [update(zeros)] * 2) for _ in range(300)]
    # 1.2^-2 = 1.5^-2 + (2 * 1)^-2
    assert_gaussian(rounds[0][0].model.trainable[0], 1.5 * 2 / 10)
    assert_gaussian([report.measurements["unclipped_fraction"] - 0.6 for _, report in rounds], 0.1)


def test_measurements_hold_no_exact_count():
    server = fs.Server(a.zeroed(a.clipped(a.private_mean(1, 1, 4), 5), 9))
    state, report = server.next(
        server.initialize(fs.ModelWeights([0.0], [1.0])), [update([7.0], 1, [2.0])]
    )
    assert report.measurements == dict(
        zero_norm=9, clip_norm=5, inner_clip_norm=1, noise_stddev=0.25
    )
    assert state.model.non_trainable == [1.0]
    assert server.epsilon(state, 1e-5) == pld_epsilon((1, 1, 1))


def test_epsilon_follows_the_states_record_across_changes_of_settings():
    first = fs.Server(a.private_mean(1, 2, 100))
    second = fs.Server(a.private_mean(a.adaptive(1, 0.5), 3, 100))
    state = first.initialize(fs.ModelWeights([0.0]))
    assert first.epsilon(state, 1e-5) == 0
    state = advance(first, advance(second, advance(first, state, 2), 4), 3)
    expected = pld_epsilon((2, 1, 5), (3, 1, 4))
    assert fs.Server().epsilon(state, 1e-5) == expected


def test_a_skipped_round_is_charged():
    server = fs.Server(a.private_mean(1e30, 1, 1), fs.optimizers.sgd(1e30))
    state, report = server.next(server.initialize(fs.ModelWeights([np.float32(0)])), [])
    assert report.skipped and server.epsilon(state, 1e-5) == pld_epsilon((1, 1, 1))


def test_one_round_without_privacy_voids_the_guarantee():
    private = fs.Server(a.private_mean(1, 1, 4))
    state = advance(private, private.initialize(fs.ModelWeights([0.0])), 2)
    state = advance(private, fs.Server().next(state, [update([1.0])])[0], 1)
    with pytest.warns(UserWarning, match="not private"):
        assert private.epsilon(state, 1e-5) == math.inf


def test_a_seed_repeats_the_noise_and_voids_the_guarantee(engine):
    server = fs.Server(a.private_mean(1, 1, 4, seed=3))
    states = [server.initialize(fs.ModelWeights([engine(np.zeros(SIZE, "f4"))]))]
    for _ in range(2):
        states.append(server.next(states[-1], [update(states[-1].model.trainable)])[0])
    assert_identical(server.next(states[0], [update(states[0].model.trainable)])[0], states[1])
    assert_gaussian(states[2].model.trainable[0], 0.25 * math.sqrt(2))
    with pytest.warns(UserWarning, match="no guarantee"):
        fs.Server().epsilon(states[2], 1e-5)


def test_the_multiplier_for_a_target_epsilon_is_tight():
    multiplier = a.noise_multiplier_for(2, 1e-5, rounds=200, sampling_rate=0.05)
    assert pld_epsilon((multiplier, 0.05, 200)) == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: a.private_mean(a.adaptive(1, 0.5), 1, 10), "leaves no noise"),
        (lambda: a.private_mean(a.adaptive(1, 0.5, count_stddev=0), 1, 99), "leaves no noise"),
        (lambda: a.zeroed(a.clipped(a.private_mean(1, 1, 4), 1), a.adaptive(1, 0.5)), "adaptive"),
        (lambda: a.private_mean(1, -1, 4), "noise_multiplier"),
        (lambda: fs.aggregate([[1.0, 5]], aggregator=a.private_mean(1, 1, 4)), "only floats"),
    ],
)
def test_what_would_leak_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_sample_of_fixed_size_is_charged_for_twice_the_clip():
    multiplier = a.noise_multiplier_for(3, 1e-5, rounds=2, fixed_size=True)
    server = fs.Server(a.private_mean(1, multiplier, 4))
    state = server.initialize(fs.ModelWeights([0.0]))
    for _ in range(2):
        state, _ = server.next(state, [], fixed_size=True)
    assert pld_epsilon((multiplier / 2, 1, 2)) == server.epsilon(state, 1e-5) <= 3
