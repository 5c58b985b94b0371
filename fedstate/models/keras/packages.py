"""Which Keras, on which framework and in which precision, a model belongs to."""

from __future__ import annotations

import importlib
from typing import cast

import numpy as np

from fedstate import backends
from fedstate.backends import Nest, dtypes
from fedstate.backends.compiled import CompiledBackend, GraphBackend
from fedstate.data import narrowing
from fedstate.data.examples import Examples
from fedstate.state.keras_internals import KerasModel, KerasObject


def keras_of(model: KerasModel) -> KerasObject:
    """The package that made the model: `keras`, or Keras 2 as `tf_keras`."""
    for kind in type(model).__mro__:
        package = kind.__module__.partition(".")[0]
        if kind.__name__ == "Model" and package in ("keras", "tf_keras"):
            return importlib.import_module(package)
    raise TypeError(
        "model must be a keras.Model, a torch.nn.Module or from fs.models, "
        f"found {type(model).__name__}"
    )


def backend_for(model: KerasModel) -> GraphBackend:
    name = keras_of(model).backend.backend()
    if name not in ("tensorflow", "jax"):
        raise ValueError(f"Keras runs on {name}; set KERAS_BACKEND to tensorflow or jax")
    return cast(GraphBackend, backends.named(name))


def float_dtype_of(ops: CompiledBackend, model: KerasModel) -> np.dtype:
    """As in `Model.fit`, floats in the data become float32 unless the model computes in float64."""
    is_double = any(layer.compute_dtype == "float64" for layer in (model, *model.layers))
    return ops.working_dtype(dtypes.FLOAT64) if is_double else dtypes.FLOAT32


def inputs_for(ops: CompiledBackend, model: KerasModel, x: Nest) -> Nest:
    """NumPy arrays in the dtypes that the model and its device take."""
    return narrowing.for_device(ops, float_dtype_of(ops, model), Examples(x, ())).x
