"""What a plan needs to know of a model. Of code that is not Keras's own, nothing is assumed."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fedstate.simulation.learner import Learner
from fedstate.state import nests

# Losses that are computed for each row, or each token, by itself.
_ROW_LOSSES = frozenset(
    """binary_crossentropy binary_focal_crossentropy categorical_crossentropy
    categorical_focal_crossentropy categorical_hinge cosine_similarity hinge huber kl_divergence
    log_cosh mean_absolute_error mean_absolute_percentage_error mean_squared_error
    mean_squared_logarithmic_error poisson sparse_categorical_crossentropy squared_hinge""".split()
)
# Metrics, besides means, that a sample weight of zero hides a row from.
_COUNTING_METRICS = frozenset(
    """AUC F1Score FBetaScore FalseNegatives FalsePositives Precision PrecisionAtRecall Recall
    RecallAtPrecision RootMeanSquaredError SensitivityAtSpecificity SpecificityAtSensitivity
    TrueNegatives TruePositives""".split()
)
_ROW_OPERATIONS = frozenset(
    """Abs Absolute Add Cast Divide Exp Gelu Log Maximum Minimum Multiply Negative NotEqual Relu
    Sigmoid Silu Sqrt Square Subtract Tanh TrueDivide""".split()
)
_CONTAINERS = frozenset({"Functional", "InputLayer", "Sequential"})
# Layers whose gradients TensorFlow vectorises without falling back to a loop.
_DENSE_LAYERS = _CONTAINERS | frozenset(
    """Activation Add BatchNormalization Concatenate Dense Flatten LayerNormalization
    Normalization ReLU Rescaling Reshape Softmax""".split()
)


class Traits(NamedTuple):
    """Attributes:
    custom_code: Names code that is not Keras's own, or is None.
    mixes_rows: Names what might let padded rows reach real ones, or is None.
    convolves: Whether the model has a convolution.
    is_dense: Whether it has only dense layers and normalisation.
    supports_xla: Whether Keras would compile it.
    """

    custom_code: str | None
    mixes_rows: str | None
    convolves: bool
    is_dense: bool
    supports_xla: bool

    @classmethod
    def of(cls, learner: Learner) -> Traits:
        layers, names = learner.layers, [type(layer).__name__ for layer in learner.layers]
        custom = next((f"layer {layer.name!r}" for layer in layers if not _is_stock(layer)), None)
        mixes_rows = (custom or _row_mixer(learner)) if learner.is_pure else "Keras 2"
        return cls(
            custom,
            mixes_rows,
            convolves=any("Conv" in name for name in names),
            is_dense=custom is None and set(names) <= _DENSE_LAYERS,
            supports_xla=all(getattr(layer, "supports_jit", True) for layer in layers),
        )


def _is_stock(layer: Any) -> bool:
    kind = type(layer)
    activation = getattr(getattr(layer, "activation", None), "__module__", None) or "keras"
    return (
        (kind.__module__.startswith("keras.src.layers.") or _is_keras(kind, _CONTAINERS))
        and kind.__name__ != "Lambda"
        and activation.partition(".")[0] in ("builtins", "jax", "keras", "tensorflow")
    )


def _row_mixer(learner: Learner) -> str | None:
    keras = learner.keras
    for layer in learner.layers:
        normalises_inside = isinstance(layer, keras.layers.Wrapper) and any(
            isinstance(inner, keras.layers.BatchNormalization) for inner in layer._flatten_layers()
        )
        if (
            layer.activity_regularizer is not None
            or normalises_inside
            or _spans_batch(getattr(layer, "axis", None))
            or ".image_preprocessing." in type(layer).__module__
        ):
            return f"layer {layer.name!r}"
        for operation in getattr(layer, "operations", ()):
            if not isinstance(operation, keras.Layer) and not _is_keras(
                type(operation), _ROW_OPERATIONS
            ):
                return f"operation {operation.name!r}"
    if any(len(output.shape) < 2 for output in nests.leaves_of(learner.outputs)):
        return "an output without a last axis"
    if not all(_is_row_loss(keras.losses.get(x)) for x in nests.leaves_of(learner.objective.loss)):
        return "the loss"
    for metric in nests.leaves_of((learner.objective.metrics, learner.objective.weighted_metrics)):
        if not _is_row_metric(keras, metric):
            return f"metric {getattr(metric, 'name', metric)!r}"
    return None


def _is_row_loss(loss: Any) -> bool:
    options = getattr(loss, "_fn_kwargs", {})
    return (
        _is_keras(getattr(loss, "fn", loss), _ROW_LOSSES)
        and type(loss).__module__.partition(".")[0] in ("builtins", "keras")
        and options.get("axis", -1) == -1
        and getattr(loss, "reduction", "sum") not in (None, "none")
    )


def _is_row_metric(keras: Any, metric: Any) -> bool:
    if metric in ("accuracy", "acc"):
        return True
    metric = keras.metrics.get(metric)
    if isinstance(metric, keras.metrics.MeanMetricWrapper):
        functions = (type(metric), metric._fn)
        return all(getattr(x, "__module__", "").startswith("keras.") for x in functions)
    return _is_keras(type(metric), _COUNTING_METRICS)


def _is_keras(code: Any, names: frozenset[str]) -> bool:
    return getattr(code, "__name__", None) in names and code.__module__.startswith("keras.")


def _spans_batch(axis: Any) -> bool:
    return axis is not None and 0 in np.ravel(axis)
