"""What holds for every rule, on every backend."""

import copy
import functools

import numpy as np
import oracles
import pytest
from support import assert_close, assert_identical, leaves, update

import fedstate as fs
from fedstate import aggregators as a
from fedstate import backends
from fedstate.server.channels import Channel, ChannelState, Contributions, ServerInputs
from fedstate.server.fold import Fold
from fedstate.state.validation import Template

RULES = {
    "mean": (a.mean(), oracles.mean),
    "unweighted": (a.mean(weighted=False), lambda x, w: x.mean(0)),
    "median": (a.median(), lambda x, w: np.median(x, 0)),
    "trimmed_mean": (a.trimmed_mean(0.29), lambda x, w: oracles.trimmed_mean(x, 0.29)),
    "krum": (a.krum(1), lambda x, w: oracles.krum(x, 1)),
    "multi_krum": (a.krum(1, 3), lambda x, w: oracles.krum(x, 1, 3)),
    "bulyan": (a.bulyan(1), lambda x, w: oracles.bulyan(x, 1)),
    "geometric_median": (a.geometric_median(), lambda x, w: oracles.geometric_median(x)),
    "weighted_geometric": (a.geometric_median(weighted=True), oracles.geometric_median),
    "clipped": (a.clipped(a.mean(), 3), lambda x, w: oracles.mean(oracles.clip(x, 3), w)),
    "zeroed": (a.zeroed(a.mean(), 1.7), lambda x, w: oracles.mean(oracles.zero(x, 1.7), w)),
    "nested": (
        a.zeroed(a.clipped(a.median(), a.adaptive(3, 0.5)), 2.1),
        lambda x, w: np.median(oracles.clip(oracles.zero(x, 2.1), 3), 0),
    ),
    "mixed_median": (a.mixed(a.median(), 2), lambda x, w: np.median(oracles.mix(x, 2), 0)),
    "mixed_clipped": (
        a.mixed(a.clipped(a.mean(), 0.9), 1),
        lambda x, w: oracles.mean(oracles.clip(oracles.mix(x, 1), 0.9), w),
    ),
    "rank_clipped": (
        a.rank_clipped(a.mixed(a.trimmed_mean(0.2), 1), 2),
        lambda x, w: oracles.trimmed_mean(oracles.mix(oracles.rank_clip(x, 2), 1), 0.2),
    ),
    "one_bucket": (a.bucketed(a.median(), 500), lambda x, w: x.mean(0)),
    "buckets_of_one": (a.bucketed(a.krum(1, 2), 1), lambda x, w: oracles.krum(x, 1, 2)),
    "centered": (a.centered_clipping(3), lambda x, w: oracles.centered_clipping(x, 3)),
    "centered_thrice": (a.centered_clipping(2, 3), lambda x, w: oracles.centered_clipping(x, 2, 3)),
    "private_mean": (a.private_mean(3, 0, 5), lambda x, w: oracles.clip(x, 3).sum(0) / 5),
    "from_function": (
        a.from_function(lambda x, w: np.dot(w, x) / len(x)),
        lambda x, w: w @ x / len(x),
    ),
}
every_rule = pytest.mark.parametrize(("rule", "oracle"), RULES.values(), ids=RULES)


def take_turns(engine, rule, turn):
    """XLA is slow to compile. Of two tests, TensorFlow runs one for a rule and JAX the other."""
    place = [own for own, _ in RULES.values()].index(rule)
    if engine.name == ("tensorflow", "jax")[(place + turn) % 2]:
        pytest.skip("the other framework compiles this one")


def as_leaves(flat):
    """Ten values as a matrix, an empty leaf, a scalar and a vector; with any leading axes."""
    lead = flat.shape[:-1]
    return [flat[..., :6].reshape(*lead, 2, 3), flat[..., :0], flat[..., 6], flat[..., 7:]]


def cohort(seed, clients):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(clients, 10)).astype("f4"), rng.integers(1, 9, clients)


@every_rule
def test_any_way_and_order_of_arrival_gives_the_oracles_result(engine, rule, oracle):
    take_turns(engine, rule, 0)
    x, weights = cohort(0, 8)
    expected = as_leaves(oracle(x.astype(float), weights))
    clients = [engine.nest(as_leaves(row)) for row in x]
    before = copy.deepcopy([[np.asarray(leaf) for leaf in client] for client in clients])
    results = [
        fs.aggregate(clients, weights, rule),
        fs.aggregate(iter(clients[::-1]), weights[::-1], rule),
        fs.aggregate(
            fs.Stacked(engine.nest(as_leaves(np.roll(x, 3, 0)))), np.roll(weights, 3), rule
        ),
    ]
    for result in results:
        assert_close(result, expected, 1e-3 if "Geometric" in repr(rule) else 1e-5)
        assert all(isinstance(leaf, engine.type) for leaf in result)
        assert {np.asarray(leaf).dtype for leaf in result} == {np.dtype("f4")}
    assert_identical(clients, before)


@every_rule
def test_a_server_counts_neither_dropped_nor_empty_clients(engine, rule, oracle):
    take_turns(engine, rule, 1)
    x, weights = cohort(1, 16)
    x[2, 0], x[9, 7], weights[[4, 12]] = np.nan, -np.inf, 0
    origin = np.linspace(-1, 1, 10, dtype="f4")
    server = fs.Server(rule, fs.optimizers.sgd(0.5, momentum=0.9))
    mixed = [np.float16(1), np.float64(1)]
    state = server.initialize(fs.ModelWeights(engine.nest(as_leaves(origin) + mixed)))
    updates = [
        update(engine.nest(as_leaves(origin + row) + mixed), n)
        for row, n in zip(x, weights, strict=True)
    ]
    state, report = server.next(state, updates)
    sound = np.setdiff1d(range(16), [2, 9, 4, 12])
    expected = origin + 0.5 * oracle(x[sound].astype(float), weights[sound])
    assert_close(state.model.trainable[:4], as_leaves(expected), 1e-3)
    assert_identical(state.model.trainable[4:], mixed)
    assert list(report.dropped) == [2, 9]


@every_rule
def test_any_chunking_and_merge_order_agree(engine, rule, oracle):
    x, weights = cohort(2, 9)
    ops, template = backends.named(engine.name), Template(as_leaves(x[0]))
    fold = Fold(ops, [Channel("delta", template.specs, rule)])
    keys = rule.private_rule and rule.private_rule.draw_keys(4, 0)
    inputs = ServerInputs({"delta": ChannelState(None, rule.initialize_for(template.specs))}, keys)

    def add(partial, rows):
        values = engine.nest(as_leaves(x[rows]))
        chunk = Contributions({"delta": values}, weights[rows], engine(rows, "i4"))
        return fold.add(inputs, partial, chunk, screen=True)[0]

    parts = [add(add(None, [5]), [0, 1, 7]), fold.start(inputs), add(None, [8, 2, 3, 4, 6])]
    merged = functools.reduce(fold.merge, parts), fold.merge(parts[2], parts[0])
    for partial in merged:
        found = fold.finish(inputs, partial).channels["delta"].values
        assert_close(found, as_leaves(oracle(x.astype(float), weights)), 1e-3)


@every_rule
@pytest.mark.parametrize("clients", [1, 2, 3, 7, 12, 33, 65, 100, 200])
@pytest.mark.parametrize("flavour", ["ties", "outlier", "huge", "non_finite"])
@pytest.mark.filterwarnings("ignore:dropped client")
def test_awkward_cohorts_follow_float64_oracles(rule, oracle, clients, flavour):
    x, weights = cohort(clients, clients)
    name, scale = repr(rule), 1.0
    if flavour == "ties":
        x[clients // 2 :] = x[: clients - clients // 2]
    elif flavour == "outlier" and clients > 2 and "weighted=True, max" not in name:
        x[1] *= 1e30 if "Geometric" not in name else 1e15
    elif flavour == "huge" and "Function" not in name:
        x *= (scale := 1e36)
    elif flavour == "non_finite":
        x[1::5, 3] = np.nan
    sound = np.isfinite(x).all(1)
    if sound.sum() < rule.min_clients:
        with pytest.raises(ValueError, match="too few clients"):
            fs.aggregate(list(x), weights, rule)
        return
    found = fs.aggregate(list(x), weights, rule).astype(float)
    x, weights = x[sound].astype(float), weights[sound]
    if "Geometric" in name:
        # The point need not be unique, but its sum of distances is.
        weights = weights if rule.weighted else np.ones(len(x))
        x, found = x / scale, found / scale
        best = oracles.geometric_median(x, weights)
        excess = weights @ (np.linalg.norm(x - found, axis=1) - np.linalg.norm(x - best, axis=1))
        assert excess <= 1e-3 * weights.sum() + 1e-15 * np.abs(x).sum()
    else:
        expected = oracle(x, weights)
        np.testing.assert_allclose(found, expected, 1e-4, 1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("name", ["median", "trimmed_mean", "multi_krum", "bulyan", "clipped"])
def test_large_awkward_cohorts_on_every_backend(engine, name):
    (rule, oracle), (x, weights) = RULES[name], cohort(5, 70)
    x[:9], x[9], x[10, 0] = x[20:29], 3e38 * (-1) ** np.arange(10) / 4, np.inf
    with pytest.warns(RuntimeWarning, match="dropped client 10"):
        found = fs.aggregate(fs.Stacked(engine(x)), weights, rule)
    assert_close(found, oracle(np.delete(x, 10, 0).astype(float), np.delete(weights, 10)), 1e-4)


def test_a_users_rule_may_widen_its_result_and_use_common_operations(engine):
    class Tamed(fs.aggregators.Aggregator):
        start = merge = lambda *_: ()

        def add(self, context, partial, cohort):
            ops, (x,) = context.ops, cohort.deltas
            size = ops.log(1 + ops.mean(ops.square(ops.clip(ops.abs(x), 0, 2)), 0))
            size = ops.where(ops.any(x > 0, 0), size, ops.zeros_like(size))
            return [ops.cast(ops.expand_dims(size, 0)[0], context.dtype) / context.number(2)]

        def finish(self, context, partial):
            return fs.aggregators.Result(partial)

    found = fs.aggregate([engine([1, -1]), engine([-5, -1])], aggregator=Tamed())
    assert leaves(found)[0].dtype == np.float32
    assert_close(found, np.array([np.log(3.5) / 2, 0]))


def test_a_function_measures_and_names_clients():
    def small(deltas, weights):
        chosen = np.abs(deltas).max(1) < 5
        return deltas[chosen].mean(0), {"selected": chosen, "largest": deltas.max()}

    server = fs.Server(fs.aggregators.from_function(small))
    sent = {"a": np.nan, "b": 1.0, "c": 9.0, "d": 3.0}
    updates = [update([np.full(2, value)], client_id=name) for name, value in sent.items()]
    state, report = server.next(server.initialize(fs.ModelWeights([np.zeros(2)])), updates)
    assert_close(state.model, [np.full(2, 2)])
    assert report.measurements == {"selected": ["b", "d"], "largest": 9}
