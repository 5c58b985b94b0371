import threading

import attrs
import keras
import numpy as np
import oracles
import pytest
from networks import (
    IN_ORDER,
    IS_KERAS_2,
    LOGITS,
    clients,
    layers,
    linear,
    mlp,
    needs_keras_3,
    sequential,
    simulation,
)
from oracles import pld_epsilon
from support import assert_close, assert_identical, in_one_environment, leaves

import fedstate as fs
from fedstate import aggregators as a

ON_DEVICE = fs.Plan(aggregate="device", chunk_size=4)
# A sound label whose gradient overflows.
DIVERGES = 3e38


def flat(state):
    return np.concatenate(leaves(state.model.trainable), None).astype(float)


def pulled_towards(targets, **options):
    """Client i's delta is targets[i]: one step at rate 1/2 on (w - target)^2."""
    raw = {i: (np.ones((i % 3 + 1, 1)), np.full((i % 3 + 1, 1), t)) for i, t in enumerate(targets)}
    return simulation(linear(), raw, "mse", client=fs.Client(fs.optimizers.sgd(0.5)), **options)


def test_a_frozen_layer_stays_bit_identical_under_adam():
    model = mlp(layers.BatchNormalization(trainable=False))
    model.layers[0].trainable = False
    sim = simulation(model, clients([13, 7]), server=fs.Server(optimizer=fs.optimizers.adam(0.1)))
    first = sim.initialize()
    state, history = sim.run(first, rounds=3)
    assert_identical(state.model.non_trainable, first.model.non_trainable)
    assert len(state.model.non_trainable) == 6 and np.abs(flat(state) - flat(first)).max() > 0.1
    assert (state.round_num, len(history)) == (3, 3)


@pytest.mark.parametrize("plan", [fs.Plan(), ON_DEVICE])
def test_empty_clients_are_ignored_and_diverging_ones_dropped(plan):
    ones = np.ones((3, 1))
    raw = {
        "a": ([[1.0]], [[1.0]]),
        b"b": (ones, ones * 3**0.5),
        3: ([], []),
        4: (ones, ones * DIVERGES),
    }
    sim = simulation(linear(), raw, "mse", client=fs.Client(fs.optimizers.sgd(0.5)), plan=plan)
    state, report = sim.next(sim.initialize())
    assert_close(flat(state), np.array([(1 + 3 * 3**0.5) / 4]))
    assert report.metrics == {"loss": pytest.approx(2.5)} and list(report.dropped) == [4]
    assert report.client_metrics == {"a": {"loss": 1}, b"b": {"loss": pytest.approx(3)}}
    for cohort in ([4], [3], []):
        new, report = sim.next(state, clients=cohort)
        assert report.skipped and report.metrics == {} and new.round_num == 2
        assert_identical(new.model, state.model)


def test_cohorts_and_row_orders_depend_only_on_seed_and_round():
    raw, model = clients([23, 5, 40, 11, 17, 9]), mlp()

    def run(seed=0, **plan):
        sim = simulation(model, raw, clients_per_round=3, seed=seed, plan=fs.Plan(**plan))
        state, first = sim.next(sim.initialize())
        state, second = sim.next(state)
        return state, [list(first.client_metrics), list(second.client_metrics)]

    state, cohorts = run()
    assert cohorts == run(chunk_size=1)[1] != run(seed=1)[1] and cohorts[0] != cohorts[1]
    assert_identical(run()[0], state)
    assert_close(run(chunk_size=2, vectorize=False, aggregate="device")[0], state)


def test_every_framework_reaches_the_same_numbers():
    """The oracle is a float64 NumPy loop over the same cohorts and orders."""
    raw = {i: (x, x[:, :1]) for i, (x, _) in clients([23, 5, 40, 11]).items()}
    sim = simulation(linear(4), raw, "mse", clients_per_round=2, seed=7)
    weights = np.zeros((4, 1))
    for round_num in range(3):
        cohort = np.random.default_rng([7, 0, round_num]).choice(4, 2, replace=False)
        trained = []
        for client in cohort:
            (x, y), w = raw[client], weights
            rng = np.random.default_rng([7, 1, round_num, client])
            rng.integers(2**30, size=2)
            for rows in np.split(rng.choice(len(x), len(x), False), range(10, len(x), 10)):
                w = w - 0.1 * 2 * x[rows].T @ (x[rows] @ w - y[rows]) / len(rows)
            trained.append(w)
        weights = np.average(trained, 0, [len(raw[client][0]) for client in cohort])
    assert_close(sim.run(sim.initialize(), 3)[0].model, weights)


@pytest.mark.parametrize("vectorize", [False, pytest.param(True, marks=needs_keras_3)])
def test_dropout_differs_by_client_step_and_round_and_repeats_by_seed(vectorize):
    # With a loss linear in the weights, a delta counts how often each input was kept.
    model = sequential((200,), layers.Dropout(0.5), layers.Dense(1, use_bias=False))
    seen = []
    sim = simulation(
        model,
        {i: (np.ones((2, 200)), np.full((2, 1), 1e4)) for i in range(2)},
        "mae",
        client=fs.Client(fs.optimizers.sgd(0.5), batch_size=1),
        plan=fs.Plan(vectorize=vectorize),
        transform_updates=lambda deltas, ids: seen.append(deltas[0].round()) or deltas,
    )
    first = sim.initialize()
    sim.next(sim.next(first)[0])
    sim.next(first)
    assert set(np.unique(seen)) == {0, 1, 2}
    assert (seen[0][0] != seen[0][1]).mean() > 0.4 and (seen[0] != seen[1]).mean() > 0.4
    np.testing.assert_array_equal(seen[0], seen[2])


@pytest.mark.parametrize("vectorize", [False, pytest.param(True, marks=needs_keras_3)])
def test_cohorts_of_any_size_share_one_compilation(vectorize, monkeypatch):
    plan = fs.Plan(vectorize=vectorize)
    sim = simulation(mlp(), clients(range(1, 41)), clients_per_round=8, plan=plan)
    state, _ = sim.next(sim.initialize(), clients=[0, 1, 2])
    monkeypatch.setattr(sim._placement.model, "gradients", None)
    for size in range(3, 41):
        state, report = sim.next(state, clients=range(size))
        assert len(report.client_metrics) == size


@pytest.mark.parametrize(
    "plan", [fs.Plan(chunk_size=4), ON_DEVICE, fs.Plan(aggregate="device")], ids=repr
)
@pytest.mark.parametrize(
    ("rule", "oracle"),
    [
        (a.median(), lambda x: np.median(x, 0)),
        (a.trimmed_mean(0.3), lambda x: oracles.trimmed_mean(x, 0.3)),
        (a.krum(2, 2), lambda x: oracles.krum(x, 2, 2)),
        (a.bulyan(1), lambda x: oracles.bulyan(x, 1)),
        (a.geometric_median(), lambda x: np.median(x, 0)),
        (a.clipped(a.mean(False), a.adaptive(5, 0.5)), lambda x: oracles.clip(x, 5).mean(0)),
        (a.private_mean(5, 0, 10), lambda x: oracles.clip(x, 5).sum(0) / 10),
    ],
)
def test_rules_count_neither_padding_nor_dropped_clients(plan, rule, oracle):
    targets = np.array([1, 2.2, DIVERGES, 3.7, 4.1, 8, 15, 16.5, 23, 400])
    sim = pulled_towards(targets, server=fs.Server(rule), plan=plan)
    state, report = sim.next(sim.initialize())
    assert_close(flat(state), oracle(np.delete(targets, 2)[:, None]), 1e-3)
    assert list(report.dropped) == [2]
    if "Krum" in repr(rule):
        assert report.measurements["selected"] == sorted(
            i + (i > 1) for i in oracles.krum_order(np.delete(targets, 2)[:, None], 2)[:2]
        )
    if rule.min_clients > 1:
        assert "too few" in sim.next(state, clients=[0, 1, 2])[1].skipped


def test_a_users_function_sees_only_survivors():
    rule = a.from_function(lambda x, weights: x.min(0) + 100 * len(x) + 1000 * weights.sum())
    sim = pulled_towards([3, DIVERGES, 5], server=fs.Server(rule), plan=fs.Plan(chunk_size=2))
    assert_close(flat(sim.next(sim.initialize())[0]), np.array([4203]))


def test_updates_can_be_attacked_by_id():
    def attack(deltas, ids):
        factors = np.array([{1: -10, 3: np.nan}.get(client, 1) for client in ids])
        return [delta * factors[:, None, None] for delta in deltas]

    sim = pulled_towards([1, 2, 3, 4], transform_updates=attack, plan=fs.Plan(chunk_size=3))
    state, report = sim.next(sim.initialize(), clients=[3, 2, 1, 0])
    assert_close(flat(state), np.array([(1 - 2 * 20 + 3 * 3) / 6]))
    assert list(report.dropped) == [3] and list(report.client_metrics) == [2, 1, 0]
    assert report.client_metrics[2] == {"loss": 9}
    sim = pulled_towards([1, 2], transform_updates=lambda deltas, ids: None)
    with pytest.raises(ValueError, match="transform_updates must return"):
        sim.next(sim.initialize())


@pytest.mark.parametrize(
    "weights", [{0: 3, 1: 0, 2: 1}, lambda client, rows: [3, 0, rows / 3][client]]
)
def test_client_weights(weights):
    sim = pulled_towards([4, 100, 8], client_weights=weights)
    assert_close(flat(sim.next(sim.initialize())[0]), np.array([5]))


@pytest.mark.parametrize("plan", [fs.Plan(), ON_DEVICE], ids=repr)
def test_private_rounds_draw_secret_poisson_samples_and_only_those_are_amplified(plan):
    server = fs.Server(a.private_mean(1, 2, 2))
    sim = pulled_towards([0] * 20, server=server, plan=plan)
    first = state = sim.initialize()
    rounds = [sim.next(first) for _ in range(300)]
    sizes = np.array([len(report.client_metrics) for _, report in rounds])
    assert abs(sizes.mean() - 2) < 0.5 and 1 < sizes.var() < 3 and sizes.min() == 0
    noise = np.array([flat(new)[0] for new, _ in rounds])
    assert abs(noise.std() - 1) < 0.25 and noise[sizes == 0].all()
    state, _ = sim.next(sim.run(state, 3)[0], clients=[1])
    assert server.epsilon(state, 1e-5) == pld_epsilon((2, 0.1, 3), (2, 1, 1))


def test_swapped_weights_train_and_foreign_ones_are_refused():
    sim = pulled_towards([4], server=fs.Server(optimizer=fs.optimizers.sgd(0.5)))
    state = fs.state_with_new_model_weights(sim.initialize(), [np.full((1, 1), 2, "f4")], [])
    assert_close(flat(sim.next(state)[0]), np.array([3]))
    with pytest.raises(fs.WeightMismatchError, match="does not fit the model"):
        sim.initialize(fs.ModelWeights([np.zeros((1, 1))]))


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"device": "tpu"}, "is missing"),
        (lambda: {"device": "cpu:9"}, "is missing"),
        (lambda: {"device": "fastest"}, "device must be"),
        (lambda: {"clients_per_round": 3}, "2 clients have rows"),
        (lambda: {"server": fs.Server(a.krum(1))}, "needs 5 clients"),
        (lambda: {"client_weights": {0: 1}}, "no weight for client 2"),
        (lambda: {"client": fs.Client(keras.optimizers.SGD())}, "fs.optimizers.sgd"),
        (lambda: {"model": OwnStep([layers.Dense(3)])}, "overrides train_step"),
        (lambda: {"model": sequential((5,), layers.Dense(3))}, "shape"),
        (lambda: {"raw": {0: (np.ones((2, 4)), [1, 3])}}, "label 3, but .* 0 to 2"),
        (lambda: {"raw": {0: (np.ones((2, 4)), ["cat", "dog"])}}, "y is text"),
        (lambda: {"model": "mlp"}, "must be a keras.Model"),
        (
            lambda: {
                "model": mlp(layers.BatchNormalization()),
                "server": fs.Server(a.private_mean(1, 1, 1)),
            },
            "GroupNorm",
        ),
    ],
)
def test_what_cannot_work_raises_before_training(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        simulation(**{"model": mlp(), "raw": clients([5, 0, 5]), **options()})


def test_a_missing_gpu_is_an_error():
    if simulation(mlp(), clients([5])).plan.aggregate == "device":
        pytest.skip("this machine has an accelerator")
    with pytest.raises(ValueError, match="'gpu' is missing"):
        simulation(mlp(), clients([5]), device="gpu")


@needs_keras_3
def test_the_plan_for_an_accelerator_gives_the_same_round(monkeypatch):
    model, raw = mlp(layers.BatchNormalization()), clients([23, 5, 40])
    on_cpu = simulation(model, raw, client=IN_ORDER, device="cpu")
    monkeypatch.setattr(on_cpu._placement.model.ops, "device_kind", lambda device: "gpu")
    sim = simulation(model, raw, client=IN_ORDER)
    assert attrs.astuple(sim.plan)[:6] == ("xla", True, 3, 1, "masked", "device")
    assert "cannot fill the device" in str(sim.plan)
    assert_close(sim.next(sim.initialize())[0], on_cpu.next(on_cpu.initialize())[0])


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
@pytest.mark.skipif(IS_KERAS_2, reason="TensorFlow 2.14 lacks these CPU kernels")
def test_mixed_precision_keeps_float32_weights_and_tiny_gradients(policy):
    model = sequential(
        (1,), layers.Dense(1, use_bias=False, kernel_initializer="zeros", dtype=policy)
    )
    for target in (1e-8, 100.0):
        raw = {0: (np.ones((1, 1)), np.full((1, 1), target))}
        sim = simulation(model, raw, "mse", client=fs.Client(fs.optimizers.sgd(0.5)))
        (weight,) = leaves(sim.next(sim.initialize())[0].model)
        assert weight.dtype == np.float32 and weight.item() == pytest.approx(target, rel=0.01)


@in_one_environment
def test_mnist_reaches_the_papers_accuracy_by_round_87(data_file):
    mnist = np.load(data_file("mnist.npz"))
    x, y = mnist["x_train"].reshape(-1, 784) / 255, mnist["y_train"]
    keras.utils.set_random_seed(0)
    model = sequential(
        (784,), layers.Dense(200, "relu"), layers.Dense(200, "relu"), layers.Dense(10)
    )
    data = fs.FederatedData.from_arrays(x, y, fs.partition.iid(y, 100))
    sim = fs.Simulation(model, LOGITS, data, clients_per_round=10, metrics=["accuracy"])
    state, _ = sim.run(sim.initialize(), rounds=87)
    test = mnist["x_test"].reshape(-1, 784) / 255, mnist["y_test"]
    assert sim.evaluate(state, test)["accuracy"] >= 0.973


def test_a_sweep_over_rates_and_seeds_compiles_nothing(monkeypatch):
    raw, model, momentum = clients([23, 5, 40, 11]), mlp(), fs.optimizers.sgd(0.5, 0.9)
    options = {"clients_per_round": 2, "plan": ON_DEVICE}
    client, server = fs.Client(fs.optimizers.sgd(0.3)), fs.Server(optimizer=momentum)
    fresh = simulation(model, raw, client=client, server=server, seed=5, **options)
    sim = simulation(model, raw, server=fs.Server(optimizer=fs.optimizers.sgd(1, 0.9)), **options)
    first, _ = sim.next(sim.initialize())
    monkeypatch.setattr(sim._placement.model, "gradients", None)
    other = sim.varied(seed=5, client_learning_rate=0.3, server_learning_rate=lambda _: 0.5)
    assert_identical(other.run(other.initialize(), 2)[0], fresh.run(fresh.initialize(), 2)[0])
    assert_identical(sim.next(sim.initialize())[0], first)


def test_the_next_cohort_is_read_while_this_one_trains():
    loaded, both_read = [], threading.Event()

    def load(client):
        loaded.append(client)
        if len(loaded) == 1 + 2 * 3:  # One shows the form of the rows.
            both_read.set()
        return np.ones((2, 1)), np.ones((2, 1))

    data = fs.FederatedData.from_function(dict.fromkeys(range(100_000), 2), load)
    wait = lambda deltas, ids: deltas if both_read.wait(60) else None  # noqa: E731
    sim = fs.Simulation(linear(), "mse", data, clients_per_round=3, transform_updates=wait)
    assert sim.run(sim.initialize(), 2)[0].round_num == 2 and len(loaded) == 7


def test_evaluation_compiles_once_for_clients_of_all_sizes(monkeypatch):
    sim = simulation(mlp(), clients([5]), metrics="accuracy")
    state = sim.initialize()
    sim.evaluate(state, clients([3])[0])
    monkeypatch.setattr(sim._placement.model, "evaluate", None)
    data = fs.FederatedData.from_clients(clients(range(1, 100)))
    assert len(sim.evaluate(state, data, per_client=True)) == 99
