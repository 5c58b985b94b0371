"""A client's steps on batches: of training, of evaluation, and towards a full gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fedstate.algorithms.base import Direction, Gradient, LocalOptimizer
from fedstate.algorithms.vector import Parts, Vector, as_parts, as_plain
from fedstate.backends import Array, Nest, dtypes, offsets
from fedstate.models.base import Batch, Model, Step
from fedstate.optimizers import SGD
from fedstate.simulation.training.loops import StepFunction
from fedstate.simulation.training.roles import Named, Roles, only

_FIRST_LOSS_SCALE = 2.0**15


class Totals(NamedTuple):
    """Sums that add up over batches and clients: rows times loss, rows, and the metrics' states."""

    loss: Array
    rows: Array
    metrics: list[Array]


class Progress(NamedTuple):
    """What training carries from step to step. `weights` has only those that change, and
    the trainable ones in working dtypes, so that small steps add up.
    """

    weights: Named
    totals: Totals
    optimizer_state: Nest
    loss_scale: Array


class Hook(NamedTuple):
    """A direction, and whether it also gets the personal weights."""

    direction: Direction
    covers_personal: bool


class Steps(NamedTuple):
    model: Model
    roles: Roles
    on_cpu: bool

    def no_totals(self) -> Totals:
        ops = self.model.ops
        return Totals(
            ops.cast(0, dtypes.FLOAT32), ops.cast(0, dtypes.INT32), self.model.no_totals()
        )

    def evaluating(self, weights: Named) -> StepFunction:
        """It carries `Totals`."""

        def step(totals: Totals, batch: Batch, rows: Array) -> Totals:
            after = self.model.evaluate(*self.roles.lists(weights), totals.metrics, batch)
            return self._counted(totals, after, rows)

        return step

    def first_progress(
        self, weights: Named, optimizer: LocalOptimizer, fixed: Parts | None
    ) -> Progress:
        ops = self.model.ops
        weights = weights | self.wide(only(weights, self.roles.trainable)).arrays
        state = optimizer.initialize(Vector(ops, only(weights, self._with_own_statistics(fixed))))
        scale = ops.cast(_FIRST_LOSS_SCALE, dtypes.FLOAT32)
        return Progress(
            only(weights, self.roles.changing), self.no_totals(), as_plain(state), scale
        )

    def training(
        self,
        first: Named,
        hooks: Sequence[Hook],
        optimizer: LocalOptimizer,
        fixed: Parts | None,
        rate: Array,
    ) -> StepFunction:
        """It carries `Progress`. Each hook takes the direction of the one before as its gradient.

        `fixed` is as `Algorithm.fixed_statistics`.
        """
        model, ops, roles = self.model, self.model.ops, self.roles

        def plain_step(last: Progress, batch: Batch, rows: Array) -> Progress:
            arguments = *roles.lists(first | last.weights), last.totals.metrics, batch
            trainable, after = model.descended(*arguments, rate)
            weights = roles.named([*model.constrained(trainable), *after.non_trainable])
            totals = self._counted(last.totals, after, rows)
            return last._replace(weights=only(weights, roles.changing), totals=totals)

        def step(last: Progress, batch: Batch, rows: Array) -> Progress:
            weights, metrics = first | last.weights, last.totals.metrics
            # Loss, metrics and statistics are those at the client's weights, wherever hooks look.
            at_y, after, scale = self._gradients(weights, metrics, batch, last.loss_scale)
            y = Vector(ops, only(weights, roles.trainable))

            def gradient(at: Vector) -> Vector:
                if all(at.arrays[name] is array for name, array in y.arrays.items()):
                    return at_y
                return self._gradients(weights | at.arrays, metrics, batch, scale)[0]

            along: Gradient = gradient
            for hook in hooks:
                along = functools.partial(self._along, hook, along)
            # A layer may have assigned its own kernel.
            pairs = zip(after.trainable, y.arrays.values(), strict=True)
            assigned = [offsets.restored(ops, *pair) for pair in pairs]
            weights, g = roles.named([*assigned, *after.non_trainable]), along(y)
            own = Vector(ops, only(weights, self._with_own_statistics(fixed)))
            state, new = optimizer.step(as_parts(ops, last.optimizer_state), own, g, rate)
            if fixed is not None:
                new |= optimizer.step(fixed, Vector(ops, only(weights, roles.shared)), g, rate)[1]
            trainable = model.constrained([new.arrays[name] for name in roles.trainable])
            weights |= zip(roles.trainable, trainable, strict=True)
            totals = self._counted(last.totals, after, rows)
            return Progress(only(weights, roles.changing), totals, as_plain(state), scale)

        sgd = optimizer.settings
        is_plain = type(sgd) is SGD and not (sgd.slots or sgd.weight_decay or hooks)
        return plain_step if is_plain and self._descends() else step

    def first_sum(self, weights: Named) -> tuple[Named, Array]:
        zeros = self.wide(only(weights, self.roles.shared)).zeros()
        return zeros.arrays, self.model.ops.cast(_FIRST_LOSS_SCALE, dtypes.FLOAT32)

    def summing_gradients(self, weights: Named) -> StepFunction:
        """It carries the sum of the shared weights' gradients over rows, and the loss's scale."""

        def step(last: tuple[Named, Array], batch: Batch, rows: Array) -> tuple[Named, Array]:
            g, _, scale = self._gradients(weights, self.model.no_totals(), batch, last[1])
            return (Vector(g.ops, last[0]) + g.only(last[0]) * rows).arrays, scale

        return step

    def _descends(self) -> bool:
        """16 bits may lose a small gradient, or a small step."""
        specs = map(self.roles.specs.__getitem__, self.roles.trainable)
        is_wide = not self.model.traits.uses_float16 and all(x.dtype.itemsize >= 4 for x in specs)
        return is_wide and self.model.descends(self.on_cpu)

    def _with_own_statistics(self, fixed: Parts | None) -> list[str]:
        shared = () if fixed is None else set(self.roles.shared)
        return [name for name in self.roles.trainable if name not in shared]

    def _along(self, hook: Hook, gradient: Gradient, y: Vector) -> Vector:
        if hook.covers_personal or len(self.roles.shared) == len(y.arrays):
            return hook.direction(y, gradient)

        def of_shared(at: Vector) -> Vector:
            return gradient(y | at).only(self.roles.shared)

        return gradient(y) | hook.direction(y.only(self.roles.shared), of_shared)

    def wide(self, weights: Named) -> Vector:
        """In working dtypes."""
        ops = self.model.ops
        return Vector(
            ops, {k: ops.cast(x, ops.working_dtype(ops.dtype(x))) for k, x in weights.items()}
        )

    def narrow(self, weights: Named) -> Named:
        """In the model's own dtypes."""
        return {k: self.model.ops.cast(x, self.roles.specs[k].dtype) for k, x in weights.items()}

    def _gradients(
        self, weights: Named, metrics: list[Array], batch: Batch, scale: Array
    ) -> tuple[Vector, Step, Array]:
        own = self.narrow(only(weights, self.roles.trainable))
        trainable, non_trainable = self.roles.lists(weights | own)
        function = functools.partial(self.model.gradients, trainable, non_trainable, metrics, batch)
        if self.model.traits.uses_float16:
            no_step = Step(
                self.model.ops.cast(0, dtypes.FLOAT32), trainable, non_trainable, metrics
            )
            gradients, after, scale = self._scaled(function, no_step, scale)
        else:
            gradients, after = function()
        return self.wide(dict(zip(self.roles.trainable, gradients, strict=True))), after, scale

    def _scaled(
        self, function: Callable[[Array], tuple[list[Array], Step]], no_step: Step, scale: Array
    ) -> tuple[list[Array], Step, Array]:
        """Scales the loss up, by less and less until the gradients are finite."""
        ops = self.model.ops

        def attempt(last: tuple[list[Array], Step, Array]) -> tuple[list[Array], Step, Array]:
            scale = last[2] / 2
            gradients, after = function(scale)
            return [g / ops.cast(scale, ops.dtype(g)) for g in gradients], after, scale

        unknown = [ops.full(w.shape, np.nan, ops.dtype(w)) for w in no_step.trainable]
        start = unknown, no_step, 2 * scale
        return ops.while_loop(lambda last: ~ops.all_finite(last[0]) & (last[2] > 1), attempt, start)

    def _counted(self, totals: Totals, step: Step, rows: Array) -> Totals:
        ops = self.model.ops
        loss = ops.cast(step.loss, dtypes.FLOAT32) * ops.cast(rows, dtypes.FLOAT32)
        return Totals(totals.loss + loss, totals.rows + rows, step.totals)
