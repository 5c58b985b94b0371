"""Every public call, on models and data of three sizes, in many small parts and in few large."""

from __future__ import annotations

import collections
import pathlib
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import fedstate as fs
from benchmarks.aggregation import RULES, flower_ms, strategy_ms
from benchmarks.timing import median_ms, print_table, seconds
from benchmarks.workloads import DENSE_MODELS, dense_shapes, random_updates

Times = Iterator[tuple[str, float | None]]

_CLIENTS, _BUDGET = 16, 0.15
# Rows and clients.
_DATA = {
    "1k in 10": (1_000, 10),
    "60k in 6k": (60_000, 6_000),
    "60k in 10": (60_000, 10),
    "600k in 60k": (600_000, 60_000),
    "600k in 10": (600_000, 10),
}


def on_weights() -> None:
    _table("16 clients, in ms", DENSE_MODELS, _weights)


def on_models() -> None:
    _table("Keras models, in ms", DENSE_MODELS, _model)


def on_tensors() -> None:
    _table("PyTorch modules, 16 clients, in ms", DENSE_MODELS, _tensors)


def on_data() -> None:
    _table("Rows of 100 values in clients, in ms", _DATA, _data)


def _table(title: str, cases: dict[str, Any], timed: Callable[..., Times]) -> None:
    rows = collections.defaultdict(list)
    for case in cases.values():
        for name, time in timed(*case):
            rows[name].append(time)
    print_table([title, *cases], [[name, *times] for name, times in rows.items()])


def _ms(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> float:
    return median_ms(partial(function, *arguments, **keywords), _BUDGET)


def _weights(layers: int, width: int) -> Times:
    from flwr.app import ArrayRecord
    from flwr.serverapp import strategy

    from fedstate.flower import Strategy

    updates, counts = random_updates(dense_shapes(layers, width), _CLIENTS), [*range(1, 17)]
    sent = [fs.ClientUpdate(fs.ModelWeights(u), n) for u, n in zip(updates, counts, strict=True)]
    adam = fs.Server(optimizer=fs.optimizers.adam(0.01))
    state = adam.initialize(sent[0].model)
    yield "Server.initialize", _ms(adam.initialize, sent[0].model)
    yield "swap", _ms(fs.state_with_new_model_weights, state, updates[1], [])
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "state")
        yield "checkpoint.save, with Adam's slots", _ms(fs.checkpoint.save, path, state)
        yield "checkpoint.load", _ms(fs.checkpoint.load, path, state)
    yield "Server.next, mean and Adam", _ms(adam.next, state, sent)
    state = fs.Server().initialize(sent[0].model)
    yield "Server.next, mean of a generator", _ms(lambda: fs.Server().next(state, iter(sent)))
    for name, rule in RULES.items():
        yield f"{name}: aggregate", _ms(fs.aggregate, updates, counts, rule)
        yield f"{name}: Server.next", _ms(fs.Server(rule).next, state, sent)
        ours = Strategy(fs.Server(rule), non_trainable=())
        ours.initialize(ArrayRecord(updates[0]))
        yield f"{name}: Strategy", strategy_ms(ours, updates, counts, turns=2)
        if theirs := {"mean": strategy.FedAvg, "median": strategy.FedMedian}.get(name):
            yield f"{name}: Flower's NumPy", flower_ms(name, updates, counts, _BUDGET)
            yield f"{name}: Flower's strategy", strategy_ms(theirs(), updates, counts, turns=2)


def _tensors(layers: int, width: int) -> Times:
    import torch

    def build() -> Any:
        return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))

    dicts, module = [build().state_dict() for _ in range(_CLIENTS)], build()
    arrays = [{name: x.numpy() for name, x in one.items()} for one in dicts]
    for name in ("mean", "median"):
        fs.aggregate(arrays, None, RULES[name])
        yield f"{name} of NumPy arrays", _ms(fs.aggregate, arrays, None, RULES[name])
        yield f"{name} of state_dicts", _ms(fs.aggregate, dicts, None, RULES[name])
    yield "ModelWeights.from_model", _ms(fs.ModelWeights.from_model, module)
    server = fs.Server()
    state = server.initialize(fs.ModelWeights.from_model(module))
    yield "assign_weights_to", _ms(state.model.assign_weights_to, module)
    yield "Server.next", _ms(server.next, state, [fs.ClientUpdate(one, 1) for one in dicts])
    yield from _simulated(module, torch.nn.MSELoss(), width)


def _simulated(model: Any, loss: Any, width: int) -> Times:
    x = np.random.default_rng(0).random((200, width), np.float32)
    data, sims = fs.FederatedData.from_arrays(x, x, np.arange(len(x)) % 10), []
    yield "Simulation(...)", _once(lambda: sims.append(fs.Simulation(model, loss, data)))
    sim, state = sims[0], sims[0].initialize()
    for name, call in (
        ("round of 10 clients of 2 steps", partial(sim.next, state)),
        ("evaluation of 200 rows", partial(sim.evaluate, state, (x, x))),
        ("prediction of 200 rows", partial(sim.predict, state, x)),
    ):
        yield f"first {name}", _once(call)
        yield f"later {name}", _ms(call)


def _once(function: Callable[[], Any]) -> float:
    return 1e3 * seconds(function)


def _model(layers: int, width: int) -> Times:
    import keras

    from fedstate.export import to_onnx

    body = [keras.layers.Dense(width, "tanh") for _ in range(layers)]
    model = keras.Sequential([keras.Input((width,)), *body])
    x = np.random.default_rng(0).random((200, width), np.float32)
    state = fs.Server().initialize(fs.ModelWeights.from_model(model))
    yield "ModelWeights.from_model", _ms(fs.ModelWeights.from_model, model)
    yield "assign_weights_to", _ms(state.model.assign_weights_to, model)
    yield from _simulated(model, "mse", width)
    with tempfile.TemporaryDirectory() as folder:
        yield "to_onnx", _once(partial(to_onnx, state, model, folder, x[:4]))
    model.compile("sgd", "mse")
    yield "Keras's first fit of 20 steps", _once(partial(model.fit, x, x, 10, verbose=0))
    yield "Keras's later fit", _ms(model.fit, x, x, 10, verbose=0)


def _data(rows: int, clients: int) -> Times:
    import keras
    import pandas

    rng = np.random.default_rng(0)
    x, y = rng.random((rows, 100), np.float32), rng.integers(10, size=rows)
    for split in (fs.partition.iid, fs.partition.shards, fs.partition.dirichlet):
        yield f"partition.{split.__name__}", _ms(split, y, clients)
    ids = fs.partition.iid(y, clients)
    yield "from_arrays", _ms(fs.FederatedData.from_arrays, x, y, ids)
    names = [f"user {client}" for client in ids.tolist()]
    yield "from_arrays, a list of names as ids", _ms(fs.FederatedData.from_arrays, x, y, names)
    parts = dict(enumerate(zip(np.split(x, clients), np.split(y, clients), strict=True)))
    yield "from_clients", _ms(fs.FederatedData.from_clients, parts)
    sizes = dict.fromkeys(parts, rows // clients)
    yield "from_function", _ms(fs.FederatedData.from_function, sizes, parts.get)
    frame = pandas.DataFrame(x).assign(site=names, label=y.astype(str) + "th")
    yield "from_frame", _ms(fs.FederatedData.from_frame, frame, "site", "label")
    data, model = fs.FederatedData.from_clients(parts), keras.Sequential([keras.layers.Dense(10)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    sim = fs.Simulation(model, loss, data, metrics=["accuracy"])
    state = sim.initialize()
    yield "a linear model's round on all clients", _ms(sim.next, state)
    yield "evaluate", _ms(sim.evaluate, state, (x, y))
    yield "evaluate, per_client", _ms(sim.evaluate, state, data, per_client=True)
    yield "its to_dataframe", _ms(sim.evaluate(state, data, per_client=True).to_dataframe)
    yield "predict", _ms(sim.predict, state, x)
    yield "split", _ms(data.split, 0.2)
    yield "split by client", _ms(data.split, 0.2, by="client")
    yield "class weights", _ms(data.with_class_weights, [(1, 2.0)], True)
    yield "plot", _ms(data.plot)
