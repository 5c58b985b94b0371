import shutil

import ml_dtypes
import numpy as np
import pytest
from oracles import pld_epsilon
from support import RELEASED, assert_close, assert_identical

pytest.importorskip("flwr", reason="the tensorflow environment runs these")

from flwr import app
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.serverapp.strategy import (
    DifferentialPrivacyServerSideFixedClipping,
    FedAdam,
    FedAvg,
    FedAvgM,
    FedYogi,
)
from flwr.supercore.task_identity import TaskIdentity

import fedstate as fs
from fedstate import aggregators as a
from fedstate.flower import Strategy, fed_adam
from fedstate.flower.records import record_of, views_of

FIRST = {
    "conv.weight": np.zeros((2, 1, 3, 3), "f4"),
    "bn.weight": np.ones(2, "f4"),
    "bn.running_var": np.full(2, 0.05, "f4"),
    "bn.num_batches_tracked": np.array(2**40),
}
BUFFERS = ["bn.running_var", "bn.num_batches_tracked"]
ADAM = fs.Server(optimizer=fs.optimizers.adam(0.1))


def record(arrays):
    return app.ArrayRecord({key: app.Array(np.asarray(value)) for key, value in arrays.items()})


def arrays_of(found):
    return {key: array.numpy() for key, array in found.items()}


class InProcess(Grid):
    """Carries real messages to a real `ClientApp` on each node. `spoil` edits a node's reply."""

    run = None
    create_message = send_and_receive = set_run = get_nodes = None

    def __init__(self, nodes=3, spoil=lambda node, content: None, judge=lambda node, metrics: None):
        self.nodes, self.rounds, self.client = range(11, 11 + nodes), [], ClientApp()

        @self.client.train()
        def train(message, context):
            rank = context.node_id - 10
            self.rounds.append(message.content["config"]["server-round"])
            old = arrays_of(message.content["arrays"])
            new = {
                key: np.asfortranarray(x + rank).reshape(x.shape)
                for key, x in reversed(old.items())
            }
            new |= {key: np.full(2, 0.04, "f4") for key in {"bn.running_var", "w"} & set(new)}
            metrics = app.MetricRecord({"num-examples": rank, "loss": float(rank)})
            content = app.RecordDict({"arrays": record(new), "metrics": metrics})
            return app.Message(spoil(context.node_id, content) or content, reply_to=message)

        @self.client.evaluate()
        def evaluate(message, context):
            metrics = app.MetricRecord({"num-examples": 1, "loss": context.node_id - 10.0})
            content = app.RecordDict({"metrics": metrics})
            return app.Message(judge(context.node_id, metrics) or content, reply_to=message)

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        self.sent = sorted(messages, key=lambda m: m.metadata.dst_node_id)
        for message in self.sent:
            vars(message.metadata)["_message_id"] = str(message.metadata.dst_node_id)
        return [message.metadata.message_id for message in self.sent]

    def pull_messages(self, message_ids):
        for message in self.sent:
            node = message.metadata.dst_node_id
            yield self.client(message, app.Context(1, node, {}, app.RecordDict(), {}))


@pytest.fixture(autouse=True)
def identity(monkeypatch):
    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)


def start(strategy, rounds=1, grid=None, arrays=FIRST, **options):
    return strategy.start(grid or InProcess(), record(arrays), rounds, **options)


def make(*arguments, **options):
    return Strategy(*arguments, fraction_evaluate=0, **options)


def test_the_default_equals_flowers_fed_avg_and_keeps_keys_and_dtypes():
    ours, theirs = start(make(), 2), start(FedAvg(fraction_evaluate=0), 2)
    found, expected = arrays_of(ours.arrays), arrays_of(theirs.arrays)
    assert [(k, x.dtype, x.shape) for k, x in found.items()] == [
        (k, x.dtype, x.shape) for k, x in FIRST.items()
    ]
    assert found.pop("bn.num_batches_tracked") == 2**40 + 4
    assert_close(found, {key: expected[key] for key in found})
    assert ours.train_metrics_clientapp == theirs.train_metrics_clientapp


@pytest.mark.parametrize("buffers", [BUFFERS, lambda key: "running" in key])
def test_buffers_bypass_the_optimizer(buffers):
    strategy = make(ADAM, buffers)
    found = arrays_of(start(strategy).arrays)
    assert_close([found["bn.weight"], found["bn.running_var"]], [np.full(2, 1.1), np.full(2, 0.04)])
    assert found["bn.num_batches_tracked"] == 2**40 + 2 and strategy.state.round_num == 1


def test_non_trainable_is_required_where_it_matters():
    for server in (ADAM, fs.Server(a.krum(0)), fs.Server(a.clipped(a.mean(), 1))):
        with pytest.raises(ValueError, match="non_trainable="):
            Strategy(server)
    with pytest.raises(ValueError, match=r"lack: \['bn.running_vra'\]"):
        start(make(ADAM, ["bn.running_vra"]))
    mask = np.array([-np.inf], "f4")
    result = start(make(fs.Server(a.median())), arrays={**FIRST, "mask": mask})
    assert_identical(
        [result.arrays[k].numpy() for k in ("bn.weight", "mask")], [np.full(2, 3, "f4"), mask]
    )


def raw(data):
    return app.Array(dtype="float32", shape=(2,), stype="numpy.ndarray", data=data)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda c: c["arrays"].update({"bn.weight": app.Array(np.ones(1, "f4"))}), "shape"),
        (lambda c: c["arrays"].update({"bn.weight": app.Array(np.ones(2))}), "dtype"),
        (lambda c: c["arrays"].update({"bn.weight": app.Array(np.full(2, np.nan, "f4"))}), "NaN"),
        (lambda c: c["arrays"].update({"extra": app.Array(np.ones(1))}), "unexpected ['extra']"),
        (lambda c: c["arrays"].update({"bn.weight": raw(b"nonsense")}), "NumPy array"),
        (
            lambda c: c["arrays"].update({"bn.weight": raw(c["arrays"]["bn.weight"].data[:-4])}),
            "NumPy array",
        ),
        (lambda c: c["metrics"].update({"num-examples": -1}), "weight"),
        (lambda c: c["metrics"].update({"num-examples": [1]}), "number"),
        (lambda c: c["metrics"].clear(), "lack"),
        (lambda c: c.__delitem__("arrays"), "one ArrayRecord"),
        (lambda c: app.Error(1, "out of battery"), "out of battery"),
    ],
)
def test_a_bad_reply_is_dropped_and_logged(spoil, reason, caplog):
    strategy = make()
    result = start(strategy, grid=InProcess(spoil=lambda node, c: spoil(c) if node == 13 else None))
    assert_close(result.arrays["bn.weight"].numpy(), np.full(2, 1 + 5 / 3))
    assert result.train_metrics_clientapp[1]["loss"] == pytest.approx(5 / 3)
    assert list(strategy.report.dropped) == [13] and reason in strategy.report.dropped[13]
    assert "dropped client 13" in caplog.text


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    expected, grid, seen = start(make(ADAM, BUFFERS), 5), InProcess(), []
    start(make(ADAM, BUFFERS, checkpoint_dir=tmp_path), 2)
    strategy = make(ADAM, BUFFERS, checkpoint_dir=tmp_path)
    result = start(strategy, 5, grid, evaluate_fn=lambda number, arrays: seen.append(number))
    assert sorted(set(grid.rounds)) == [3, 4, 5]
    assert seen == [2, 3, 4, 5] and strategy.state.round_num == 5
    for found in (result, start(strategy, 5)):
        assert_identical(arrays_of(found.arrays), arrays_of(expected.arrays))
    with pytest.raises(ValueError, match="another rule"):
        start(make(checkpoint_dir=tmp_path), 9)
    with pytest.raises(fs.WeightMismatchError, match="does not fit the arrays"):
        start(make(ADAM, BUFFERS[:1], checkpoint_dir=tmp_path), 9)


def test_a_private_run_hands_flower_no_exact_metrics():
    strategy = make(fs.Server(a.private_mean(1, 1, 3)), BUFFERS)
    result = start(strategy, 2)
    assert result.train_metrics_clientapp == {}
    assert_identical(result.arrays["bn.running_var"].numpy(), FIRST["bn.running_var"])
    assert strategy.state.delta_aggregate_state["privacy"].tolist() == [[1, 1, 0, 2]]


def test_arrays_that_the_caller_changed_are_swapped_in():
    strategy, grid = make(fs.Server(optimizer=fs.optimizers.sgd(0.5)), BUFFERS), InProcess(2)
    arrays = start(strategy, grid=grid).arrays
    arrays["bn.weight"] = app.Array(np.full(2, 100, "f4"))
    sent = grid.push_messages(strategy.configure_train(2, arrays, app.ConfigRecord(), grid))
    replies = grid.pull_messages(sent)
    arrays, _ = strategy.aggregate_train(2, replies)
    assert_close(arrays["bn.weight"].numpy(), np.full(2, 100 + 5 / 6))


def test_records_are_read_in_place_and_written_as_flower_writes_them():
    arrays = {**FIRST, "empty": np.zeros((0, 2)), "flags": np.array([True])}
    theirs = record(arrays)
    assert {k: x.data for k, x in record_of(arrays).items()} == {
        k: x.data for k, x in theirs.items()
    }
    view = views_of(theirs)["conv.weight"]
    assert np.shares_memory(view, np.frombuffer(theirs["conv.weight"].data, "u1"))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (FedAdam, fed_adam()),
        (lambda: FedAdam(eta=0.3, beta_1=0.5, tau=0.1), fed_adam(0.3, beta_1=0.5, tau=0.1)),
        (FedYogi, fs.optimizers.yogi(0.01, 0.9, 0.99, 1e-3, 0, bias_correction=False)),
        (lambda: FedAvgM(server_momentum=0.9), fs.optimizers.sgd(1.0, 0.9)),
    ],
)
def test_the_documented_optimizers_take_flowers_steps(theirs, ours):
    arrays = {"w": np.array([1, -2], "f4")}
    strategies = Strategy(fs.Server(optimizer=ours), ()), theirs()
    assert_close(*(arrays_of(start(each, 5, arrays=arrays).arrays) for each in strategies), 1e-4)


def test_flowers_optimizer_options_point_to_the_server():
    with pytest.raises(TypeError, match=r"eta: .*fed_adam"):
        Strategy(eta=0.1)


@pytest.mark.parametrize(
    "change",
    [{"num-examples": None}, {"num-examples": -1}, {"num-examples": 0}, {"loss": np.nan}],
)
def test_one_bad_evaluation_is_left_out(change):
    def judge(node, metrics):
        for name, value in change.items() if node == 13 else ():
            metrics.pop(name) if value is None else metrics.update({name: value})

    result = start(Strategy(), grid=InProcess(judge=judge))
    assert dict(result.evaluate_metrics_clientapp[1]) == {"loss": 1.5}


def test_one_clients_nan_metric_does_not_spoil_the_rounds():
    def spoil(node, content):
        content["metrics"]["loss"] = np.nan if node == 13 else 2.0

    result = start(Strategy(), grid=InProcess(spoil=spoil))
    assert result.train_metrics_clientapp[1]["loss"] == pytest.approx(2)


def test_a_private_server_asks_for_evaluation_only_if_told_to():
    server = fs.Server(a.private_mean(1, 1, 3))
    assert not start(Strategy(server, BUFFERS)).evaluate_metrics_clientapp
    assert start(Strategy(server, BUFFERS, fraction_evaluate=1.0)).evaluate_metrics_clientapp


def gaussian_epsilon(multiplier, rounds):
    return pld_epsilon((multiplier, 1, rounds))


@pytest.mark.parametrize(("fraction", "multiplier"), [(1.0, 2), (0.5, 1)])
def test_epsilon_holds_where_one_client_displaces_another(fraction, multiplier):
    strategy = make(fs.Server(a.private_mean(1, 2, 2)), BUFFERS, fraction_train=fraction)
    start(strategy, 10, InProcess(4))
    assert strategy.server.epsilon(strategy.state, 1e-5) == gaussian_epsilon(multiplier, 10)


def test_a_private_folder_of_0_2_0_is_charged_what_its_sampling_cost(tmp_path):
    shutil.copytree(RELEASED / "flower-0.2.0", tmp_path, dirs_exist_ok=True)
    for rounds in (3, 4):
        server = fs.Server(a.private_mean(1, 2, 2))
        strategy = make(server, BUFFERS, fraction_train=0.5, checkpoint_dir=tmp_path)
        start(strategy, rounds, grid := InProcess(4))
        assert grid.rounds == [rounds] * 2
        assert server.epsilon(strategy.state, 1e-5) == gaussian_epsilon(1, rounds)


def test_a_private_round_of_all_nodes_includes_those_that_joined_while_it_waited(monkeypatch):
    grid, answers = InProcess(5), [[]]
    monkeypatch.setattr(grid, "get_node_ids", lambda: answers.pop() if answers else [*grid.nodes])
    start(make(fs.Server(a.private_mean(1, 1, 5)), BUFFERS), grid=grid)
    assert len(grid.rounds) == 5


def test_a_wrapper_that_would_skip_saving_is_refused_before_any_client_trains(tmp_path):
    grid, inner = InProcess(), make(checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="checkpoint_dir needs this strategy's own start"):
        start(DifferentialPrivacyServerSideFixedClipping(inner, 0.1, 1.0, 3), grid=grid)
    assert not grid.rounds
    with pytest.raises(ValueError, match="is a URL"):
        make(checkpoint_dir="gs://bucket/run")


def test_a_resume_with_another_closure_is_refused(tmp_path):
    def run(scale, rounds):
        server = fs.Server(optimizer=fs.optimizers.sgd(lambda _: scale))
        return start(make(server, BUFFERS, checkpoint_dir=tmp_path), rounds)

    run(0.5, 1)
    assert list(run(0.5, 2).train_metrics_clientapp) == [1, 2]
    with pytest.raises(ValueError, match=r"another rule .* scale"):
        run(0.4, 3)


def test_a_run_in_which_no_round_counted_raises():
    grid = InProcess(spoil=lambda node, content: content["arrays"].clear())
    with pytest.raises(ValueError, match=r"(?s)every round was skipped.*client 11 was dropped"):
        start(make(), 2, grid)


def test_each_metric_is_over_the_clients_that_report_it():
    def judge(node, metrics):
        metrics.update({11: {"extra": 7.0}, 12: {"extra": [1.0]}, 13: {"extra": 9.0}}.get(node, {}))
        if node == 12:
            del metrics["loss"]

    result = start(Strategy(), grid=InProcess(5, judge=judge))
    assert dict(result.evaluate_metrics_clientapp[1]) == {"loss": 3.25, "extra": 8}

    def worst(contents, _):
        return app.MetricRecord({"worst": max(x["metrics"]["loss"] for x in contents)})

    result = start(Strategy(evaluate_metrics_aggr_fn=worst), grid=InProcess(5, judge=judge))
    assert dict(result.evaluate_metrics_clientapp[1]) == {"worst": 5}


def test_should_stop_sees_the_whole_run(tmp_path):
    start(make(checkpoint_dir=tmp_path), 2)
    strategy, seen = make(checkpoint_dir=tmp_path), {}

    def should_stop(number, result):
        seen[number] = list(result.train_metrics_clientapp)
        return number == 4

    start(strategy, 9, should_stop=should_stop)
    assert seen == {3: [1, 2, 3], 4: [1, 2, 3, 4]} and strategy.state.round_num == 4


def test_the_result_spans_a_resume(tmp_path):
    def run(rounds, folder=None):
        def evaluate(number, arrays):
            return app.MetricRecord({"weight": arrays["bn.weight"].numpy().tolist()})

        result = start(Strategy(checkpoint_dir=folder), rounds, evaluate_fn=evaluate)
        return {name: value for name, value in vars(result).items() if name != "arrays"}

    run(3, tmp_path)
    (tmp_path / "round-00000003.safetensors").unlink()
    assert run(4, tmp_path) == run(4) and len(run(4)["evaluate_metrics_serverapp"]) == 5
    with (tmp_path / "history/flower.jsonl").open("a") as file:
        file.write('[5, "train_met')
    assert run(6, tmp_path) == run(6, tmp_path) == run(6)


def replying(*contents):
    def reply(node, records):
        metadata = app.Metadata(1, str(node), node + 2, 1, "", "", 0.0, 1e9, "train")
        metrics = app.MetricRecord({"num-examples": 1})
        return app.Message(app.RecordDict({**records, "metrics": metrics}), metadata=metadata)

    return [reply(*pair) for pair in enumerate(contents)]


@pytest.mark.parametrize("dtype", ["f4", ml_dtypes.bfloat16, "c8", "c16"])
def test_weights_deltas_and_messages_of_any_dtype_make_one_round(dtype):
    unit = np.full((2, 3), 1 + 2j if np.dtype(dtype).kind == "c" else 1, dtype)
    strategy, message = make(), fs.compression.top_k(1).encode({"w": unit + unit})
    strategy.initialize(record({"w": unit}))
    arrays, _ = strategy.aggregate_train(
        1,
        replying(
            {"arrays": record({"w": np.asfortranarray(unit)})},
            {"delta": record({"w": unit})},
            {"compressed": record({"message": np.frombuffer(message, "u1")})},
            {"compressed": record({"message": np.frombuffer(message[:-1], "u1")})},
        ),
    )
    assert_identical(views_of(arrays), {"w": unit + unit})
    assert list(strategy.report.dropped) == [5] and "too short" in strategy.report.dropped[5]


@pytest.mark.parametrize(
    "rule",
    [a.mixed(a.median(), 1), a.rank_clipped(a.mean(), 1), a.centered_clipping(1.0)],
    ids=repr,
)
def test_todays_robust_rules_give_what_a_server_gives(rule):
    sent = [{"w": np.full(2, value, "f4")} for value in (1, 2, 4, 90)]
    strategy, first = make(fs.Server(rule), ()), {"w": np.zeros(2, "f4")}
    strategy.initialize(record(first))
    arrays, _ = strategy.aggregate_train(1, replying(*({"arrays": record(x)} for x in sent)))
    assert_close(arrays_of(arrays), fs.aggregate(sent, aggregator=rule))
