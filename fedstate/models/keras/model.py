"""What Keras 2 and Keras 3 have in common as a `Model`."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fedstate.backends import Array, Nest, dtypes
from fedstate.backends.compiled import GraphBackend, Trace
from fedstate.data import narrowing
from fedstate.data.examples import Columns, Examples
from fedstate.fingerprints.details import Details
from fedstate.models.base import Batch, Convolutions, Execution, Model, Objective
from fedstate.models.keras import labels, run_identity, text, traits
from fedstate.models.keras.embeddings import Embeddings
from fedstate.models.keras.metrics import results_of
from fedstate.models.keras.packages import float_dtype_of, keras_of
from fedstate.models.keras.patching import replaced
from fedstate.models.keras.private_copy import PrivateCopy
from fedstate.optimizers import equivalent_of
from fedstate.state import keras_internals, nests
from fedstate.state.containers import ModelWeights, normalizers_of, variables_of
from fedstate.state.keras_internals import KerasModel, Variable
from fedstate.state.validation import Template


class KerasAdapter(Model):
    """Works on a private copy, so that the user's model is never patched or assigned to.

    Attributes:
        network: That copy.
        layers: It, and all layers within it.
        variables: Its variables.
        counters: The metrics' variables.
    """

    ops: GraphBackend

    def __init__(
        self,
        ops: GraphBackend,
        model: KerasModel,
        objective: Objective,
        sample: Examples,
        columns: Columns,
    ) -> None:
        self.ops, self.keras, self._original = ops, keras_of(model), model
        self.float_dtype = float_dtype_of(ops, model)
        keras_internals.restore_classes(keras_internals.layers_of(model))
        _refuse_custom_training(self.keras, model)
        self.refuse_unfit_text(sample, columns)
        sample = ops.as_arrays(narrowing.for_device(ops, self.float_dtype, sample))
        if not model.built:
            model(sample.x)
        if (compiled := getattr(model, "optimizer", None)) is not None:
            ours = equivalent_of(compiled)
            self.unused_optimizer = type(compiled).__name__ + (f"; that is {ours}" if ours else "")
        own = variables_of(model)
        _refuse_unfit(model, own)
        self._own_variables = nests.leaves_of(own)
        copy = PrivateCopy(model, self._assigned(model))
        self.network, self._objective = copy.model, copy.of(objective)
        self.layers = keras_internals.layers_of(self.network)
        self.variables = nests.map_leaves(copy.of, own)
        self.template, self.normalizers = Template(self.variables), normalizers_of(self.network)
        # Until a plan says otherwise: Keras would pick cuDNN wherever it sees a GPU.
        self._rewrites = keras_internals.without_cudnn(self.layers)
        # Not subclasses with a `call` of their own, which may give other tokens a meaning.
        stock = self.keras.layers.Embedding.call
        self._embeddings = Embeddings([x for x in self.layers if type(x).call is stock])
        self._input_shapes: traits.InputShapes = {}
        with self._embeddings.counting_calls():
            (self._outputs, bytes_per_row), convolutions = self._inspect(sample)
        self.label_rules = labels.rules_for(model, self._objective.loss, self._outputs, sample.y)
        self._compile_heads(sample)
        self.traits = traits.of(
            self.network, self._objective, self._input_shapes, self._outputs, sample.y
        )._replace(
            bytes_per_row=bytes_per_row,
            convolutions=convolutions,
            has_embeddings=bool(self._embeddings.layers),
        )

    @abc.abstractmethod
    def _assigned(self, model: KerasModel) -> Iterable[Variable]:
        """The variables that a step assigns, of which the copy needs its own."""

    @abc.abstractmethod
    def _inspect(self, sample: Examples) -> tuple[Trace, Convolutions | None]:
        """Traces the model on one row. Sets `updated` and, if it can, `_input_shapes`."""

    def own_weights(self) -> ModelWeights:
        return ModelWeights.from_model(self._original)

    def names_in(self, part: Nest) -> list[str]:
        """A part is a layer of the user's model, a class of layers, or a name of either kind."""
        layers, names = keras_internals.layers_of(self._original), self.names
        chosen: list[keras_internals.Layer]
        if isinstance(part, type):
            chosen = [layer for layer in layers if isinstance(layer, part)]
        elif keras_internals.is_layer(part):
            if not (chosen := [layer for layer in layers if layer is part]):
                raise ValueError(f"personal: the layer {part.name!r} is no part of the model")
        elif not (
            chosen := [layer for layer in layers if isinstance(part, str) and layer.name == part]
        ):
            return super().names_in(part)
        wanted = {id(variable) for layer in chosen for variable in layer.weights}
        found = [
            name for name, v in zip(names, self._own_variables, strict=True) if id(v) in wanted
        ]
        by_place = {name for name in names if isinstance(part, str) and name.startswith(f"{part}/")}
        if by_place - set(found):
            raise ValueError(
                f"personal: {part!r} is Keras's name of one layer, and the place of another. "
                "Pass the layer itself, or give it a name."
            )
        return found

    def outline(self) -> dict[str, Nest]:
        return run_identity.outline(self.layers, self.template, self._objective)

    def details(self, settings: dict[str, object]) -> Details:
        return run_identity.details(self.network, self._original, self._objective, settings)

    def no_totals(self) -> list[Array]:
        return [self.ops.full(v.shape, 0, self.ops.dtype(v)) for v in self.counters]

    def constrained(self, trainable: list[Array]) -> list[Array]:
        pairs = zip(trainable, self.variables.trainable, strict=True)
        return [w if v.constraint is None else v.constraint(w) for w, v in pairs]

    def can_mask(self, labels: Nest) -> bool:
        return super().can_mask(labels) and not traits.squeezes_output(self._outputs, labels)

    def bad_token(self, x: Nest) -> str | None:
        with replaced(keras_internals.without_cudnn(self.layers)):
            return self._embeddings.bad_token(lambda: self.network(self.ops.as_arrays(x)))

    def refuse_unfit_text(self, sample: Examples, columns: Columns) -> None:
        text.refuse_unfit(self.ops, self._original, sample, columns)

    def adapt(self, execution: Execution) -> None:
        # cuDNN's cells are faster than any loop for one client, but cannot be vectorised, and
        # TensorFlow cannot compile them.
        is_compilable = self.ops.name == "jax" or not execution.xla
        if execution.device_kind == "gpu" and is_compilable and not execution.vectorized:
            self._rewrites = []

    def _loss_of(self, examples: Examples, predictions: Nest, extra: Sequence[Array] = ()) -> Array:
        """The compiled loss plus the model's own, such as its regularisers."""
        loss = self._loss.compute_loss(None, examples.y, predictions, examples.sample_weight)
        dtype = self.ops.working_dtype(self.ops.dtype(loss))
        return sum(self.ops.sum(self.ops.cast(part, dtype)) for part in (loss, *extra))

    def _measure(self, examples: Examples, predictions: Nest, present: Array) -> None:
        """Updates the metrics' variables."""
        for head, weights in zip(self._heads, (None, examples.sample_weight), strict=True):
            if head is None:
                continue
            if present is not None and weights is None:
                weights = nests.map_leaves(
                    lambda y: self.ops.cast(self._per_value(present, y), dtypes.FLOAT32),
                    predictions,
                )
            elif present is not None:
                weights = nests.map_leaves(lambda w: self.ops.keep([w], present)[0], weights)
            head.compute_metrics(None, examples.y, predictions, weights)

    def _per_value(self, present: Array, array: Array) -> Array:
        """`present` for each vector along the last axis of `array`."""
        shape = tuple(array.shape[:-1])
        return self.ops.broadcast_to(self.ops.along_rows(present, array)[..., 0], shape)

    def _current_results(self) -> dict[str, Array]:
        results = {tracker.name: tracker.result() for tracker in self._output_losses}
        for head in self._heads:
            found = {} if head is None else results_of(self.ops, self.keras, head)
            results |= {
                f"weighted_{name}" if name in results else name: value
                for name, value in found.items()
                if name != "loss"
            }
        return results

    def _build_by(self, function: Callable[[], None]) -> None:
        """Calls a function that gives the loss and the metrics their variables."""
        function()

    def _layer_seed(self, batch: Batch, layer: int) -> Array:
        return batch.seed + np.array([layer, 0], np.int32)

    def _compile_heads(self, sample: Examples) -> None:
        """Keras resolves names such as "accuracy", and matches outputs with labels, only in a
        compiled model. So the loss and each group of metrics get one that has no layers.
        """
        ops, (loss, loss_weights, *groups) = self.ops, self._objective

        def head(**arguments: Nest) -> KerasModel:
            new = type("Head", (self.keras.Model,), {"call": lambda _, inputs: inputs})()
            if names := getattr(self.network, "output_names", None):
                new.output_names = names
            new.compile(optimizer="sgd", loss=loss, **arguments)
            return new

        self._loss = head(loss_weights=loss_weights)
        # Even `metrics`, which ignore sample weights, need weights to ignore padding.
        self._heads = [head(weighted_metrics=_listed(one)) if one else None for one in groups]

        def zeros_for(output: Array) -> Array:
            # Behind a layer that splits text, lengths are unknown.
            return ops.full([1 if n is None else n for n in output.shape], 0, ops.dtype(output))

        def on_zeros() -> None:
            # Only the labels' form matters here, and `Intake` has yet to check their values.
            blank = nests.map_leaves(zeros_for, self._outputs)
            labels = nests.map_leaves(ops.zeros_like, sample.y)
            self._loss_of(sample._replace(y=labels), blank)
            self._measure(sample._replace(y=labels), blank, None)

        self._build_by(on_zeros)
        heads = [one for one in self._heads if one is not None]
        # Keras tracks each output's loss, if there are several.
        self._output_losses = [metric for metric in self._loss.metrics if metric.name != "loss"]
        self._metrics = [*self._output_losses, *(metric for x in heads for metric in x.metrics)]
        self.counters = [variable for metric in self._metrics for variable in metric.variables]
        for one in (self._loss, *heads):
            one.reset_metrics()


def _listed(metrics: Nest) -> Nest:
    return metrics if isinstance(metrics, (list, tuple, dict)) else [metrics]


def _refuse_custom_training(keras: keras_internals.KerasObject, model: KerasModel) -> None:
    for method in ("train_step", "test_step", "compute_loss", "compute_metrics"):
        if getattr(type(model), method) is not getattr(keras.Model, method):
            raise ValueError(
                f"the model overrides {method}, which a simulation would not call; "
                "use `loss`, `metrics` and `add_loss` instead"
            )


def _refuse_unfit(model: KerasModel, variables: ModelWeights) -> None:
    if any(getattr(layer, "stateful", False) for layer in keras_internals.layers_of(model)):
        raise ValueError("stateful layers are not supported: clients must not share a state")
    if not variables.trainable:
        raise ValueError("the model has no trainable weights")
    if any(getattr(v, "overwrite_with_gradient", False) for v in variables.trainable):
        raise ValueError("float8 layers are not supported: their scales cannot be aggregated")
