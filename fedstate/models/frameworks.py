"""From a user's model to a `Model`. A new kind of model enters here."""

from __future__ import annotations

from typing import Any, TypeAlias, cast

from fedstate import backends
from fedstate.backends import Device
from fedstate.backends.compiled import CompiledBackend, GraphBackend
from fedstate.data.federated import FederatedData
from fedstate.models.base import Model, Objective
from fedstate.models.jax_function import JaxAdapter, JaxFunction
from fedstate.models.keras import packages
from fedstate.state.keras_internals import is_keras_3
from fedstate.state.torch_modules import is_module

# The kinds of model that a `Simulation` takes: of Keras, of PyTorch, a `JaxFunction` or a `Model`.
UserModel: TypeAlias = Any


def backend_for(model: UserModel) -> CompiledBackend:
    if isinstance(model, Model):
        return model.ops
    if is_module(model) or isinstance(model, JaxFunction):
        return cast(CompiledBackend, backends.named("torch" if is_module(model) else "jax"))
    return packages.backend_for(model)


def adapted(
    ops: CompiledBackend,
    device: Device,
    model: UserModel,
    objective: Objective,
    data: FederatedData,
) -> Model:
    """For rows like those of `data`."""
    sample, columns = data.sample, data.columns
    if isinstance(model, Model):
        if any(objective):
            raise ValueError("a Model has its own loss and metrics: pass None as the loss")
        model.ops = ops
        return model
    if objective.loss is None:
        raise ValueError("loss must be a loss, or its name")
    if is_module(model):
        from fedstate.models.torch.model import TorchAdapter

        return TorchAdapter(ops, model, objective, sample)
    assert isinstance(ops, GraphBackend)
    with ops.on(device):
        if isinstance(model, JaxFunction):
            return JaxAdapter(ops, model, objective, sample)
        if is_keras_3(model):
            from fedstate.models.keras.keras3 import Keras3Adapter

            return Keras3Adapter(ops, model, objective, sample, columns)
        from fedstate.models.keras.keras2 import Keras2Adapter

        return Keras2Adapter(ops, model, objective, sample, columns)
