import asyncio
import collections
import functools

import numpy as np
import oracles
import pytest
from support import RELEASED, assert_close, assert_identical, leaves, update

tff = pytest.importorskip("tensorflow_federated", reason="the tff environment runs these")

import psutil
import tensorflow as tf
from networks import IN_ORDER, LOGITS, clients, fit_each, layers, mlp, simulation

import fedstate as fs
import fedstate.tff as blocks
from fedstate import aggregators as a
from fedstate import optimizers

RAW = {i: (x.astype("f4"), y) for i, (x, y) in clients([23, 4, 41]).items()}
DATASETS = [tf.data.Dataset.from_tensor_slices(rows).batch(10) for rows in RAW.values()]
VALUE_TYPE = tff.to_type(collections.OrderedDict(w=(np.float32, [2, 2]), b=np.float32))
WEIGHT_TYPE = tff.TensorType(np.float32)


@pytest.fixture(scope="module", autouse=True)
def end_the_worker_that_tff_starts():
    before = set(psutil.Process().children())
    yield
    for child in set(psutil.Process().children()) - before:
        child.kill()


def tff_model(*middle):
    return tff.learning.models.from_keras_model(
        mlp(*(make() for make in middle)), LOGITS, DATASETS[0].element_spec
    )


def values_of(x):
    return [collections.OrderedDict(w=row[:4].reshape(2, 2), b=row[4]) for row in x.astype("f4")]


def flat(value):
    return np.append(value["w"], value["b"])


@pytest.fixture
def state():
    weights = fs.ModelWeights(
        collections.OrderedDict(b=np.ones(2), a=np.ones((1, 1))), [np.int64(3)]
    )
    return fs.Server(optimizer=optimizers.adam(0.1)).initialize(weights)


NEW = [np.full(2, 5.0), np.full((1, 1), 6.0)], [np.int64(2**40)]


def test_the_swap_inside_computations(state):
    types = [blocks.type_of(value) for value in (state, *NEW)]
    local = tff.tensorflow.computation(fs.state_with_new_model_weights, *types)
    placed = [tff.FederatedType(kind, tff.SERVER) for kind in types]
    federated = tff.federated_computation(blocks.swap_at_server, *placed)
    for swap in (local, federated):
        new = swap(state, *NEW)
        assert type(new) is fs.ServerState and list(new.model.trainable) == ["b", "a"]
        assert_identical(new.model, NEW)
        assert_close(dict(new.optimizer_state), state.optimizer_state)
    with pytest.raises(Exception, match="holds NaN"):
        federated(state, [np.full(2, np.nan), NEW[0][1]], NEW[1])
    placed[1] = tff.FederatedType(blocks.type_of([np.ones(2), np.ones(1)]), tff.SERVER)
    with pytest.raises(fs.WeightMismatchError, match=r"tensor type differs in shape"):
        tff.federated_computation(blocks.swap_at_server, *placed)


def test_the_swap_takes_a_struct(state):
    struct = tff.structure.from_container(state, recursive=True)
    new = fs.state_with_new_model_weights(struct, tff.structure.from_container(NEW[0]), NEW[1])
    assert type(new) is fs.ServerState and type(new.model.non_trainable) is list
    assert type(new.model.trainable) is type(new.optimizer_state) is collections.OrderedDict
    assert_identical(new.model, NEW)


def test_tffs_own_state_is_swapped_converted_and_saved_without_loss(tmp_path):
    process = tff.learning.algorithms.build_weighted_fed_avg(
        tff_model,
        tff.learning.optimizers.build_sgdm(0.1),
        tff.learning.optimizers.build_adam(0.1),
        model_aggregator=tff.learning.robust_aggregator(),
    )
    state = process.next(process.initialize(), DATASETS).state
    ours = blocks.from_tff_state(state, round_num=1)
    fs.checkpoint.save(tmp_path / "state", ours)
    back = blocks.to_tff_state(fs.checkpoint.load(tmp_path / "state", like=ours))
    tf.nest.assert_same_structure(back, state)
    assert_identical(process.next(back, DATASETS).state, process.next(state, DATASETS).state)
    zeros = [np.zeros_like(w) for w in ours.model.trainable]
    swapped = fs.state_with_new_model_weights(state, zeros, [])
    assert type(swapped) is type(state) and swapped.finalizer is state.finalizer
    assert_identical(process.get_model_weights(swapped).trainable, zeros)


@pytest.mark.parametrize(
    ("rule", "oracle"),
    [
        (a.mean(), oracles.mean),
        (a.median(), lambda x, w: np.median(x, 0)),
        (a.trimmed_mean(0.2), lambda x, w: oracles.trimmed_mean(x, 0.2)),
        (a.krum(2, 3), lambda x, w: oracles.krum(x, 2, 3)),
        (a.bulyan(2), lambda x, w: oracles.bulyan(x, 2)),
        (a.geometric_median(), lambda x, w: oracles.geometric_median(x)),
        (a.clipped(a.median(), a.adaptive(2, 0.5)), lambda x, w: np.median(oracles.clip(x, 2), 0)),
        (a.zeroed(a.mean(), 1.5), lambda x, w: oracles.mean(oracles.zero(x, 1.5), w)),
        (
            a.rank_clipped(a.mixed(a.median(), 5), 5),
            lambda x, w: np.median(oracles.mix(oracles.rank_clip(x, 5), 5), 0),
        ),
        (a.bucketed(a.median(), 1), lambda x, w: np.median(x, 0)),
        (a.centered_clipping(2), lambda x, w: oracles.centered_clipping(x, 2)),
        (a.centered_clipping(1, 3), lambda x, w: oracles.centered_clipping(x, 1, 3)),
        (a.from_function(lambda x, w: tf.reduce_max(x, 0)), lambda x, w: x.max(0)),
    ],
)
def test_every_rule_is_a_factory(rule, oracle):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(75, 5)).astype("f4"), rng.integers(1, 9, 75).astype("f4")
    x[3, 0], weights[5] = np.nan, 0
    process = blocks.aggregation_factory(rule).create(VALUE_TYPE, WEIGHT_TYPE)
    state = process.initialize()
    output = process.next(state, values_of(x), list(weights))
    sound = np.setdiff1d(range(75), [3, 5])
    assert_close(flat(output.result), oracle(x[sound].astype(float), weights[sound]), 1e-4)
    assert (output.measurements["dropped"], output.measurements["skipped"]) == (1, False)
    if "Krum" in repr(rule):
        best = sound[oracles.krum_order(x[sound].astype(float), 2)[:3]]
        assert list(output.measurements["selected"]) == sorted(best)
    for rows in ([3], []):
        output = process.next(state, values_of(x[rows]), [1.0] * len(rows))
        assert output.measurements["skipped"] and not flat(output.result).any()
        assert_identical(output.state, state)


def test_small_steps_add_up_in_half_precision():
    optimizer = blocks.optimizer(optimizers.sgd(1e-4))

    @tff.tensorflow.computation(tff.TensorType(np.float16))
    def hundred_steps(weight):
        first = optimizer.initialize(tf.TensorSpec((), tf.float16)), weight
        step = functools.partial(optimizer.next, gradients=np.float16(-1))
        return tf.while_loop(lambda *_: True, step, first, maximum_iterations=100)[1]

    assert hundred_steps(np.float16(1)) == np.float16(1.01)


def test_factories_work_inside_tffs_wrappers_and_refuse_bad_input():
    x = np.random.default_rng(0).normal(size=(9, 5))
    inner = blocks.aggregation_factory(a.median(), weighted=False)
    process = tff.aggregators.clipping_factory(1.0, inner).create(VALUE_TYPE)
    result = process.next(process.initialize(), values_of(x)).result
    assert_close(flat(result), np.median(oracles.clip(x, 1), 0))
    process = blocks.aggregation_factory(a.mean()).create(tff.TensorType(np.int64), WEIGHT_TYPE)
    assert_identical(process.next((), [10, 2**40], [1.0, 1.0]).result, np.int64(2**39 + 5))
    with pytest.raises(Exception, match="weight is negative"):
        process.next((), [1, 5], [3.0, -1.0])
    with pytest.raises(TypeError, match="cannot aggregate int32"):
        blocks.aggregation_factory(a.private_mean(1, 1, 4), False).create(tff.TensorType(np.int32))


@pytest.mark.parametrize("kind", ["clipped", "zeroed", "private"])
def test_adaptive_norms_follow_tffs_own_round_by_round(kind):
    if kind == "private":
        rule = a.private_mean(a.adaptive(0.5, 0.7, 0.3), 0, 10)
        theirs = tff.aggregators.DifferentiallyPrivateFactory.gaussian_adaptive(
            0.0, 10, 0.5, 0.7, 0.3
        )
    else:
        rule = getattr(a, kind)(
            a.mean(False), a.adaptive(0.5, 0.7, 0.3, multiplier=2, increment=0.1)
        )
        norm = tff.aggregators.PrivateQuantileEstimationProcess.no_noise(0.5, 0.7, 0.3, 2.0, 0.1)
        wrap = {
            "clipped": tff.aggregators.clipping_factory,
            "zeroed": tff.aggregators.zeroing_factory,
        }
        theirs = wrap[kind](norm, tff.aggregators.UnweightedMeanFactory())
    processes = [f.create(VALUE_TYPE) for f in (theirs, blocks.aggregation_factory(rule, False))]
    states, server = [process.initialize() for process in processes], fs.Server(rule)
    zeros = values_of(np.zeros((1, 5)))[0]
    state, rng = server.initialize(fs.ModelWeights(zeros)), np.random.default_rng(0)
    for _ in range(12):
        values = values_of(rng.normal(size=(8, 5)) * rng.random((8, 1)))
        outputs = [process.next(s, values) for process, s in zip(processes, states, strict=True)]
        states = [output.state for output in outputs]
        state, _ = server.next(
            fs.state_with_new_model_weights(state, zeros, ()), map(update, values)
        )
        assert_close(outputs[1].result, outputs[0].result)
        assert_close(state.model.trainable, outputs[0].result)


@pytest.mark.parametrize("seed", [None, 3])
def test_private_noise_is_fresh_in_each_execution_unless_it_has_a_seed(seed):
    factory = blocks.aggregation_factory(a.private_mean(1, 1, 4, seed), weighted=False)
    process = factory.create(tff.to_type([(np.float32, [20_000])] * 2))
    state, zeros = process.initialize(), [[np.zeros(20_000, "f4")] * 2] * 3
    first, again = process.next(state, zeros), process.next(state, [])
    later = process.next(first.state, zeros)
    draws = np.array([*first.result, *later.result, *([] if seed else again.result)])
    assert np.abs(draws.std(1) - 0.25).max() < 0.01
    assert np.abs(np.corrcoef(draws) - np.eye(len(draws))).max() < 0.05
    assert (first.result[0] == again.result[0]).all() == bool(seed)
    assert later.state["privacy"].tolist() == [[1, 1, bool(seed), 2]]
    assert list(first.measurements) == ["clip_norm", "noise_stddev", "skipped"]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (optimizers.sgd(0.7, 0.9), tff.learning.optimizers.build_sgdm(0.7, 0.9)),
        (optimizers.adam(0.05), tff.learning.optimizers.build_adam(0.05)),
        (optimizers.yogi(0.05), tff.learning.optimizers.build_yogi(0.05)),
        (optimizers.adagrad(0.5), tff.learning.optimizers.build_adagrad(0.5)),
    ],
    ids=["sgd", "adam", "yogi", "adagrad"],
)
def test_three_rounds_equal_tffs_fed_avg(ours, theirs):
    server, start = fs.Server(optimizer=ours), fs.ModelWeights.from_model(mlp())
    sim = simulation(mlp(), RAW, client=IN_ORDER, server=server)
    simulated, history = sim.run(sim.initialize(start), 3)

    def fed_avg(*arguments, **options):
        process = tff.learning.algorithms.build_weighted_fed_avg(tff_model, *arguments, **options)
        state = fs.state_with_new_model_weights(process.initialize(), start.trainable, [])
        for _ in range(3):
            state = process.next(state, DATASETS).state
        return state.global_model_weights

    expected = fed_avg(tff.learning.optimizers.build_sgdm(0.1), theirs)
    adapted = map(blocks.optimizer, (optimizers.sgd(0.1), ours))
    with_blocks = fed_avg(*adapted, model_aggregator=blocks.aggregation_factory(a.mean()))
    process = blocks.build_process(tff_model, optimizers.sgd(0.1), server)
    state = fs.state_with_new_model_weights(process.initialize(), start.trainable, [])
    for _ in range(3):
        state, metrics = process.next(state, DATASETS)
    for found in (with_blocks, state.model, simulated.model):
        assert_close(found, expected, 1e-4)
    assert state.round_num == 3
    assert metrics["train"]["loss"] == pytest.approx(history[-1]["loss"], abs=1e-4)
    # Each takes over the other's state.
    assert_close(process.next(simulated, DATASETS)[0].model, sim.next(state)[0].model, 1e-4)


def test_a_process_aggregates_batch_norm_drops_clients_and_broadcasts():
    batch_norm = functools.partial(layers.BatchNormalization, momentum=0.8)
    model = mlp(batch_norm())
    start, (expected, _) = fs.ModelWeights.from_model(model), fit_each(model, RAW)

    @tff.federated_computation(
        tff.FederatedType(np.int32, tff.SERVER),
        tff.FederatedType(blocks.type_of(start), tff.SERVER),
    )
    def count_and_broadcast(count, weights):
        count = tff.federated_map(tff.tensorflow.computation(lambda n: n + 1), count)
        return tff.templates.MeasuredProcessOutput(count, tff.federated_broadcast(weights), count)

    first = tff.federated_computation(lambda: tff.federated_value(0, tff.SERVER))
    process = blocks.build_process(
        lambda: tff_model(batch_norm),
        optimizers.sgd(lambda round_num: 0.1 if round_num < 1 else 0.0),
        broadcast_process=tff.templates.MeasuredProcess(first, count_and_broadcast),
    )
    state = fs.state_with_new_model_weights(
        process.initialize(), start.trainable, start.non_trainable
    )
    broken = DATASETS[0].map(lambda x, y: (x * np.nan, y))
    state, metrics = process.next(state, [*DATASETS, broken, DATASETS[0].take(0)])
    assert_close(state.model, expected, 1e-4)
    assert (metrics["aggregation"]["dropped"], metrics["train"]["num_examples"]) == (1, 68)
    skipped, metrics = process.next(state, [broken])
    assert_identical(skipped.model, state.model)
    assert (skipped.round_num, skipped.model_broadcast_state, metrics["broadcast"]) == (2, 2, 2)
    assert_identical(process.next(state, DATASETS)[0].model.trainable, state.model.trainable)


@pytest.mark.parametrize(
    "rule", [a.clipped(a.median(), a.adaptive(0.1, 0.5)), a.private_mean(0.1, 0, 3)]
)
def test_a_process_equals_a_simulation_under_other_rules(rule):
    server = fs.Server(rule, optimizers.sgd(lambda round_num: 1 / (1 + round_num), 0.5))
    sim = simulation(mlp(), RAW, client=IN_ORDER, server=server)
    process = blocks.build_process(tff_model, tff.learning.optimizers.build_sgdm(0.1), server)
    state = expected = sim.initialize()
    for _ in range(2):
        (state, _), (expected, _) = process.next(state, DATASETS), sim.next(expected)
    for found, wanted in zip(leaves(state), leaves(expected), strict=True):
        assert_close(found, wanted, 1e-4)


def test_an_optimizer_takes_schedules_sparse_and_missing_gradients():
    optimizer = blocks.optimizer(optimizers.sgd(lambda step: 1.0 if step < 1 else 0.5))
    weights = {"dense": tf.zeros(2), "unused": tf.ones(1)}
    sparse = tf.IndexedSlices(tf.ones(1), tf.constant([1]), tf.constant([2]))
    state = optimizer.initialize(tf.nest.map_structure(tf.TensorSpec.from_tensor, weights))
    for _ in range(2):
        state, weights = optimizer.next(state, weights, {"dense": sparse, "unused": None})
    assert_close(weights, [np.array([0, -1.5]), np.ones(1)])


def test_program_state_is_kept_in_checkpoints(state, tmp_path):
    source = tff.program.DatasetDataSourceIterator(
        DATASETS, tff.FederatedType(tff.SequenceType(np.int32), tff.CLIENTS)
    )

    async def program():
        manager = blocks.ProgramStateManager(tmp_path, keep=2)
        assert await manager.load_latest(None) == (None, 0) and await manager.get_versions() is None
        for version in (1, 2, 3):
            await manager.save((state, version, source), version)
        with pytest.raises(tff.program.ProgramStateExistsError):
            await manager.save(0, 3)
        with pytest.raises(tff.program.ProgramStateNotFoundError):
            await manager.load(1, None)
        with pytest.raises(fs.WeightMismatchError, match="differ"):
            await manager.load(2, (state, None))
        assert await manager.get_versions() == [2, 3]
        (tmp_path / "round-00000003.safetensors").write_bytes(b"")
        return await manager.load_latest((state, None, source))

    (found, number, iterator), version = asyncio.run(program())
    assert_identical(found, state)
    assert (number, version, len(iterator.select(2))) == (2, 2, 2)


def test_client_data_runs_on_our_round_loop():
    client_data = tff.simulation.datasets.TestClientData(
        {f"c{i}": collections.OrderedDict(pixels=x, label=y) for i, (x, y) in RAW.items()}
    ).preprocess(lambda rows: rows.map(lambda row: (row["pixels"], row["label"])))
    data = fs.FederatedData.from_client_data(client_data)
    assert data.client_ids == ("c0", "c1", "c2")
    model = mlp()
    sim = fs.Simulation(model, LOGITS, data, client=IN_ORDER)
    assert_close(sim.next(sim.initialize())[0].model, fit_each(model, RAW)[0], 1e-4)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (optimizers.sgd(0.7), tff.learning.optimizers.build_sgdm(0.7)),
        (optimizers.sgd(0.7, 0.9), tff.learning.optimizers.build_sgdm(0.7, 0.9)),
        (optimizers.adam(0.05), tff.learning.optimizers.build_adam(0.05)),
        (optimizers.yogi(0.05), tff.learning.optimizers.build_yogi(0.05)),
        (optimizers.adagrad(0.5), tff.learning.optimizers.build_adagrad(0.5)),
    ],
    ids=["sgd", "momentum", "adam", "yogi", "adagrad"],
)
def test_every_hyperparameter_is_read_and_obeyed_as_by_tffs_optimizer(ours, theirs):
    results = []
    for optimizer in (blocks.optimizer(ours), theirs):
        weights, state = [tf.ones(2)], optimizer.initialize([tf.TensorSpec([2])])
        given = optimizer.get_hparams(state)
        changed = collections.OrderedDict((name, 0.3) for name in given)
        state = optimizer.set_hparams(state, changed)
        assert optimizer.get_hparams(state) == changed
        for gradient in ([1.0, -2], [0.5, 3]):
            state, weights = optimizer.next(state, weights, [tf.constant(gradient)])
        with pytest.raises(KeyError, match="beta_3"):
            optimizer.set_hparams(state, {"beta_3": 0.1})
        results.append((given, weights))
    assert results[0][0] == results[1][0]
    assert_close(results[0][1], results[1][1])


@pytest.mark.parametrize("shape", [(), (1,), (3, 2)])
@pytest.mark.parametrize("wrap", [lambda function: function, tf.function])
def test_a_gradient_of_another_shape_is_refused(shape, wrap):
    optimizer = blocks.optimizer(optimizers.sgd(0.1))
    state = optimizer.initialize([tf.TensorSpec([2])])
    with pytest.raises(ValueError, match="gradient 0 does not fit"):
        wrap(optimizer.next)(state, [tf.ones(2)], [tf.ones(shape)])


def test_an_optimizers_state_of_0_2_0_goes_on():
    process = tff.learning.algorithms.build_weighted_fed_avg(
        tff_model, tff.learning.optimizers.build_sgdm(0.1), blocks.optimizer(optimizers.adam(0.1))
    )
    first, folder = process.initialize(), RELEASED / "tff-0.2.0"
    loaded = fs.checkpoint.load(folder / "state.safetensors", like=blocks.from_tff_state(first))
    kept, _ = asyncio.run(blocks.ProgramStateManager(folder).load_latest(first))
    for state in (blocks.to_tff_state(loaded), kept):
        state = process.next(state, DATASETS).state
        assert state.finalizer["slots"]["step"] == 2
        assert process.get_hparams(state)["finalizer"]["beta_2"] == np.float32(0.999)


def test_a_process_normalises_by_the_states_statistics():
    model = mlp(layers.Normalization())
    model.layers[1].adapt(np.random.default_rng(0).normal(3, 5, (50, 6)))
    start, (expected, _) = fs.ModelWeights.from_model(model), fit_each(model, RAW)
    process = blocks.build_process(lambda: tff_model(layers.Normalization), optimizers.sgd(0.1))
    state = fs.state_with_new_model_weights(
        process.initialize(), start.trainable, start.non_trainable
    )
    assert_close(process.next(state, DATASETS)[0].model, expected, 1e-4)


def test_a_model_that_was_built_before_tff_traced_another_still_works():
    model = mlp()
    expected, _ = fit_each(model, RAW)

    def after_tracing(call):
        tff.tensorflow.computation(lambda: tff_model().trainable_variables)
        return call()

    sim = after_tracing(lambda: simulation(model, RAW, client=IN_ORDER))
    first = after_tracing(sim.initialize)
    state, _ = after_tracing(lambda: sim.next(first))
    after_tracing(lambda: state.model.assign_weights_to(model))
    assert_close(after_tracing(lambda: fs.ModelWeights.from_model(model)), expected, 1e-4)


def test_a_measurement_does_not_hide_the_number_dropped():
    rule = a.from_function(lambda x, w: (x[0], {"dropped": tf.constant(7)}))
    process = blocks.aggregation_factory(rule, weighted=False).create(VALUE_TYPE)
    measured = process.next((), values_of(np.ones((2, 5)))).measurements
    assert (measured["dropped"], measured["aggregator_dropped"]) == (0, 7)


def test_client_states_are_refused_and_not_lost(tmp_path):
    state = fs.ServerState(fs.ModelWeights([1.0]), client_states={"a": {"count": 1}})
    manager = blocks.ProgramStateManager(tmp_path)
    for call in (
        blocks.type_of,
        blocks.to_tff_state,
        lambda x: asyncio.run(manager.save([x], 1)),
    ):
        with pytest.raises(ValueError, match="TFF's clients have no ids"):
            call(state)
