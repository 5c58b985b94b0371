"""Users' own algorithms, and the pairs that are refused."""

import attrs
import keras
import numpy as np
import pytest
from networks import IN_ORDER, IS_KERAS_2, LOGITS, clients, layers, mlp, sequential, simulation
from support import assert_close, assert_identical

import fedstate as fs
from fedstate import aggregators as rules
from fedstate import algorithms
from fedstate.algorithms import Algorithm, Reply

RAW = clients([23, 5, 40, 17, 9])
PRIVATE = rules.private_mean(1.0, 1.0, 3)


@pytest.mark.parametrize(
    ("algorithm", "options", "why"),
    [
        (
            algorithms.scaffold(),
            {"server": fs.Server(rules.median())},
            "exact sum of each 'change'",
        ),
        (algorithms.fed_dyn(1), {"server": fs.Server(PRIVATE)}, "exact sum of each 'delta'"),
        (algorithms.fed_nova(), {"server": fs.Server(PRIVATE)}, "sends 'length' besides the delta"),
        (algorithms.scaffold(), {"client": fs.Client(fs.optimizers.sgd(1, 0.9))}, "plain sgd"),
        (algorithms.fed_nova(), {"client": fs.Client(fs.optimizers.adam(1))}, "needs sgd"),
        (algorithms.fed_avg(), {"personal": layers.Dense}, "would share nothing"),
        (algorithms.fed_avg(), {"personal": ["head"]}, "no weights in 'head'; it has them in"),
        (
            algorithms.fed_avg(),
            {"personal": [layers.Dropout]},
            "no weights that train in 'Dropout'",
        ),
        (algorithms.fed_avg(), {"personal": [layers.Dense(1)]}, "no part of the model"),
    ],
)
def test_a_pair_that_cannot_be_right_is_refused_before_training(algorithm, options, why):
    with pytest.raises(ValueError, match=why):
        simulation(mlp(), RAW, algorithm=algorithm, **options)


@pytest.mark.parametrize(
    ("members", "why"),
    [
        ({"sends": {"a": "max"}}, 'must say "mean" or "sum"'),
        ({"reply": lambda self, client, y: Reply({"a": y})}, r"sends \['a'\], but lists \[\]"),
        ({"reply": lambda self, client, y: Reply(state={"a": y})}, "`client_state` lacks"),
        ({"reply": lambda self, client, y: Reply({"delta": 1.0})}, "a vector of all shared"),
        ({"client_state": lambda self, x: {"personal": x}}, "may not name a part"),
        ({"client_state": lambda self, x: {"a": [x]}}, "only vectors and arrays"),
        ({"combine": lambda self, server: (server.x, {"a": 1})}, "`combine` must give the parts"),
    ],
)
def test_a_slip_in_an_algorithm_is_named(members, why):
    with pytest.raises((TypeError, ValueError), match=why):
        sim = simulation(mlp(), RAW, algorithm=type("Own", (Algorithm,), members)())
        sim.next(sim.initialize())


class Counting(Algorithm):
    """Keeps and sends plain numbers, and looks at the server's weights before its own."""

    sends = {"visits": "sum", "steps": "mean"}  # noqa: RUF012

    def server_state(self, x, optimizer):
        return {"visits": 0, "steps": 0.0}

    def client_state(self, x):
        return {"visits": 0}

    def direction(self, client):
        return lambda y, gradient: 0 * gradient(client.x) + gradient(y)

    def reply(self, client, y):
        visits = client.state["visits"] + 1
        return Reply({"visits": visits, "steps": client.steps}, {"visits": visits})

    def combine(self, server):
        return server.received["delta"], {k: server.received[k] for k in ("visits", "steps")}


@pytest.mark.parametrize("plan", [fs.Plan(vectorize=False), fs.Plan(aggregate="device")])
def test_an_algorithm_may_keep_and_send_numbers(plan):
    model = mlp(layers.BatchNormalization())
    ends = []
    for algorithm in (algorithms.fed_avg(), Counting()):
        sim = simulation(model, RAW, client=IN_ORDER, algorithm=algorithm, plan=plan)
        ends.append(sim.next(sim.next(sim.initialize(), [0, 1])[0], [1, 2, 4])[0])
    plain, state = ends
    assert_close(state.model, plain.model)
    assert {k: int(x["visits"]) for k, x in state.client_states.items()} == {0: 1, 1: 2, 2: 1, 4: 1}
    assert_close(state.algorithm_state, {"visits": 4, "steps": (5 + 40 * 4 + 9) / 54})


def test_a_robust_rule_guards_what_is_sent_beside_the_delta():
    x, y = RAW[0]
    raw = {i: (x, y, np.full(23, 1e6 if i == 3 else 1.0)) for i in range(4)}
    client, found = fs.Client(fs.optimizers.sgd(1e-3, 0.9), shuffle=False), []
    server = fs.Server(rules.trimmed_mean(0.25))
    sim = simulation(mlp(), raw, client=client, server=server, algorithm=algorithms.mime_lite())
    for cohort in ([0, 1, 2], [0, 1, 2, 3]):
        found.append(sim.next(sim.initialize(), cohort)[0])
    assert_close(*found)


def test_scaffold_rests_in_a_round_with_a_rate_of_zero():
    client = fs.Client(fs.optimizers.sgd(lambda round_num: 0.1 * (round_num != 1)))
    sim = simulation(mlp(), RAW, client=client, algorithm=algorithms.scaffold())
    first, _ = sim.next(sim.initialize())
    second, report = sim.next(first)
    assert not report.dropped
    assert_close(second.algorithm_state, first.algorithm_state, 0)
    assert_close(dict(second.client_states), dict(first.client_states), 0)


def test_fed_bn_keeps_statistics_from_a_private_server_and_equals_fit():
    model = mlp(norm := layers.BatchNormalization())
    server = fs.Server(rules.private_mean(1.0, 1.0, 3, seed=0), fs.optimizers.adam(0.1))
    sim = simulation(model, RAW, client=IN_ORDER, server=server, personal=type(norm))
    first = sim.initialize()
    state, _ = sim.next(first, [0, 2])
    names = [name for name in first.model.names if "batch_norm" in name]
    assert sorted(state.client_states[2]["personal"]) == sorted(names) and len(names) == 4
    assert_identical([state.model[k] for k in names], [first.model[k] for k in names])
    model.compile(keras.optimizers.SGD(0.1), LOGITS)
    model.fit(*RAW[2], batch_size=10, shuffle=False, verbose=0)
    own = sim.weights_for(state, np.int64(2))
    assert_close([own[k] for k in names], norm.get_weights())
    assert_identical(sim.weights_for(state, "a stranger"), state.model)
    sim.next(sim.server.reset_optimizer(state))


def test_a_name_that_could_mean_two_layers_is_refused():
    body = [layers.Dense(3, name=name) for name in ("dense_1", "dense_2", "head")]
    model = sequential((4,), *body)
    with pytest.raises(ValueError, match="name of one layer, and the place of another"):
        simulation(model, RAW, personal="dense_1")
    for personal in ("dense_2", [body[1]]):
        assert simulation(model, RAW, personal=personal)._roles.personal == [
            "dense_1/kernel",
            "dense_1/bias",
        ]


@pytest.mark.skipif(IS_KERAS_2, reason="Keras 2 has no bfloat16 gradients on a CPU")
def test_half_precision_weights_have_controls_in_float32():
    model = sequential((4,), layers.Dense(3, dtype="bfloat16"), layers.Dense(3))
    sim = simulation(model, RAW, algorithm=algorithms.scaffold(), personal=model.layers[1])
    state, report = sim.next(sim.initialize())
    control = state.client_states[0]["control"]["dense/kernel"]
    assert control.dtype == np.float32 and control.any() and not report.dropped


@pytest.mark.skipif(IS_KERAS_2, reason="TensorFlow 2.14 lacks these CPU kernels")
def test_a_second_gradient_under_float16_is_scaled_as_the_first():
    ends = []
    for policy in ("mixed_float16", "float32"):
        keras.utils.set_random_seed(0)
        model = sequential((4,), layers.Dense(5, dtype=policy), layers.Dense(3))
        sim = simulation(model, RAW, algorithm=algorithms.fed_sam(0.5))
        ends.append(sim.next(sim.initialize())[0].model)
    assert_close(*ends, 3e-3)


@pytest.mark.parametrize("algorithm", [algorithms.scaffold(), algorithms.fed_dyn(0.1)])
def test_the_servers_memory_without_the_clients_is_refused(algorithm):
    sim = simulation(mlp(), RAW, algorithm=algorithm)
    state, _ = sim.next(sim.initialize())
    with pytest.raises(ValueError, match=r"memory of .* but not the clients'"):
        sim.next(attrs.evolve(state, client_states={}))
    assert not sim.next(sim.initialize(state.model))[1].skipped
