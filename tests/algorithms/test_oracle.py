"""Every algorithm against a float64 loop, with uneven clients that take part by turns."""

import itertools

import numpy as np
import pytest
from algorithm_oracle import SHAPES, Oracle, flat, loss_and_gradient
from networks import IS_KERAS_2, clients, mlp, posing_as_gpu, read_when_sampled, simulation
from networks import LOGITS as LOSS

import fedstate as fs

RAW = clients([23, 5, 40, 0, 17, 9])
TURNS = [[0, 1, 2], [4, 2], [5, 1, 0, 4], [2, 5]]
HEAD = ["dense_1/kernel", "dense_1/bias"]
# The setting of each algorithm, and the momentum of its clients.
ALGORITHMS = {
    "fed_avg": ((), 0.0),
    "scaffold": ((), 0.0),
    "fed_nova": ((), 0.5),
    "fed_dyn": ((0.3,), 0.0),
    "mime_lite": ((), 0.5),
    "fed_sam": ((0.2,), 0.0),
    "ditto": ((0.7,), 0.5),
}
PLANS = {
    "one by one": fs.Plan(vectorize=False, chunk_size=2, workers=1 if IS_KERAS_2 else 2),
    "accelerator": fs.Plan(device_states=600),
    "disk": fs.Plan(
        vectorize=False, short_batches="exact", aggregate="device", chunk_size=3, host_states=0
    ),
}


def close(found, expected):
    np.testing.assert_allclose(flat(found), expected, atol=2e-5)


def compare(name, plan, personal=(), momentum=None, lazily=False, **options):
    setting, usual = ALGORITHMS[name]
    momentum, model = usual if momentum is None else momentum, mlp()
    server_momentum = options.get("server_momentum")
    sim = fs.Simulation(
        model,
        LOSS,
        read_when_sampled(RAW) if lazily else fs.FederatedData.from_clients(RAW),
        client=fs.Client(
            fs.optimizers.sgd(0.1, momentum),
            epochs=2,
            shuffle=False,
            proximal=options.get("proximal", 0.0),
            clip_norm=options.get("clip"),
        ),
        server=fs.Server(optimizer=fs.optimizers.sgd(1.0, server_momentum)),
        algorithm=getattr(fs.algorithms, name)(*setting),
        personal=[model.layers[-1]] if personal else None,
        plan=plan,
        device=posing_as_gpu() if plan is PLANS["accelerator"] else None,
    )
    state = sim.initialize()
    oracle = Oracle(
        name, state.model, RAW, *setting, momentum=momentum, personal=personal, **options
    )
    for cohort in TURNS:
        state, report = sim.next(state, cohort)
        oracle.next(cohort)
        assert not report.dropped and not report.skipped
        close(state.model, oracle.x)
    for part in dict(state.algorithm_state).values():
        close(part, oracle.server)
    for client, memory in oracle.memory.items():
        close(state.client_states[client]["control" if name == "scaffold" else "drift"], memory)
    for client in RAW:
        close(sim.weights_for(state, client), oracle.weights_for(client))
    return sim, state, oracle


# The last plan compiles each size of batch, so it gets only the two kinds of client state.
@pytest.mark.parametrize(
    ("name", "plan"),
    [*itertools.product(ALGORITHMS, [*PLANS][:2]), ("scaffold", "disk"), ("ditto", "disk")],
)
def test_an_algorithm_equals_its_oracle_under_every_plan(name, plan):
    compare(name, PLANS[plan], lazily=plan == "disk")


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_algorithm_combines_with_personal_layers_and_all_optimizers_settings(name):
    plan = PLANS["accelerator" if len(name) % 2 else "one by one"]
    momentum = 0.0 if name == "fed_nova" else None
    sim, state, oracle = compare(
        name, plan, HEAD, momentum, proximal=0.4, clip=0.8, server_momentum=0.5
    )
    assert set(state.client_states) == {0, 1, 2, 4, 5}
    assert set(state.client_states[0]["personal"]) == set(HEAD)
    if name in ("fed_avg", "ditto"):
        test = clients([7, 300, 2100, 4, 0, 9], seed=1) | {"new": RAW[0]}
        found = sim.evaluate(state, fs.FederatedData.from_clients(test), per_client=True)
        losses = {c: loss_and_gradient(oracle.weights_for(c), *test[c])[0] for c in test if c != 4}
        assert {c: scores["loss"] for c, scores in found.items()} == pytest.approx(losses, 1e-4)
        pooled = sim.evaluate(state, RAW[0])["loss"]
        assert pooled == pytest.approx(loss_and_gradient(oracle.x, *RAW[0])[0], 1e-4)


def test_an_algorithm_can_be_debugged_uncompiled():
    compare("scaffold", fs.Plan(compile="none"), HEAD)


@pytest.mark.parametrize("options", [{"momentum": 1.0}, {"momentum": 0.0, "proximal": 1e-4}])
def test_fed_nova_counts_steps_at_the_edges_of_its_formulas(options):
    compare("fed_nova", fs.Plan(), **options)


@pytest.mark.parametrize("plan", ["one by one", "accelerator"])
def test_fine_tuning_trains_a_copy_of_each_clients_weights_until_the_next_round(plan):
    sim, state, oracle = compare("fed_avg", PLANS[plan], HEAD)
    client = fs.Client(fs.optimizers.sgd(0.05), batch_size=4, shuffle=False)
    new = fs.FederatedData.from_clients({"new": RAW[2]})
    tuned = sim.fine_tune(sim.fine_tune(state, client), client, new)
    raw = RAW | {"new": RAW[2]}
    loop = Oracle("fed_avg", state.model, raw, rate=0.05, epochs=1, batch_size=4)
    for name in raw:
        close(sim.weights_for(tuned, name), loop.descend(name, oracle.weights_for(name))[0])
        close(sim.weights_for(state, name), oracle.weights_for(name))
    assert set(tuned.client_states[0]["fine_tuned"]) == set(SHAPES)
    found = sim.evaluate(tuned, new)["loss"]
    assert found == pytest.approx(
        loss_and_gradient(flat(sim.weights_for(tuned, "new")), *RAW[2])[0], 1e-4
    )
    oracle.next([1])
    later, _ = sim.next(tuned, [1])
    for name in raw:
        close(sim.weights_for(later, name), oracle.weights_for(name))


def test_the_full_gradient_covers_rows_that_max_steps_leaves_out():
    client = fs.Client(fs.optimizers.sgd(0.1, 0.9), max_steps=1)
    sim = simulation(mlp(), RAW, client=client, algorithm=fs.algorithms.mime_lite())
    first = sim.initialize()
    rows = (np.concatenate(part) for part in zip(*RAW.values(), strict=True))
    expected = loss_and_gradient(flat(first.model), *rows)[1]
    close(sim.next(first)[0].algorithm_state["velocity"], expected)


def test_scaffold_agrees_with_declearn():
    modules = pytest.importorskip("declearn.optimizer.modules")
    from declearn.model.sklearn import NumpyVector

    client = fs.Client(fs.optimizers.sgd(0.1), shuffle=False)
    sim = simulation(mlp(), RAW, client=client, algorithm=fs.algorithms.scaffold())
    state, server = sim.initialize(), modules.ScaffoldServerModule()
    x, locals_ = flat(state.model), {name: modules.ScaffoldClientModule() for name in RAW}
    # It divides by the clients that it has seen, so all take part at first.
    for cohort in ([0, 1, 2, 4, 5], *TURNS):
        shared, ends = server.collect_aux_var(), []
        for name in cohort:
            (features, labels), y = RAW[name], x
            locals_[name].process_aux_var(shared)
            for rows in np.split(np.arange(len(labels)), range(10, len(labels), 10)):
                gradient = loss_and_gradient(y, features[rows], labels[rows])[1]
                y = y - 0.1 * locals_[name].run(NumpyVector({"all": gradient})).coefs["all"]
            server.process_aux_var(locals_[name].collect_aux_var())
            ends.append(y)
        x = np.average(ends, 0, [len(RAW[name][1]) for name in cohort])
        state, _ = sim.next(state, cohort)
        close(state.model, x)
    close(state.algorithm_state["control"], server.collect_aux_var().state.coefs["all"])
