import numpy as np
import pytest
from support import assert_close, update

import fedstate as fs
from fedstate.optimizers import adagrad, adam, sgd, yogi


def path(optimizer, make, deltas):
    server = fs.Server(optimizer=optimizer)
    state = server.initialize(fs.ModelWeights([make(np.zeros_like(deltas[0]))]))
    for delta in deltas:
        state, _ = server.next(
            state, [update([make(np.asarray(state.model.trainable[0]) + delta)])]
        )
        yield state.model.trainable[0]


@pytest.mark.parametrize(
    ("optimizer", "deltas", "expected"),
    [
        (sgd(1.0, momentum=0.9), [1, 1], [1, 2.9]),
        (sgd(lambda round_num: 1 if round_num < 1 else 0.5), [1, 1], [1, 1.5]),
        (adam(0.1, 0.9, 0.99, 1e-9), [1], [0.1]),
        (adam(0.1, 0, 0, 1e-9), [2], [0.1]),
        (adam(0.1, 0.9, 0.99, 1e-9, bias_correction=False), [1, 0], [0.1, 0.190453]),
        (yogi(0.1, 0.9, 0.99, 1e-3, 0, bias_correction=False), [1], [0.0990099]),
        (adagrad(1.0, 9.0, 0.0), [4, 12], [0.8, 0.8 + 12 / 13]),
    ],
)
def test_known_steps(arrays, optimizer, deltas, expected):
    assert_close(list(path(optimizer, lambda x: arrays(x, "f4"), deltas)), expected)


@pytest.mark.parametrize("make", [adam, yogi])
def test_long_runs_follow_a_float64_oracle(engine, make):
    deltas = np.random.default_rng(0).normal(size=(30, 4))
    weight = first = np.zeros(4)
    second, epsilon = (1e-6, 1e-3) if make is yogi else (0, 1e-7)
    found = path(make(0.1), lambda x: engine(x, "f8"), deltas)
    for step, (gradient, result) in enumerate(zip(-deltas, found, strict=True), 1):
        first, square = 0.9 * first + 0.1 * gradient, gradient**2
        second += 0.001 * (np.sign(square - second) * square if make is yogi else square - second)
        rate = 0.1 * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        weight = weight - rate * first / (np.sqrt(second) + epsilon)
        assert_close(result, weight, 1e-10)


def test_half_precision_weights_have_float32_slots(arrays):
    (weight,) = path(adam(0.5, epsilon=1e-12), lambda x: arrays(x, "f2"), [1e-4])
    assert np.asarray(weight).dtype == np.float16 and float(weight) == 0.5


@pytest.mark.parametrize(
    "make",
    [
        lambda: sgd(-1),
        lambda: sgd(np.nan),
        lambda: sgd(1, 1.5),
        lambda: adam(1, beta_1=1),
        lambda: yogi(1, epsilon=-1),
        lambda: list(path(sgd(lambda _: np.inf), np.asarray, [1.0])),
    ],
)
def test_bad_settings_raise(make):
    with pytest.raises(ValueError, match="must lie in"):
        make()


def test_nesterov_and_weight_decay_follow_their_formulas(engine):
    server = fs.Server(optimizer=fs.optimizers.sgd(0.1, 0.9, nesterov=True, weight_decay=0.5))
    state = server.initialize(fs.ModelWeights([engine([2.0])]))
    for expected in (1.62, 1.1141):  # g = 1 + w / 2, v = 0.9 v + g, w -= 0.1 (g + 0.9 v)
        state, _ = server.next(state, [fs.ClientUpdate.from_delta([engine([-1.0])], 1)])
        assert float(state.model.trainable[0][0]) == pytest.approx(expected, 1e-5)
    with pytest.raises(ValueError, match="needs a momentum"):
        fs.optimizers.sgd(0.1, nesterov=True)
