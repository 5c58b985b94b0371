"""Keras 3, on TensorFlow or JAX: a stateless scope maps the model's variables to arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable

import keras
import numpy as np

from fedstate.backends import NUMPY, Array, Nest
from fedstate.backends.base import T
from fedstate.backends.compiled import Trace
from fedstate.data.examples import Examples
from fedstate.models.base import Batch, Convolutions, Execution, Step
from fedstate.models.keras import convolution, recurrence
from fedstate.models.keras.model import KerasAdapter
from fedstate.models.keras.patching import following_weights, replaced
from fedstate.state import keras_internals, nests
from fedstate.state.keras_internals import KerasModel, Layer, Variable


class _Scope(keras.StatelessScope):
    """As with a variable, a gradient ends at the value that a layer assigns to a trainable one."""

    def add_update(self, update: tuple[Variable, Array]) -> None:
        variable, value = update
        if variable.trainable and (old := self.get_current_value(variable)) is not None:
            value = keras.ops.stop_gradient(value) + (old - keras.ops.stop_gradient(old))
        super().add_update((variable, value))


class Keras3Adapter(KerasAdapter):
    _converts_convolutions = False

    def adapt(self, execution: Execution) -> None:
        super().adapt(execution)
        if not execution.xla or self.traits.is_dense:
            return
        is_jax_one_by_one = self.ops.name == "jax" and not execution.vectorized
        self._converts_convolutions = is_jax_one_by_one and execution.device_kind == "cpu"
        if not (is_jax_one_by_one and execution.device_kind == "gpu"):
            self._rewrites += recurrence.rewrites(
                self.ops, self.layers, execution.device_kind == "cpu"
            )
        if execution.convolutions_as_products:
            self._rewrites += convolution.rewrites(self.layers)

    def gradients(
        self,
        trainable: list[Array],
        non_trainable: list[Array],
        totals: list[Array],
        batch: Batch,
        loss_scale: Array = 1.0,
        training: bool = True,
    ) -> tuple[list[Array], Step]:
        def loss(weights: list[Array]) -> tuple[Array, Step]:
            step = self._step(weights, non_trainable, totals, batch, training)
            return step.loss * self.ops.cast(loss_scale, self.ops.dtype(step.loss)), step

        return self._in_loop(lambda: self.ops.gradient(loss, trainable))

    def evaluate(
        self, trainable: list[Array], non_trainable: list[Array], totals: list[Array], batch: Batch
    ) -> Step:
        return self._in_loop(lambda: self._step(trainable, non_trainable, totals, batch, False))

    def predict(self, trainable: list[Array], non_trainable: list[Array], x: Nest) -> Nest:
        batch = Batch(Examples(x, ()), None, np.zeros(2, np.int32))
        return self._in_loop(lambda: self._call(trainable, non_trainable, batch, False)[0])

    def results(self, totals: list[Array]) -> dict[str, Array]:
        with keras.StatelessScope(list(zip(self.counters, totals, strict=True))):
            return self._current_results()

    def _assigned(self, model: KerasModel) -> list[Variable]:
        return []

    def _inspect(self, sample: Examples) -> tuple[Trace, Convolutions | None]:
        self._seeds = [v for v in self.network.variables if v.name == "seed_generator_state"]
        if self.ops.name == "tensorflow":
            # Layers without a generator of their own draw from this one, which JAX forbids.
            self._seeds.append(keras_internals.global_seed())

        def recording(layer: Layer, call: Callable[..., Nest]) -> Callable[..., Nest]:
            @functools.wraps(call)
            def record(*arguments: Nest, **keywords: Nest) -> Nest:
                inputs = keras.tree.flatten([*arguments, *keywords.values()][:1])
                shapes = [tuple(x.shape) for x in inputs if keras.ops.is_tensor(x)]
                self._input_shapes.setdefault(id(layer), []).extend(shapes)
                return call(*arguments, **keywords)

            return record

        def predict(trainable: list[Array], non_trainable: list[Array], batch: Batch) -> Nest:
            with replaced([(x, "call", recording(x, x.call)) for x in self.layers[1:]]):
                predictions, _, after = self._call(trainable, non_trainable, batch, training=True)
            assigned = enumerate(after[len(trainable) :])
            self.updated = tuple(index for index, value in assigned if value is not None)
            return predictions

        arrays = self.template.structure.unflatten(NUMPY.zeros(self.template.specs))
        batch = Batch(sample, None, np.zeros(2, np.int32))
        trace = self.ops.trace(predict, arrays.trainable, arrays.non_trainable, batch)
        shapes = self._input_shapes
        is_static = all(None not in shape for found in shapes.values() for shape in found)
        return trace, convolution.sizes(self.layers, shapes) if is_static else None

    def _build_by(self, function: Callable[[], None]) -> None:
        if self.ops.name != "jax":
            return function()
        # As JAX's `fit` does, since each eager operation would be compiled. The scope initialises
        # the new variables when it ends.
        with keras.StatelessScope():
            self.ops.trace(function)
        return None

    def _in_loop(self, function: Callable[[], T]) -> T:
        if not self._converts_convolutions:
            return function()
        from fedstate.backends.jax.convolutions import with_fast_convolutions

        result: T = with_fast_convolutions(function)
        return result

    def _step(
        self,
        trainable: list[Array],
        non_trainable: list[Array],
        totals: list[Array],
        batch: Batch,
        training: bool,
    ) -> Step:
        predictions, extra, after = self._call(trainable, non_trainable, batch, training)

        def on_first(size: int) -> tuple[Array, list[Array]]:
            def cut(array: Array) -> Array:
                part, mask = array[:size], keras_internals.mask_of(array)
                if mask is not None:
                    keras_internals.set_mask(part, mask[:size])
                return part

            examples = nests.map_leaves(lambda array: array[:size], batch.examples._replace(x=()))
            return self._scored(examples, nests.map_leaves(cut, predictions), extra, totals, None)

        if batch.sizes:
            loss, totals = self.ops.by_size(self.ops.count(batch.present), batch.sizes, on_first)
        else:
            loss, totals = self._scored(batch.examples, predictions, extra, totals, batch.present)
        pairs = zip([*trainable, *non_trainable], after, strict=True)
        weights, first = [old if new is None else new for old, new in pairs], len(trainable)
        return Step(loss, weights[:first], weights[first:], totals)

    def _scored(
        self,
        examples: Examples,
        predictions: Nest,
        extra: list[Array],
        totals: list[Array],
        present: Array,
    ) -> tuple[Array, list[Array]]:
        """The loss, and the metrics' new totals."""
        if present is not None:
            # With padding in the mask, Keras's own losses divide by the real rows or tokens.
            for output in nests.leaves_of(predictions):
                mask = self._masked(present, output, keras_internals.mask_of(output))
                keras_internals.set_mask(output, mask)
        # Keras's trackers of losses start from zero. As constants, they tie us to no device.
        trackers = [v for metric in self._loss.metrics for v in metric.variables]
        mapping = [*zip(self.counters, totals, strict=True), *((v, 0.0) for v in trackers)]
        with keras.StatelessScope(mapping) as scope:
            loss = self._loss_of(examples, predictions, extra)
            self._measure(examples, predictions, present)
        new = [scope.get_current_value(v) for v in self.counters]
        # An output's tracker has a total and a count. Keras would count padding, or only batches.
        for total in range(0, 2 * len(self._output_losses), 2):
            rows = keras.ops.shape(nests.leaves_of(predictions)[0])[0]
            rows = keras.ops.cast(
                rows if present is None else self.ops.count(present), new[total].dtype
            )
            value = new[total] / new[total + 1]
            new[total : total + 2] = totals[total] + value * rows, totals[total + 1] + rows
        return loss, new

    def _call(
        self, trainable: list[Array], non_trainable: list[Array], batch: Batch, training: bool
    ) -> tuple[Nest, list[Array], list[Array | None]]:
        """The predictions, the model's own losses, and the new value of each weight that it set."""
        seeds = [
            self.ops.cast(self._layer_seed(batch, index), np.dtype(variable.dtype))
            for index, variable in enumerate(self._seeds)
        ]
        variables = [*self.template.leaves, *self._seeds]
        mapping = list(zip(variables, [*trainable, *non_trainable, *seeds], strict=True))
        changes = list(self._rewrites)
        if batch.present is not None:
            changes += [
                keras_internals.with_moments(layer, functools.partial(self._moments, batch.present))
                for layer in self.layers
                if isinstance(layer, keras.layers.BatchNormalization)
            ]
        with replaced(changes), _Scope(mapping, collect_losses=True) as scope:
            before = list(map(scope.get_current_value, self.template.leaves))
            with following_weights(self.normalizers):
                predictions = self.network(batch.examples.x, training=training)
            extra = self.network.losses
        after = map(scope.get_current_value, self.template.leaves)
        return (
            predictions,
            extra,
            [None if a is b else a for a, b in zip(after, before, strict=True)],
        )

    def _moments(
        self, present: Array, moments: Callable[..., Nest], inputs: Array, mask: Array
    ) -> Nest:
        # With a mask, Keras squeezes away a single channel.
        return [keras.ops.ravel(x) for x in moments(inputs, self._masked(present, inputs, mask))]

    def _masked(self, present: Array, array: Array, mask: Array | None) -> Array:
        if mask is None:
            return self._per_value(present, array)
        return self.ops.cast(mask, np.dtype(bool)) & self.ops.along_rows(present, mask)
