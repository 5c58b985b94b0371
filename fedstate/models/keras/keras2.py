"""Keras 2, which cannot be called without variables: those of a private copy are assigned."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Iterator, Sequence

import tensorflow as tf

from fedstate.backends import Array, Nest
from fedstate.backends.compiled import Trace
from fedstate.backends.tensorflow.backend import dense_gradients
from fedstate.data.examples import Examples
from fedstate.models.base import Batch, Step
from fedstate.models.keras.model import KerasAdapter
from fedstate.models.keras.patching import following_weights, replaced
from fedstate.state import keras_internals
from fedstate.state.keras_internals import KerasModel, Variable

# One lock for all, since simulations may share the user's metrics and their variables.
_IN_USE = threading.RLock()


class Keras2Adapter(KerasAdapter):
    def gradients(
        self,
        trainable: list[Array],
        non_trainable: list[Array],
        totals: list[Array],
        batch: Batch,
        loss_scale: Array = 1.0,
        training: bool = True,
    ) -> tuple[list[Array], Step]:
        with tf.GradientTape() as tape:
            step = self._step(trainable, non_trainable, totals, batch, training)
            scaled = step.loss * tf.cast(loss_scale, step.loss.dtype)
        self._refuse_originals(tape.watched_variables())
        return dense_gradients(tape, scaled, self.variables.trainable), step

    def evaluate(
        self, trainable: list[Array], non_trainable: list[Array], totals: list[Array], batch: Batch
    ) -> Step:
        return self._step(trainable, non_trainable, totals, batch, training=False)

    def predict(self, trainable: list[Array], non_trainable: list[Array], x: Nest) -> Nest:
        _assign(self.template.leaves, [*trainable, *non_trainable])
        changes = self._rewrites
        with replaced(changes), following_weights(self.normalizers), keras_internals.autograph():
            return self.network(x, training=False)

    def results(self, totals: list[Array]) -> dict[str, Array]:
        _assign(self.counters, totals)
        return self._current_results()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with _IN_USE:
            keras_internals.restore_classes([*self.layers, *self._metrics, self._loss])
            yield

    def _assigned(self, model: KerasModel) -> list[Variable]:
        return keras_internals.variables_among(model.weights)

    def _inspect(self, sample: Examples) -> tuple[Trace, None]:
        frozen = {id(v) for layer in self.layers if not layer.trainable for v in layer.weights}
        variables = enumerate(self.variables.non_trainable)
        self.updated = tuple(index for index, v in variables if id(v) not in frozen)

        def predict(x: Nest) -> Nest:
            with replaced(self._rewrites), keras_internals.autograph():
                return self.network(x, training=True)

        return self.ops.trace(predict, sample.x), None

    def _step(
        self,
        trainable: list[Array],
        non_trainable: list[Array],
        totals: list[Array],
        batch: Batch,
        training: bool,
    ) -> Step:
        _assign([*self.template.leaves, *self.counters], [*trainable, *non_trainable, *totals])
        draws = itertools.count()
        seeds = keras_internals.seeded(self.layers, lambda: self._layer_seed(batch, next(draws)))
        changes = [*self._rewrites, *seeds]
        with replaced(changes), following_weights(self.normalizers), keras_internals.autograph():
            predictions = self.network(batch.examples.x, training=training)
            loss = self._loss_of(batch.examples, predictions, self.network.losses)
            self._measure(batch.examples, predictions, None)
        groups = self.variables.trainable, self.variables.non_trainable, self.counters
        return Step(loss, *map(_read, groups))

    def _refuse_originals(self, used: Sequence[Variable]) -> None:
        originals = {v.handle.ref() for v in self._original.trainable_weights}
        if stray := [v.name for v in used if v.handle.ref() in originals]:
            raise ValueError(
                f"the model or its loss reads {stray[0]} through an object that a copy of the "
                "model cannot follow, such as a stored tf.function. Read it through the layer."
            )


def _assign(variables: Sequence[Variable], values: Sequence[Array]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value, read_value=False)


def _read(variables: Sequence[Variable]) -> list[Array]:
    return [variable.read_value() for variable in variables]
