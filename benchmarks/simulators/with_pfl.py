"""pfl's federated averaging, with the workloads' models in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from pfl import algorithm, hyperparam, metrics
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm.scaffold import SCAFFOLD, SCAFFOLDParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset, dataset, sampling
from pfl.data.user_state import InMemoryUserStateStorage
from pfl.model.pytorch import PyTorchModel
from torch import nn

from benchmarks.torch_models import Module
from benchmarks.workloads import (
    POPULATION,
    RATE,
    Workload,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class _Model(Module):
    def loss(self, x: Any, y: Any) -> Any:
        return nn.functional.cross_entropy(self(x).flatten(end_dim=-2), y.ravel())

    def metrics(self, x: Any, y: Any) -> Any:
        with torch.no_grad():
            return {"loss": metrics.Weighted(float(self.loss(x, y)), 1)}


def run(
    workload: Workload, enough: Callable[[], bool], scaffold: bool = False, compiled: bool = False
) -> str:
    torch.set_float32_matmul_precision("high")  # As JAX and TensorFlow do on a GPU.
    torch.backends.cudnn.benchmark = True
    torch.backends.mha.set_fastpath_enabled(workload.name != "lora")  # It knows no adapters.

    class Clock(TrainingProcessCallback):
        def after_central_iteration(self, *_: Any, **__: Any) -> Any:
            getattr(torch, DEVICE).synchronize()
            return enough(), metrics.Metrics()

    tensors = [
        (torch.tensor(x).to(DEVICE), torch.tensor(y).long().to(DEVICE))
        for x, y in workload.clients()
    ]
    sampler = sampling.get_user_sampler("minimize_reuse", [*range(POPULATION)])
    users = FederatedDataset(lambda i: dataset.Dataset(tensors[i], user_id=i), sampler)
    model = _Model(workload.name).to(DEVICE)
    if compiled:
        vars(model)["loss"] = torch.compile(model.loss)
    rounds = 10**6, 10**6, workload.cohort, None
    method, settings = algorithm.FederatedAveraging(), algorithm.NNAlgorithmParams(*rounds)
    if scaffold:
        method = SCAFFOLD()
        settings = SCAFFOLDParams(*rounds, POPULATION, False, InMemoryUserStateStorage())
    method.run(
        settings,
        SimulatedBackend(users, None),
        PyTorchModel(model, torch.optim.SGD, torch.optim.SGD(model.parameters(), 1.0)),
        hyperparam.NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=RATE, local_batch_size=workload.batch_size
        ),
        hyperparam.NNEvalHyperParams(None),
        callbacks=[Clock()],
        send_metrics_to_platform=False,
    )
    return "gpu" if DEVICE == "cuda" else "cpu"
