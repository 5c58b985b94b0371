"""Compares the device with the CPU, and prints a line of JSON for the machine and for each check.

python -m benchmarks.accelerator.checks best|gpu|tpu|cpu
"""

from __future__ import annotations

import functools
import os
import sys
import tempfile
from typing import Any

# Accelerators round the factors of a product, which would hide a small fault. Here they may not.
os.environ.update(JAX_DEFAULT_MATMUL_PRECISION="highest", NVIDIA_TF32_OVERRIDE="0")

import keras
import numpy as np

import fedstate as fs
from benchmarks.accelerator.comparing import (
    MOMENTUM,
    NOISE,
    ROUND,
    RULE,
    Check,
    error,
    noise_error,
    print_checks,
    require,
    rule_error,
    uneven_clients,
)
from benchmarks.accelerator.device import Device
from benchmarks.aggregation import RULES
from benchmarks.timing import print_result
from benchmarks.workloads import WORKLOADS
from fedstate.state import leaves

_LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def _small_model() -> Any:
    layers = keras.layers
    body = [layers.Dense(64, "tanh"), layers.GroupNormalization(2), layers.Dense(10)]
    return keras.Sequential([keras.Input((784,)), *body])


def _against_cpu(device: Device, model: Any, data: fs.FederatedData, **options: Any) -> float:
    """Two rounds and an evaluation, on the device and under the CPU's own plan."""
    results, plan = [], options.pop("plan", fs.Plan())
    for where, own in ((device.backend, plan), ("cpu", fs.Plan())):
        sim = fs.Simulation(model, _LOSS, data, device=where, plan=own, **options)
        first = sim.initialize()
        results.append(sim.run(first, 2, eval_data=data[0]))
        if where != "cpu":
            require(sim.plan.aggregate == "device", "the plan aggregates on the host")
            device.require_there("the weights", results[0][0].model)
            device.require_there("the optimizer's slots", results[0][0].optimizer_state)
            device.require_rows_there(data)
    (state, history), (expected, told) = results
    require(history["dropped"] == told["dropped"], "other clients were dropped")
    scores = ([np.array(h[name]) for name in ("loss", "val_loss")] for h in (history, told))
    return max(error(state.model, expected.model, first.model), error(*scores))


def _workload(name: str, device: Device) -> float:
    workload, data = WORKLOADS[name], fs.FederatedData.from_clients(uneven_clients(name))
    client = fs.Client(fs.optimizers.sgd(0.01), workload.batch_size)
    options: Any = {"client": client, "server": MOMENTUM, "metrics": ["accuracy"]}
    return _against_cpu(device, workload.keras_model(keras), data, **options)


def _robust_round(device: Device) -> float:
    """In chunks that are read when sampled, with BatchNorm and a client that diverges."""
    raw = uneven_clients()

    def load(client: int) -> tuple[np.ndarray, ...]:
        return (*raw[client], np.full(len(raw[client][1]), 3e38 if client == 3 else 1.0))

    layers = keras.layers
    model = keras.Sequential([keras.Input((784,)), layers.BatchNormalization(), layers.Dense(10)])
    data = fs.FederatedData.from_function({i: len(y) for i, (_, y) in raw.items()}, load)
    server = fs.Server(fs.aggregators.median())
    return _against_cpu(device, model, data, server=server, plan=fs.Plan(chunk_size=2))


def _private_round(device: Device) -> float:
    simulate = functools.partial(fs.Simulation, _small_model(), _LOSS, device=device.backend)
    return noise_error(simulate, device)


def _checkpoints(device: Device) -> float:
    """A run with dropout that is stopped and resumed, and its state through a file and a swap."""
    data = fs.FederatedData.from_clients(uneven_clients())
    model = keras.Sequential([keras.Input((784,)), keras.layers.Dropout(0.2), _small_model()])
    sim = fs.Simulation(model, _LOSS, data, server=MOMENTUM, device=device.backend)
    first = sim.initialize()
    with tempfile.TemporaryDirectory() as folder:
        for rounds in (2, 4):
            state, history = sim.run(first, rounds, checkpoint_dir=folder)
        saved = fs.checkpoint.Manager(folder).latest(like=state)
    assert saved is not None
    require(history["round"] == [1, 2, 3, 4], "the history is not whole")
    require(error(saved, state) == 0, "the checkpoint differs from the state")
    swapped = fs.state_with_new_model_weights(
        saved, [*map(leaves.to_numpy, first.model.trainable)], first.model.non_trainable
    )
    device.require_there("the loaded state", [saved.model, saved.optimizer_state, swapped.model])
    return error(state.model, sim.run(first, 4)[0].model, first.model)


def main(kind: str) -> None:
    device = Device(kind)
    print_result(device=device.kind, description=device.description)
    names = ["mlp"] if device.kind == "cpu" else ["mlp", "cnn", "lstm"]
    checks: list[Check] = [
        *((f"{name} rounds", functools.partial(_workload, name, device), ROUND) for name in names),
        ("robust rounds in chunks", functools.partial(_robust_round, device), ROUND),
        ("private rounds", functools.partial(_private_round, device), NOISE),
        ("checkpoints", functools.partial(_checkpoints, device), ROUND),
        *((name, functools.partial(rule_error, name, device), RULE) for name in RULES),
    ]
    print_checks(checks, keras.utils.set_random_seed)


if __name__ == "__main__":
    main(*sys.argv[1:])
