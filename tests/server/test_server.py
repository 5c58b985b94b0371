import numpy as np
import pytest
from support import assert_close, assert_identical, peak_bytes, update

import fedstate as fs
from fedstate import aggregators, optimizers

ADAM = fs.Server(optimizer=optimizers.adam(0.1))


@pytest.mark.parametrize("wrap", [list, iter])
def test_the_default_server_is_federated_averaging(arrays, wrap):
    state = fs.Server().initialize(fs.ModelWeights({"w": arrays([9, 9])}, [arrays(0, "i8"), b"id"]))
    updates = [
        update({"w": arrays([1, 2])}, 3, [arrays(10, "i8"), b"x"]),
        update({"w": arrays([5, 6])}, 1, (arrays(21, "i8"), b"y")),
    ]
    new, report = fs.Server().next(state, wrap(updates))
    assert_identical(new.model.trainable, np.array([2, 3], "f4"))
    assert_identical(new.model.non_trainable[0], np.int64(13))
    assert isinstance(new.model.trainable["w"], arrays.type) and new.model.non_trainable[1] == b"id"
    assert (new.round_num, report.round_num, report.dropped, report.skipped) == (1, 1, {}, None)
    assert_identical(state.model.trainable, np.array([9, 9], "f4"))


def test_a_state_keeps_its_kind_of_array_whatever_clients_send(kind):
    state = ADAM.initialize(fs.ModelWeights([kind([0])], [np.int64(2**40)]))
    state, _ = ADAM.next(state, [update([np.ones(1, "f4")], 1, [2**40 + 1])])
    assert isinstance(state.model.trainable[0], kind.type)
    assert isinstance(state.optimizer_state["accumulator"][0], kind.type)
    assert_identical(state.model.non_trainable, np.int64(2**40 + 1))


@pytest.mark.parametrize("wrap", [list, iter])
def test_non_finite_clients_are_dropped_reported_and_logged(arrays, wrap, caplog):
    state = fs.Server().initialize(fs.ModelWeights([arrays(0)], [arrays(0)]))
    rows = [("a", 1, 1, 1), (b"b", np.nan, 1, 1), (7, 3, 3, 1), ((1, 2), 1, np.inf, 1)]
    updates = [update([arrays(w)], n, [arrays(s)], client) for client, w, s, n in rows]
    updates.append(update([arrays(np.nan)], 0, [arrays(0)]))
    state, report = fs.Server().next(state, wrap(updates))
    assert_close(state.model, [2, 2])
    assert list(report.dropped) == [b"b", (1, 2)] and "NaN" in report.dropped[b"b"]
    assert "dropped client b'b'" in caplog.text


@pytest.mark.parametrize("rows", [[], [(5, 0), (7, 0)], [(np.nan, 1)], [(1e30, 1)]])
def test_a_skipped_round_only_advances_the_count(arrays, rows):
    state, _ = ADAM.next(ADAM.initialize(fs.ModelWeights([arrays(0)])), [update([arrays(1)])])
    new, report = ADAM.next(state, [update([arrays(value)], n) for value, n in rows])
    assert ("not be finite" if rows == [(1e30, 1)] else "too few") in report.skipped
    assert_identical((new.model, new.optimizer_state), (state.model, state.optimizer_state))
    assert new.round_num == 2


@pytest.mark.parametrize("rule", [aggregators.mean(), aggregators.median()], ids=repr)
def test_unchanged_leaves_stay_bit_identical(arrays, rule):
    server = fs.Server(rule, optimizers.adam(0.1))
    fixed = [arrays([0, -np.inf, -0.0, 0.1]), arrays(2**62 + 1, "i8"), arrays([0.3], "f2")]
    state = server.initialize(fs.ModelWeights([arrays([0.7, 0.1])], fixed))
    updates = [update([arrays([0.7, n])], n, fixed) for n in (1, 3, 7)]
    new, report = server.next(state, updates)
    assert not report.dropped and not report.skipped
    assert_identical(new.model.non_trainable, fixed)
    assert_identical(np.asarray(new.model.trainable[0])[0], np.float32(0.7))


def test_statistics_never_pass_the_optimizer(arrays):
    state = ADAM.initialize(fs.ModelWeights([arrays(0), arrays(0, "i4")], [arrays(0.05)]))
    state, _ = ADAM.next(state, [update([arrays(1), arrays(9, "i4")], 1, [arrays(0.04)])])
    assert_close(state.model, [0.1, 9, 0.04])


def test_a_mismatched_update_raises_or_is_dropped(kind):
    state = fs.Server().initialize(fs.ModelWeights([kind([0, 0])]))
    updates = [update([kind([1, 1])]), update([kind([5])], client_id="phone")]
    with pytest.raises(fs.WeightMismatchError, match=r"(?s)'phone'.*trainable\[0\]"):
        fs.Server().next(state, updates)
    state, report = fs.Server(on_mismatch="drop").next(state, updates)
    assert_close(state.model, np.ones(2))
    assert "shape" in report.dropped["phone"]


@pytest.mark.parametrize(
    ("updates", "error", "message"),
    [
        ([update([1.0], 3), update([5.0], -1)], ValueError, "weight of client 1"),
        ([update([1.0], np.nan)], ValueError, "weight of client 0"),
        ([update([1.0], "3")], TypeError, "must be a number"),
        ([update([1.0], client_id=c) for c in (5, np.int64(5))], ValueError, "5 is repeated"),
        ([([1.0], 3)], TypeError, "no ClientUpdate"),
    ],
)
def test_bad_updates_raise(updates, error, message):
    with pytest.raises(error, match=message):
        fs.Server().next(fs.ServerState(fs.ModelWeights([0.0])), updates)


def test_a_bare_state_starts_the_optimizer_and_a_foreign_one_is_refused():
    state, _ = ADAM.next(fs.ServerState(fs.ModelWeights([0.0])), [update([1.0])])
    assert state.model.trainable == [pytest.approx(0.1, 1e-4)]
    momentum = fs.Server(optimizer=optimizers.sgd(1, 0.9))
    with pytest.raises(fs.WeightMismatchError, match="reset_optimizer"):
        momentum.next(state, [])
    reset = momentum.reset_optimizer(state)
    assert_identical(reset.optimizer_state, np.zeros(()))
    assert (reset.model, reset.round_num) == (state.model, 1)


@pytest.mark.parametrize(
    "settings",
    [{"aggregator": aggregators.mean}, {"optimizer": "adam"}, {"on_mismatch": "ignore"}],
)
def test_bad_settings_raise(settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        fs.Server(**settings)


@pytest.mark.parametrize("rule", [aggregators.mean(), aggregators.clipped(aggregators.mean(), 1e9)])
def test_a_stream_needs_the_memory_of_a_few_models(rule):
    size, frozen = 500_000, [np.ones(500_000, "f4")]
    server = fs.Server(rule)
    state = server.initialize(fs.ModelWeights([np.zeros(size, "f4")], frozen))
    updates = (update([np.full(size, i, "f4")], 1, [frozen[0].copy()]) for i in range(100))
    results = []
    assert peak_bytes(lambda: results.append(server.next(state, updates))) < 12 * 8 * size
    assert_close(results[0][0].model.trainable[0][:3], np.full(3, 49.5))
