import collections
import threading
from concurrent.futures import ThreadPoolExecutor

import attrs
import ml_dtypes
import numpy as np
import pytest
from support import assert_close, assert_identical, peak_bytes, update

import fedstate as fs
from fedstate import aggregators as a
from fedstate.state.leaves import to_numpy

from_delta = fs.ClientUpdate.from_delta
RULES = [a.mean(), a.median(), a.clipped(a.mean(), 3.0), a.krum(2, 5), a.centered_clipping(2.0)]


def at_round(number, weights, server=None):
    return attrs.evolve((server or fs.Server()).initialize(weights), round_num=number)


def malformed(sound):
    weights, message = fs.ModelWeights(sound), fs.compression.quantize().encode(sound)

    class Unreadable:
        def __array__(self, *_, **__):
            raise OSError("the connection broke")

    return {
        "negative": fs.ClientUpdate(weights, -1),
        "nan count": fs.ClientUpdate(weights, np.nan),
        "text count": fs.ClientUpdate(weights, "9"),
        "huge count": fs.ClientUpdate(weights, 10**400),
        "none": fs.ClientUpdate(None, 1),
        "shape": update([x[1:] for x in sound]),
        "dtype": from_delta([x.astype("f8") for x in sound], 1),
        "unreadable": update([Unreadable() for _ in sound]),
        "nan": from_delta([x * np.nan for x in sound], 1),
        "old weights": fs.ClientUpdate(weights, 1, base_round=4),
        "stale": from_delta(sound, 1, base_round=1),
        "future": from_delta(sound, 1, base_round=6),
        "odd round": from_delta(sound, 1, base_round=4.5),
        "truncated": from_delta(message[:-1], 1),
        "foreign": from_delta(fs.compression.quantize().encode([np.ones(3)]), 1),
    }


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_threads_get_the_result_of_the_sound_updates_and_each_bad_one_is_named(rule):
    rng, server = np.random.default_rng(0), fs.Server(rule, max_staleness=3)
    origin, *deltas = ([rng.normal(size=n).astype("f4") for n in (700, 5)] for _ in range(61))
    state, sound, scaled = at_round(5, fs.ModelWeights(origin), server), [], []
    for i, delta in enumerate(deltas):
        moved = [x + d * (1 + i % 4) ** -0.5 for x, d in zip(origin, delta, strict=True)]
        scaled.append(update(moved, i + 1))
        late = fs.compression.top_k(1).encode(delta) if i % 3 else delta
        sound.append(
            from_delta(late, i + 1, i, 5 - i % 4) if i % 8 else update(moved, i + 1, (), i)
        )
    bad = [attrs.evolve(x, client_id=name) for name, x in malformed(origin).items()]
    everything = [*sound, *bad]
    everything = [everything[i] for i in rng.permutation(len(everything))]
    current = server.open(state)
    with ThreadPoolExecutor(16) as pool:
        reasons = dict(zip(everything, pool.map(current.add, everything), strict=True))
    assert current.accepted == 60
    dropping, expected = attrs.evolve(server, on_mismatch="drop"), server.next(state, scaled)[0]
    for found, report in (
        current.close(),
        dropping.next(state, everything),
        dropping.next(state, iter(everything)),
    ):
        assert_close(found, expected)
        assert report.dropped == {x.client_id: why for x, why in reasons.items() if why}
        assert set(report.dropped) == {x.client_id for x in bad}
        assert [report.staleness[i] for i in (0, 1, 2, 3, "stale")] == [0, 1, 2, 3, 4]


def test_old_weights_are_dropped_and_an_old_delta_counts(arrays):
    server = fs.Server(max_staleness=1, staleness_exponent=0)
    state = at_round(1, fs.ModelWeights([arrays([10])]))
    _, report = server.next(state, [fs.ClientUpdate(fs.ModelWeights([arrays([6])]), 1, "a", 0)])
    assert "send a delta" in report.dropped["a"] and report.skipped
    current = server.open(state)
    assert current.add(from_delta([arrays([1])], 1, "a", np.int64(0))) is None
    found = current.close()[0].model.trainable[0]
    assert isinstance(found, arrays.type) and np.asarray(found).tolist() == [11]


@pytest.mark.parametrize("rule", [a.mean(), a.median()], ids=repr)
def test_weights_that_a_delta_leaves_out_have_not_changed(rule, engine):
    def weights(w, mean, steps):
        return fs.ModelWeights(
            {"w": engine([w])}, {"mean": engine([mean]), "n": engine(steps, "i4")}
        )

    server = fs.Server(rule)
    state = server.initialize(weights(1, 10, 100))
    alone = [from_delta({"w": engine([3])}, 1), from_delta(fs.ModelWeights({"w": engine([3])}), 1)]
    found = server.next(state, alone)[0].model
    assert_identical(found, weights(4, 10, 100))
    assert found["mean"] is state.model["mean"]
    for third in (from_delta(weights(3, 6, -9), 1), fs.ClientUpdate(weights(4, 16, 91), 1)):
        current = server.open(state)
        assert not any(map(current.add, [*alone, third]))
        for new, _ in (current.close(), server.next(state, [third, *alone])):
            assert_close(new.model, weights(4, *((12, 97) if rule == a.mean() else (10, 100))))
    by_name = from_delta(collections.OrderedDict(w=engine([1]), mean=engine([2])), 1)
    assert_identical(server.next(state, [by_name])[0].model, weights(2, 12, 100))
    with pytest.raises(fs.WeightMismatchError, match=r"missing \['w'\], unexpected \['v'\]"):
        server.next(state, [from_delta({"v": engine([1]), "mean": engine([2])}, 1)])


def test_a_client_counts_once_and_a_bad_update_does_not_take_its_place():
    server = fs.Server(a.private_mean(100.0, 0, clients_per_round=1))
    current = server.open(server.initialize(fs.ModelWeights([np.zeros(1)])))
    assert "NaN" in current.add(from_delta([np.full(1, np.nan)], 1, "a"))
    for unfit in (["a"], np.nan, np.ones(2)):
        assert "hashable" in current.add(from_delta([np.ones(1)], 1, unfit))
    with ThreadPoolExecutor(8) as pool:
        reasons = list(pool.map(current.add, [from_delta([np.ones(1)], 1, np.str_("a"))] * 40))
    assert reasons.count(None) == 1 and set(reasons) == {None, "client id 'a' is repeated"}
    state, report = current.close()
    assert state.model.trainable[0] == 1 and "another of its updates counts" in report.dropped["a"]


def test_next_drops_a_repeated_id_and_a_negative_count_if_asked():
    state = fs.Server().initialize(fs.ModelWeights([np.zeros(1)]))
    sent = [
        update([np.full(1, x)], n, (), i) for x, n, i in [(1.0, 1, 7), (9.0, 1, 7), (9.0, -1, 8)]
    ]
    state, report = fs.Server(on_mismatch="drop").next(state, sent)
    assert state.model.trainable[0] == 1 and list(report.dropped) == [7, 8]


@pytest.mark.parametrize("rule", [a.mean(), a.median()], ids=repr)
def test_add_has_done_with_the_arrays_when_it_returns(rule, kind):
    server, reused = fs.Server(rule), np.zeros(3, "f4")
    state = server.initialize(fs.ModelWeights([kind(reused)], [kind(reused)]))
    current = server.open(state)
    for value in (1, 2, 3):
        reused[:] = value
        current.add(from_delta(fs.ModelWeights([reused], [reused]), 1))
    reused[:] = 99
    assert_close(current.close()[0].model, [np.full(3, 2.0)] * 2)
    assert current.add(from_delta([reused], 1)) == "the round is closed" and state.round_num == 0
    with pytest.raises(RuntimeError, match="closed already"):
        current.close()
    assert "too few" in server.open(state).close()[1].skipped


def test_close_waits_for_an_add_that_has_begun_and_others_pass_it():
    began, may_end = threading.Event(), threading.Event()

    class Slow:
        def __array__(self, *_, **__):
            began.set()
            assert may_end.wait(30)
            return np.full(1, 4.0)

    current = fs.Server().open(fs.Server().initialize(fs.ModelWeights([np.zeros(1)])))
    with ThreadPoolExecutor(2) as pool:
        slow = pool.submit(current.add, update([Slow()]))
        assert began.wait(30) and current.add(update([np.full(1, 2.0)])) is None
        closed = pool.submit(current.close)
        while current.add(update([np.zeros(1)], 0)) is None:
            pass
        may_end.set()
        assert slow.result() is None and closed.result()[0].model.trainable[0] == 3


def test_a_sum_needs_a_few_models_and_frozen_weights_cost_nothing():
    delta, frozen = [np.ones(250_000, "f4")], [np.ones(10_000_000, "f4")]
    state = fs.Server().initialize(fs.ModelWeights(delta, frozen))
    sent = [from_delta(fs.compression.quantize().encode(delta), 1)] * 100

    def serve():
        current = fs.Server().open(state)
        with ThreadPoolExecutor(16) as pool:
            assert not any(pool.map(current.add, sent))
        assert_close(current.close()[0].model.trainable, [delta[0] * 2])
        fs.Server().next(state, sent)

    serve()
    assert peak_bytes(serve) < 20e6


@pytest.mark.parametrize(
    "rule", [*RULES, a.geometric_median(), a.bucketed(a.median(), 2)], ids=repr
)
def test_a_list_with_ids_gives_the_same_bits_in_any_order_and_beside_other_threads(rule):
    rng, server = np.random.default_rng(0), fs.Server(rule)
    ids = [*range(6), *"abcdef", (1, 2)]
    sent = [update([rng.normal(size=170_000).astype("f4")], rng.random(), (), i) for i in ids]
    state = server.initialize(sent[0].model)
    orders = [[sent[i] for i in rng.permutation(len(sent))] for _ in range(4)]
    expected = server.next(state, sent)[0]
    with ThreadPoolExecutor(4) as pool:
        for found, _ in pool.map(server.next, [state] * 4, orders):
            assert_identical(found, expected)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_small_steps_add_up_in_half_precision_until_a_swap(dtype, engine):
    server = fs.Server(optimizer=fs.optimizers.adam(0.001 if dtype != np.float16 else 0.0001))
    state = server.initialize(fs.ModelWeights([engine([1], dtype), engine([1], "f4")]))
    pull = from_delta([engine([0.5], "f4"), engine([0.5], "f4")], 1)
    for _ in range(100):
        state, _ = server.next(state, [pull, from_delta([engine([0.5], dtype), engine([0.5])], 1)])
    half, full = (to_numpy(x)[0] for x in state.model.trainable)
    assert (
        half.dtype == dtype and half == dtype(full) and full > 1 + 99 * server.optimizer.rate_at(0)
    )
    state = fs.state_with_new_model_weights(state, [engine([5], dtype), engine([5], "f4")], ())
    assert to_numpy(server.next(state, [pull])[0].model.trainable[0]) == 5


@pytest.mark.parametrize(
    "optimizer", [fs.optimizers.sgd(1.0), fs.optimizers.sgd(1.0, 0.5)], ids=repr
)
def test_a_checkpoint_without_masters_goes_on(optimizer, tmp_path):
    server = fs.Server(optimizer=optimizer)
    first = server.initialize(fs.ModelWeights([np.ones(1, "f2")]))
    slots = {"velocity": [np.full(1, -2, "f4")]} if optimizer.momentum else ()
    fs.checkpoint.save(tmp_path / "old", attrs.evolve(first, optimizer_state=slots))
    for like in (None, first):
        state = fs.checkpoint.load(tmp_path / "old", like)
        state, _ = server.next(state, [from_delta([np.full(1, 1e-4, "f4")], 1)])
        assert_close(
            state.optimizer_state["master_weights"], [np.full(1, 1.0001 + bool(slots))], 1e-6
        )
