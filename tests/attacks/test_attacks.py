"""Attacks inside a round, against float64 oracles on the deltas of an honest one."""

import keras
import numpy as np
import oracles
import pytest
from support import assert_close, assert_identical

import fedstate as fs
from fedstate import aggregators as a

HOSTILE, CLASSES = ["c1", "c4", "c5"], 3
IS_HOSTILE = np.isin(np.arange(9), [1, 4, 5])
PLANS = [fs.Plan(aggregate="host"), fs.Plan(aggregate="device", chunk_size=4)]


def clients(flipped=False, one_hot=False):
    rng, found = np.random.default_rng(0), {}
    for i in range(9):
        x, y = rng.normal(size=(6, 4)).astype("f4"), rng.integers(CLASSES, size=6)
        y = CLASSES - 1 - y if flipped and IS_HOSTILE[i] else y
        found[f"c{i}"] = x, np.eye(CLASSES, dtype="f4")[y] if one_hot else y
    return found


def simulation(rule, data=None, loss="sparse_categorical_crossentropy", **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(CLASSES, "softmax")])
    data = data or fs.FederatedData.from_clients(clients())
    return fs.Simulation(model, loss, data, server=fs.Server(rule), **options)


def step(sim):
    state = sim.initialize()
    new, report = sim.next(state)
    pairs = zip(new.model.trainable, state.model.trainable, strict=True)
    return np.concatenate([np.asarray(x) - np.asarray(y) for x, y in pairs], None), report


def received(**options):
    seen = []
    step(simulation(a.from_function(lambda x, w: seen.append(x.astype(float)) or x[0]), **options))
    return seen[0]


@pytest.fixture(scope="module")
def deltas():
    return received()


@pytest.mark.parametrize("plan", PLANS, ids=["host", "device"])
@pytest.mark.parametrize(
    ("attack", "oracle"),
    [
        (fs.attacks.sign_flip(HOSTILE, 2), lambda honest, own: -2 * own),
        (fs.attacks.inner_product(HOSTILE, 3), lambda honest, own: -3 * honest.mean(0)),
        (fs.attacks.alie(HOSTILE), lambda honest, own: oracles.alie(honest, 3)),
        (fs.attacks.min_max(HOSTILE), lambda honest, own: oracles.min_max(honest)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_rule_gets_what_the_oracle_sends(deltas, attack, oracle, plan):
    sent = deltas.copy()
    sent[IS_HOSTILE] = oracle(deltas[~IS_HOSTILE], deltas[IS_HOSTILE])
    limit = np.linalg.norm(deltas, axis=1).mean()
    found, report = step(simulation(a.clipped(a.mean(), limit), attack=attack, plan=plan))
    assert_close(found, oracles.clip(sent, limit).mean(0))
    beyond = np.flatnonzero(np.linalg.norm(sent, axis=1) > limit)
    assert report.measurements["clipped_clients"] == [f"c{i}" for i in beyond]


def test_noise_is_each_attackers_own_and_the_same_under_every_plan(deltas):
    attack = fs.attacks.gaussian(HOSTILE, 100)
    sent = received(attack=attack)
    assert_identical(sent[~IS_HOSTILE], deltas[~IS_HOSTILE])
    assert 70 < sent[IS_HOSTILE].std() < 130 and len(np.unique(sent[IS_HOSTILE])) == 45
    assert_close(step(simulation(a.mean(), attack=attack, plan=PLANS[1]))[0], sent.mean(0), 1e-3)
    assert (received(attack=attack, seed=1)[IS_HOSTILE] != sent[IS_HOSTILE]).all()


@pytest.mark.parametrize("form", ["numbers", "one_hot", "lazy"])
def test_flipped_labels_train_as_if_the_data_had_them(form):
    honest, flipped = (clients(flip, form == "one_hot") for flip in (False, True))
    data, attack = fs.FederatedData.from_clients(honest), fs.attacks.label_flip(HOSTILE)
    loss = ("" if form == "one_hot" else "sparse_") + "categorical_crossentropy"
    if form == "lazy":
        data = fs.FederatedData.from_function(dict.fromkeys(honest, 6), honest.get)
        with pytest.raises(ValueError, match="classes="):
            simulation(a.mean(), data, attack=attack)
        attack = fs.attacks.label_flip(HOSTILE, CLASSES)
    expected = received(data=fs.FederatedData.from_clients(flipped), loss=loss)
    assert_close(received(data=data, loss=loss, attack=attack), expected)
    assert_identical(data["c1"], honest["c1"])


@pytest.mark.parametrize("cohort", [HOSTILE, ["c0"], ["c0", "c1"]])
def test_a_cohort_may_lack_either_side(cohort):
    sim = simulation(a.mean(), attack=fs.attacks.min_max(HOSTILE))
    report = sim.next(sim.initialize(), cohort)[1]
    assert report.skipped is None and not report.dropped


def test_a_rule_with_a_state_of_the_models_size_runs_under_attack_and_personal_weights(tmp_path):
    def run(attack, rounds, folder=None):
        rule = a.bucketed(a.centered_clipping(0.05), 2)
        sim = simulation(rule, attack=attack, personal=[sim_names[1]], plan=PLANS[1])
        return sim.run(sim.initialize(), rounds, checkpoint_dir=folder)[0]

    sim_names, attack = simulation(a.mean()).initialize().model.names, fs.attacks.alie(HOSTILE)
    run(attack, 1, tmp_path)
    state = run(attack, 3, tmp_path)
    assert_identical(state, run(attack, 3))
    kernel, bias = state.delta_aggregate_state["inner"]["centre"]
    assert kernel.any() and not bias.any() and state.delta_aggregate_state["draws"] == 3
    with pytest.raises(ValueError, match="another attack"):
        run(fs.attacks.alie(HOSTILE[:2]), 4, tmp_path)


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="no client 'nobody'"):
        simulation(a.mean(), attack=fs.attacks.sign_flip(["nobody"]))
    with pytest.raises(TypeError, match="list of client ids"):
        fs.attacks.alie("c1")
    with pytest.raises(ValueError, match="guarantee"):
        simulation(a.private_mean(1, 1, 5), attack=fs.attacks.alie(HOSTILE))
    with pytest.raises(ValueError, match="class numbers"):
        fs.attacks.label_flip([0]).labels(np.array([0.5]), None)


def test_a_private_rule_clips_an_attacker_like_anyone():
    found, report = step(
        simulation(a.private_mean(0.01, 0, 9), attack=fs.attacks.gaussian(HOSTILE, 1e6))
    )
    assert 0 < np.linalg.norm(found) <= 0.0101 and not report.dropped
