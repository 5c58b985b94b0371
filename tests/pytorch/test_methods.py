"""Algorithms, rules, attacks and codecs are the same code for a module."""

import numpy as np
import pytest
from algorithm_oracle import Oracle, flat
from modules import clients, mlp, simulation
from support import as_numpy, assert_close

import fedstate as fs
from fedstate import aggregators as a

NAMES = {"0.weight": "dense/kernel", "0.bias": "dense/bias"}
NAMES |= {"2.weight": "dense_1/kernel", "2.bias": "dense_1/bias"}
SETTINGS = {"fed_dyn": (0.3,), "fed_sam": (0.1,), "ditto": (0.5,)}
SIDE_BY_SIDE = fs.Plan(vectorize=True, aggregate="device", chunk_size=4)
APART = fs.Plan(vectorize=False, aggregate="host")


def as_in_keras(weights):
    return {theirs: as_numpy(weights[own]).T for own, theirs in NAMES.items()}


@pytest.mark.parametrize("plan", [SIDE_BY_SIDE, APART], ids=["side by side", "apart"])
@pytest.mark.parametrize("personal", [None, "2"])
@pytest.mark.parametrize("name", ["fed_avg", "scaffold", "fed_nova", "mime_lite", *SETTINGS])
def test_an_algorithm_equals_its_oracle(name, personal, plan):
    raw, setting = clients([23, 10, 7, 35]), SETTINGS.get(name, ())
    momentum = 0.5 * (name in ("fed_nova", "mime_lite"))
    sim = simulation(
        mlp(),
        raw,
        client=fs.Client(fs.optimizers.sgd(0.1, momentum or None), 10, 2, False),
        algorithm=getattr(fs.algorithms, name)(*setting),
        personal=personal,
        plan=plan,
    )
    state, own = sim.initialize(), ["dense_1/kernel", "dense_1/bias"] if personal else []
    oracle = Oracle(name, as_in_keras(state.model), raw, *setting, momentum=momentum, personal=own)
    for cohort in ([0, 1, 3], [1, 2], [0, 2, 3]):
        state = sim.next(state, cohort)[0]
        oracle.next(cohort)
    assert_close(flat(as_in_keras(state.model)), oracle.x, 1e-4)
    assert_close(flat(as_in_keras(sim.weights_for(state, 2))), oracle.weights_for(2), 1e-4)


METHODS = {
    "median": {"server": fs.Server(a.median(), fs.optimizers.adam(0.01))},
    "mixed Krum": {"server": fs.Server(a.mixed(a.krum(1), 1)), "attack": fs.attacks.alie([2])},
    "geometric": {"server": fs.Server(a.geometric_median()), "attack": fs.attacks.min_max([2])},
    "buckets": {"server": fs.Server(a.bucketed(a.median(), 2)), "attack": fs.attacks.gaussian([2])},
    "centred": {"server": fs.Server(a.centered_clipping(0.1)), "attack": fs.attacks.sign_flip([2])},
    "Bulyan": {"server": fs.Server(a.bulyan(1)), "attack": fs.attacks.label_flip([2])},
    "clipped": {"server": fs.Server(a.clipped(a.mean(), a.adaptive(0.1, 0.5)))},
    "private": {"server": fs.Server(a.private_mean(0.1, 0.0, 4, seed=0))},
    "top_k": {"compression": fs.compression.top_k(0.2)},
    "quantize": {"compression": fs.compression.quantize(8)},
}


@pytest.mark.parametrize("name", METHODS)
def test_on_the_device_a_method_gives_what_numpy_gives(name):
    def run(plan):
        sim = simulation(mlp(), clients(range(10, 26, 2)), plan=plan, **METHODS[name])
        return sim.run(sim.initialize(), 2)

    (state, history), (expected, told) = run(SIDE_BY_SIDE), run(APART)
    assert_close(state.model, expected.model, 1e-3)
    assert history["loss"] == pytest.approx(told["loss"], 1e-3) and not any(history["skipped"])


def test_noise_is_fresh_and_of_the_right_size():
    from torch import nn

    server = fs.Server(a.private_mean(1e-3, 1000.0, 4))
    sim = simulation(
        nn.Linear(2000, 3), clients([10] * 5, (2000,)), server=server, plan=SIDE_BY_SIDE
    )
    first = sim.initialize()
    noise = [as_numpy(sim.next(first)[0].model["weight"] - first.model["weight"]) for _ in "ab"]
    assert np.std(noise) == pytest.approx(0.25, 0.05)
    assert abs(np.corrcoef(noise[0].ravel(), noise[1].ravel())[0, 1]) < 0.07
