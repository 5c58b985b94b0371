"""fedstate on the PyTorch modules that pfl gets, with validation and an accuracy metric."""

from collections.abc import Callable

import torch

import fedstate as fs
from benchmarks.torch_models import Module
from benchmarks.workloads import RATE, Workload


def run(workload: Workload, enough: Callable[[], bool]) -> str:
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True
    torch.backends.mha.set_fastpath_enabled(workload.name != "lora")
    sim = fs.Simulation(
        Module(workload.name),
        torch.nn.CrossEntropyLoss(),
        fs.FederatedData.from_clients(workload.clients()),
        client=fs.Client(fs.optimizers.sgd(RATE), workload.batch_size),
        clients_per_round=workload.cohort,
        metrics=["accuracy"],
    )
    state = sim.initialize()
    while True:
        state, _ = sim.next(state)
        if enough():
            return "cpu" if sim.plan.device == "cpu" else "gpu"
