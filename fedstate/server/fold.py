"""A round's arithmetic as pure functions, which any backend can run or compile."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fedstate.backends import NUMPY, Array, Backend, Nest, dtypes, offsets
from fedstate.folds.aggregator import Aggregator, Context
from fedstate.folds.cohort import Cohort, Selection, l2_norms, unknown_norms
from fedstate.folds.transform import Transform
from fedstate.server.channels import Channel, ChannelState, Clients, ServerInputs, Unstacked
from fedstate.state import nests

# As `Backend.compile`: a function, and the places of its arguments that are no arrays.
Compiler = Callable[[Callable[..., Nest], Sequence[int]], Callable[..., Nest]]
# An algorithm's step between the rules and the optimizer. From the inputs, each channel's combined
# delta and the number of clients, it gives the deltas to apply and its next state.
Blend = Callable[
    [Backend, ServerInputs, dict[str, list[Array]], Array], tuple[dict[str, list[Array]], Nest]
]


class Partial(NamedTuple):
    """The number of clients so far, and each channel's partial result: None if none sent it."""

    clients: Array
    channels: tuple[Nest, ...]


class Outcome(NamedTuple):
    """The server's new side of each combined channel, which it takes only if the round `counts`."""

    channels: dict[str, ChannelState]
    measurements: dict[str, Nest]
    clients: Array
    counts: Array
    algorithm_state: Nest = ()


class Findings(NamedTuple):
    """Which rows of a chunk had weight and finite values, and the clients that a rule named."""

    sound: Array
    named: dict[str, Selection]


class Fold:
    """Transforms, screens and aggregates each channel, and takes the optimizer's step.

    Attributes:
        dtype: That of weights, norms and other numbers.
        min_clients: A round with fewer does not count.
        reveals_non_finite: Whether a finite result proves that all clients were finite.
        held: The channels whose rules keep the clients until the end.
    """

    def __init__(
        self,
        ops: Backend,
        channels: Sequence[Channel],
        compiler: Compiler | None = None,
        blend: Blend | None = None,
    ) -> None:
        self._blend = blend
        self.ops, self.channels, self._compiler = ops, channels, compiler or ops.compile
        self._working_specs = [ops.working_specs(channel.specs) for channel in channels]
        is_wide = ops is NUMPY or any(s.dtype.itemsize == 8 for c in channels for s in c.specs)
        self.dtype = ops.working_dtype(dtypes.FLOAT64) if is_wide else dtypes.FLOAT32
        rules = [channel.aggregator for channel in channels]
        self.min_clients = max(rule.min_clients for rule in rules if rule is not None)
        transforms = [transform for channel in channels for transform in channel.transforms]
        self.needs_cohort = any(transform.needs_cohort for transform in transforms)
        self.reveals_non_finite = not transforms and all(x and x.reveals_non_finite for x in rules)
        self.held = {c.name for c in channels if c.aggregator and c.aggregator.holds_cohort}
        self.specs = tuple(spec for channel in channels for spec in channel.specs)

    def transformed(self, name: str, transforms: Sequence[Transform]) -> Fold:
        """The same, with these transforms in the channel of this name."""
        channels = [
            c._replace(transforms=(*transforms,)) if c.name == name else c for c in self.channels
        ]
        return Fold(self.ops, channels, self._compiler, self._blend)

    def start(self, inputs: ServerInputs) -> Partial:
        pairs = zip(self.channels, self._contexts(inputs), strict=True)
        empty = [c.aggregator.start(context) if c.aggregator else () for c, context in pairs]
        return Partial(self.ops.cast(0, dtypes.INT32), tuple(empty))

    def add(
        self, inputs: ServerInputs, partial: Partial | None, clients: Clients, screen: bool
    ) -> tuple[Partial, Findings]:
        """Adds the clients that have weight and finite values.

        Without `screen` the values are taken to be finite, which needs `reveals_non_finite`.
        """
        ops, weights = self.ops, self.ops.cast(clients.weights, self.dtype)
        named: dict[str, Selection] = {}
        contexts, is_stacked = self._contexts(inputs, named), type(clients) is not Unstacked
        scales = getattr(clients, "scales", None)
        sound, cohorts = weights > 0, {}
        for place, (channel, context) in enumerate(zip(self.channels, contexts, strict=True)):
            if (values := clients.channels.get(channel.name)) is None:
                continue
            origin = None if scales is not None else inputs.channels[channel.name].values
            origin, specs = (
                (None, context.leaves) if channel.takes_deltas else (origin, channel.specs)
            )
            deltas = ops.deltas(values, origin, specs, is_stacked)
            deltas = deltas if scales is None else ops.scale(deltas, scales)
            for transform in channel.transforms:
                changed = transform.apply(ops, deltas, clients.positions)
                deltas = ops.deltas(changed, None, context.leaves, stacked=True)
            norms = unknown_norms(weights) if channel.specs else weights * 0
            if screen and channel.specs:
                norms, finite = l2_norms(ops, deltas, weights)
                sound = sound & finite
            cohorts[place] = Cohort(deltas, weights, clients.positions, norms)
        sums = list(partial.channels) if partial else [None] * len(contexts)
        for place, cohort in cohorts.items():
            rule, context, old = self.channels[place].aggregator, contexts[place], sums[place]
            if rule is not None:
                old = rule.start(context) if old is None else old
            sums[place] = rule.add(context, old, cohort.keep(ops, sound)) if rule else ()
        count = ops.count(sound) + partial.clients if partial else ops.count(sound)
        return Partial(count, tuple(sums)), Findings(sound, named)

    def merge(self, left: Partial, right: Partial) -> Partial:
        """Joins two partial results. Held clients are not passed through a compiled call."""
        parts = zip(self._merges, left.channels, right.channels, strict=True)
        both = (b if a is None else a if b is None else merge(a, b) for merge, a, b in parts)
        return Partial(left.clients + right.clients, tuple(both))

    def finish(self, inputs: ServerInputs, partial: Partial) -> Outcome:
        """Also decides whether the round counts: enough clients, and nothing that is not finite."""
        deltas, rule_states, measurements, fresh = {}, {}, {}, []
        parts = zip(self.channels, self._contexts(inputs), partial.channels, strict=True)
        for channel, context, own in parts:
            if (rule := channel.aggregator) is not None and own is not None:
                delta, rule_states[channel.name], measured = rule.finish(context, own)
                deltas[channel.name] = _fitted(rule, context, delta)
                fresh.append(_floats_of(rule, context, rule_states[channel.name]))
                measurements.update(measured)
        states, memory = {}, ()
        if self._blend is not None:
            clients = self.ops.cast(partial.clients, self.dtype)
            deltas, memory = self._blend(self.ops, inputs, deltas, clients)
            fresh.append(_floats(self.ops, nests.leaves_of(memory)))
        for channel in self.channels:
            if channel.name in deltas:
                values, slots, results = self._stepped(channel, inputs, deltas[channel.name])
                states[channel.name] = ChannelState(list(values), rule_states[channel.name], slots)
                fresh += results
        counts = partial.clients >= self.min_clients
        for leaves in filter(None, fresh):
            counts = counts & self.ops.all_finite(leaves)
        return Outcome(states, measurements, partial.clients, counts, memory)

    def whole(
        self, inputs: ServerInputs, clients: Clients, screen: bool
    ) -> tuple[Outcome, Findings]:
        """`add` and `finish`, for a round of one chunk, so that a compiler can fuse them."""
        partial, findings = self.add(inputs, None, clients, screen)
        return self.finish(inputs, partial), findings

    @functools.cached_property
    def compiled(self) -> dict[str, Callable[..., Nest]]:
        """`add`, `finish` and `whole`, each compiled once for the fold's lifetime."""
        static = {"add": (3,), "finish": (), "whole": (2,)}
        return {name: self._compiler(getattr(self, name), at) for name, at in static.items()}

    def _stepped(
        self, channel: Channel, inputs: ServerInputs, delta: list[Array]
    ) -> tuple[list[Array], Nest, list[list[Array]]]:
        """The channel's new values, its optimizer's new state, and what must be finite."""
        ops, (values, _, slots) = self.ops, inputs.channels[channel.name]
        if values is None:
            if channel.specs != ops.working_specs(channel.specs):
                delta = [ops.cast(x, s.dtype) for x, s in zip(delta, channel.specs, strict=True)]
            return delta, (), [delta]
        if (optimizer := channel.optimizer) is None:
            (values,) = ops.map_leaves(lambda *pair: (offsets.add(ops, *pair),), 1, values, delta)
            return values, (), [delta]
        rate = ops.cast(inputs.rate, self.dtype)
        slots, values = optimizer.apply(ops, slots, values, delta, rate, negate=True)
        return values, slots, [values, *(slots[name] for name in optimizer.slots)]

    @functools.cached_property
    def _merges(self) -> list[Callable[[Nest, Nest], Nest]]:
        def merge_of(rule: Aggregator | None) -> Callable[[Nest, Nest], Nest]:
            if rule is None:
                return lambda left, right: ()
            merge = functools.partial(rule.merge, self.ops)
            return merge if rule.holds_cohort else self._compiler(merge, ())

        return [merge_of(channel.aggregator) for channel in self.channels]

    def _contexts(
        self, inputs: ServerInputs, named: dict[str, Selection] | None = None
    ) -> list[Context]:
        states = (inputs.channels[channel.name].aggregator_state for channel in self.channels)
        return [
            Context(self.ops, specs, self.dtype, state, inputs.keys, inputs.extras, named)
            for specs, state in zip(self._working_specs, states, strict=True)
        ]


def _fitted(rule: Aggregator, context: Context, delta: list[Array]) -> list[Array]:
    """A rule's result in the deltas' dtypes, which a product with a number may have widened."""
    ops, found = context.ops, context.ops.specs(delta)
    if found == context.leaves:
        return delta
    if [spec.shape for spec in found] != [spec.shape for spec in context.leaves]:
        raise ValueError(
            f"{rule!r} returned {', '.join(map(str, found))} for deltas of "
            f"{', '.join(map(str, context.leaves))}"
        )
    return [ops.cast(x, spec.dtype) for x, spec in zip(delta, context.leaves, strict=True)]


def _floats_of(rule: Aggregator, context: Context, state: Nest) -> list[Array]:
    """The floats of a rule's next state, which must have as many leaves as its last."""
    if type(state) is type(context.state) is tuple and not state + context.state:
        return []
    new, old = nests.leaves_of(state), nests.leaves_of(context.state)
    if len(new) != len(old):
        raise ValueError(
            f"{rule!r} returned a state of {len(new)} leaves, but had one of {len(old)}: "
            "`finish` must keep the structure that `initialize` gives"
        )
    return _floats(context.ops, new)


def _floats(ops: Backend, leaves: Sequence[Array]) -> list[Array]:
    return [x for x in leaves if dtypes.is_float(ops.dtype(x))]
