"""As `checks`, for PyTorch: python -m benchmarks.accelerator.torch_checks best|gpu|cpu."""

from __future__ import annotations

import functools
import os
import platform
import sys
from typing import Any

os.environ["NVIDIA_TF32_OVERRIDE"] = "0"

import torch

import fedstate as fs
from benchmarks.accelerator import comparing
from benchmarks.aggregation import RULES
from benchmarks.timing import print_result
from benchmarks.torch_models import Module
from benchmarks.workloads import WORKLOADS
from fedstate.state import nests

_LOSS = torch.nn.CrossEntropyLoss()


class Device:
    """The first GPU. A CPU takes a GPU's plan as far as it can."""

    def __init__(self, kind: str) -> None:
        self.kind, self._type = ("cpu", "cpu") if kind == "cpu" else ("gpu", "cuda")
        if kind == "cpu":
            # Or `aggregate` would hand these tensors to NumPy, and be compared with itself.
            vars(fs.backends.named("torch"))["in_host_memory"] = lambda array: False
        name = "cpu" if kind == "cpu" else torch.cuda.get_device_name()
        self.description = (
            f"{name}; Python {platform.python_version()}, torch {torch.__version__}, "
            f"fedstate {fs.__version__}"
        )

    def place(self, nest: Any) -> Any:
        return nests.map_leaves(lambda array: torch.tensor(array, device=self._type), nest)

    def require_there(self, name: str, nest: Any) -> None:
        found = {x.device.type if torch.is_tensor(x) else "NumPy" for x in nests.leaves_of(nest)}
        comparing.require(found == {self._type}, f"{name} are on {found}")

    def simulation(self, module: Any, data: fs.FederatedData, **options: Any) -> fs.Simulation:
        plan = fs.Plan(aggregate="device" if self.kind == "cpu" else None)
        return fs.Simulation(module, _LOSS, data, device=self.kind, plan=plan, **options)


def _workload(name: str, device: Device) -> float:
    """Three rounds: one traces, one captures a CUDA graph and one only replays that."""
    module, data = Module(name), fs.FederatedData.from_clients(comparing.uneven_clients(name))
    client = fs.Client(fs.optimizers.sgd(0.01), WORKLOADS[name].batch_size)
    options: Any = {"client": client, "server": comparing.MOMENTUM, "metrics": ["accuracy"]}
    plain = fs.Simulation(
        module, _LOSS, data, device="cpu", plan=fs.Plan(vectorize=False), **options
    )
    (state, history), (expected, told) = (
        sim.run(sim.initialize(), 3, eval_data=data[0])
        for sim in (device.simulation(module, data, **options), plain)
    )
    device.require_there("the weights and slots", [state.model, state.optimizer_state])
    scores = ([h[column] for column in ("loss", "val_loss")] for h in (history, told))
    moved = comparing.error(state.model, expected.model, plain.initialize().model)
    return max(moved, comparing.error(*scores))


def main(kind: str) -> None:
    device, partial = Device(kind), functools.partial
    print_result(device=device.kind, description=device.description)
    names = ["mlp"] if device.kind == "cpu" else ["mlp", "cnn", "lstm"]
    private = partial(comparing.noise_error, partial(device.simulation, Module("mlp")), device)
    checks: list[comparing.Check] = [
        *((f"{name} rounds", partial(_workload, name, device), comparing.ROUND) for name in names),
        ("private rounds", private, comparing.NOISE),
        *((name, partial(comparing.rule_error, name, device), comparing.RULE) for name in RULES),
    ]
    comparing.print_checks(checks, torch.manual_seed)


if __name__ == "__main__":
    main(*sys.argv[1:])
