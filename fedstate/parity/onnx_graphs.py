"""A Keras model as an ONNX graph, and that graph's results in ONNX Runtime."""

from __future__ import annotations

import contextlib
import pathlib
import tempfile
from typing import Any, NamedTuple

import numpy as np

from fedstate.backends import Nest
from fedstate.data.arrays import UserData
from fedstate.data.examples import Reader
from fedstate.models.frameworks import backend_for
from fedstate.models.keras.packages import inputs_for
from fedstate.models.keras.patching import replaced
from fedstate.models.keras.private_copy import PrivateCopy
from fedstate.parity.elsewhere import call_on, summary
from fedstate.parity.onnx_lookups import Lookups
from fedstate.settings import import_extra
from fedstate.state import nests
from fedstate.state.keras_internals import KerasModel, is_keras_3, layers_of, without_cudnn

_OPSET = 18


class ExportError(ValueError):
    """The model cannot be exported, or ONNX Runtime does not compute what Keras does."""

    __module__ = "fedstate.export"


class Graph(NamedTuple):
    """A serialised ONNX model, sample inputs in its dtypes, and the open axes of each input."""

    content: bytes
    inputs: Nest
    open_axes: list[list[int]]

    @classmethod
    def of(cls, model: KerasModel, sample_inputs: UserData) -> Graph:
        """By Keras's exporter on TensorFlow, in another process if Keras is on JAX here."""
        for module in ("onnx", "onnxruntime"):
            import_extra(module, "onnx")
        graph: Graph = call_on("tensorflow", _converted, model, sample_inputs)
        return graph

    def session(self) -> Any:
        runtime = import_extra("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # Failures are raised, and need no log besides.
        try:
            return runtime.InferenceSession(self.content, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise ExportError(f"ONNX Runtime cannot load the model: {summary(error)}") from error

    def stretched(self) -> Nest:
        """The inputs with another length along every open axis."""

        def stretch(array: np.ndarray, axes: list[int]) -> np.ndarray:
            for axis in axes:
                array = np.concatenate([array, array], axis)
            return array

        arrays, structure = nests.flatten(self.inputs)
        return structure.unflatten(map(stretch, arrays, self.open_axes))


def run(session: Any, inputs: Nest) -> list[np.ndarray]:
    names = [declared.name for declared in session.get_inputs()]
    try:
        return list(session.run(None, dict(zip(names, nests.leaves_of(inputs), strict=True))))
    except Exception as error:
        raise ExportError(f"ONNX Runtime cannot run the model: {summary(error)}") from error


def _converted(model: KerasModel, sample_inputs: UserData) -> Graph:
    import tensorflow as tf

    tf2onnx = import_extra("tf2onnx", "onnx")
    sample = inputs_for(backend_for(model), model, Reader("the sample").arrays(sample_inputs))
    arrays, structure = nests.flatten(sample)
    declared = _declared_inputs(model, sample)
    if declared is None:
        model(nests.map_leaves(tf.constant, sample))
        open_axes = [[0, 1] if _takes_other_lengths(model, sample, x) else [0] for x in arrays]
        names = [f"input_{index}" for index in range(len(arrays))]
    else:
        arrays = [
            x.astype(tf.as_dtype(d.dtype).as_numpy_dtype)
            for x, d in zip(arrays, declared, strict=True)
        ]
        open_axes = [[i for i, n in enumerate(d.shape) if n is None or i == 0] for d in declared]
        names = [d.name for d in declared]
    signature = structure.unflatten(
        tf.TensorSpec([None if i in axes else n for i, n in enumerate(x.shape)], _dtype(x), name)
        for x, axes, name in zip(arrays, open_axes, names, strict=True)
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        # This inlines nested functions, such as Keras's float16 mean: tf2onnx cannot call them.
        stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(True)
        # tf2onnx cannot convert the kernel that Keras picks where it sees a GPU.
        model = PrivateCopy(model).model
        lookups = Lookups(layers_of(model))
        stack.enter_context(replaced([*without_cudnn(layers_of(model)), *lookups.changes]))
        path = str(pathlib.Path(folder, "model.onnx"))
        try:
            if is_keras_3(model):
                model.export(path, "onnx", False, [signature], opset_version=_OPSET)
            else:
                function = tf.function(lambda x: model(x, training=False))
                tf2onnx.convert.from_function(function, [signature], _OPSET, output_path=path)
        except Exception as error:
            raise ExportError(f"the exporter cannot convert the model: {summary(error)}") from error
        content = lookups.filled(pathlib.Path(path).read_bytes())
        return Graph(content, structure.unflatten(arrays), open_axes)


def _dtype(array: np.ndarray) -> str | np.dtype:
    return "string" if array.dtype == object else array.dtype


def _declared_inputs(model: KerasModel, sample: Nest) -> list[Nest] | None:
    """The model's `keras.Input` for each of the sample's arrays; a subclassed model has none."""
    inputs = getattr(model, "inputs", None)
    if not inputs:
        return None
    given = model.input if len(inputs) > 1 else inputs
    if isinstance(sample, dict) and not isinstance(given, dict):
        by_name = {declared.name: declared for declared in inputs}
        given = by_name if set(by_name) == set(sample) else given
    if len(inputs) != len(nests.leaves_of(sample)):
        raise ValueError(
            f"the model takes {len(inputs)} inputs, not {len(nests.leaves_of(sample))}"
        )
    return nests.leaves_of(given)


def _takes_other_lengths(model: KerasModel, sample: Nest, array: np.ndarray) -> bool:
    import tensorflow as tf

    def longer(x: np.ndarray) -> Nest:
        return tf.constant(np.concatenate([x, x], 1) if x.shape[1:2] == array.shape[1:2] else x)

    try:
        return array.ndim > 1 and model(nests.map_leaves(longer, sample)) is not None
    except (TypeError, ValueError, tf.errors.InvalidArgumentError):
        return False
