"""A round's arithmetic as pure functions, which any backend can run or compile."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from fedstate.aggregators.average import Mean
from fedstate.aggregators.base import Aggregator, Context
from fedstate.aggregators.cohort import Cohort, l2_norms
from fedstate.backends import Array, Backend, dtypes, offsets
from fedstate.optimizers import Optimizer
from fedstate.server.layout import Layout
from fedstate.state import nests


class Inputs(NamedTuple):
    """What the server brings to a round. Where it has None, the clients send deltas."""

    trainable: list[Array] | None
    statistics: list[Array] | None
    aggregator_state: Any
    keys: Array = None
    optimizer_state: Any = ()
    rate: Array = None


class Chunk(NamedTuple):
    """Some clients' values: stacked leaves, or else a list of leaves for each client."""

    trainable: Any
    statistics: Any
    weights: Array
    positions: Array


class Partial(NamedTuple):
    """The number of clients so far, and the partial results of both groups of leaves."""

    clients: Array
    trainable: Any
    statistics: Any


class Outcome(NamedTuple):
    """The new values, which count only if they are `finite` and `clients` are enough."""

    trainable: list[Array]
    statistics: list[Array]
    aggregator_state: Any
    optimizer_state: Any
    measurements: Any
    clients: Array
    finite: Array


class Fold:
    """Screens clients, aggregates both groups of leaves and takes the optimizer's step."""

    def __init__(
        self, ops: Backend, layout: Layout, aggregator: Aggregator, optimizer: Optimizer | None
    ) -> None:
        self.ops, self.layout, self.aggregator, self.optimizer = ops, layout, aggregator, optimizer
        trainable, statistics = self._specs = tuple(map(tuple, layout.split(layout.specs)))
        self._working_specs = ops.working_specs(trainable), ops.working_specs(statistics)
        self._statistics_rule = aggregator.for_non_trainable if statistics else None
        self._rules = aggregator, self._statistics_rule
        is_wide = not ops.compiles or any(s.dtype.itemsize == 8 for s in trainable + statistics)
        self.dtype = ops.working_dtype(dtypes.FLOAT64) if is_wide else dtypes.FLOAT32
        # A finite mean proves that its inputs were finite, which can save a pass over them.
        self.reveals_non_finite = type(aggregator) is Mean

    @property
    def holds(self) -> tuple[bool, ...]:
        """For both groups of leaves, whether its rule keeps the clients until the end."""
        return tuple(rule is not None and rule.holds_cohort for rule in self._rules)

    def start(self, inputs: Inputs) -> Partial:
        return self._start(self._contexts(inputs))

    def add(
        self,
        inputs: Inputs,
        partial: Partial | None,
        chunk: Chunk,
        stacked: bool,
        screen: bool = True,
    ) -> tuple[Partial, Array]:
        """Adds the clients that have weight and finite values; also says which had both.

        Without `screen` the values are taken to be finite, which needs `reveals_non_finite`.
        """
        ops, weights = self.ops, self.ops.cast(chunk.weights, self.dtype)
        contexts = self._contexts(inputs)
        partial = self._start(contexts) if partial is None else partial
        sound, cohorts = weights > 0, []
        for group, specs in enumerate(self._specs if self.layout.statistics else self._specs[:1]):
            # Only a non-trainable weight, such as a mask, may be infinite.
            deltas = ops.deltas(chunk[group], inputs[group], specs, stacked, is_finite=not group)
            norms = weights if specs else weights * 0
            if screen and specs:
                norms, finite = l2_norms(ops, deltas, weights)
                sound = sound & finite
            cohorts.append(Cohort(deltas, weights, chunk.positions, norms))
        trainable = self.aggregator.add(contexts[0], partial.trainable, cohorts[0].keep(ops, sound))
        statistics = partial.statistics
        if (rule := self._statistics_rule) is not None:
            statistics = rule.add(contexts[1], statistics, cohorts[1].keep(ops, sound))
        return Partial(partial.clients + ops.count(sound), trainable, statistics), sound

    def merge(self, left: Partial, right: Partial) -> Partial:
        """Joins two partial results. Held clients are not passed through a compiled call."""
        parts = zip(self._merges, left[1:], right[1:], strict=True)
        return Partial(left.clients + right.clients, *(merge(a, b) for merge, a, b in parts))

    def finish(self, inputs: Inputs, partial: Partial) -> Outcome:
        ops, contexts = self.ops, self._contexts(inputs)
        trainable, aggregator_state, measurements = self.aggregator.finish(
            contexts[0], partial.trainable
        )
        trainable = self._fitted(trainable, contexts[0])
        optimizer_state: Any = ()
        slots: list[list[Array]] = []
        if self.optimizer is not None:
            assert inputs.trainable is not None
            rate = ops.cast(inputs.rate, self.dtype)
            optimizer_state, trainable = self.optimizer.apply(
                ops, inputs.optimizer_state, inputs.trainable, trainable, rate, negate=True
            )
            slots = [optimizer_state[name] for name in self.optimizer.slots]
        elif self._specs[0] != self._working_specs[0]:
            pairs = zip(trainable, self._specs[0], strict=True)
            trainable = [ops.cast(leaf, spec.dtype) for leaf, spec in pairs]
        statistics, changes = inputs.statistics or [], []
        if self._statistics_rule is not None:
            changes = self._statistics_rule.finish(contexts[1], partial.statistics).delta
            (statistics,) = ops.map_leaves(
                lambda old, change: (offsets.add(ops, old, change),), 1, statistics, changes
            )
        finite = ops.all_finite(trainable)
        own = [x for x in nests.leaves_of(aggregator_state) if dtypes.is_float(ops.dtype(x))]
        for others in filter(None, (changes, own, *slots)):
            finite = finite & ops.all_finite(others)
        return Outcome(
            list(trainable),
            statistics,
            aggregator_state,
            optimizer_state,
            dict(measurements),
            partial.clients,
            finite,
        )

    @functools.cached_property
    def _merges(self) -> list[Callable[[Any, Any], Any]]:
        def merge_of(rule: Aggregator | None) -> Callable[[Any, Any], Any]:
            if rule is None:
                return lambda left, right: ()
            merge = functools.partial(rule.merge, self.ops)
            return merge if rule.holds_cohort else self.ops.compile(merge)

        return list(map(merge_of, self._rules))

    def _start(self, contexts: tuple[Context, Context]) -> Partial:
        trainable, rule = self.aggregator.start(contexts[0]), self._statistics_rule
        statistics = () if rule is None else rule.start(contexts[1])
        return Partial(self.ops.cast(0, dtypes.INT32), trainable, statistics)

    def _contexts(self, inputs: Inputs) -> tuple[Context, Context]:
        trainable, statistics = self._working_specs
        return (
            Context(self.ops, trainable, self.dtype, inputs.aggregator_state, inputs.keys),
            Context(self.ops, statistics, self.dtype),
        )

    def _fitted(self, delta: list[Array], context: Context) -> list[Array]:
        """A rule's result in the deltas' dtypes, which a product with a number may have widened."""
        ops, found = self.ops, self.ops.specs(delta)
        if found == context.leaves:
            return delta
        if [spec.shape for spec in found] != [spec.shape for spec in context.leaves]:
            raise ValueError(
                f"{self.aggregator!r} returned {', '.join(map(str, found))} for deltas of "
                f"{', '.join(map(str, context.leaves))}"
            )
        return [ops.cast(x, spec.dtype) for x, spec in zip(delta, context.leaves, strict=True)]
