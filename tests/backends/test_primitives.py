import copy
import itertools

import ml_dtypes
import numpy as np
import pytest
from support import assert_close, python

import fedstate as fs
from fedstate.backends.cpu import jobs, passes, threads
from fedstate.backends.networks import network
from fedstate.backends.tiles import Spec, tiling


@pytest.mark.parametrize("rows", range(1, 12))
def test_a_network_sorts_every_column_of_zeros_and_ones(rows):
    columns = np.array(list(itertools.product([0, 1], repeat=rows))).T
    expected = np.sort(columns, 0)
    for low, high, _, _ in network(rows, 0, rows):
        columns[[low, high]] = np.sort(columns[[low, high]], 0)
    np.testing.assert_array_equal(columns, expected)


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_each_value_once_and_in_order(seed):
    rng = np.random.default_rng(seed)
    shapes = [tuple(rng.integers(0, 9, rng.integers(0, 4)).tolist()) for _ in range(8)]
    leaves = [rng.random(shape) for shape in shapes]
    width = int(rng.integers(1, 60))
    plan = tiling(tuple(Spec(np.dtype(float), shape) for shape in shapes), width)
    parts = [np.asarray(leaves[p.leaf])[p.where] for tile in plan.tiles for p in tile.pieces]
    assert all(0 < tile.width <= width for tile in plan.tiles)
    np.testing.assert_array_equal(np.concatenate(parts, None), np.concatenate(leaves, None))


@pytest.mark.parametrize("clients", [3, 4, 7, 20, 33, 70])
@pytest.mark.parametrize("stacked", [False, True])
def test_threads_tiles_and_networks_agree_with_plain_numpy(clients, stacked, monkeypatch):
    monkeypatch.setattr(threads, "_LEAST_VALUES", 1)
    monkeypatch.setattr(jobs, "TILE_WIDTH", 1500)
    monkeypatch.setattr(jobs, "TILE_VALUES", 40_000)
    monkeypatch.setattr(passes, "_ROW_BYTES", 1024)
    rng = np.random.default_rng(clients)
    shapes = [(2, 4001), (7,), (), (0, 3), (300, 90), (5, 5)]
    leaves = [rng.normal(size=(clients, *shape)).astype("f4") for shape in shapes]
    leaves[4] = np.asfortranarray(leaves[4])
    values = (
        fs.Stacked(leaves) if stacked else [[x[i, ...] for x in leaves] for i in range(clients)]
    )
    weights = rng.integers(1, 9, clients)
    assert_close(fs.aggregate(values, weights), [np.average(x, 0, weights) for x in leaves])
    medians = fs.aggregate(values, aggregator=fs.aggregators.median())
    assert_close(
        medians, [np.sort(x, 0)[[(clients - 1) // 2, clients // 2]].mean(0) for x in leaves]
    )
    trimmed = fs.aggregate(values, aggregator=fs.aggregators.trimmed_mean(0))
    assert_close(trimmed, [np.sort(x, 0)[1:-1].mean(0) for x in leaves])
    flat = np.concatenate([x.reshape(clients, x[0].size) for x in leaves], 1).astype(float)
    scores = [np.sort(((flat - row) ** 2).sum(1))[1 : clients - 1].sum() for row in flat]
    chosen = fs.aggregate(values, aggregator=fs.aggregators.krum(0))
    best = np.flatnonzero(np.isclose(scores, min(scores), rtol=1e-6))
    assert any((chosen[0] == leaves[0][i]).all() for i in best)


@pytest.mark.parametrize("seed", range(12))
def test_small_leaves_of_any_layout_agree_with_plain_numpy(seed):
    rng = np.random.default_rng(seed)
    forms = [np.asarray, np.asfortranarray, lambda x: x.astype(">f4"), lambda x: x[::-1, ::-1]]
    forms = forms[: 1 + seed % 4] if seed < 8 else [lambda x: x.astype(">f4")]
    dtype = ml_dtypes.bfloat16 if seed == 4 else "f4"
    values = [
        [forms[rng.integers(len(forms))](rng.normal(size=(3, n)).astype(dtype)) for n in (2, 0, 5)]
        for _ in range(5)
    ]
    stacked = [np.array(leaf, float) for leaf in zip(*values, strict=True)]
    weights = rng.integers(0, 3, 5) + np.eye(5)[0]
    tolerance = 1e-2 if seed == 4 else 1e-5
    found = fs.aggregate(values, weights.tolist())
    assert_close(found, [np.average(x, 0, weights) for x in stacked], tolerance)
    assert type(found) is list
    found = fs.aggregate(values, aggregator=fs.aggregators.median())
    assert_close(found, [np.median(x, 0) for x in stacked], tolerance)


def test_a_rule_may_change_and_keep_the_list_that_a_primitive_gave_it():
    class Doubling(fs.aggregators.Aggregator):
        start = merge = lambda *_: ()

        def initialize(self):
            return {name: [np.zeros(2), np.zeros(3)] for name in ("sums", "kept")}

        def add(self, context, partial, cohort):
            return context.ops.weighted_sum(cohort.deltas, cohort.weights)

        def finish(self, context, partial):
            kept = copy.deepcopy(partial)
            partial[0] = 2 * partial[0]
            return fs.aggregators.Result(partial, {"sums": partial, "kept": kept})

    server = fs.Server(Doubling())
    state = server.initialize(fs.ModelWeights([np.zeros(2), np.zeros(3)]))
    state, _ = server.next(state, [fs.ClientUpdate(fs.ModelWeights([np.ones(2), np.ones(3)]), 3)])
    assert_close(state.model, [np.full(2, 6), np.full(3, 3)])
    assert [type(part) for part in state.delta_aggregate_state.values()] == [list, list]


def test_tensorflow_multiplies_in_full_precision_on_hardware_that_rounds(monkeypatch):
    tf = pytest.importorskip("tensorflow")
    from fedstate.backends.tensorflow import products

    matmul, rounded = tf.matmul, lambda x: tf.cast(tf.cast(x, tf.bfloat16), tf.float32)
    monkeypatch.setattr(tf, "matmul", lambda a, b: matmul(rounded(a), rounded(b)))
    monkeypatch.setattr(products, "_has_accelerator", lambda: True)
    x = np.random.default_rng(0).normal(size=(5, 50)).astype("f4")
    gram, _ = fs.backends.named("tensorflow").gram([tf.constant(x)], tf.zeros(5))
    assert_close(gram, x.astype(float) @ x.T)


def test_tensorflow_reports_a_devices_limit_less_what_is_in_use(monkeypatch):
    tf = pytest.importorskip("tensorflow")
    monkeypatch.setattr(tf.config.experimental, "get_memory_info", lambda _: {"current": 1000})
    # TensorFlow gives every CPU this nominal limit.
    assert fs.backends.named("tensorflow").free_memory("/device:CPU:0") == (256 << 20) - 1000


def test_a_tensorflow_device_without_statistics_says_nothing_of_its_memory(monkeypatch):
    pytest.importorskip("tensorflow")
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    code = (
        "import fedstate; print(fedstate.backends.named('tensorflow').free_memory('/device:CPU:0'))"
    )
    assert python(code) == "None\n"
