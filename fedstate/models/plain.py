"""A model that is one function from weights and inputs to outputs, as in PyTorch and JAX."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fedstate.backends import Array, Nest, dtypes
from fedstate.data.examples import Examples
from fedstate.models.base import Batch, Model, Objective, Step
from fedstate.state import leaves, nests

Metric = Callable[[Nest, Nest], Array]


class PlainModel(Model):
    """A loss or a metric gives a value for each row or token, or else their mean. Only the first
    kind can take sample weights, or leave out padding.

    Attributes:
        takes_one_hot: Whether labels as wide as the scores name one class, and not several.
        threshold: A single score above it stands for class 1.
    """

    takes_one_hot, threshold = True, 0.0

    def take_objective(self, objective: Objective) -> None:
        if objective.loss_weights is not None or objective.weighted_metrics is not None:
            raise ValueError("loss_weights and weighted_metrics are for Keras models")
        if not callable(objective.loss):
            raise TypeError(
                f"loss must be a function of outputs and labels, found {objective.loss!r}"
            )
        self.metrics = _named(objective.metrics)

    @abc.abstractmethod
    def forward(
        self, trainable: list[Array], non_trainable: list[Array], x: Nest, seed: Array
    ) -> tuple[Nest, list[Array]]:
        """The outputs and the new non-trainable weights. Without a `seed`, in inference mode."""

    @abc.abstractmethod
    def loss(self, outputs: Nest, examples: Examples, present: Array) -> Array:
        """Of a batch, as one number."""

    def scores(self, outputs: Nest, labels: Nest) -> tuple[Array, Array]:
        """For accuracy: an array whose last axis may be the classes, and which labels count."""
        return outputs, labels >= 0

    def gradients(
        self,
        trainable: list[Array],
        non_trainable: list[Array],
        totals: list[Array],
        batch: Batch,
        loss_scale: Array = 1.0,
        training: bool = True,
    ) -> tuple[list[Array], Step]:
        def scaled(weights: list[Array]) -> tuple[Array, Step]:
            step = self._step(weights, non_trainable, totals, batch, training)
            return step.loss if isinstance(loss_scale, float) else step.loss * loss_scale, step

        gradients, step = self.ops.gradient(scaled, trainable)
        return gradients, step._replace(trainable=trainable)

    def evaluate(
        self, trainable: list[Array], non_trainable: list[Array], totals: list[Array], batch: Batch
    ) -> Step:
        step = self._step(trainable, non_trainable, totals, batch, training=False)
        return step._replace(trainable=trainable)

    def predict(self, trainable: list[Array], non_trainable: list[Array], x: Nest) -> Nest:
        return self.forward(trainable, non_trainable, x, None)[0]

    def no_totals(self) -> list[Array]:
        """A sum and a count for each metric."""
        return [self.ops.full((2,), 0, dtypes.FLOAT32) for _ in self.metrics]

    def results(self, totals: list[Array]) -> dict[str, Array]:
        return {name: own[0] / own[1] for name, own in zip(self.metrics, totals, strict=True)}

    def mean(self, values: Array, examples: Examples, present: Array) -> Array:
        """Of a loss's values, each times its sample weight, over the real rows."""
        ops, weights = self.ops, examples.sample_weight
        values = ops.cast(values, ops.working_dtype(ops.dtype(values)))
        if weights is not None:
            if not values.shape:
                raise ValueError("sample weights and class_weight need a loss with a value a row")
            values = values * self.widened(weights, values)
        total, count = self._sum_and_count(values, None, present, 1)
        return total / count

    def widened(self, weights: Array, values: Array) -> Array:
        """With axes of 1 at its end, to broadcast against `values`."""
        spare = len(values.shape) - len(weights.shape)
        if spare < 0:
            return self.ops.reshape(weights, tuple(values.shape))
        return self.ops.reshape(weights, (*weights.shape, *(1,) * spare))

    def what_pools(self, outputs: Nest, labels: Nest) -> str | None:
        """Names a metric that gives one number for a batch, and so would count padding."""
        pooling = (k for k, f in self.metrics.items() if f and not f(outputs, labels).shape)
        return next((f"the metric {name!r}" for name in pooling), None)

    def mixes_rows(self, sample: Examples) -> bool:
        """Whether a row's outputs in training depend on the other rows, or on their number.

        The others are NaN where they can be, which passes even a gate that is still zero.
        """

        def others(array: np.ndarray, count: int, is_strange: bool) -> np.ndarray:
            strange = np.full_like(array, np.nan) if dtypes.is_float(array.dtype) else array == 0
            return np.concatenate([array, *[strange if is_strange else array] * count]).astype(
                array.dtype
            )

        def first_row(count: int, is_strange: bool) -> list[np.ndarray]:
            x = self.ops.as_arrays(
                nests.map_leaves(lambda x: others(x, count, is_strange), sample.x)
            )
            found = map(leaves.as_array, nests.leaves_of(self.probe(x)))
            return [leaves.to_numpy(x).astype(float) for x in found if x is not None]

        try:
            for plain, strange in zip(first_row(1, False), first_row(2, True), strict=True):
                error = np.linalg.norm(plain[0] - strange[0])
                if (len(plain), len(strange)) != (2, 3) or not error <= 1e-5 * np.linalg.norm(
                    plain[0]
                ):
                    return True
        except Exception:  # The model may refuse such rows in any way.
            return True
        return False

    @abc.abstractmethod
    def probe(self, x: Nest) -> Nest:
        """The outputs in training, at its own weights, with the same dropout for the first row."""

    def _step(
        self,
        trainable: list[Array],
        non_trainable: list[Array],
        totals: list[Array],
        batch: Batch,
        training: bool,
    ) -> Step:
        """Without the trainable weights, which no call changes."""
        examples, seed = batch.examples, batch.seed if training else None
        outputs, others = self.forward(trainable, non_trainable, examples.x, seed)

        def scored(outputs: Nest, examples: Examples, present: Array) -> tuple[Array, list[Array]]:
            pairs = zip(totals, self.metrics.values(), strict=True)
            measured = [old + self._measured(f, outputs, examples.y, present) for old, f in pairs]
            return self.loss(outputs, examples, present), measured

        def on_first(size: int) -> tuple[Array, list[Array]]:
            return scored(*nests.map_leaves(lambda x: x[:size], (outputs, examples)), None)  # type: ignore[call-arg]

        if batch.sizes:
            loss, new = self.ops.by_size(self.ops.count(batch.present), batch.sizes, on_first)
        else:
            loss, new = scored(outputs, examples, batch.present)
        return Step(loss, [], others, new)

    def _measured(
        self, metric: Metric | None, outputs: Nest, labels: Nest, present: Array
    ) -> Array:
        values, counts = (metric(outputs, labels), None) if metric else self._right(outputs, labels)
        rows = nests.leaves_of(labels)[0].shape[0]
        parts = self._sum_and_count(self.ops.cast(values, dtypes.FLOAT32), counts, present, rows)
        return self.ops.stack([self.ops.cast(part, dtypes.FLOAT32) for part in parts])

    def _right(self, outputs: Nest, labels: Array) -> tuple[Array, Array]:
        """Which predictions are right, and which of them count."""
        ops, (scores, counts) = self.ops, self.scores(outputs, labels)
        if math.prod(scores.shape) > math.prod(labels.shape):
            found = ops.reshape(ops.argmax(scores, -1), tuple(labels.shape))
            return ops.equal(found, labels), counts
        if len(scores.shape) > 1 and scores.shape[-1] > 1 and self.takes_one_hot:
            return ops.equal(ops.argmax(scores, -1), ops.argmax(labels, -1)), None
        found = ops.reshape(scores, tuple(labels.shape)) > self.threshold
        return ops.equal(found, labels > 0.5), counts

    def _sum_and_count(
        self, values: Array, counts: Array, present: Array, rows: int
    ) -> tuple[Array, Array]:
        """One number stands for all `rows`."""
        ops = self.ops
        if not values.shape:
            return values * rows, rows
        if present is not None:
            real = ops.broadcast_to(ops.along_rows(present, values), tuple(values.shape))
            counts = real if counts is None else counts & real
        if counts is None:
            return ops.sum(values), math.prod(values.shape)
        return ops.sum(ops.keep_entries(values, counts)), ops.count(counts)


def _named(metrics: Nest) -> dict[str, Metric | None]:
    """None stands for accuracy."""
    if not isinstance(metrics, Mapping):
        listed: Sequence[Nest] = (
            metrics if isinstance(metrics, (list, tuple)) else [metrics] * bool(metrics)
        )
        names = [
            x if isinstance(x, str) else getattr(x, "__name__", type(x).__name__) for x in listed
        ]
        if len(set(names)) < len(names):
            raise ValueError(f"two metrics have one name in {names}: pass a dict of them by name")
        metrics = dict(zip(names, listed, strict=True))
    for name, metric in metrics.items():
        if (
            name == "loss"
            or not (callable(metric) or metric == "accuracy")
            or hasattr(metric, "compute")
        ):
            raise ValueError(
                f'a metric is "accuracy" or a function of outputs and labels that keeps no state, '
                f'and is not called "loss"; found {name!r}'
            )
    return {name: metric if callable(metric) else None for name, metric in metrics.items()}
